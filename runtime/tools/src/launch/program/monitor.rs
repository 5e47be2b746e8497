//! The process that `mpirun` starts for each rank of a user's program, and that runs the program.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs, io, thread};

use hetrun_core::{Error, STOPPED, cannot};
use hetrun_engine::checkpoint::mailbox::{Mailbox, Note, Order};
use hetrun_engine::comm::launcher;
use hetrun_engine::job::launch_settings::{self, LaunchSettings};
use hetrun_engine::os::codec::{decode, encode};
use hetrun_engine::os::halt::exit_now;
use hetrun_engine::os::{descendants, proc, signals, stdio};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use super::ranks::{self, Beat};

/// The first argument of a monitor. The second is its mailbox.
const OPTION: &str = "--monitor-rank";
const ASSIGNMENT: &str = "assignment";
/// How long the monitor's copy of a signal to the whole rank may take to arrive.
const SIGNAL_WAIT: Duration = Duration::from_millis(50);
const HOLD_INTERVAL: Duration = Duration::from_millis(100);
/// As a shell's, for a command that it cannot run.
const CANNOT_RUN: i32 = 127;

/// What each monitor is to run. It lies in the mailbox, where no launcher can take its words for
/// options of its own.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub(super) settings: LaunchSettings,
    /// The file that the first of the `words` names for the launch.
    pub(super) program: OsString,
    pub(super) words: Vec<OsString>,
    /// The working folder.
    pub(super) folder: OsString,
    /// Open MPI passes none of these to other hosts.
    pub(super) variables: Vec<(String, OsString)>,
}

impl Assignment {
    /// Returns the arguments with which `hetrun` becomes a monitor for this.
    pub(super) fn write(&self, mailbox: &Mailbox) -> io::Result<[OsString; 2]> {
        fs::write(mailbox.0.join(ASSIGNMENT), encode(self))?;
        Ok([OPTION.into(), mailbox.0.clone().into()])
    }

    fn read(mailbox: &Mailbox) -> Result<Self, Error> {
        let path = mailbox.0.join(ASSIGNMENT);
        decode(&fs::read(&path).map_err(cannot(&format!("read {}", path.display())))?)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(&self.words[1..])
            // The launcher's stdin never ends, so a read would wait for ever.
            .stdin(Stdio::null())
            .env(launch_settings::VARIABLE, self.settings.for_this_node());
        // The user may have told `mpirun` of another folder. Without that, only a launcher that
        // has not found the launch's own starts a rank in the home folder.
        if env::current_dir().ok().is_none_or(|here| Some(here) == env::home_dir()) {
            command.current_dir(&self.folder);
        }
        for (name, value) in &self.variables {
            command.env(name, merge(name, value, env::var_os(name)));
        }
        // Python holds back what it prints to a pipe, and loses that when its rank is ended.
        command.env("PYTHONUNBUFFERED", env::var_os("PYTHONUNBUFFERED").unwrap_or("1".into()));
        // SAFETY: the closure makes one system call, which is safe between a fork and an exec.
        unsafe {
            command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?))
        };
        command
    }
}

/// A variable that the launch has as `given`, and the rank as its `own`. A search path gets the
/// launch's folders in front, unless it has them all.
fn merge(name: &str, given: &OsString, own: Option<OsString>) -> OsString {
    let Some(own) = own.filter(|own| !own.is_empty()) else { return given.clone() };
    let has = |folder| env::split_paths(&own).any(|other| other == folder);
    if !name.ends_with("PATH") || given.is_empty() || env::split_paths(given).all(has) {
        return own;
    }
    [given.clone(), own].join(":".as_ref())
}

/// If this process is a monitor, does that work. Call it before anything changes the variables or
/// the signals, which the program inherits.
pub fn monitor_rank() -> Option<ExitCode> {
    let mut words = env::args_os().skip(1);
    let mailbox = Mailbox(words.next().filter(|word| word == OPTION).and(words.next())?.into());
    let assignment = Assignment::read(&mailbox).inspect_err(|error| {
        stdio::error(&format!("{error}; {} must see the checkpoint folder", proc::host()))
    });
    Some(assignment.map_or(ExitCode::FAILURE, |it| (run(mailbox, &it) as u8).into()))
}

/// Returns the program's exit status.
fn run(mailbox: Mailbox, assignment: &Assignment) -> i32 {
    // A launcher signals the program too, and the monitor must outlive it to tell how it ended.
    signals::catch();
    let _ = signal_hook::flag::register(libc::SIGUSR2, Arc::new(AtomicBool::new(false)));
    let (rank, host) = (launcher::rank().unwrap_or(0), proc::host());
    let place = format!("rank {rank} ({host})");
    let beat =
        Beat { rank, size: launcher::size(), host, count: 0, code: None, was_signalled: false };
    // A start that no beat reaches runs into its timeout.
    let _ = beat.write(&mailbox);
    let beat = Arc::new(Mutex::new(beat));
    let ended = assignment.command().spawn().and_then(|child| {
        let (mailbox, beat, pid) = (mailbox.clone(), Arc::clone(&beat), child.id());
        let interval_s = ranks::interval_s(assignment.settings.heartbeat_timeout_s);
        thread::Builder::new().spawn(move || keep_beating(&mailbox, &beat, pid, interval_s))?;
        await_end(Pid::from_child(&child))
    });
    let (code, cause) = match ended {
        Ok((code, None)) => (code, format!("the program exited with {code} on {place}")),
        Ok((code, Some(name))) => (code, format!("the program was ended by {name} on {place}")),
        Err(cause) => {
            (CANNOT_RUN, format!("cannot run {} on {place}: {cause}", assignment.program.display()))
        }
    };
    if signals::SIGNALS.contains(&(code - 128)) {
        thread::sleep(SIGNAL_WAIT);
    }
    let is_stopping =
        code == i32::from(STOPPED) || mailbox.has_stopped() || mailbox.order() > Some(Order::Stop);
    // The first end that is posted is the cause. A signal to the whole rank may be only its effect.
    if code != 0 && !is_stopping && !signals::has_come() {
        mailbox.post(&Note::Ended { code, cause });
    }
    let mut last = beat.lock().unwrap_or_else(PoisonError::into_inner);
    (last.code, last.was_signalled) = (Some(code), signals::has_come());
    let _ = last.write(&mailbox);
    drop(last);
    // `mpirun` ends all ranks when one exits with 75, though the others may still be writing files.
    while is_stopping && mailbox.order() < Some(Order::Release) && !signals::has_come() {
        thread::sleep(HOLD_INTERVAL);
    }
    if is_stopping && code != 0 { STOPPED.into() } else { code }
}

/// The exit status as a shell would give it, and the name of the signal if one was the cause. The
/// child stays a zombie, so that its ID cannot pass to another.
fn await_end(pid: Pid) -> io::Result<(i32, Option<&'static str>)> {
    let wait = || process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
    let status = rustix::io::retry_on_intr(wait)?.ok_or(io::ErrorKind::NotFound)?;
    Ok(match status.terminating_signal() {
        Some(signal) => {
            (128 + signal, signal_hook::low_level::signal_name(signal).or(Some("a signal")))
        }
        None => (status.exit_status().unwrap_or(1), None),
    })
}

/// Also carries out the launch's orders. A program that is frozen gets no beats.
fn keep_beating(mailbox: &Mailbox, beat: &Mutex<Beat>, pid: u32, interval_s: f64) {
    let mut has_terminated = false;
    loop {
        thread::sleep(Duration::from_secs_f64(interval_s / 4.0));
        match mailbox.order() {
            Some(Order::Terminate) if !std::mem::replace(&mut has_terminated, true) => {
                descendants::signal_descendants(&[Signal::TERM])
            }
            Some(Order::Kill) => {
                descendants::signal_descendants(&[Signal::KILL]);
                exit_now(1)
            }
            _ => {}
        }
        let mut beat = beat.lock().unwrap_or_else(PoisonError::into_inner);
        beat.count += 1;
        if beat.count.is_multiple_of(4) && proc::state_of(pid) != Some('T') {
            let _ = beat.write(mailbox);
        }
    }
}
