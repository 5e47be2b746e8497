//! The master's steps before the devices compute.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use hetrun_core::{Error, Layout, Partition};
use serde_json::json;

use super::ending::{Deadline, stop_before_work};
use super::{bus_errors, memory};
use crate::checkpoint::generation::{Checkpoint, JobWork};
use crate::checkpoint::identity::Identity;
use crate::cluster::batch::walltime::Walltime;
use crate::cluster::hello::Hello;
use crate::cluster::placement::Cluster;
use crate::job::app::{AnyApp, PreparedApp};
use crate::job::description::Job;
use crate::job::input::InputInfo;
use crate::job::options::RunOptions;
use crate::job::output_file::OutputFile;
use crate::job::store::Store;
use crate::job::watch::Watchlist;
use crate::os::format;
use crate::os::halt::Halt;
use crate::protocol::{Assignment, Comm, Down};
use crate::rank::devices::LocalDevices;
use crate::rank::gpu_start::GpuStart;
use crate::rank::steps;
use crate::rank::workers::GuestWorkers;
use crate::records::console::Console;
use crate::records::events::EventLog;
use crate::worker::footprint::Footprints;

/// Has the app read its input, while this thread does `meanwhile`. That gets a flag which is set
/// when the input has been read, and the thread is then unparked.
pub fn prepare<'a>(
    comm: &mut Comm,
    app: &'a dyn AnyApp,
    options: &RunOptions,
    meanwhile: impl FnOnce(&mut Comm, &AtomicBool) -> Result<(), Halt>,
) -> Result<(Job, Box<dyn PreparedApp + 'a>), Halt> {
    bus_errors::explain_bus_errors();
    let prepare = || {
        let named = Watchlist::of_arguments();
        let (job, prepared) = app.prepare(options)?;
        if job.is_whole && options.partition().is_some_and(|wanted| wanted != Partition::Input) {
            return Err(Error::input(
                "--partition has no effect on this job, which divides only its items; leave it out",
            ));
        }
        job.input.check_opening(named).map(|()| (job, prepared))
    };
    let (is_read, waiting) = (AtomicBool::new(false), std::thread::current());
    let read = || {
        let outcome = prepare();
        is_read.store(true, Ordering::SeqCst);
        waiting.unpark();
        outcome
    };
    Ok(comm.keep_alive_or_exit(read, |comm| meanwhile(comm, &is_read))??)
}

/// Has a command with no app `read` its input. A signal or the walltime ends the job meanwhile.
pub fn read_input<T: Send>(
    comm: &mut Comm,
    options: &RunOptions,
    started: Instant,
    read: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Halt> {
    if options.checkpoint.is_some() {
        comm.keep_alive_during(|| Walltime::prepare(options), |_| Ok(()))?;
        let deadline = Deadline::new(options, started, 0.0);
        comm.interrupt_when(Some(Box::new(move |comm| stop_before_work(comm, &deadline))));
    }
    let input = comm.keep_alive_or_exit(read, |_| Ok(()));
    comm.interrupt_when(None);
    Ok(input??)
}

/// Where a job runs, how it is divided, and how its input reaches the ranks.
pub(crate) struct JobPlan<'a, 'b> {
    pub(super) cluster: &'a Cluster,
    pub(super) layout: Layout,
    pub(super) offer: InputInfo,
    /// What the master's own rank has done towards starting its GPUs.
    pub(super) gpus: GpuStart,
    /// In a library call.
    pub(super) guest: Option<GuestWorkers<'b>>,
}

/// Gives each rank its devices and the input, which `job` then no longer holds.
pub(crate) fn assign<'a>(
    comm: &mut Comm,
    hellos: &[Hello],
    job: &mut Job,
    JobPlan { cluster, layout, offer, gpus, guest }: JobPlan<'_, 'a>,
    store: Option<&Store>,
    options: &'a RunOptions,
) -> Result<(LocalDevices<'a>, Footprints), Halt> {
    let foreseen = cluster.foreseen();
    let awaiting = cluster.hosts.iter().filter(|host| host.awaits_gpus);
    let awaiting: HashSet<usize> = awaiting.flat_map(|host| host.ranks.clone()).collect();
    for (rank, devices) in cluster.by_rank(comm.size()).into_iter().enumerate() {
        let neighbours = memory::neighbours(&foreseen, hellos, rank, &layout);
        let assignment = Assignment {
            layout,
            input: offer.clone(),
            store: store.map(Store::offer),
            devices,
            awaits_gpus: awaiting.contains(&rank),
            neighbours,
        };
        comm.send_down(rank, Down::Assign(Box::new(assignment)));
    }
    let input = std::mem::take(&mut job.input);
    let input_bytes = input.memory_bytes();
    let local = steps::start_devices(comm, options, gpus, Some(input), store, guest)?;
    Ok((local, Footprints::begin(input_bytes)))
}

/// The job's store with its first values, if it has one.
pub fn make_store(
    comm: &mut Comm,
    job: &Job,
    app: &mut dyn PreparedApp,
) -> Result<Option<Arc<Store>>, Halt> {
    let Some(size) = job.store else { return Ok(None) };
    let store = Store::new(size, job.shape.is_on_disk)?;
    let fill = move || app.fill_store(&store).map(|()| Some(Arc::new(store)));
    Ok(comm.keep_alive_or_exit(fill, |_| Ok(()))??)
}

/// Refuses a report, a trace or an event log that cannot be written, or that would harm another
/// file. Returns the first two.
pub fn check_paths(
    options: &RunOptions,
    others: &[PathBuf],
) -> Result<[Option<OutputFile>; 2], Error> {
    let mut others = others.to_vec();
    let mut check = |flag: &str, path: &PathBuf| {
        let file = OutputFile::new(path)?;
        if others.iter().any(|other| file.collides_with(other)) {
            return Err(Error::input(format!(
                "{flag} names {}, which the job uses already",
                path.display()
            )));
        }
        others.push(path.clone());
        Ok(file)
    };
    options.events.as_ref().map(|path| check("--events", path)).transpose()?;
    let report = options.report.as_ref().map(|path| check("--report", path)).transpose()?;
    Ok([report, options.trace.as_ref().map(|path| check("--trace", path)).transpose()?])
}

/// Takes the checkpoint folder, if the job has one.
pub fn claim(
    comm: &mut Comm,
    job: &Identity,
    work: Option<JobWork<'_>>,
    options: &RunOptions,
) -> Result<Option<Checkpoint>, Halt> {
    let Some(root) = &options.checkpoint else {
        return Ok(None);
    };
    let claim = || {
        // The batch system is asked here, where a slow answer holds up no heartbeat.
        Walltime::prepare(options);
        Checkpoint::claim(root, job, work, options)
    };
    comm.keep_alive_or_exit(claim, |_| Ok(()))?.map(Some)
}

pub fn open_log(options: &RunOptions, hellos: &[Hello]) -> Result<EventLog, Error> {
    let mut log = EventLog::open(options.events.as_deref())?;
    for (rank, hello) in hellos.iter().enumerate() {
        log.record_for(rank, &hello.host, "rank_started", json!({"pid": hello.pid}));
    }
    Ok(log)
}

pub(crate) fn introduce(job: &Job, cluster: &Cluster, console: &mut Console) {
    job.notes.iter().for_each(|note| console.note(note));
    job.warnings.iter().chain(&cluster.warnings).for_each(|warning| console.warn(warning));
    console.note(&describe_devices(cluster));
}

pub(super) fn describe_devices(cluster: &Cluster) -> String {
    let specs = || cluster.devices.iter().map(|device| &device.spec);
    let threads = specs().filter(|spec| spec.gpu.is_none()).map(|spec| spec.threads).sum();
    let on_api = |kind, noun| (specs().filter(|spec| spec.kind() == kind).count(), noun);
    let parts = [(threads, "CPU thread"), on_api("cuda", "GPU"), on_api("opencl", "OpenCL device")];
    let parts = parts.iter().filter(|part| part.0 > 0).map(|part| format::count(part.0, part.1));
    let nodes = format::count(cluster.hosts.len(), "node");
    format!("running on {nodes}: {}", parts.collect::<Vec<_>>().join(", "))
}
