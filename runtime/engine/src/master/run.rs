//! Rank 0: reads the input, plans the job, leads it and writes the result.

use std::sync::Arc;

use hetrun_core::Error;

use super::closing::{Closing, Records};
use super::coordinator::{Coordinator, Setup};
use super::ending::{self, Deadline};
use super::setup::{JobPlan, assign, check_paths, claim, introduce, make_store, open_log, prepare};
use super::start::{Start, Started};
use super::{plan, rounds};
use crate::checkpoint;
use crate::checkpoint::generation::JobWork;
use crate::checkpoint::identity::{Axis, Identity};
use crate::cluster::batch::walltime::Walltime;
use crate::job::app::AnyApp;
use crate::job::options::RunOptions;
use crate::os::halt::Halt;
use crate::protocol::Comm;
use crate::rank::session::Rank;
use crate::records::console::Console;
use crate::records::history::folder::HistoryFolder;
use crate::records::history::profile::Subject;
use crate::records::history::session::History;
use crate::records::idle;
use crate::records::report::Report;
use crate::records::trace::timeline::Timeline;
use crate::worker::logs::Logs;

/// Leads a job from its input to its result.
pub(crate) fn run(rank: &mut Rank, app: &dyn AnyApp, options: &RunOptions) -> Result<(), Halt> {
    let Rank { comm, hellos, started, .. } = rank;
    options.check()?;
    if options.checkpoint.is_some() {
        comm.keep_alive_during(|| Walltime::prepare(options), |_| Ok(()))?;
        let deadline = Deadline::new(options, *started, 0.0);
        comm.interrupt_when(Some(Box::new(move |comm| ending::stop_before_work(comm, &deadline))));
    }
    let mut start = Start::new(hellos, options);
    let (mut job, mut prepared) =
        prepare(comm, app, options, |comm, is_read| start.run_until(comm, is_read))?;
    job.objection.take().map_or(Ok(()), Err)?;
    let [report_file, trace_file] = check_paths(options, &job.files)?;
    let Started { mut cluster, gpus, surveys } = start.finish(comm, &job)?;
    if job.needs_one_kind && options.is_reproducible() {
        job = job.parameter("the kind of device", cluster.keep_one_kind());
    }
    checkpoint::match_saved_size(&mut job, options.checkpoint.as_deref());
    job.shape.is_on_disk = plan::needs_disk(&job, options, &cluster);
    let schedule = plan::schedule(options, &cluster)?;
    if options.is_dynamic() {
        cluster.let_gpus_join_when_ready();
    }
    let examine = || {
        let identity = Identity::new(
            app.name(),
            &job,
            options.is_reproducible(),
            options.checkpoint.is_some(),
        );
        let identity = job.input.check().and(identity)?;
        let axis = options.checkpoint.as_ref().map(|root| checkpoint::examine(root, &identity));
        let axis = axis.transpose()?.flatten();
        let saved = options.checkpoint.as_ref().and_then(|root| checkpoint::peek(root, &identity));
        saved.map(|saved| app.check_saved_round(&saved)).transpose()?;
        Ok::<_, Error>((axis, identity, job.input.offer()?))
    };
    let (axis, identity, offer) = comm.keep_alive_or_exit(examine, |_| Ok(()))??;
    let layout = plan::layout(&job, options, &cluster.foreseen(), axis)?;
    if options.partition().is_some_and(|wanted| Axis::from(wanted) != layout.partition.into()) {
        cluster
            .warnings
            .push("--partition is passed over: the checkpoint is cut another way".into());
    }

    let subject = Subject::new(app.name(), &job, &layout, options);
    let mut history = HistoryFolder::of(options).map(|folder| History::open(folder, &subject));

    // Nothing is written before this point, so bad input leaves no trace.
    Logs::check(options)?;
    let store = make_store(comm, &job, &mut *prepared)?;
    let first_round = Arc::new(job.first_round.clone());
    let work =
        JobWork { layout, first_round: &first_round, rounds: job.rounds, store: store.as_ref() };
    let take_folder = |comm: &mut Comm| claim(comm, &identity, Some(work), options);
    let mut checkpoint = if options.takes_over() { None } else { take_folder(comm)? };
    // From here on, a stop goes through the checkpoint.
    comm.interrupt_when(None);
    let mut log = open_log(options, hellos)?;
    let pairs = layout.shape.items as f64 * layout.shape.outputs as f64;
    let mut console = Console::new(options, pairs * f64::from(job.rounds));
    introduce(&job, &cluster, &mut console);
    idle::notes(&cluster, options).iter().for_each(|note| console.note(note));
    let report =
        Report::new(app.name(), &identity.input_fingerprint, &layout, &schedule, &hellos[0]);

    let (mut local, footprints) = assign(
        comm,
        hellos,
        &mut job,
        JobPlan { cluster: &cluster, layout, offer, gpus, guest: None },
        store.as_deref(),
        options,
    )?;
    let setup = Setup {
        comm,
        local: &mut local,
        cluster: &cluster,
        schedule,
        options,
        log: &mut log,
        console: &mut console,
    };
    let mut coordinator = Coordinator::new(setup, work);
    coordinator.footprints = footprints;
    surveys.into_iter().for_each(|surveys| coordinator.await_gpus(surveys));
    coordinator.failures.target_rows = Arc::clone(&job.target_rows);
    coordinator.timeline =
        Timeline::begin(coordinator.comm, options, cluster.devices.len(), *started)?;
    coordinator.entrust_lone_gpu();
    coordinator.announce_round()?;
    history.iter_mut().for_each(|history| coordinator.warm_up(history, &subject));
    if options.takes_over() {
        coordinator.await_workers()?;
        checkpoint = take_folder(coordinator.comm)?;
    }
    checkpoint.map(|checkpoint| coordinator.adopt(checkpoint)).transpose()?;
    let deadline = Deadline::new(options, *started, coordinator.saving_s);
    let records = Some(Records { report, report_file, trace_file, subject, history });
    let mut closing =
        Closing { options, hellos, started: *started, records, guest: None, cancelled_by: None };
    let end = rounds::run(
        &mut coordinator,
        &mut closing,
        &job,
        prepared,
        store.as_deref(),
        &deadline,
        None,
    );
    closing.close(&mut coordinator, &deadline, end)
}
