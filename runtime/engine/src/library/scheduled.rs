//! A sum under a master, as an app's job is: with chunks on demand, retries and checkpoints.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use hetrun_core::{Error, ErrorKind, cannot, cut};
use hetrun_device::Workload;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::folder::Folder;
use super::{Call, Deliver, Pace, Runtime, check_bound, isolation, probe};
use crate::checkpoint;
use crate::checkpoint::generation::{Checkpoint, JobWork};
use crate::job::options::RunOptions;
use crate::master::coordinator::{Coordinator, Setup};
use crate::master::ending::{Deadline, status_of};
use crate::master::plan;
use crate::master::profile::Moments;
use crate::os::halt::into_error;
use crate::os::shared_memory::{SharedStatus, memory_file};
use crate::protocol::{Comm, Down};
use crate::rank::devices::LocalDevices;
use crate::rank::reduce::Sum;
use crate::rank::steps;
use crate::rank::workers::Workers;
use crate::records::console::Console;
use crate::records::events::EventLog;
use crate::records::history::profile::{Profile, Subject};
use crate::records::history::session::History;
use crate::worker::handle::Handle;
use crate::worker::serve;
use crate::worker::thread::{Shared, Thread};

/// The values in one broadcast of the result.
const SEGMENT_VALUES: usize = 1 << 19;

/// What the master tells all ranks afterwards.
#[derive(Serialize, Deserialize)]
struct Verdict {
    /// Each device's items a second.
    rates: Result<Vec<f64>, Error>,
    warnings: Vec<String>,
}

/// Gives `deliver` the result, on rank 0 and on the other ranks if they need it.
pub(super) fn run(
    runtime: &mut Runtime,
    call: &Call<'_>,
    pace: &mut Pace,
    deliver: Deliver<'_>,
) -> Result<(), Error> {
    let Runtime { comm, options, devices, log, opened, warnings, .. } = runtime;
    let (options, kernel) = (&*options, call.kernel);
    let root = options.checkpoint.as_deref().filter(|_| comm.is_master());
    let folder = comm.agree(root.map(|root| Folder::find(root, call, options)).transpose())?;
    // A checkpoint that has begun along one axis goes on along it.
    let announce = |_| comm.announce(folder.as_ref().map(|folder| folder.axis));
    let axis = options.checkpoint.as_ref().map(announce).transpose()?.flatten();
    let layout = plan::layout(&call.job, options, call.cluster, axis)?;
    let first_round = Arc::new(call.job.first_round.clone());
    let work = JobWork { layout, first_round: &first_round, rounds: 1, store: None };
    let checkpoint = comm.agree(folder.as_ref().map(|it| it.claim(work, options)).transpose())?;

    let mut result = None;
    let verdict = std::thread::scope(|scope| {
        let start = |id, status: SharedStatus| {
            let own = devices.find(call.cluster, id).expect("a rank starts only its own devices");
            let thread = Thread::spawn(scope, move |channel| {
                isolation::settle_thread(&own.spec.cpus);
                let Err(error) = own.with(options, |device| {
                    serve::serve(
                        channel,
                        Workload::Sum(&mut Shared(kernel), device),
                        &status.progress,
                    )
                });
                // Every worker ends with an error: that of its socket, if it was dismissed.
                if error.kind() != ErrorKind::Unsupported
                    && !status.progress.is_cancelled.load(Relaxed)
                {
                    own.reset();
                }
                error
            });
            thread.map(|thread| Box::new(thread) as Box<dyn Handle>)
        };
        let own = call.cluster.by_rank(comm.size()).swap_remove(comm.rank());
        // Nothing that can fail on one rank alone comes after this.
        let ready = LocalDevices::new(layout, own, Workers::Threads(&start), options).and_then(
            |mut local| {
                let state =
                    memory_file("hetrun-state", 0).map_err(cannot("create shared memory"))?;
                local.begin_round(first_round.header.clone(), state).map(|()| local)
            },
        );
        let mut local = comm.agree(ready)?;
        if !comm.is_master() {
            return steps::obey(comm, &mut local).map(|()| None).map_err(into_error);
        }
        let mut console =
            Console::for_library(options, layout.shape.items as f64 * layout.shape.outputs as f64);
        let deadline = Deadline::new(options, *opened, plan::saving_s(&layout, call.cluster));
        // The probe is to be on disk before the first save.
        let walltime_s = deadline.left_s().max(0.0);
        let delay =
            Duration::from_secs_f64(options.checkpoint_interval_s().min(walltime_s / 2.0) / 2.0);
        let ((done, is_done), subject) =
            (mpsc::channel(), crate::library::probe::Subject::of(call));
        let probing = folder.as_ref().filter(|folder| folder.needs_probe).map(|folder| {
            let record =
                move || probe::record(subject, &folder.path, (delay, walltime_s), &is_done);
            isolation::spawn_as_kernel(scope, record)
        });
        let rates = coordinator(
            (comm, &mut local),
            (call, work, pace),
            options,
            (log, &mut console),
            (checkpoint, &deadline),
        );
        (1..comm.size()).for_each(|rank| comm.send_down(rank, Down::Leave));
        let rates = rates.map(|(rates, sum)| {
            result = sum;
            let _ = done.send(());
            rates
        });
        drop(done);
        if let Some(Err(cause)) = probing.map(|thread| isolation::join(thread?)) {
            console
                .warn(&format!("the checkpoint has no probe, so it cannot be continued: {cause}"));
        }
        Ok(Some(Verdict { rates, warnings: console.take_warnings() }))
    })?;
    let verdict = comm.announce(verdict)?;
    for warning in verdict.warnings {
        if !warnings.contains(&warning) && warnings.len() < 100 {
            warnings.push(warning);
        }
    }
    pace.rates = verdict.rates?;
    folder.inspect(|folder| checkpoint::remove(&folder.path));
    let stored = result.as_ref().map(Sum::values);
    if !call.is_for_all || comm.size() == 1 {
        stored.inspect(|stored| deliver(0, stored));
        return Ok(());
    }
    let mut segment = Vec::new();
    for part in cut(0..layout.shape.values(), SEGMENT_VALUES) {
        segment.resize(part.len() * size_of::<f64>(), 0);
        stored.inspect(|all| segment.copy_from_slice(bytemuck::cast_slice(&all[part.clone()])));
        comm.broadcast(&mut segment).map_err(into_error)?;
        deliver(part.start, &bytemuck::pod_collect_to_vec(&segment));
    }
    Ok(())
}

/// The master's part. Returns the devices' rates and the result.
fn coordinator(
    (comm, local): (&mut Comm, &mut LocalDevices<'_>),
    (call, work, pace): (&Call<'_>, JobWork<'_>, &Pace),
    options: &RunOptions,
    view: (&mut EventLog, &mut Console),
    (checkpoint, deadline): (Option<Checkpoint>, &Deadline),
) -> Result<(Vec<f64>, Option<Sum>), Error> {
    let (items, units) = (work.layout.shape.items as f64, work.layout.units() as f64);
    let setup = Setup {
        comm,
        local,
        cluster: call.cluster,
        schedule: call.schedule.clone(),
        options,
        log: view.0,
        console: view.1,
    };
    let mut coordinator = Coordinator::new(setup, work);
    for (device, rate) in pace.rates.iter().enumerate().filter(|known| *known.1 > 0.0) {
        coordinator.master.assume_rate(device, rate * units / items);
    }
    // Only the first of many like calls is worth a file, and only if the caller has asked.
    let folder = options
        .history
        .clone()
        .filter(|_| pace.rates.is_empty())
        .map(crate::records::history::folder::Folder::at);
    let mut history = folder.map(|folder| {
        let subject = Subject::new(call.settings.name, &call.job, &work.layout, options);
        (History::open(folder, &subject), subject, Instant::now())
    });
    history.iter_mut().for_each(|(history, subject, _)| coordinator.warm_up(history, subject));
    checkpoint.map(|checkpoint| coordinator.adopt(checkpoint)).transpose().map_err(into_error)?;
    let outcome = coordinator.run_round(deadline);
    coordinator.dismiss(&outcome).map_err(into_error)?;
    let mut result = None;
    let outcome = match outcome {
        Ok(None) => coordinator
            .collect(false)
            .map_err(into_error)
            .and_then(|sum| check_bound(&work.layout, result.insert(sum).values()).map(|()| None)),
        other => other,
    };
    let status = status_of(&outcome);
    if let Some((history, subject, started)) = history {
        let profile =
            Profile::measure(subject, &coordinator, Moments { started, reduced: None }, &outcome);
        history
            .record(profile)
            .unwrap_or_else(|warning| coordinator.console.warn(&warning.to_string()));
    }
    let shares: Vec<f64> = coordinator.records.iter().map(|record| record.totals.share).collect();
    coordinator.log.record(
        "sum_finished",
        json!({"name": call.settings.name, "state": status.state, "shares": shares}),
    );
    coordinator.checkpoint.take().map(|checkpoint| checkpoint.close(status));
    if let Some(stop) = outcome? {
        return Err(super::stopped(stop.cause()));
    }
    // A device that had no turn is taken to be like the others, until a short sum measures it.
    let measured: Vec<_> = shares
        .iter()
        .enumerate()
        .map(|(id, share)| (*share > 0.0).then(|| share * items / coordinator.busy_s(id).max(1e-9)))
        .collect();
    let mean =
        measured.iter().flatten().sum::<f64>() / measured.iter().flatten().count().max(1) as f64;
    let rate = |(id, rate): (usize, Option<f64>)| {
        if coordinator.is_retired(id) { 0.0 } else { rate.unwrap_or(mean) }
    };
    Ok((measured.into_iter().enumerate().map(rate).collect(), result))
}
