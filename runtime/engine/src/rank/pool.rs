//! The devices of a communicator in a library call, which stay open from one call to the next.

use std::env;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use hetrun_core::{Error, cannot};
use hetrun_device::{
    Device, DeviceRequest, DeviceSpec, Inventory, LimitSource, ThreadLimit, Topology,
};

use crate::cluster::batch::grants::Grants;
use crate::cluster::hello::{Hello, Search};
use crate::cluster::placement::{self, Cluster, Placed};
use crate::cluster::survey::{self, Survey};
use crate::cluster::views::{self, View};
use crate::comm::launcher;
use crate::job::options::RunOptions;
use crate::os::halt::describe_payload;
use crate::os::isolation::{self, Handlers};
use crate::os::proc;
use crate::protocol::Comm;
use crate::worker::lasting::WorkerSlot;
use crate::worker::serve;

/// One device of this rank. A callback runs on it in threads, and a source in a worker process.
///
/// A GPU in exclusive mode admits only one of the two, so each that fails makes the other let go.
pub struct PooledDevice {
    /// Its place among the devices of all ranks.
    pub index: usize,
    pub spec: DeviceSpec,
    /// For threads. A GPU is opened when a sum first needs it.
    device: Mutex<Option<Box<dyn Device>>>,
    pub worker: WorkerSlot,
}

pub struct DevicePool {
    /// Every rank knows all.
    pub all: Rc<Cluster>,
    cpus: Rc<Cluster>,
    one_kind: Rc<Cluster>,
    pub own: Vec<PooledDevice>,
}

impl PooledDevice {
    /// Lets `work` use the device, and turns a panic into an error. Unless the device is a pool that
    /// is open, the calling thread must be one of hetrun's own.
    pub fn with<T>(
        &self,
        options: &RunOptions,
        work: impl FnOnce(&mut dyn Device) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut held = self.device.lock().unwrap_or_else(PoisonError::into_inner);
        let attempt = || match &mut *held {
            Some(device) => work(&mut **device),
            closed => work(
                &mut **closed.insert(
                    serve::open(&self.spec, options.for_sums())
                        .inspect_err(|_| self.worker.end_worker())?,
                ),
            ),
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(attempt));
        outcome.unwrap_or_else(|payload| {
            Err(Error::failure(format!("panicked: {}", describe_payload(&*payload))))
        })
    }

    /// Gives the caller back the memory that a large sum has taken.
    pub fn free_sums(&self) {
        let mut held = self.device.lock().unwrap_or_else(PoisonError::into_inner);
        held.iter_mut().for_each(|device| device.free_host_sums());
    }

    /// Closes a GPU's context for threads. Its next use makes a new one.
    pub fn reset(&self) {
        if self.spec.gpu.is_some() {
            self.device.lock().unwrap_or_else(PoisonError::into_inner).take();
        }
    }
}

/// The threads that this process has been given, if it is a task of `map` or a worker of `exec`.
fn task_limit() -> Option<ThreadLimit> {
    env::var_os("HETRUN_DEVICE")?;
    let threads = env::var("OMP_NUM_THREADS").ok()?.parse().ok().filter(|threads| *threads > 0)?;
    Some(ThreadLimit { threads, source: LimitSource::Task })
}

/// This rank's view of its node, of whose ranks `ranks_here` are in the communicator.
fn look(
    search: Option<Search>,
    ranks_here: usize,
    grants: &Grants,
    request: &DeviceRequest,
) -> Result<Survey, Error> {
    let topology = Topology::load()?;
    // The search runs in this process, whose variables are the caller's.
    let inventory =
        search.map_or_else(Inventory::default, |search| Inventory::discover(search.scope));
    let job_cpus = survey::job_cpus(&topology);
    let Some(all_here) = launcher::local_size().filter(|all| *all > ranks_here) else {
        let mut survey = Survey::new(job_cpus, inventory)?;
        survey.allowance.limits.extend(task_limit());
        return Ok(survey);
    };
    // The node's other ranks have work of their own, so these keep to their binding and their part.
    let mut survey = Survey::new(topology.cpus_of(std::process::id()), inventory)?;
    let allowance = &mut survey.allowance;
    grants.cap_threads(&proc::host(), allowance);
    allowance.yield_to(request);
    let caps = allowance.limits.iter().filter(|limit| limit.source != LimitSource::Request);
    let allowed = caps.map(|limit| limit.threads).fold(job_cpus.len(), usize::min);
    let threads = (allowed * ranks_here / all_here).max(ranks_here);
    allowance.limits = vec![ThreadLimit { threads, source: LimitSource::Communicator }];
    Ok(survey)
}

impl DevicePool {
    pub fn open(comm: &mut Comm, options: &RunOptions) -> Result<Self, Error> {
        let _handlers = Handlers::keep();
        let own = Hello { arguments: Vec::new(), ..Hello::own() };
        let hellos = comm.exchange(&own)?;
        launcher::settle_binding(hellos.iter().any(|hello| hello.sees_no_cpu_list));
        let ranks_here = hellos.iter().filter(|hello| hello.host == own.host).count();
        let all_views: Vec<View> = hellos.iter().map(View::own).collect();
        let search =
            views::searches(&all_views, options.devices.scope(), true).swap_remove(comm.rank());
        let ranks = comm.size();
        let ask = || isolation::apart(&[], || Grants::for_library(ranks)).unwrap_or_default();
        let grants = comm.announce(comm.is_master().then(ask))?;
        let survey = isolation::apart(&[], || look(search, ranks_here, &grants, &options.devices));
        let survey = comm.agree(survey.map_err(cannot("start a thread")).flatten())?;
        let mut hosts = placement::join_surveys(&hellos, all_views, comm.exchange(&survey)?);
        hosts.iter_mut().for_each(|host| grants.confine(&mut host.node));
        hosts.iter_mut().for_each(|host| host.prepare_for_library(&hellos));
        let mut all = Cluster::place(hosts, &options.devices)?;
        all.memory_limit_bytes = options.memory_limit.stated_bytes();
        if options.is_dynamic() {
            all.let_gpus_join_when_ready();
        }
        let (mut cpus, mut one_kind) = (all.clone(), all.clone());
        cpus.devices.retain(|device| device.spec.gpu.is_none());
        one_kind.keep_one_kind();

        let here = all.devices.iter().filter(|device| device.rank == comm.rank());
        let pooled = |device: &Placed| {
            let worker =
                WorkerSlot::new(options, device.index).map_err(cannot("create shared memory"))?;
            Ok(PooledDevice {
                index: device.index,
                spec: device.spec.clone(),
                device: None.into(),
                worker,
            })
        };
        let own: Vec<PooledDevice> = comm.agree(here.map(pooled).collect())?;
        let start = |pool: &PooledDevice| {
            let started = isolation::apart(&pool.spec.cpus, || pool.with(options, |_| Ok(())));
            started.map_err(cannot("start a thread"))?
        };
        let started = own.iter().filter(|device| device.spec.gpu.is_none()).try_for_each(start);
        comm.agree(started)?;
        Ok(Self { all: all.into(), cpus: cpus.into(), one_kind: one_kind.into(), own })
    }

    /// The devices that can take part in a sum. One that `needs_one_kind` gives other bits on each.
    pub fn for_sum(&self, has_gpu_code: bool, needs_one_kind: bool) -> Result<Rc<Cluster>, Error> {
        match has_gpu_code {
            false if self.cpus.devices.is_empty() => Err(Error::input(
                "the sum has no GPU source, and the option devices names only GPUs",
            )),
            false => Ok(Rc::clone(&self.cpus)),
            true if needs_one_kind => Ok(Rc::clone(&self.one_kind)),
            true => Ok(Rc::clone(&self.all)),
        }
    }

    /// This rank's device that is number `id` in `cluster`, if it is this rank's.
    pub fn find(&self, cluster: &Cluster, id: usize) -> Option<&PooledDevice> {
        self.own.iter().find(|own| own.index == cluster.devices[id].index)
    }
}

impl Drop for DevicePool {
    fn drop(&mut self) {
        let own = std::mem::take(&mut self.own);
        // Without a thread, they are dropped on this one.
        let _ = isolation::apart(&[], || drop(own));
    }
}
