//! An app's job as a library call: on the caller's communicator, and on the devices of its runtime.
//!
//! The rounds, the workers and the records are those of a command. But the process is the caller's,
//! so nothing here prints or exits, and every way out leaves the ranks ready for the next call:
//!
//! ```text
//! master   prepares | Assign | rounds | Leave, after any failure too | waits | tells the outcome
//! rank     waits    | input  | obeys  | Left                                 | hears it
//! ```

use std::fs::File;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use hetrun_core::{Error, ErrorKind, cannot};
use memmap2::Mmap;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::closing::{Closing, Records};
use super::coordinator::{Coordinator, Setup};
use super::ending::{Deadline, End, Stop};
use super::setup::{JobPlan, assign, check_paths};
use super::{plan, rounds};
use crate::checkpoint;
use crate::checkpoint::generation::{Checkpoint, JobWork};
use crate::checkpoint::identity::Identity;
use crate::cluster::hello::Hello;
use crate::cluster::placement::Cluster;
use crate::comm::backoff::SLEEP_MAX;
use crate::job::app::PreparedApp;
use crate::job::description::Job;
use crate::job::options::RunOptions;
use crate::job::round::{Round, RoundResult};
use crate::job::store::Store;
use crate::os::cancel::{self, CancelToken};
use crate::os::halt::{Halt, into_error};
use crate::os::isolation;
use crate::protocol::{Comm, Down, Up};
use crate::rank::input::SEGMENT_BYTES;
use crate::rank::steps;
use crate::rank::workers::GuestWorkers;
use crate::records::console::Console;
use crate::records::events::EventLog;
use crate::records::history::folder::HistoryFolder;
use crate::records::history::profile::Subject;
use crate::records::history::session::History;
use crate::records::report::Report;
use crate::records::trace::timeline::Timeline;

/// What a runtime lends to the job.
pub struct Guest<'a> {
    pub comm: &'a mut Comm,
    pub options: &'a RunOptions,
    pub log: &'a mut EventLog,
    /// When the runtime was opened, from which the walltime counts.
    pub opened: Instant,
    pub workers: GuestWorkers<'a>,
    pub launch: Option<&'a dyn Launch>,
}

/// The `hetrun launch` that has started the caller, and may start it again from its beginning.
pub trait Launch {
    /// All ranks call this when the job begins.
    fn begin_heartbeats(&self, comm: &mut Comm, cluster: &Cluster);
    /// All ranks call this after [`Down::Leave`].
    fn end_heartbeats(&self, comm: &mut Comm);
    /// On the master: the result of so many `values` that an earlier run has kept for the job with
    /// this `hash`.
    fn find_result(&self, hash: u128, values: usize) -> Option<Vec<f64>>;
    /// Keeps the result that was not found. The master calls this before the job's checkpoint goes.
    fn keep_result(&self, result: &[f64]);
}

/// An app, as far as the master runs it. The workers are another program.
pub trait GuestApp: Sync {
    /// The name in reports.
    fn name(&self) -> &'static str;

    /// The workers' input, in a [temporary file](crate::os::spool::temporary_file) that nothing
    /// writes to any more.
    fn input(&self) -> &Arc<File>;

    /// How many numbers [`GuestSteps::finish`] gives.
    fn result_values(&self) -> usize;

    /// Checks the bytes of the input. The job has no input and no store of its own.
    fn prepare<'a>(
        &'a self,
        input: &'a [u8],
        options: &RunOptions,
    ) -> Result<(Job, Box<dyn GuestSteps + 'a>), Error>;
}

/// What the app does between its rounds.
pub trait GuestSteps: Send {
    /// As [`App::next_round`](crate::job::app::App::next_round).
    fn next_round(&mut self, result: RoundResult<'_>) -> Result<Option<Round>, Error>;

    /// Follows the last round, whose `sum` this is. Returns the result for the report, and the
    /// numbers that all ranks get.
    fn finish(self: Box<Self>, sum: &[f64]) -> (Value, Vec<f64>);
}

impl Guest<'_> {
    /// Runs the master's `app`. All ranks call this, and get the same outcome and the same warnings.
    pub fn run(
        mut self,
        app: Option<&dyn GuestApp>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<f64>, Error> {
        let hellos = self.comm.exchange(&Hello { arguments: Vec::new(), ..Hello::own() })?;
        self.launch.inspect(|it| it.begin_heartbeats(self.comm, &self.workers.pool.all));
        let mut result = Vec::new();
        let told = match app {
            Some(app) => {
                let outcome = self.lead(app, &hellos, &mut result, warnings).map(|()| result.len());
                self.release_ranks().map_err(into_error)?;
                Some((outcome.map_err(into_error), std::mem::take(warnings)))
            }
            None => {
                steps::follow_guest(self.comm, self.options, self.workers).map_err(into_error)?;
                self.launch.inspect(|it| it.end_heartbeats(self.comm));
                None
            }
        };
        let length;
        (length, *warnings) = self.comm.announce(told)?;
        result.resize(length?, 0.0);
        let mut segment = Vec::new();
        for part in bytemuck::cast_slice_mut::<_, u8>(&mut result).chunks_mut(SEGMENT_BYTES) {
            part.clone_into(&mut segment);
            self.comm.broadcast(&mut segment).map_err(into_error)?;
            part.copy_from_slice(&segment);
        }
        Ok(result)
    }

    /// Packets between two ranks keep their order, so none of this job can reach the next call.
    fn release_ranks(&mut self) -> Result<(), Halt> {
        self.comm.send_to_all(|| Down::Leave);
        while self.comm.take_down().is_some() {}
        self.launch.inspect(|it| it.end_heartbeats(self.comm));
        if !self.comm.lost().is_empty() {
            return Ok(());
        }
        self.comm.send_up(Up::Left);
        self.comm.gather(|packet| matches!(packet, Up::Left).then_some(())).map(drop)
    }

    fn lead(
        &mut self,
        app: &dyn GuestApp,
        hellos: &[Hello],
        result: &mut Vec<f64>,
        warnings: &mut Vec<String>,
    ) -> Result<(), Halt> {
        let Self { comm, options, log, opened, workers, launch } = self;
        let (started, cluster, token) =
            (Instant::now(), &*workers.pool.all, CancelToken::default());
        let schedule = plan::schedule(options, cluster)?;
        let [report_file, trace_file] = check_paths(options, &[])?;
        let threads = start_threads(cluster, &token)?;
        // SAFETY: nothing writes to the file, and no other program can find it.
        let input = unsafe { Mmap::map(&**app.input()) }.map_err(cannot("map the input"))?;
        let (mut job, prepared) = unless_stopped(comm, &threads, &token, || {
            let (job, prepared) = app.prepare(&input, options)?;
            Ok((job.on_temporary_file(app.input(), options.has_checkpoint())?, prepared))
        })?;
        let layout = plan::layout(&job, options, cluster, None)?;
        let identity = Identity::new(app.name(), &job, options.is_reproducible(), false)?;
        let name = identity.folder_name();
        let hash = xxh3_128(name.as_bytes());
        if let Some(kept) = launch.and_then(|it| it.find_result(hash, app.result_values())) {
            *result = kept;
            return Ok(());
        }
        let subject = Subject::new(app.name(), &job, &layout, options);
        let history = options.history.clone().map(HistoryFolder::at);
        let mut history = history.map(|folder| History::open(folder, &subject));
        let report =
            Report::new(app.name(), &identity.input_fingerprint, &layout, &schedule, &hellos[0]);

        let first_round = Arc::new(job.first_round.clone());
        let work = JobWork { layout, first_round: &first_round, rounds: job.rounds, store: None };
        // The caller's other calls save under the same root.
        let folder = options.checkpoint.as_ref().map(|root| root.join(name));
        let claim = |folder: &_| Checkpoint::claim(folder, &identity, Some(work), options);
        let checkpoint = folder.as_deref().map(claim).transpose()?;

        let (offer, guest) = (job.input.offer()?, Some(*workers));
        let plan = JobPlan { cluster, layout, offer, gpus: Default::default(), guest };
        let (mut local, footprints) = assign(comm, hellos, &mut job, plan, None, options)?;
        let pairs = layout.shape.items as f64 * layout.shape.outputs as f64;
        let console = &mut Console::for_library(options, pairs * f64::from(job.rounds));
        job.warnings.iter().for_each(|warning| console.warn(warning));
        let setup = Setup { comm, local: &mut local, cluster, schedule, options, log, console };
        let mut coordinator = Coordinator::new(setup, work);
        coordinator.footprints = footprints;
        coordinator.timeline =
            Timeline::begin(coordinator.comm, options, cluster.devices.len(), started)?;
        coordinator.announce_round()?;
        history.iter_mut().for_each(|history| coordinator.warm_up(history, &subject));
        checkpoint.map(|checkpoint| coordinator.adopt(checkpoint)).transpose()?;

        let deadline = Deadline::new(options, *opened, coordinator.saving_s);
        let records = Some(Records { report, report_file, trace_file, subject, history });
        let mut closing =
            Closing { options, hellos, started, records, guest: Some(token), cancelled_by: None };
        let (app, threads) = (Box::new(Contained { steps: prepared, result }), Some(threads));
        let end = rounds::run(&mut coordinator, &mut closing, &job, app, None, &deadline, threads);
        let end = end.or_else(|error| match closing.cancelled_by.take() {
            Some(stop) if error.kind() == ErrorKind::Stopped => Ok(End::Stopped(stop)),
            _ => Err(error),
        });
        if let (Some(launch), Ok(End::Done(..))) = (launch, &end) {
            launch.keep_result(result);
        }
        let outcome = closing.close(&mut coordinator, &deadline, end);
        *warnings = coordinator.console.take_warnings();
        outcome.inspect(|()| folder.iter().for_each(|folder| checkpoint::remove(folder)))
    }
}

/// The threads for the app's code. They use all the cores of the master's node, since the workers
/// wait meanwhile.
fn start_threads(cluster: &Cluster, token: &CancelToken) -> Result<ThreadPool, Error> {
    let here = cluster.devices.iter().filter(|device| device.host == 0);
    let cpus: Vec<u32> = here.flat_map(|device| device.spec.cpus.clone()).collect();
    let token = token.clone();
    let builder = ThreadPoolBuilder::new()
        .num_threads(cluster.hosts[0].threads())
        .thread_name(|index| format!("hetrun-step-{index}"))
        .start_handler(move |_| {
            isolation::settle_thread(&cpus);
            token.bind_thread();
        });
    builder.build().map_err(cannot("start threads"))
}

/// Runs `work` on `threads`, and cancels it if any rank's caller asks for a stop.
fn unless_stopped<T: Send>(
    comm: &mut Comm,
    threads: &ThreadPool,
    token: &CancelToken,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Halt> {
    let (sender, results) = mpsc::channel();
    threads.in_place_scope(|scope| {
        scope.spawn(move |_| drop(sender.send(cancel::contain(work))));
        loop {
            if let Ok(result) = results.recv_timeout(SLEEP_MAX) {
                return Ok(result?);
            }
            let stop = |name| Err(Stop::Signal(name).to_error().into());
            let goes_on = comm.pump().and_then(|()| comm.signal().map_or(Ok(()), stop));
            goes_on.inspect_err(|_| token.cancel())?;
        }
    })
}

/// An app whose steps end with an error if they are cancelled.
struct Contained<'a> {
    steps: Box<dyn GuestSteps + 'a>,
    result: &'a mut Vec<f64>,
}

impl PreparedApp for Contained<'_> {
    fn fill_store(&self, _: &Store) -> Result<(), Error> {
        Ok(())
    }

    fn next_round(&mut self, result: RoundResult<'_>) -> Result<Option<Round>, Error> {
        cancel::contain(|| self.steps.next_round(result))
    }

    fn finish(self: Box<Self>, sum: &[f64]) -> Result<Value, Error> {
        let Self { steps, result } = *self;
        let summary;
        (summary, *result) = cancel::contain(|| Ok(steps.finish(sum)))?;
        Ok(summary)
    }
}
