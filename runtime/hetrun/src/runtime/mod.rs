//! hetrun inside someone else's MPI program.

mod guest;
mod source;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use bytemuck::Pod;
use hetrun_compiler::{Caller, GpuFunction};
use hetrun_core::{Error, ItemCosts, Layout};
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::job::description::Job;
use hetrun_engine::job::round::Round;
use hetrun_engine::master::ending::{Deadline, Stop};
use hetrun_engine::master::plan;
use hetrun_engine::master::setup::check_paths;
use hetrun_engine::os::halt::defect;
use hetrun_engine::os::isolation::{self, FloatEnvironment};
use hetrun_engine::protocol::Comm;
use hetrun_engine::rank::pool::DevicePool;
use hetrun_engine::rank::room;
use hetrun_engine::records::events::EventLog;
use hetrun_engine::worker::logs::Logs;
use hetrun_engine::worker::part::{Timed, Usage};
use mpi::ffi::MPI_Comm;
use mpi::traits::Communicator;

use crate::call::agree::{self, Agreement};
use crate::call::context::{Call, CallContext, Computation, Deliver, Speed};
use crate::call::launched::{self, Launched};
use crate::call::programs::Programs;
use crate::call::rows::{BoundBuffers, TableRole, Transfer, Transfers};
use crate::call::settings::{GpuSource, Place, Settings};
use crate::call::{scheduled, split};
use crate::callback::Adapter;
use crate::chunk::{Callback, Value};
use crate::sum::Sum;
use crate::totals::{Collector, Totals};

/// Beyond so many kinds of sum, all rates are forgotten.
const SPEEDS_MAX: usize = 1024;

/// The devices of all ranks of a communicator, ready for one [`Sum`] after another.
///
/// It keeps its threads, worker processes, compiled kernels and measured rates between calls, so open it once,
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
    context: CallContext,
    /// In a program that `hetrun launch` has started.
    launched: Option<Launched>,
    transfers: Transfers,
    programs: Programs,
    bound: BoundBuffers,
    speeds: HashMap<u64, Speed>,
    /// When no further sum should begin. Only the master has one, so that only it asks the batch system.
    deadline: Option<Deadline>,
    /// Why it cannot be used any more.
    defect: Option<Error>,
    /// MPI may allow calls from one thread only, and a worker dies with the thread that started it.
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Runtime {
    /// Opens the devices of all ranks of `MPI_COMM_WORLD`.
    ///
    /// If MPI has not been started and `mpirun` began this process, this starts it, and finalises
    /// it when the process exits. Without `mpirun` it leaves MPI alone.
    ///
    /// `options` are names and values of [run options](crate::RunOptions), such as `("devices", "cpu:4")` or
    /// `("reproducible", "true")`. `docs/reference.md` lists them.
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
        let mut opened = Instant::now();
        let (options, launched) = launched::agree_on_options(&mut comm, given, &mut opened)?;
        let pool = DevicePool::open(&mut comm, &options)?;
        let log = EventLog::open(options.events.as_deref().filter(|_| comm.is_master()));
        let log = comm.agree(log)?;
        let records = comm.is_master().then(|| check_paths(&options, &[])).transpose();
        comm.agree(records.and_then(|_| Logs::check(&options)))?;
        let warnings = [&pool.all.warnings[..], &pool.all.notes].concat();
        Ok(Self {
            deadline: comm.is_master().then(|| Deadline::new(&options, opened, 0.0)),
            context: CallContext { comm, options, pool, log, opened, warnings },
            launched,
            transfers: Transfers::new(),
            programs: Programs::default(),
            bound: BoundBuffers::default(),
            speeds: HashMap::new(),
            defect: None,
            _stays_on_its_thread: PhantomData,
        })
    }

    /// This rank's number in the communicator.
    pub fn rank(&self) -> usize {
        self.context.comm.rank()
    }

    /// The number of ranks in the communicator.
    pub fn size(&self) -> usize {
        self.context.comm.size()
    }

    /// Each different thing that has gone wrong without failing a call, such as a GPU that was left
    /// out. hetrun prints none of them.
    pub fn warnings(&self) -> &[String] {
        &self.context.warnings
    }

    /// For Python, whose other calls than sums use the same ranks and devices.
    #[doc(hidden)]
    pub fn context(&mut self) -> &mut CallContext {
        &mut self.context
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
        let _arithmetic = FloatEnvironment::hold();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.try_run(sum)));
        outcome.unwrap_or_else(|payload| Err(self.defect.insert(defect(payload)).clone()))
    }

    /// In place of [`Self::run`], for a rank whose arguments were bad. Returns the error that all get.
    #[doc(hidden)]
    pub fn refuse(&mut self, error: Error) -> Error {
        agree::on_sum(&mut self.context.comm, Err(error.clone()), 0, None).err().unwrap_or(error)
    }

    fn try_run<I: Pod + Sync, T: Value>(
        &mut self,
        sum: &Sum<'_, I, T>,
    ) -> Result<Totals<T>, Error> {
        let (settings, CallContext { comm, options, pool, .. }) =
            (&sum.settings, &mut self.context);
        let is_reproducible = options.is_reproducible();
        let checked = room::check_least().and(settings.check(is_reproducible));
        let is_late =
            options.checkpoint.is_some() && self.deadline.as_ref().is_some_and(Deadline::is_near);
        let stop = is_late.then_some(Stop::Walltime);
        let stop = self.launched.as_ref().map_or(stop.clone(), |launched| launched.due_stop(stop));
        let agreement =
            agree::on_sum(comm, checked.map(|()| settings), self.transfers.runtime, stop)?;
        // A notebook's cell that is run again must find its checkpoint, whatever was called in between.
        let is_counted = settings.source_options.caller != Caller::Python;
        let number = if is_counted { count_call(settings.step) } else { 0 };
        if agreement.is_empty() && settings.source.is_none() {
            let all = std::rc::Rc::clone(&pool.all);
            return self.make_room(settings, &agreement, &all, None).map(Collector::close);
        }
        let has_gpu_code = settings.source.is_some() || settings.gpu.is_some();
        let cluster = pool.for_sum(has_gpu_code, is_reproducible && settings.is_rounded())?;
        let agreed = Agreed { number, settings, agreement: &agreement, cluster: &cluster };
        match &sum.add {
            Some(add) => self.run_callback(agreed, add),
            None => self.run_source(agreed),
        }
    }

    fn run_callback<I: Pod + Sync, T: Value>(
        &mut self,
        sum: Agreed<'_>,
        add: &Callback<'_, I, T>,
    ) -> Result<Totals<T>, Error> {
        let Agreed { settings, agreement: Agreement { items: table, .. }, cluster, .. } = sum;
        let CallContext { comm, options, .. } = &mut self.context;
        let job = callback_job(settings, table.count, options.is_reproducible());
        let layout = plan::layout(&job, options, cluster, None)?;
        let transfer = Transfer { role: TableRole::Items, rows: &settings.items, table, cluster };
        let items = self.transfers.for_callback(comm, &transfer)?;
        let input = items.bytes();
        let gpu = settings.gpu.map(|gpu| {
            let (GpuSource::Term(source) | GpuSource::Scatter(source)) = gpu;
            GpuFunction {
                source,
                is_scatter: matches!(gpu, GpuSource::Scatter(_)),
                state: settings.state,
                items: input,
                item_bytes: table.row_bytes,
                has_outputs: settings.outputs > 0,
            }
        });
        let block_items = layout.rounding().map(|_| layout.shape.block_items);
        let adapter = Adapter {
            add,
            settings,
            values: bytemuck::cast_slice(input),
            gpu,
            block_items,
            spare_sums: Default::default(),
        };
        let kernel = Timed { kernel: &adapter, usage: &Usage::default() };
        let computation = Computation::Callback { kernel, probed: &adapter };
        self.collect(sum, &job, layout, input, computation).map(Collector::close)
    }

    /// Computes the sum, and keeps this rank's part of its result.
    fn collect<T: Value>(
        &mut self,
        sum: Agreed<'_>,
        job: &Job,
        layout: Layout,
        input: &[u8],
        computation: Computation<'_>,
    ) -> Result<Collector<T>, Error> {
        let Agreed { number, settings, agreement, cluster } = sum;
        let mut collector = self.make_room(settings, agreement, cluster, Some(&layout))?;
        let schedule = plan::schedule(&self.context.options, cluster)?;
        let call = Call { number, settings, input, computation, cluster, job, layout, schedule };
        self.compute(&call, agreement.key, &mut |first, stored| collector.take(first, stored))?;
        Ok(collector)
    }

    /// Takes the memory for this rank's result, unless some rank lacks that or the memory to compute
    /// with. A sum without items has no `layout`.
    fn make_room<T: Value>(
        &mut self,
        settings: &Settings<'_>,
        agreement: &Agreement,
        cluster: &Cluster,
        layout: Option<&Layout>,
    ) -> Result<Collector<T>, Error> {
        let (CallContext { comm, options, .. }, items) = (&mut self.context, &agreement.items);
        let collector = Collector::new(settings, items.own.clone(), comm.is_master());
        if !room::is_checked(layout.map_or(settings.outputs, |layout| layout.shape.values())) {
            return collector;
        }
        room::check_nodes(cluster, "the sum", |index| {
            let ranks = cluster.hosts[index].ranks.len();
            let copies = if settings.is_for_root { usize::from(index == 0) } else { ranks };
            let of_items =
                if settings.items.place == Place::Everywhere { ranks * items.count } else { 0 };
            let values =
                (copies * settings.outputs) as f64 + of_items as f64 * settings.item_outputs as f64;
            let devices = cluster.devices.iter().filter(|device| device.host == index);
            let filled = layout.map(|layout| room::filled_bytes(layout, devices, size_of::<T>()));
            values * size_of::<T>() as f64 + filled.unwrap_or(0.0)
        })?;
        let has_checkpoint = options.checkpoint.is_some();
        let working = |it| room::working_bytes(comm, cluster, it, size_of::<T>(), has_checkpoint);
        let room = layout.map_or(Ok(()), |it| room::check_room("computing the sum", working(it)));
        comm.agree(collector.and_then(|collector| room.map(|()| collector)))
    }

    /// Gives `deliver` the result, on the ranks that need it.
    fn compute(&mut self, call: &Call<'_>, key: u64, deliver: Deliver<'_>) -> Result<(), Error> {
        let CallContext { comm, options, .. } = &mut self.context;
        if let Some(launched) = &self.launched
            && launched.deliver_kept(comm, call, options, deliver)?
        {
            return Ok(());
        }
        let callback = match call.computation {
            Computation::Callback { kernel, .. } => Some(kernel),
            Computation::Source { .. } => None,
        };
        let has_gpu = call.cluster.devices.iter().any(|device| device.spec.gpu.is_some());
        let _handlers = (has_gpu && callback.is_some()).then(isolation::Handlers::keep);
        if self.speeds.len() > SPEEDS_MAX {
            self.speeds.clear();
        }
        let mut speed = self.speeds.remove(&key).unwrap_or_default();
        // A split that fails anywhere is done again under a master, which retries and finds the cause.
        let split = split::run(&mut self.context, call, &mut speed)?;
        let outcome = match split.filter(|stored| call.check_bound(stored).is_ok()) {
            Some(stored) => {
                self.launched.iter().for_each(|launched| launched.keep(call, &stored));
                deliver(0, &stored);
                Ok(())
            }
            None => {
                scheduled::run(&mut self.context, self.launched.as_ref(), call, &mut speed, deliver)
            }
        };
        if room::is_checked(call.layout.shape.values()) {
            self.context.pool.own.iter().for_each(|device| device.free_sums());
        }
        outcome?;
        speed.pair_s = callback.and_then(|kernel| kernel.usage.pair_s()).or(speed.pair_s);
        self.speeds.insert(key, speed);
        Ok(())
    }
}

/// A sum that all ranks have agreed on, and the devices that can take part in it.
#[derive(Clone, Copy)]
struct Agreed<'a> {
    /// Its place among the process's calls with the same step.
    number: u64,
    settings: &'a Settings<'a>,
    agreement: &'a Agreement,
    cluster: &'a Cluster,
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

/// A sum with a callback as a job, without its input.
fn callback_job(settings: &Settings<'_>, items: usize, is_reproducible: bool) -> Job {
    let mut job = Job::new(items, settings.outputs.max(1), Vec::new());
    job = job.first_round(Round::new(Vec::new()).item_outputs(settings.item_outputs).last());
    (job.shape.fold, job.shape.bound) = (settings.fold, settings.bound.filter(|_| is_reproducible));
    let is_whole = !settings.is_tiled
        || settings.item_outputs > 0
        || matches!(settings.gpu, Some(GpuSource::Scatter(_)));
    // Each call of the kernel ends with a pass over its outputs, which its items should outweigh.
    // There must still be enough blocks to share out, and their size depends on nothing but the sum.
    let usual = if is_reproducible && !settings.fold.is_exact() { 4096 } else { 1 };
    let wanted = if is_whole { settings.outputs.max(usual) } else { usual };
    job = job.block(wanted.min(items.div_ceil(1024))).costs(ItemCosts::UnevenItems);
    if is_whole { job.whole_output() } else { job }
}
