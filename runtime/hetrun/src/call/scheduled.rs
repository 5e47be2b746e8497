//! A sum under a master, as an app's job is: with chunks on demand, restarts and checkpoints.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::Scope;
use std::time::Duration;

use hetrun_core::{Error, ErrorKind, cannot};
use hetrun_device::Workload;
use hetrun_engine::checkpoint::generation::JobWork;
use hetrun_engine::checkpoint::{self, probe};
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::coordinator::Setup;
use hetrun_engine::master::ending::Deadline;
use hetrun_engine::master::guest::Launch;
use hetrun_engine::master::library::{self, LibrarySum, SumOutcome};
use hetrun_engine::master::plan;
use hetrun_engine::os::halt::into_error;
use hetrun_engine::os::isolation;
use hetrun_engine::os::shared_memory::{SharedStatus, memory_file};
use hetrun_engine::rank::devices::LocalDevices;
use hetrun_engine::rank::pool::PooledDevice;
use hetrun_engine::rank::reduce::StoredResult;
use hetrun_engine::rank::steps;
use hetrun_engine::rank::workers::Workers;
use hetrun_engine::records::console::Console;
use hetrun_engine::worker::handle::Handle;
use hetrun_engine::worker::part::Timed;
use hetrun_engine::worker::serve;
use hetrun_engine::worker::thread::Thread;
use serde::{Deserialize, Serialize};

use super::context::{Call, CallContext, Computation, Deliver, Speed};
use super::folder::SumFolder;
use super::launched::Launched;
use super::result::share_result;

/// What the master tells all ranks afterwards.
#[derive(Serialize, Deserialize)]
struct Summary {
    /// Each device's items a second.
    rates: Result<Vec<f64>, Error>,
    warnings: Vec<String>,
}

/// Gives `deliver` the result, on rank 0 and on the other ranks if they need it.
pub(crate) fn run(
    context: &mut CallContext,
    launched: Option<&Launched>,
    call: &Call<'_>,
    speed: &mut Speed,
    deliver: Deliver<'_>,
) -> Result<(), Error> {
    let CallContext { comm, options, pool, log, opened, .. } = context;
    let (options, pool, cluster) = (&*options, &*pool, call.cluster);
    let root = options.checkpoint.as_deref().filter(|_| comm.is_master());
    let folder = comm.agree(root.map(|root| SumFolder::find(root, call, options)).transpose())?;
    // A checkpoint that has begun along one axis goes on along it.
    let announce = |_| comm.announce(folder.as_ref().map(|folder| folder.axis));
    let axis = options.checkpoint.as_ref().map(announce).transpose()?.flatten();
    let layout = plan::layout(call.job, options, cluster, axis)?;
    let first_round = Arc::new(call.job.first_round.clone());
    let work = JobWork { layout, first_round: &first_round, rounds: 1, store: None };
    let checkpoint = comm.agree(folder.as_ref().map(|it| it.claim(work, options)).transpose())?;

    let mut result = None;
    let summary = std::thread::scope(|scope| {
        let start;
        let workers = match call.computation {
            Computation::Source { kernel, worker, .. } => {
                Workers::Lasting { pool, cluster, program: worker, kernel }
            }
            Computation::Callback { kernel, .. } => {
                start = move |id, status| {
                    let device =
                        pool.find(cluster, id).expect("a rank starts only its own devices");
                    start_thread(scope, device, kernel, status, options)
                };
                Workers::Threads(&start)
            }
        };
        let own = cluster.by_rank(comm.size()).swap_remove(comm.rank());
        // Nothing that can fail on one rank alone comes after this.
        let ready = LocalDevices::new(layout, own, workers, options).and_then(|mut local| {
            let state = memory_file("hetrun-state", 0).map_err(cannot("create shared memory"))?;
            local.begin_round(first_round.header.clone(), state).map(|()| local)
        });
        let local = &mut comm.agree(ready)?;
        launched.iter().for_each(|launched| launched.begin_heartbeats(comm, cluster));
        if !comm.is_master() {
            let obeyed = steps::obey(comm, local);
            launched.iter().for_each(|launched| launched.end_heartbeats(comm));
            return obeyed.map(|()| None).map_err(into_error);
        }
        let pairs = layout.shape.items as f64 * layout.shape.outputs as f64;
        let console = &mut Console::for_library(options, pairs);
        let deadline = &Deadline::new(options, *opened, plan::saving_s(&layout, cluster));
        // The probe is to be on disk before the first save.
        let walltime_s = deadline.left_s().max(0.0);
        let delay =
            Duration::from_secs_f64(options.checkpoint_interval_s().min(walltime_s / 2.0) / 2.0);
        let (done, is_done) = mpsc::channel();
        let to_probe =
            folder.as_ref().filter(|folder| folder.needs_probe).zip(call.probe_subject());
        let probing = to_probe.map(|(folder, subject)| {
            let record = move || probe::record(subject, &folder.path, delay, walltime_s, &is_done);
            isolation::spawn_as_kernel(scope, record)
        });
        let setup =
            Setup { comm, local, cluster, schedule: call.schedule.clone(), options, log, console };
        // The result is kept before the sum's checkpoint goes.
        let keep = |sums: &[f64]| launched.iter().for_each(|launched| launched.keep(call, sums));
        let (name, rates, check) = (call.settings.name, &speed.rates, &|sums: &_| {
            call.check_bound(sums).map(|()| keep(sums))
        });
        let sum = LibrarySum { name, job: call.job, work, rates, checkpoint, deadline, check };
        let finished = library::run(setup, sum);
        launched.iter().for_each(|launched| launched.end_heartbeats(comm));
        let rates = finished.and_then(|finished| match finished {
            SumOutcome::Stopped(stop) => Err(stop.to_error()),
            SumOutcome::Done(sum, rates) => {
                result = Some(sum);
                let _ = done.send(());
                Ok(rates)
            }
        });
        drop(done);
        if let Some(Err(cause)) = probing.map(|thread| isolation::join(thread?)) {
            console
                .warn(&format!("the checkpoint has no probe, so it cannot be continued: {cause}"));
        }
        Ok(Some(Summary { rates, warnings: console.take_warnings() }))
    })?;
    let summary = context.comm.announce(summary)?;
    context.warn(summary.warnings);
    speed.rates = summary.rates?;
    folder.inspect(|folder| checkpoint::remove(&folder.path));
    share_result(&mut context.comm, call, result.as_ref().map(StoredResult::values), deliver)
}

fn start_thread<'scope>(
    scope: &'scope Scope<'scope, '_>,
    device: &'scope PooledDevice,
    mut kernel: Timed<'scope>,
    status: SharedStatus,
    options: &'scope RunOptions,
) -> io::Result<Box<dyn Handle>> {
    let thread = Thread::spawn(scope, move |channel| {
        isolation::settle_thread(&device.spec.cpus);
        let Err(error) = device.with(options, |device| {
            serve::serve(channel, Workload::Sum(&mut kernel, device), &status.progress)
        });
        // Every worker ends with an error: that of its socket, if it was dismissed.
        if error.kind() != ErrorKind::Unsupported && !status.progress.is_cancelled.load(Relaxed) {
            device.reset();
        }
        error
    })?;
    Ok(Box::new(thread))
}
