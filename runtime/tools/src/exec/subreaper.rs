//! The process between a rank and a user's program.
//!
//! A program may start others, which may leave its process group. This process is their
//! *subreaper* (`PR_SET_CHILD_SUBREAPER`), so it inherits them all. When the program ends, when its
//! rank says so, or when its rank has died, it ends every one of them.

use std::env;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use hetrun_engine::os::descendants::{adopt_orphans, signal_descendants};
use hetrun_engine::os::signals::SIGNALS;
use hetrun_engine::os::{halt, proc};
use hetrun_engine::worker::channel::Channel;
use hetrun_engine::worker::death::Death;
use hetrun_engine::worker::handle::wait_for_any;
use hetrun_engine::worker::stop_signals;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::thread::CpuSet;

use super::messages::{ProgramOrder, ProgramStart, ProgramState};

/// The time between SIGTERM and SIGKILL for a program that is told to end.
pub(super) const GRACE: Duration = Duration::from_secs(10);
/// The same for what it leaves behind, and for a program whose rank has died.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);
/// How long the news of a signal to the whole job may take to reach a subreaper.
const STOP_WAIT: Duration = Duration::from_secs(1);

struct Subreaper<'a> {
    channel: &'a Channel,
    /// Becomes readable when a child has ended.
    child_ends: UnixStream,
}

/// Runs programs, one at a time, until the rank has gone.
pub(crate) fn serve(channel: &Channel) -> ! {
    let run_all = || {
        // This process must outlive its rank, to clean up.
        process::set_parent_process_death_signal(None)?;
        stop_signals::ignore()?;
        adopt_orphans()?;
        let (child_ends, writer) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, writer)?;
        child_ends.set_nonblocking(true)?;
        let subreaper = Subreaper { channel, child_ends };
        loop {
            if let ProgramOrder::Run(program) = &channel.receive()?.0 {
                let outcome = subreaper.run(program);
                subreaper.end_all(ORPHAN_GRACE, None);
                channel.send(&outcome?.reply(), &[])?;
            }
        }
    };
    let _: io::Result<()> = run_all();
    halt::exit_now(0)
}

impl Subreaper<'_> {
    fn run(&self, program: &ProgramStart) -> io::Result<ProgramState> {
        let memory_kills = proc::memory_kills();
        let (pid, tees) = match start(program) {
            Ok(started) => started,
            Err(cause) => return Ok(ProgramState::Unstartable(cause.to_string())),
        };
        self.channel.send(&ProgramState::Running(pid.as_raw_pid() as u32).reply(), &[])?;
        let status = loop {
            if let (Some(status), _) = reap(Some(pid)) {
                self.await_stop(status);
                break Some(status);
            }
            if self.sleep(None, true) {
                // The only order that comes now is to end the program.
                let grace = match self.channel.receive()?.0 {
                    ProgramOrder::End(grace) => grace,
                    _ => GRACE,
                };
                break self.end_all(grace, Some(pid));
            }
        };
        self.end_all(ORPHAN_GRACE, None);
        tees.into_iter().for_each(|tee| drop(tee.join()));
        let failure = status.filter(|status| !status.success());
        Ok(ProgramState::Ended(failure.map(|status| Death::observed(status, memory_kills).cause)))
    }

    /// A program that a stop signal has ended has not failed if the whole job got that signal. The
    /// rank's order to end it then comes soon.
    fn await_stop(&self, status: ExitStatus) {
        // A shell adds 128 to the signal that has killed its child.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        if signal.is_some_and(|signal| SIGNALS.contains(&signal)) {
            let deadline = Instant::now() + STOP_WAIT;
            while Instant::now() < deadline && !wait_for_any([self.channel.as_fd()], STOP_WAIT / 10)
            {
            }
        }
    }

    /// Sleeps until a child ends, or perhaps the rank speaks or dies. Tells whether it was the rank.
    fn sleep(&self, timeout: Option<Duration>, heeds_rank: bool) -> bool {
        let mut watched = [
            PollFd::new(&self.child_ends, PollFlags::IN),
            PollFd::new(self.channel, PollFlags::IN),
        ];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = rustix::event::poll(&mut watched[..1 + usize::from(heeds_rank)], timeout.as_ref());
        let _ = (&self.child_ends).read(&mut [0; 64]);
        !watched[1].revents().is_empty()
    }

    /// Ends all descendants, politely at first. Returns the status of `main`, if it was among them.
    fn end_all(&self, grace: Duration, main: Option<Pid>) -> Option<ExitStatus> {
        let (mut deadline, mut status, mut is_heeding) =
            (Instant::now() + grace, None, main.is_some());
        signal_descendants(&[Signal::TERM, Signal::CONT]);
        loop {
            let (found, has_children) = reap(main);
            status = status.or(found);
            if !has_children {
                return status;
            }
            if Instant::now() >= deadline {
                signal_descendants(&[Signal::KILL]);
            }
            if self.sleep(Some(Duration::from_millis(20)), is_heeding) {
                (deadline, is_heeding) = (deadline.min(Instant::now() + ORPHAN_GRACE), false);
            }
        }
    }
}

/// PBS sets `OMP_NUM_THREADS` in every job, to the same as `NCPUS`.
fn is_set_by_user(name: &str) -> bool {
    let is_under_pbs = name == "OMP_NUM_THREADS" && env::var_os("PBS_JOBID").is_some();
    env::var_os(name).is_some_and(|value| !is_under_pbs || Some(value) != env::var_os("NCPUS"))
}

fn start(program: &ProgramStart) -> io::Result<(Pid, Vec<std::thread::JoinHandle<()>>)> {
    let mut cpus = CpuSet::new();
    program
        .cpus
        .iter()
        .map(|cpu| *cpu as usize)
        .filter(|cpu| *cpu < CpuSet::MAX_CPU)
        .for_each(|cpu| cpus.set(cpu));
    // A job that cannot bind is slower, not wrong.
    let _ = rustix::thread::sched_setaffinity(None, &cpus);
    let mut command = Command::new(&program.words[0]);
    command.args(&program.words[1..]).envs(program.variables.iter().cloned()).stdin(Stdio::null());
    // Python holds back what it prints to a pipe or a file, and loses that when a signal ends it.
    let defaults = [("OMP_NUM_THREADS", program.threads), ("PYTHONUNBUFFERED", 1)];
    for (name, value) in defaults.into_iter().filter(|(name, _)| !is_set_by_user(name)) {
        command.env(name, value.to_string());
    }
    let tees = program.logs.as_ref().map(|logs| logs.redirect(&mut command)).transpose()?;
    // SAFETY: the closure makes two system calls, which are safe between a fork and an exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    #[allow(clippy::zombie_processes, reason = "`reap` waits for every child")]
    let child = command.spawn()?;
    Ok((Pid::from_child(&child), tees.unwrap_or_default()))
}

/// Collects the children that have ended. Returns the status of `main` if it was one, and whether
/// any are left.
fn reap(main: Option<Pid>) -> (Option<ExitStatus>, bool) {
    let mut found = None;
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if Some(pid) == main => {
                found = Some(ExitStatus::from_raw(status.as_raw()))
            }
            Ok(Some(_)) => {}
            Ok(None) => return (found, true),
            Err(_) => return (found, false),
        }
    }
}
