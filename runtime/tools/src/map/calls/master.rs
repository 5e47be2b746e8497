//! The master's part in a call: hands out the rows, and decides when the call is over.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::{Deadline, Outcome};
use hetrun_engine::master::setup::check_paths;
use hetrun_engine::os::halt::into_error;
use hetrun_engine::protocol::{Comm, Up};
use hetrun_engine::records::console::Console;
use hetrun_engine::records::events::EventLog;
use hetrun_engine::records::report;
use serde_json::json;

use super::local::LocalWorkers;
use super::messages::{Fate, TaskEnd, ToMaster, ToRank};
use super::record::{Kind, Record, Records};
use super::request::Request;
use super::saved::Folder;
use crate::map::backlog::Progress;
use crate::map::queue::Queue;
use crate::map::sleep;
use crate::map::summary::Summary;
use crate::programs::unpack;

/// The most tasks that get a warning for having lost their worker.
const WARNINGS_MAX: usize = 10;

/// What the master works with.
pub(super) struct Setup<'a> {
    pub(super) request: &'a Request,
    pub(super) options: &'a RunOptions,
    pub(super) log: &'a mut EventLog,
    pub(super) summary: Summary<'a>,
    pub(super) folder: Option<Folder>,
    pub(super) deadline: Deadline,
    /// When the call began.
    pub(super) started: Instant,
}

pub(super) struct Master<'a> {
    setup: Setup<'a>,
    queue: Queue,
    has_result: Vec<bool>,
    /// The call is done when the rows before `needed` have results, as those before `settled` have.
    settled: usize,
    needed: usize,
    succeeded: usize,
    failed: usize,
    /// How often each row has lost its worker.
    losses: HashMap<u32, u32>,
    /// The ranks that have answered the order to stop.
    clear: usize,
    /// When the first rows went out, and how long after that a rank last told of its tasks.
    began: Instant,
    heard: Duration,
    outcome: Outcome,
    warnings: Vec<String>,
}

impl<'a> Master<'a> {
    /// For ranks with so many `slots` each. The `inherited` rows do not run.
    pub(super) fn new(setup: Setup<'a>, slots: &[usize], inherited: &Records) -> Self {
        let count = setup.request.count;
        let mut has_result = vec![false; count];
        inherited.iter().for_each(|record| has_result[record.row as usize] = true);
        Self {
            queue: Queue::new((0..count as u32).filter(|row| !has_result[*row as usize]), slots),
            has_result,
            settled: 0,
            needed: count,
            succeeded: inherited.iter().count(),
            failed: 0,
            losses: HashMap::new(),
            clear: 0,
            began: Instant::now(),
            heard: Duration::ZERO,
            outcome: Ok(None),
            warnings: setup.folder.iter().flat_map(|folder| folder.warnings.clone()).collect(),
            setup,
        }
    }

    /// Runs the tasks, and serves this rank's own workers, until no rank has any left.
    pub(super) fn lead(&mut self, comm: &mut Comm, local: &mut LocalWorkers) -> Result<(), Error> {
        let Setup { options, request, .. } = self.setup;
        let mut console = Console::for_tasks(options, request.count).in_library(options);
        let mut has_news = true;
        while !self.is_done() {
            if self.outcome == Ok(None) {
                let checkpoint = self.setup.folder.as_ref().map(|folder| &folder.checkpoint);
                self.outcome = self.setup.deadline.check(checkpoint);
            }
            if self.outcome != Ok(None) {
                break;
            } else if has_news {
                self.grant(comm);
            }
            has_news = self.receive(comm, local)?;
            self.setup.folder.iter().for_each(|folder| folder.checkpoint.show_saved(self.share()));
            console.progress(self.began.elapsed().as_secs_f64(), self.share());
        }
        self.setup.summary.start_up_s = (self.began - self.setup.started).as_secs_f64();
        self.setup.summary.compute_s = self.began.elapsed().as_secs_f64();
        (0..comm.size()).for_each(|rank| ToRank::Stop.send(comm, rank));
        self.heard = self.began.elapsed();
        while self.clear < comm.size() {
            self.receive(comm, local)?;
        }
        Ok(())
    }

    /// Records how the call has ended, given how the ranks' `saving` has. Returns the same for all
    /// ranks, with the warnings.
    pub(super) fn close(mut self, saving: Result<(), Error>) -> (Result<(), Error>, Vec<String>) {
        let (is_done, share) = (self.is_done(), self.share());
        let Setup { request, options, summary, folder, started, .. } = self.setup;
        // The last tasks may have finished while the ranks were told to stop.
        let mut outcome = self.outcome.map(|stop| stop.filter(|_| !is_done));
        match saving {
            Err(cause) if matches!(outcome, Ok(Some(_))) => outcome = Err(cause),
            saving => self.warnings.extend(saving.err().map(|cause| cause.to_string())),
        }
        let recorded = match self.failed {
            failed @ 1.. if outcome == Ok(None) => {
                Err(Error::failure(format!("{failed} of {} tasks failed", request.count)))
            }
            _ => outcome.clone(),
        };
        if let Some(folder) = folder {
            let has_returned = outcome == Ok(None) && (self.failed == 0 || !request.raises);
            folder.close(if request.raises { &recorded } else { &outcome }, share, has_returned);
        }
        if options.has_records() {
            let metrics = summary.metrics(&recorded, options.max_restarts);
            let (counts, wall_s) = ([self.succeeded, self.failed], started.elapsed().as_secs_f64());
            let fields = summary.report(&recorded, counts, wall_s, &metrics);
            let write = |[file, _]: [Option<_>; 2]| file.map(|it| report::write(&fields, &it));
            let written = check_paths(options, &[]).and_then(|files| write(files).transpose());
            self.warnings.extend(written.err().map(|cause| cause.to_string()));
        }
        (outcome.and_then(|stop| stop.map_or(Ok(()), |stop| Err(stop.to_error()))), self.warnings)
    }

    fn is_done(&mut self) -> bool {
        self.settled += self.has_result[self.settled..].iter().take_while(|has| **has).count();
        self.settled >= self.needed
    }

    /// The part of the rows that have a result.
    fn share(&self) -> f64 {
        (self.succeeded + self.failed) as f64 / self.has_result.len().max(1) as f64
    }

    fn grant(&mut self, comm: &mut Comm) {
        if self.needed < self.has_result.len() {
            self.queue.drop_pending_from(self.needed as u32);
        }
        let grants = self.queue.poll_grants().into_iter().enumerate();
        for (rank, rows) in grants.filter(|(_, rows)| !rows.is_empty()) {
            ToRank::Grant(rows).send(comm, rank);
        }
    }

    /// Sleeps, and handles what the ranks have said. Tells whether they have said anything.
    fn receive(&mut self, comm: &mut Comm, local: &mut LocalWorkers) -> Result<bool, Error> {
        let quiet = self.began.elapsed().saturating_sub(self.heard);
        local.sleep(comm, sleep::for_master(comm, quiet));
        local.step(comm);
        comm.pump().map_err(into_error)?;
        let mut has_news = false;
        while let Some((rank, packet)) = comm.take_up() {
            let Up::Tool(message) = packet else { unreachable!("{packet:?} came under map") };
            (self.heard, has_news) = (self.began.elapsed(), true);
            match unpack(&message) {
                ToMaster::Progress(progress) => {
                    self.handle_progress(rank, progress, local);
                }
                ToMaster::Failed(error) if self.outcome.is_ok() => self.outcome = Err(error),
                ToMaster::Failed(_) => {}
                ToMaster::Clear => self.clear += 1,
            }
        }
        Ok(has_news)
    }

    /// A task that has cost its worker's life gets its record here, on the master.
    fn handle_progress(
        &mut self,
        rank: usize,
        progress: Progress<TaskEnd>,
        local: &mut LocalWorkers,
    ) {
        self.queue.set_backlog(rank, progress.backlog);
        progress.returned.into_iter().for_each(|row| self.queue.handle_return(rank, row));
        for (row, device, TaskEnd { seconds, fate }) in progress.ended {
            let (kind, cause) = match self.judge(row, device, fate) {
                Fate::Recorded(kind) => (kind, None),
                Fate::Fatal(kind, cause) => {
                    let saved =
                        local.add_record(Record { row, kind, seconds, bytes: cause.as_bytes() });
                    if let (Err(error), Ok(_)) = (saved, &self.outcome) {
                        self.outcome = Err(error);
                    }
                    (kind, Some(cause))
                }
                Fate::Lost(_) | Fate::CutOff => {
                    self.setup.summary.add_discarded(device, seconds.into());
                    self.queue.handle_return(rank, row);
                    continue;
                }
            };
            self.queue.handle_result(rank, row);
            self.has_result[row as usize] = true;
            self.setup.summary.add_task(device, seconds.into(), self.heard.as_secs_f64());
            match kind {
                Kind::Returned => self.succeeded += 1,
                _ => self.note_failure(row, device, kind, cause.as_deref()),
            }
        }
    }

    /// A task whose worker was killed runs again, unless it seems to be the cause.
    fn judge(&mut self, row: u32, device: usize, fate: Fate) -> Fate {
        let Fate::Lost(cause) = &fate else { return fate };
        self.setup.summary.add_restart(device);
        let losses = *self.losses.entry(row).and_modify(|count| *count += 1).or_insert(1);
        if losses > self.setup.options.max_restarts {
            return Fate::Fatal(Kind::Died, format!("{cause}, and is out of restarts"));
        } else if losses == 1 && self.losses.len() <= WARNINGS_MAX {
            self.warnings.push(format!("task {row} {cause}, and was run again"));
        }
        fate
    }

    fn note_failure(&mut self, row: u32, device: usize, kind: Kind, cause: Option<&str>) {
        let Setup { request, summary, log, folder, .. } = &mut self.setup;
        self.failed += 1;
        // An exception's text may be private, and reports and events get passed around.
        let cause = cause.unwrap_or("raised an exception");
        summary.add_failure(device, format!("task {row}: {cause}"));
        log.record("task_failed", json!({"row": row, "device": device, "cause": cause}));
        // The caller will get only this exception or an earlier one, and nothing saves later results.
        if kind == Kind::Raised && request.raises && folder.is_none() {
            self.needed = self.needed.min(row as usize);
        }
    }
}
