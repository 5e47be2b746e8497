//! When a job must stop early, and how its end is recorded. Apps, `exec` and `map` share this.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use hetrun_core::{Error, ErrorKind, STOPPED, cannot};
use serde_json::{Value, json};

use crate::checkpoint::generation::Checkpoint;
use crate::checkpoint::lease::Notice;
use crate::checkpoint::status::{JobStatus, State, StopKind};
use crate::cluster::batch::walltime::Walltime;
use crate::cluster::hello::Hello;
use crate::comm::backoff::SLEEP_MAX;
use crate::comm::launcher;
use crate::job::attempt::{Attempt, status_after_loss};
use crate::job::options::RunOptions;
use crate::os::halt::Halt;
use crate::os::{caller, stdio};
use crate::protocol::Comm;
use crate::records::events::EventLog;
use crate::records::metrics::Metrics;

/// How long a chunk may take to finish when there is no hurry, and when memory is short or a
/// new job is waiting.
const PATIENCE_S: f64 = 1.0;
const HURRIED_PATIENCE_S: f64 = 0.3;
/// How long a write may go on after a request to stop.
pub(super) const WRITE_PATIENCE_S: f64 = 2.0;

/// Why a job saves and stops.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Signal(String),
    Walltime,
    /// A node needs so many bytes.
    Memory(u64),
    File,
    /// `hetrun launch` has asked, and will tell the user why.
    Pause,
    HandOver,
}

impl Stop {
    pub fn patience_s(&self) -> f64 {
        match self {
            Self::Signal(name) if name == caller::INTERRUPT => caller::PATIENCE_S,
            Self::Signal(_) => launcher::signal_patience_s(),
            Self::Memory(_) | Self::HandOver => HURRIED_PATIENCE_S,
            Self::Walltime | Self::File | Self::Pause => PATIENCE_S,
        }
    }

    pub fn kind(&self) -> StopKind {
        match self {
            Self::Signal(_) => StopKind::Signal,
            Self::Walltime => StopKind::Walltime,
            Self::Memory(_) => StopKind::Memory,
            Self::File => StopKind::StopFile,
            Self::Pause | Self::HandOver => StopKind::Launch,
        }
    }

    /// Makes `status` that of a job which this has stopped.
    pub fn mark(&self, status: &mut JobStatus) {
        (status.state, status.cause) = (State::Stopped, Some(self.cause().into()));
        (status.stopped_by, status.handed_over) = (Some(self.kind()), *self == Self::HandOver);
        if let Self::Memory(bytes) = self {
            status.needs_memory_bytes = Some(*bytes);
        }
    }

    /// What a library call returns when this has stopped it.
    pub fn to_error(&self) -> Error {
        match self.cause() {
            caller::INTERRUPT => caller::interruption(),
            // Only the launch knows whether its walltime, a signal or a change of hosts is the cause.
            _ if *self == Self::Pause => {
                Error::new(ErrorKind::Stopped, "saved and stopped, as hetrun launch has asked")
            }
            cause => Error::new(
                ErrorKind::Stopped,
                format!("stopped by {cause}; the same call continues"),
            ),
        }
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Signal(name) => name,
            Self::Walltime => "the walltime",
            Self::Memory(_) => "the memory limit",
            Self::File => "the stop file",
            Self::Pause => "hetrun launch",
            Self::HandOver => "a change of hosts",
        }
    }
}

/// How a job that got under way has ended: done, stopped or failed.
pub type Outcome = Result<Option<Stop>, Error>;

pub fn state_of(outcome: &Outcome) -> State {
    match outcome {
        Ok(None) => State::Done,
        Ok(Some(_)) => State::Stopped,
        Err(_) => State::Failed,
    }
}

/// What `status.json` is to say of `outcome`.
pub fn status_of(outcome: &Outcome) -> JobStatus {
    let cause = outcome.as_ref().err().map(Error::to_string);
    let mut status = JobStatus { state: state_of(outcome), cause, ..JobStatus::default() };
    outcome.iter().flatten().for_each(|stop| stop.mark(&mut status));
    status
}

/// Knows when the walltime is near.
pub struct Deadline {
    walltime: Walltime,
    stopping_s: f64,
}

impl Deadline {
    /// For a process that `started` then, and needs `stopping_s` to save or to end its programs.
    pub fn new(options: &RunOptions, started: Instant, stopping_s: f64) -> Self {
        Self { walltime: Walltime::new(options, started), stopping_s }
    }

    pub fn set_stopping_s(&mut self, stopping_s: f64) {
        self.stopping_s = stopping_s;
    }

    pub fn left_s(&self) -> f64 {
        let (now_s, end_s) = self.walltime.now_and_end_s();
        end_s - now_s
    }

    pub fn is_near(&self) -> bool {
        let (now_s, end_s) = self.walltime.now_and_end_s();
        // The launcher takes up to two seconds to start and to return.
        let margin_s = PATIENCE_S + 2.0 + self.stopping_s + (end_s / 100.0).min(60.0);
        now_s >= end_s - margin_s.min(end_s / 2.0)
    }

    /// Whether there is only time left to record the job's end and exit.
    pub(crate) fn is_over(&self) -> bool {
        let (now_s, end_s) = self.walltime.now_and_end_s();
        end_s - now_s <= (PATIENCE_S + 2.0).min(end_s / 4.0)
    }

    /// Why the job must stop now, if it must. Fails if another job has taken the folder.
    pub fn check(&self, checkpoint: Option<&Checkpoint>) -> Outcome {
        match checkpoint.map(Checkpoint::notice) {
            None => Ok(None),
            Some(Some(Notice::StopFile)) => Ok(Some(Stop::File)),
            Some(Some(Notice::Pause)) => Ok(Some(Stop::Pause)),
            Some(Some(Notice::HandOver)) => Ok(Some(Stop::HandOver)),
            Some(Some(Notice::Fenced)) => Err(Error::failure(
                "another job took over the checkpoint folder while this one was silent",
            )),
            Some(None) => Ok(self.is_near().then_some(Stop::Walltime)),
        }
    }
}

/// A signal to any rank, or the very end of the walltime.
fn urgent_stop(comm: &Comm, deadline: &Deadline) -> Option<Stop> {
    comm.signal().map(Stop::Signal).or(deadline.is_over().then_some(Stop::Walltime))
}

/// Ends a job that has no work to save yet, if a signal or the walltime has come.
pub(super) fn stop_before_work(comm: &Comm, deadline: &Deadline) -> Option<Halt> {
    let stop = urgent_stop(comm, deadline)?;
    // A launch that has not had the signal too starts the job again.
    if stop != Stop::Walltime && Attempt::is_given() {
        return Some(Halt::Exit(status_after_loss()));
    }
    stdio::notice(&format!(
        "stopped by {} before the work began; the same command continues",
        stop.cause()
    ));
    Some(Halt::Exit(STOPPED))
}

/// Waits for a `write` that may block, as on a pipe that nobody reads. Returns the signal or the
/// walltime that has ended the wait, if one has. The write's thread then ends with the process.
pub fn deliver(
    comm: &mut Comm,
    deadline: &Deadline,
    write: impl FnOnce() -> Result<(), Error> + Send + 'static,
) -> Outcome {
    let ((sender, results), started) = (mpsc::channel(), Instant::now());
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(write())));
    thread.map_err(cannot("start a thread"))?;
    loop {
        if let Ok(written) = results.recv_timeout(4 * SLEEP_MAX) {
            return written.map(|()| None);
        }
        // The job's outcome is settled, and a rank that is lost only now does not change it.
        let _ = comm.pump();
        let stop = urgent_stop(comm, deadline);
        if stop.is_some() && started.elapsed().as_secs_f64() > WRITE_PATIENCE_S {
            return Ok(stop);
        }
    }
}

/// What is left to do when the devices have stopped.
pub struct Ending<'a> {
    pub checkpoint: Option<Checkpoint>,
    pub log: &'a mut EventLog,
    pub hellos: &'a [Hello],
    pub deadline: &'a Deadline,
    pub wall_s: f64,
    pub metrics: &'a Metrics,
}

impl Ending<'_> {
    /// Writes the status and the last event, and returns how the ranks are to exit.
    pub fn record(self, comm: &mut Comm, outcome: Outcome) -> Result<(), Halt> {
        let end = status_of(&outcome);
        let (state, cause, handed_over) = (end.state, end.cause.clone(), end.handed_over);
        let mut lost_hosts: Vec<_> =
            comm.lost().iter().map(|r| self.hellos[*r].host.clone()).collect();
        lost_hosts.dedup();
        let saved = self.checkpoint.as_ref().map_or(0.0, Checkpoint::saved);
        let end = JobStatus { lost_hosts, ..end };
        if let Some(Err(why)) = self.checkpoint.map(|checkpoint| checkpoint.close(end)) {
            stdio::warning(&format!("cannot write status.json: {why}"));
        }
        let mut fields = json!({"state": state, "wall_s": self.wall_s, "metrics": self.metrics});
        cause.iter().for_each(|cause| fields["cause"] = cause.as_str().into());
        self.log.record(if handed_over { "job_handed_over" } else { "job_finished" }, fields);
        if let Some(wait) = self.log.close() {
            let _ = deliver(comm, self.deadline, move || {
                wait(Duration::MAX);
                Ok(())
            });
        }
        match outcome? {
            None | Some(Stop::HandOver | Stop::Pause) => Ok(()),
            // The launch says so itself. An `mpirun` that got the signal too may pass on no more text.
            Some(Stop::Signal(_)) if Attempt::is_given() => Err(Halt::Exit(STOPPED)),
            Some(stop) => {
                let share = if saved > 0.0 {
                    format!(", with {:.1}% saved", 100.0 * saved)
                } else {
                    String::new()
                };
                stdio::notice(&format!(
                    "stopped by {}{share}; the same command continues",
                    stop.cause()
                ));
                Err(Halt::Exit(STOPPED))
            }
        }
    }
}

/// How the rounds ended, unless they failed.
pub(super) enum End {
    Stopped(Stop),
    /// With the app's result, and the time from the first grant to the end of the last reduce.
    Done(Value, f64),
}
