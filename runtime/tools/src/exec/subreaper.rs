//! The process between a rank and a user's program.
//!
//! A program may start others, which may leave its process group. This process is their
//! *subreaper* (`PR_SET_CHILD_SUBREAPER`), so it inherits them all. When the program ends, when its
//! rank says so, or when its rank has died, it ends every one of them.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use hetrun_device::bind_thread;
use hetrun_engine::os::descendants::signal_descendants;
use hetrun_engine::os::signals::SIGNALS;
use hetrun_engine::os::{halt, proc, tee};
use hetrun_engine::worker::channel::Channel;
use hetrun_engine::worker::death::Death;
use hetrun_engine::worker::handle::wait_for_any;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Pid, Signal};

use super::messages::{ProgramOrder, ProgramStart, ProgramState};
use crate::programs::{GRACE, ORPHAN_GRACE, STOP_WAIT, become_subreaper, default_variables, reap};

struct Subreaper<'a> {
    channel: &'a Channel,
    /// Becomes readable when a child has ended.
    child_ends: UnixStream,
}

/// Runs programs, one at a time, until the rank has gone.
pub(crate) fn serve(channel: &Channel) -> ! {
    let run_all = || {
        let subreaper = Subreaper { channel, child_ends: become_subreaper()? };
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
        let pid = match start(program) {
            Ok(pid) => pid,
            Err(cause) => return Ok(ProgramState::Unstartable(cause.to_string())),
        };
        self.channel.send(&ProgramState::Running(pid.as_raw_pid() as u32).reply(), &[])?;
        let (status, is_ordered_to_end) = loop {
            if let (Some(status), _) = reap(Some(pid)) {
                self.await_stop(status);
                break (Some(status), false);
            }
            if self.sleep(None, true) {
                // The only order that comes now is to end the program.
                let grace = match self.channel.receive()?.0 {
                    ProgramOrder::End(grace) => grace,
                    _ => GRACE,
                };
                break (self.end_all(grace, Some(pid)), true);
            }
        };
        self.end_all(ORPHAN_GRACE, None);
        tee::finish(|| !is_ordered_to_end && !self.sleep(Some(Duration::ZERO), true));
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

fn start(program: &ProgramStart) -> io::Result<Pid> {
    bind_thread(&program.cpus);
    let mut command = Command::new(&program.words[0]);
    command.args(&program.words[1..]).envs(program.variables.iter().cloned()).stdin(Stdio::null());
    command.envs(default_variables(program.threads));
    program.logs.as_ref().map(|logs| logs.redirect(&mut command)).transpose()?;
    // SAFETY: the closure makes two system calls, which are safe between a fork and an exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    #[allow(clippy::zombie_processes, reason = "`reap` waits for every child")]
    let child = command.spawn()?;
    Ok(Pid::from_child(&child))
}
