//! One start of a user's program: how it is asked to stop, and how it has ended.

use std::collections::BTreeMap;
use std::path::Path;

use hetrun_core::STOPPED;
use hetrun_engine::checkpoint::mailbox::{Mailbox, Note, Order};
use hetrun_engine::checkpoint::status::{JobStatus, StopKind};
use hetrun_engine::checkpoint::{lease, program_folder};
use hetrun_engine::os::proc;

use super::ranks::{self, Ranks};
use crate::launch::job::{LINGER_S, Timeouts};
use crate::launch::process_group::ProcessGroup;

/// After a signal or the stop file, a program has so long to come to a call before it gets a SIGTERM.
const CALL_WAIT_S: f64 = 5.0;
/// It then has so long to exit.
const TERMINATE_WAIT_S: f64 = 10.0;
/// A program that a call has told to stop has so long to write files of its own.
const EXIT_WAIT_S: f64 = 60.0;
/// After a rank's end, `mpirun` has so long to end the others and to remove its shared memory. Some
/// launchers let the others go on, to wait for that rank for ever.
const ABORT_WAIT_S: f64 = 5.0;
/// The end of the walltime that is kept for ending `mpirun`.
const ENDING_S: f64 = 0.5;
/// How often the beats are read while their next change is awaited.
const EAGER_INTERVAL_S: f64 = 0.1;

pub(in crate::launch) enum ProgramEnd {
    Done,
    /// With what made it stop, or with none if it has exited with 75 and no call had told it to.
    Stopped(Option<StopKind>),
    /// Through a fault that a new start may cure. The status names the hosts to blame.
    Lost {
        cause: String,
        status: Option<JobStatus>,
    },
    /// By itself, unless a host turns out to have died.
    Failed {
        code: u8,
        cause: String,
    },
}

pub(in crate::launch) struct ProgramStart {
    pub(in crate::launch) mpirun: ProcessGroup,
    pub(in crate::launch) mailbox: Mailbox,
    notes: BTreeMap<String, Note>,
    ranks: Ranks,
    order: Option<Order>,
    has_terminated: bool,
    launched_s: f64,
    /// When the beats were read, and when the sums under way were asked to stop.
    read_s: f64,
    paused_s: f64,
    /// When the program is to get a SIGTERM, and when it is to be killed.
    terminate_s: Option<f64>,
    kill_s: f64,
}

/// Whether the exit status is that of a process which someone else has ended: an operator, a node
/// that shuts down, or a kernel that is out of memory. A shell script passes such a status on.
fn is_kill(code: i32) -> bool {
    [libc::SIGKILL, libc::SIGTERM, libc::SIGHUP, libc::SIGINT, libc::SIGUSR1]
        .contains(&(code - 128))
}

/// Whether `mpirun` exits so for a rank or a daemon that has vanished. Hydra gives a signal's bare
/// number, and Open MPI has codes of its own above 128. But 255 is also `MPI_Abort` with -1.
fn shows_loss(code: i32) -> bool {
    [libc::SIGKILL, libc::SIGTERM].contains(&code) || (129..255).contains(&code)
}

fn lost(cause: String, lost_hosts: Vec<String>, master_host: String) -> ProgramEnd {
    let mut status = JobStatus::default();
    (status.lost_hosts, status.master_host) = (lost_hosts, master_host);
    ProgramEnd::Lost { cause, status: Some(status) }
}

impl ProgramStart {
    pub(in crate::launch) fn new(mpirun: ProcessGroup, mailbox: Mailbox, now_s: f64) -> Self {
        Self {
            mpirun,
            mailbox,
            notes: BTreeMap::new(),
            ranks: Ranks::default(),
            order: None,
            has_terminated: false,
            launched_s: now_s,
            read_s: now_s,
            paused_s: f64::MIN,
            terminate_s: None,
            kill_s: f64::MAX,
        }
    }

    /// Whether every rank's monitor has been heard from.
    pub(in crate::launch) fn has_started(&self) -> bool {
        self.ranks.have_all_started()
    }

    /// Why a call has told the program to stop, if one has.
    fn told(&self) -> Option<StopKind> {
        self.notes
            .values()
            .find_map(|it| if let Note::Stopped(kind) = it { Some(*kind) } else { None })
    }

    fn give(&mut self, order: Order) {
        if self.order < Some(order) && self.mailbox.give(order).is_ok() {
            self.order = Some(order);
        }
    }

    /// Asks the program to stop at its next call, however long that takes. A sum may begin at any
    /// time, so call this again and again.
    pub(in crate::launch) fn ask_to_stop(&mut self, root: &Path, now_s: f64) {
        if now_s >= self.paused_s + EAGER_INTERVAL_S {
            self.paused_s = now_s;
            self.give(Order::Stop);
            program_folder::calls(root).iter().for_each(|call| drop(lease::request_pause(call)));
        }
    }

    /// The same, but ends a program that does not stop: soon if the request `is_urgent`, and in any
    /// case within the walltime, of which `left_s` is left.
    pub(in crate::launch) fn insist(
        &mut self,
        root: &Path,
        is_urgent: bool,
        left_s: f64,
        now_s: f64,
    ) {
        self.ask_to_stop(root, now_s);
        let has_runtime = self.notes.values().any(|note| *note == Note::Opened);
        let wait_s = match (is_urgent, has_runtime) {
            (true, true) => CALL_WAIT_S.min(left_s / 2.0),
            (true, false) => 0.0,
            (false, _) => left_s / 2.0,
        };
        let terminate_s = self.terminate_s.unwrap_or(f64::MAX).min(now_s + wait_s);
        self.terminate_s = Some(terminate_s);
        let is_saving = || program_folder::calls(root).iter().any(|call| lease::is_held(call));
        if now_s >= terminate_s && !self.has_terminated && self.told().is_none() && !is_saving() {
            self.has_terminated = true;
            self.give(Order::Terminate);
        }
        let grace_s = if self.has_terminated { TERMINATE_WAIT_S } else { EXIT_WAIT_S };
        self.end_by(now_s + (left_s - ENDING_S).min(if is_urgent { grace_s } else { f64::MAX }));
    }

    fn end_by(&mut self, time_s: f64) {
        self.kill_s = self.kill_s.min(time_s);
    }

    /// How it has ended, if it has. Passes each new note to `hear`.
    pub(in crate::launch) fn poll(
        &mut self,
        timeouts: Timeouts,
        now_s: f64,
        hear: impl FnMut(Note),
    ) -> Option<ProgramEnd> {
        // The files are read second, so that they are final if the launcher has ended.
        let code = self.mpirun.poll();
        self.mailbox.collect(&mut self.notes).into_iter().for_each(hear);
        let is_eager = self.told().is_some() || self.kill_s < f64::MAX;
        let interval_s =
            if is_eager { EAGER_INTERVAL_S } else { ranks::interval_s(timeouts.heartbeat_s) };
        if code.is_some() || !self.has_started() || now_s >= self.read_s + interval_s {
            self.read_s = now_s;
            self.ranks.read(&self.mailbox, now_s);
        }
        let mut failure = None;
        for note in self.notes.values().cloned() {
            match note {
                Note::Lost { cause, lost_hosts, master_host } => {
                    return Some(lost(cause, lost_hosts, master_host));
                }
                Note::Ended { code, cause } if is_kill(code) => {
                    failure = Some(ProgramEnd::Lost { cause, status: None })
                }
                Note::Ended { code, cause } => {
                    failure = Some(ProgramEnd::Failed { code: code as u8, cause })
                }
                _ => {}
            }
        }
        // A monitor also exits with 75 for a program that the launch has had it end.
        let has_own_stop = self.ranks.beats().any(|beat| beat.code == Some(STOPPED.into()))
            || (code == Some(STOPPED.into()) && !self.has_terminated);
        let is_stopping = has_own_stop || self.has_terminated || self.told().is_some();
        if failure.is_some() {
            self.end_by(now_s + ABORT_WAIT_S);
        } else if is_stopping && self.ranks.beats().all(|beat| beat.code.is_some()) {
            self.give(Order::Release);
            self.end_by(now_s + LINGER_S);
        } else if is_stopping && self.ranks.beats().any(|beat| beat.code.is_some()) {
            self.end_by(now_s + EXIT_WAIT_S);
        }
        match code {
            None if now_s < self.kill_s => self.silence(timeouts, now_s),
            _ if failure.is_some() => failure,
            _ if has_own_stop => Some(ProgramEnd::Stopped(self.told())),
            Some(code) if !is_stopping => Some(self.judge(code)),
            _ => Some(ProgramEnd::Stopped(self.told().or(Some(StopKind::Launch)))),
        }
    }

    /// For an `mpirun` that has exited with `code`, though no rank has failed or stopped by itself.
    fn judge(&self, code: i32) -> ProgramEnd {
        // A program may answer SIGTERM by exiting with 0.
        let is_whole = self.ranks.beats().all(|beat| beat.code.is_some() && !beat.was_signalled);
        let cause = match code {
            0 if is_whole => return ProgramEnd::Done,
            0 => "mpirun ended before the program was done".into(),
            _ => format!("mpirun exited with {code}"),
        };
        match code == 0 || shows_loss(code) || !self.has_started() {
            true => ProgramEnd::Lost { cause, status: None },
            // `MPI_Abort` has the monitors killed along with the program.
            false => ProgramEnd::Failed { code: code as u8, cause },
        }
    }

    fn silence(&self, timeouts: Timeouts, now_s: f64) -> Option<ProgramEnd> {
        let waited_s = now_s - self.launched_s;
        if !self.has_started() && waited_s > timeouts.start_s {
            let cause = format!("the program has not started in {waited_s:.0} s");
            return Some(ProgramEnd::Lost { cause, status: None });
        }
        let first = self.ranks.silent(now_s - timeouts.heartbeat_s).next()?;
        let cause = format!(
            "rank {} ({}) has been silent for {:.0} s",
            first.rank, first.host, timeouts.heartbeat_s
        );
        // The ranks of one node fall silent together, but their last beats came a little apart.
        let silent = self.ranks.silent(now_s - 0.7 * timeouts.heartbeat_s);
        let mut hosts: Vec<String> = silent.map(|beat| beat.host.clone()).collect();
        // If all are silent, the fault is more likely the file system's.
        if self.ranks.beats().all(|beat| hosts.contains(&beat.host)) {
            hosts.clear();
        }
        Some(lost(cause, hosts, proc::host()))
    }
}
