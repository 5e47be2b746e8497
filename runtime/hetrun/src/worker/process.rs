//! A rank's handle on one of its child processes.

use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use std::{env, io};

use hetrun_device::VISIBLE_DEVICES;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};

use super::channel::Channel;
use super::{Order, PARENT_VARIABLE, Reply};
use crate::comm::launcher;

/// A running child. Dropping it kills it, and whatever it has started.
pub(crate) struct Process {
    child: Child,
    channel: Channel,
    /// Whether its ID has been given back to the system, and must not be signalled.
    is_reaped: bool,
}

impl Process {
    /// Starts this program again. Call it on the main thread: the child dies with the thread
    /// that started it.
    pub(crate) fn spawn(visible_devices: Option<&str>) -> io::Result<Self> {
        let (channel, childs_end) = Channel::pair()?;
        // This path still leads to the running program after a new one has been installed.
        let mut command = Command::new("/proc/self/exe");
        let mut arguments = env::args_os();
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        for name in launcher::variables() {
            command.env_remove(name);
        }
        command.env(PARENT_VARIABLE, std::process::id().to_string());
        command.envs(visible_devices.map(|list| (VISIBLE_DEVICES, list)));
        // In a group of its own, it gets none of the signals that mpirun passes on to its ranks.
        // With no `pre_exec`, this is `posix_spawn`: a fork is not safe after `MPI_Init`.
        let child = command.stdin(childs_end).process_group(0).spawn()?;
        Ok(Self { child, channel, is_reaped: false })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends an order. If the child has gone, [`Self::poll`] will say why.
    pub(crate) fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) {
        if self.channel.send(order, files).is_err() {
            self.kill();
        }
    }

    /// The child's reply if one has come, or the cause of its end.
    pub(crate) fn poll(&mut self) -> Result<Option<Reply>, String> {
        if !wait_for_any([&*self], Duration::ZERO) {
            return Ok(None);
        }
        match self.channel.receive() {
            Ok((Reply::Failed(cause), _)) => Err(cause),
            Ok((reply, _)) => Ok(Some(reply)),
            Err(_) => Err(self.reap().map_or_else(|error| error.to_string(), describe_exit)),
        }
    }

    /// The most memory that the child has held, shared pages included.
    pub(crate) fn peak_memory_bytes(&self) -> u64 {
        let status = format!("/proc/{}/status", self.pid());
        hetrun_device::limits::read_field(Path::new(&status), "VmHWM:").unwrap_or(0) * 1024
    }

    /// Kills the child's process group without waiting for it.
    pub(crate) fn kill(&self) {
        if !self.is_reaped {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
    }

    fn reap(&mut self) -> io::Result<ExitStatus> {
        self.kill();
        self.is_reaped = true;
        self.child.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.reap();
    }
}

/// Sleeps until one of `processes` has replied or ended, or for `timeout`. Tells which it was.
pub(crate) fn wait_for_any<'a>(
    processes: impl IntoIterator<Item = &'a Process>,
    timeout: Duration,
) -> bool {
    let watch = |process: &'a Process| PollFd::new(&process.channel, PollFlags::IN);
    let mut sockets: Vec<PollFd<'_>> = processes.into_iter().map(watch).collect();
    let timeout = Timespec::try_from(timeout).ok();
    rustix::event::poll(&mut sockets, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

fn describe_exit(status: ExitStatus) -> String {
    let names = [
        (libc::SIGKILL, "SIGKILL"),
        (libc::SIGSEGV, "SIGSEGV"),
        (libc::SIGABRT, "SIGABRT"),
        (libc::SIGBUS, "SIGBUS"),
        (libc::SIGFPE, "SIGFPE"),
        (libc::SIGILL, "SIGILL"),
        (libc::SIGTERM, "SIGTERM"),
        (libc::SIGINT, "SIGINT"),
        (libc::SIGXCPU, "SIGXCPU"),
    ];
    match (status.signal(), status.code()) {
        (Some(signal), _) => match names.iter().find(|(number, _)| *number == signal) {
            Some((_, name)) => format!("killed by signal {signal} ({name})"),
            None => format!("killed by signal {signal}"),
        },
        (None, code) => format!("exited with status {}", code.unwrap_or(-1)),
    }
}
