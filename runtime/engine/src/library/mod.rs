//! hetrun as a guest in someone else's MPI program.
//!
//! A call has four steps: the ranks [`agree`] on the sum and share its items; they compute it; and
//! each takes its part of the result. A sum that is known to be short is [`split`] by the devices'
//! rates, with no master. Any other is [`led`] as an app's job is, with threads for workers.

pub mod agree;
pub mod chunk;
pub mod devices;
pub mod folder;
pub mod isolation;
pub mod memory;
pub mod options;
pub mod probe;
pub mod receipt;
pub mod scheduled;
pub mod split;
pub mod sum;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use bytemuck::Pod;
use hetrun_compiler::GpuFunction;
use hetrun_core::{Error, Layout, Schedule};
use hetrun_device::Kernel;
use mpi::ffi::MPI_Comm;
use mpi::traits::Communicator;

use self::agree::{Offer, Terms};
use self::chunk::{Adapter, Usage, Value};
use self::devices::Devices;
use self::isolation::{Arithmetic, Handlers};
use self::probe::Probed;
use self::receipt::Receipt;
use self::sum::{GpuSource, Place, Settings, Sum, Totals};
use crate::cluster::placement::Cluster;
use crate::job::description::Job;
use crate::job::options::RunOptions;
use crate::job::round::Round;
use crate::master::ending::Deadline;
use crate::master::{plan, rounds};
use crate::os::halt::describe_payload;
use crate::protocol::Comm;
use crate::records::events::EventLog;

/// Beyond so many kinds of sum, all rates are forgotten.
const PACES_MAX: usize = 1024;

/// The devices of all ranks of a communicator, ready for one [`Sum`] after another.
///
/// It keeps its threads, compiled kernels and measured rates between calls, so open it once,
/// outside any loop. Every rank must make the same calls in the same order, on the thread that
/// started MPI, and drop it before `MPI_Finalize`. An error reaches every rank, and the runtime
/// stays usable after it.
///
/// ```
/// use hetrun::{Chunk, Input, Runtime, Sum};
///
/// // Alone or under mpirun: the first four moments of some samples.
/// let samples: Vec<f64> = (0..1000).map(f64::from).collect();
/// let mut runtime = Runtime::new(&[("devices", "cpu")])?;
/// let moments = runtime.run(&Sum::new(Input::everywhere(&samples), 4, |chunk: &mut Chunk<_, f64>| {
///     for x in chunk.input {
///         for (power, sum) in chunk.sums.iter_mut().enumerate() {
///             *sum += x.powi(power as i32);
///         }
///     }
/// }))?;
/// assert_eq!(moments.outputs[..2], [1000.0, 499_500.0]);
/// # Ok::<(), hetrun::Error>(())
/// ```
pub struct Runtime {
    comm: Comm,
    options: RunOptions,
    devices: Devices,
    log: EventLog,
    paces: HashMap<u64, Pace>,

    opened: Instant,
    /// When no further sum should begin. Only the master has one, so that only it asks the batch system.
    deadline: Option<Deadline>,
    warnings: Vec<String>,
    /// Why it cannot be used any more.
    defect: Option<Error>,
    /// MPI may allow calls from one thread only.
    _stays_on_its_thread: PhantomData<*const ()>,
}

/// What is known about one kind of sum.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pace {
    /// Each device's items a second. All ranks have the same figures, and so choose alike.
    rates: Vec<f64>,
    /// The time that one pair takes on one of this rank's threads.
    pair_s: Option<f64>,
}

/// Takes the parts of a result in order, as they are stored, each with the number of its first value.
type Deliver<'a> = &'a mut dyn FnMut(usize, &[f64]);

/// One call, as the two ways of computing it see it.
struct Call<'a> {
    /// Its place among the process's calls with the same step.
    number: u64,
    settings: &'a Settings<'a>,
    input: &'a [u8],
    kernel: &'a dyn Kernel,
    probed: &'a dyn Probed,
    usage: &'a Usage,
    /// The devices that can take part.
    cluster: &'a Cluster,
    job: Job,
    layout: Layout,
    schedule: Schedule,
    /// Whether every rank needs the result.
    is_for_all: bool,
}

impl Runtime {
    /// Opens the devices of all ranks of `MPI_COMM_WORLD`.
    ///
    /// If MPI has not been started and `mpirun` began this process, this starts it, and finalises
    /// it when the process exits. Without `mpirun` it leaves MPI alone.
    ///
    /// `options` are names and values of [run options](RunOptions), such as `("devices", "cpu:4")` or
    /// `("reproducible", "true")`. `docs/library.md` lists them.
    pub fn new(options: &[(&str, &str)]) -> Result<Self, Error> {
        Self::open(Comm::for_library(None)?, Ok(options))
    }

    /// As [`Self::new`], for the ranks of `communicator`. hetrun talks on a duplicate of it.
    pub fn on(communicator: &impl Communicator, options: &[(&str, &str)]) -> Result<Self, Error> {
        // SAFETY: the handle is borrowed from a live communicator.
        unsafe { Self::on_raw(Some(communicator.as_raw()), Ok(options)) }
    }

    /// For the C interface, where one rank may have failed to read its options.
    ///
    /// # Safety
    ///
    /// If MPI has been started, `communicator` must be a valid handle, or `MPI_COMM_NULL`.
    #[doc(hidden)]
    pub unsafe fn on_raw(
        communicator: Option<MPI_Comm>,
        options: Result<&[(&str, &str)], Error>,
    ) -> Result<Self, Error> {
        Self::open(Comm::for_library(communicator)?, options)
    }

    fn open(mut comm: Comm, given: Result<&[(&str, &str)], Error>) -> Result<Self, Error> {
        let opened = Instant::now();
        let options = options::agree_on(&mut comm, given)?;
        let devices = Devices::open(&mut comm, &options)?;
        let log = EventLog::open(options.events.as_deref().filter(|_| comm.is_master()));
        Ok(Self {
            log: comm.agree(log)?,
            deadline: comm.is_master().then(|| Deadline::new(&options, opened, 0.0)),
            warnings: [&devices.all.warnings[..], &devices.all.notes].concat(),
            comm,
            options,
            devices,
            paces: HashMap::new(),

            opened,
            defect: None,
            _stays_on_its_thread: PhantomData,
        })
    }

    /// This rank's number in the communicator.
    pub fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// The number of ranks in the communicator.
    pub fn size(&self) -> usize {
        self.comm.size()
    }

    /// Each different thing that has gone wrong without failing a call, such as a GPU that was left
    /// out. hetrun prints none of them.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Computes `sum` on the devices of all ranks.
    ///
    /// An iterative method is a loop over this call, with each round's [`Sum::state`].
    pub fn run<I: Pod + Sync, T: Value>(
        &mut self,
        sum: &Sum<'_, I, T>,
    ) -> Result<Totals<T>, Error> {
        if let Some(defect) = &self.defect {
            return Err(defect.clone());
        }
        let _arithmetic = Arithmetic::hold();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.try_run(sum)));
        outcome.unwrap_or_else(|payload| {
            let defect =
                Error::failure(format!("hetrun has a defect: {}", describe_payload(&*payload)));
            Err(self.defect.insert(defect).clone())
        })
    }

    /// In place of [`Self::run`], for a rank whose arguments were bad. Returns the error that all get.
    #[doc(hidden)]
    pub fn refuse(&mut self, error: Error) -> Error {
        agree::on_sum(&mut self.comm, Err(error.clone()), false).err().unwrap_or(error)
    }

    fn try_run<I: Pod + Sync, T: Value>(
        &mut self,
        sum: &Sum<'_, I, T>,
    ) -> Result<Totals<T>, Error> {
        let (settings, place) = (&sum.settings, sum.input.place);
        let offer = Offer::of::<I, T>(&sum.input, settings, self.options.is_reproducible());
        let offer = memory::check_least().and(offer);
        let is_late = self.options.checkpoint.is_some()
            && self.deadline.as_ref().is_some_and(Deadline::is_near);
        let terms = agree::on_sum(&mut self.comm, offer, is_late)?;
        let number = count_call(settings.step);
        if terms.items == 0 {
            let all = Rc::clone(&self.devices.all);
            return self.make_room(settings, &terms, &all, None).map(Receipt::close);
        }
        let cluster = self.devices.for_sum(settings, self.options.is_reproducible())?;
        let job = describe(settings, &terms, self.options.is_reproducible());
        let layout = plan::layout(&job, &self.options, &cluster, None)?;
        let gathered = agree::share_items(
            &mut self.comm,
            &cluster,
            &terms,
            bytemuck::cast_slice(sum.input.values),
        )?;
        let mut receipt = self.make_room(settings, &terms, &cluster, Some(&layout))?;
        let values = gathered.as_deref().map_or(sum.input.values, bytemuck::cast_slice);
        let (input, usage) = (bytemuck::cast_slice(values), Usage::default());
        let gpu =
            settings.gpu.map(|gpu @ (GpuSource::Term(source) | GpuSource::Scatter(source))| {
                GpuFunction {
                    source,
                    is_scatter: matches!(gpu, GpuSource::Scatter(_)),
                    state: settings.state,
                    items: input,
                    item_bytes: terms.item_bytes,
                    has_outputs: settings.outputs > 0,
                }
            });
        let block_items = layout.rounding().map(|_| layout.shape.block_items);
        let kernel = Adapter { sum, values, gpu, block_items, usage: &usage };
        let is_for_all =
            !settings.is_for_root || (settings.item_outputs > 0 && place != Place::Root);
        let schedule = plan::schedule(&self.options, &cluster)?;
        let call = Call {
            number,
            settings,
            input,
            kernel: &kernel,
            probed: &kernel,
            usage: &usage,
            cluster: &cluster,
            job,
            layout,
            schedule,
            is_for_all,
        };
        self.compute(&call, terms.key, &mut |first, stored| receipt.take(first, stored))?;
        Ok(receipt.close())
    }

    /// Takes the memory for this rank's result, unless some rank lacks that or the memory to compute
    /// with. A sum without items has no `layout`.
    fn make_room<T: Value>(
        &mut self,
        settings: &Settings<'_>,
        terms: &Terms,
        cluster: &Cluster,
        layout: Option<&Layout>,
    ) -> Result<Receipt<T>, Error> {
        let comm = &mut self.comm;
        let receipt = Receipt::new(settings, terms.own.clone(), comm.is_master());
        if !memory::is_checked(layout.map_or(settings.outputs, |layout| layout.shape.values())) {
            return receipt;
        }
        memory::check_nodes(cluster, "the sum", |index| {
            let ranks = cluster.hosts[index].ranks.len();
            let copies = if settings.is_for_root { usize::from(index == 0) } else { ranks };
            let of_items = if terms.is_everywhere { ranks * terms.items } else { 0 };
            let values =
                (copies * settings.outputs) as f64 + of_items as f64 * settings.item_outputs as f64;
            let devices = cluster.devices.iter().filter(|device| device.host == index);
            let filled = layout.map(|layout| memory::filled_bytes(layout, devices, size_of::<T>()));
            values * size_of::<T>() as f64 + filled.unwrap_or(0.0)
        })?;
        let has_checkpoint = self.options.checkpoint.is_some();
        let working = |it| memory::working_bytes(comm, cluster, it, size_of::<T>(), has_checkpoint);
        let room = layout.map_or(Ok(()), |it| memory::check_room("computing the sum", working(it)));
        comm.agree(receipt.and_then(|receipt| room.map(|()| receipt)))
    }

    /// Gives `deliver` the result, on the ranks that need it.
    fn compute(&mut self, call: &Call<'_>, key: u64, deliver: Deliver<'_>) -> Result<(), Error> {
        let _handlers =
            call.cluster.devices.iter().any(|d| d.spec.gpu.is_some()).then(Handlers::keep);
        if self.paces.len() > PACES_MAX {
            self.paces.clear();
        }
        let mut pace = self.paces.remove(&key).unwrap_or_default();
        // A split that fails anywhere is done again under a master, which retries and finds the cause.
        let split = split::run(self, call, &mut pace)?
            .filter(|stored| check_bound(&call.layout, stored).is_ok());
        let outcome = match split {
            Some(stored) => {
                deliver(0, &stored);
                Ok(())
            }
            None => scheduled::run(self, call, &mut pace, deliver),
        };
        if memory::is_checked(call.layout.shape.values()) {
            self.devices.own.iter().for_each(|own| own.free_sums());
        }
        outcome?;
        pace.pair_s = call.usage.pair_s().or(pace.pair_s);
        self.paces.insert(key, pace);
        Ok(())
    }
}

fn stopped(cause: &str) -> Error {
    Error::new(
        hetrun_core::ErrorKind::Stopped,
        format!("stopped by {cause}; the same call continues"),
    )
}

/// Counts the calls with no step, and those with the latest step, over all runtimes of the process.
/// Two sums that look alike then still have checkpoints of their own.
fn count_call(step: Option<u64>) -> u64 {
    static COUNTS: Mutex<(u64, Option<u64>, u64)> = Mutex::new((0, None, 0));
    let (without_step, latest, with_step) =
        &mut *COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    if step.is_some() && std::mem::replace(latest, step) != step {
        *with_step = 0;
    }
    let count = if step.is_some() { with_step } else { without_step };
    *count += 1;
    *count
}

fn check_bound(layout: &Layout, stored: &[f64]) -> Result<(), Error> {
    let mut outputs = stored.iter().take(layout.shape.outputs);
    let invalid =
        layout.rounding().and_then(|fixed| outputs.position(|value| !fixed.holds(*value)));
    invalid.map_or(Ok(()), |output| Err(rounds::beyond_bound(output)))
}

/// The sum as a job, without its input.
fn describe(settings: &Settings<'_>, terms: &Terms, is_reproducible: bool) -> Job {
    let mut job = Job::new(terms.items, settings.outputs.max(1), Vec::new());
    job = job.first_round(Round::new(Vec::new()).item_outputs(settings.item_outputs).last());
    (job.shape.fold, job.shape.bound) = (settings.fold, settings.bound.filter(|_| is_reproducible));
    let is_whole = !settings.is_tiled
        || settings.item_outputs > 0
        || matches!(settings.gpu, Some(GpuSource::Scatter(_)));
    // Each call of the kernel ends with a pass over its outputs, which its items should outweigh.
    // There must still be enough blocks to share out, and their size depends on nothing but the sum.
    let usual = if is_reproducible && !settings.fold.is_exact() { 4096 } else { 1 };
    let wanted = if is_whole { settings.outputs.max(usual) } else { usual };
    job = job.block(wanted.min(terms.items.div_ceil(1024)));
    if is_whole { job.whole_output() } else { job }
}
