//! The master's loop under `map`: hands out the rows, and takes in their results.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hetrun_core::Error;
use hetrun_engine::checkpoint::generation::Checkpoint;
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::master::ending::{Deadline, Outcome, Stop};
use hetrun_engine::os::halt::into_error;
use hetrun_engine::protocol::{Comm, Up};
use hetrun_engine::records::console::Console;
use hetrun_engine::records::events::EventLog;
use serde_json::json;

use super::backlog::Progress;
use super::journal::{Journal, TaskResult};
use super::local_slots::LocalSlots;
use super::messages::{
    Finished, LEASE_S, MasterMessage, Notice, RankMessage, Task, TaskEnd, Verdict,
};
use super::queue::Queue;
use super::sleep;
use super::summary::Summary;
use super::table::Table;
use crate::programs::{KILL_TIMEOUT_S, ORPHAN_GRACE, unpack};

/// After this long, each task of a job that has crashed is suspended or gone.
pub(super) const LAPSE_S: f64 = LEASE_S + ORPHAN_GRACE.as_secs_f64() + 0.5;
/// The most tasks that get a warning of their own.
const WARNINGS_MAX: usize = 10;

pub(super) struct Dispatcher<'a, 'b, 'c> {
    pub(super) comm: &'a mut Comm,
    pub(super) local: &'a mut LocalSlots<'b>,
    pub(super) cluster: &'a Cluster,
    pub(super) table: &'a Table,
    pub(super) journal: &'a mut Journal,
    pub(super) summary: &'a mut Summary<'c>,
    pub(super) console: &'a mut Console,
    pub(super) log: &'a mut EventLog,
    pub(super) queue: Queue,
    pub(super) max_restarts: u32,
    pub(super) began: Instant,
    pub(super) heard: Heard,
}

/// What the ranks' messages have added up to.
#[derive(Default)]
pub(super) struct Heard {
    /// When a rank last told of its tasks, since the first grant.
    at: Duration,
    /// Whether the queue has changed since the last grants.
    has_news: bool,
    signal: Option<String>,
    /// The ranks on which no task runs any more.
    clear: Vec<usize>,
    /// How often each row has lost its runner.
    losses: HashMap<u32, u32>,
    warnings: usize,
}

impl Dispatcher<'_, '_, '_> {
    /// Lets the tasks of the last job lapse. Returns early if this one is to stop.
    pub(super) fn await_lapse(
        &mut self,
        checkpoint: Option<&Checkpoint>,
        deadline: &Deadline,
    ) -> Outcome {
        while self.began.elapsed().as_secs_f64() < LAPSE_S {
            self.receive()?;
            if let Some(stop) = self.stop(checkpoint, deadline)? {
                return Ok(Some(stop));
            }
        }
        self.began = Instant::now();
        Ok(None)
    }

    /// Goes on until every row has its result, or the job is to stop.
    pub(super) fn dispatch(
        &mut self,
        checkpoint: Option<&Checkpoint>,
        deadline: &Deadline,
    ) -> Outcome {
        self.heard.has_news = true;
        while !self.queue.is_done() {
            if let Some(stop) = self.stop(checkpoint, deadline)? {
                return Ok(Some(stop));
            }
            if std::mem::take(&mut self.heard.has_news) {
                self.grant()?;
            }
            self.receive()?;
            let (now_s, done) = (self.began.elapsed().as_secs_f64(), self.journal.share());
            self.console.progress(now_s, done);
            self.log.progress(now_s, done);
        }
        Ok(None)
    }

    fn stop(&self, checkpoint: Option<&Checkpoint>, deadline: &Deadline) -> Outcome {
        let signal = self.heard.signal.clone().or_else(|| self.comm.signal());
        Ok(signal.map(Stop::Signal).or(deadline.check(checkpoint)?))
    }

    /// Ends the tasks that still run, and takes the results of those that finish meanwhile. Tells
    /// whether all are known to have gone.
    pub(super) fn clear(&mut self, notice: Notice, deadline: &Deadline) -> Result<bool, Error> {
        self.comm.send_to_all(|| MasterMessage::Stop(notice).packet());
        let limit_s = notice.patience_s + notice.grace_s + KILL_TIMEOUT_S;
        let limit_s = limit_s.min(0.8 * deadline.left_s()).max(ORPHAN_GRACE.as_secs_f64());
        let (asked, ranks) = (Instant::now(), self.comm.size());
        let gone = |comm: &Comm, clear: &[usize]| {
            (0..ranks).filter(|rank| comm.is_gone(*rank) && !clear.contains(rank)).count()
        };
        while self.heard.clear.len() + gone(self.comm, &self.heard.clear) < ranks
            && asked.elapsed().as_secs_f64() < limit_s
        {
            self.receive()?;
        }
        Ok(self.heard.clear.len() == ranks)
    }

    fn grant(&mut self) -> Result<(), Error> {
        let grants = self.queue.poll_grants().into_iter().enumerate();
        for (rank, rows) in grants.filter(|(_, rows)| !rows.is_empty()) {
            let task = |row| self.table.command(row).map(|words| Task { row, words });
            let tasks = rows.into_iter().map(task).collect::<Result<_, _>>()?;
            self.comm.send_down(rank, MasterMessage::Grant(tasks).packet());
        }
        Ok(())
    }

    /// Sleeps, serves this rank's own slots, and handles what the ranks have said.
    fn receive(&mut self) -> Result<(), Error> {
        let quiet = self.began.elapsed().saturating_sub(self.heard.at);
        self.local.sleep(self.comm, sleep::for_master(self.comm, quiet));
        self.local.step(self.comm)?;
        // Results that came before a rank was lost still count.
        let pumped = self.comm.pump();
        while let Some((rank, packet)) = self.comm.take_up() {
            match packet {
                Up::Event(line) => self.log.append(&line),
                Up::Signalled(name) => self.heard.signal = Some(name),
                Up::Tool(message) => match unpack(&message) {
                    RankMessage::Renew => {
                        self.comm.send_down(rank, MasterMessage::Renewed.packet())
                    }
                    RankMessage::Progress(progress) => self.handle_progress(rank, progress)?,
                    RankMessage::Clear => self.heard.clear.push(rank),
                    RankMessage::Ready => {}
                },
                other => unreachable!("{other:?} came under map"),
            }
        }
        if self.heard.has_news {
            self.journal.flush()?;
        }
        pumped.map_err(into_error)
    }

    fn handle_progress(&mut self, rank: usize, progress: Progress<TaskEnd>) -> Result<(), Error> {
        (self.heard.at, self.heard.has_news) = (self.began.elapsed(), true);
        self.queue.set_backlog(rank, progress.backlog);
        progress.returned.into_iter().for_each(|row| self.queue.handle_return(rank, row));
        for (row, device, TaskEnd { seconds, verdict }) in progress.ended {
            let finished = match verdict {
                Verdict::Finished(finished) => Some(finished),
                Verdict::CutOff => None,
                Verdict::Lost(cause) => self.handle_loss(row, device, &cause),
            };
            match finished {
                Some(finished) => {
                    self.record(row, device, seconds, finished)?;
                    self.queue.handle_result(rank, row);
                }
                None => {
                    self.summary.add_discarded(device, seconds);
                    self.queue.handle_return(rank, row);
                }
            }
        }
        Ok(())
    }

    /// A task whose runner has died runs again, unless it seems to be the cause.
    fn handle_loss(&mut self, row: u32, device: usize, cause: &str) -> Option<Finished> {
        self.summary.add_restart(device);
        let cause = format!("its parent process was {cause}");
        let losses = *self.heard.losses.entry(row).and_modify(|count| *count += 1).or_insert(1);
        if losses > self.max_restarts {
            let failure = Some(format!("{cause}, and it is out of restarts"));
            return Some(Finished {
                status: 128 + libc::SIGKILL as u8,
                failure,
                ..Finished::default()
            });
        }
        self.warn(row, device, &format!("{cause}; it runs again"));
        None
    }

    fn record(
        &mut self,
        row: u32,
        device: usize,
        seconds: f64,
        task: Finished,
    ) -> Result<(), Error> {
        let Finished { status, output, failure, omissions } = task;
        self.summary.add_task(device, seconds, self.heard.at.as_secs_f64());
        if let Some(cause) = failure {
            self.warn(row, device, &cause);
            // What a task prints may be private, and reports and events get passed around.
            let cause = cause.lines().next().unwrap_or_default();
            self.summary.add_failure(device, format!("task {row}: {cause}"));
            let fields = json!({"row": row, "device": device, "status": status, "cause": cause});
            self.log.record("task_failed", fields);
        }
        omissions.iter().for_each(|omission| self.warn(row, device, omission));
        let placed = &self.cluster.devices[device];
        let (host, device) = (self.cluster.host_name(placed).into(), placed.spec.label());
        let seconds = (seconds * 1e6).round() / 1e6;
        self.journal.add(row, TaskResult { status, seconds, host, device, output })
    }

    fn warn(&mut self, row: u32, device: usize, text: &str) {
        let host = self.cluster.host_name(&self.cluster.devices[device]);
        self.heard.warnings += 1;
        if self.heard.warnings <= WARNINGS_MAX {
            self.console.warn(&format!("task {row} on {host}: {text}"));
        } else if self.heard.warnings == WARNINGS_MAX + 1 {
            self.console.warn("further tasks get no warning; the results will have each status");
        }
    }
}
