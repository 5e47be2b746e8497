//! A rank's handle on one of its child processes.

use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, io};

use hetrun_device::VISIBLE_DEVICES;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};

use super::channel::Channel;
use super::death::{self, Death};
use super::logs::Logs;
use super::{Order, PARENT_VARIABLE, Reply};
use crate::comm::launcher;

/// A killed child that is stuck in a driver is waited for no longer than this.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to start a child. Its entry point and its arguments are this program's own.
#[derive(Default)]
pub(crate) struct WorkerSpec<'a> {
    pub(crate) visible_devices: Option<&'a str>,
    pub(crate) logs: Option<Logs>,
}

/// A running child. Dropping it kills it, and whatever it has started.
pub(crate) struct Process {
    child: Child,
    channel: Channel,
    memory_kills_before: u64,
    /// Why it is dying, if that is known before it has gone.
    doom: Option<Death>,
    /// Whether its ID has been given back to the system, and must not be signalled.
    is_reaped: bool,
}

impl Process {
    /// Starts this program again. Call it on the main thread: the child dies with the thread
    /// that started it.
    pub(crate) fn spawn(spec: WorkerSpec<'_>) -> io::Result<Self> {
        let (channel, childs_end) = Channel::pair()?;
        // This path still leads to the running program after a new one has been installed.
        let mut command = Command::new("/proc/self/exe");
        let mut arguments = env::args_os();
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        for name in launcher::variables() {
            command.env_remove(name);
        }
        command.env(PARENT_VARIABLE, std::process::id().to_string());
        command.envs(spec.visible_devices.map(|list| (VISIBLE_DEVICES, list)));
        spec.logs.map(|logs| logs.redirect(&mut command)).transpose()?;
        let memory_kills_before = death::memory_kills();
        // In a group of its own, it gets none of the signals that mpirun passes on to its ranks.
        // With no `pre_exec`, this is `posix_spawn`: a fork is not safe after `MPI_Init`.
        let child = command.stdin(childs_end).process_group(0).spawn()?;
        Ok(Self { child, channel, memory_kills_before, doom: None, is_reaped: false })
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

    /// The child's reply if one has come, or why it has died. By then all its threads are gone,
    /// so that its successor may have its memory.
    pub(crate) fn poll(&mut self) -> Result<Option<Reply>, Death> {
        if !wait_for_any([&*self], Duration::ZERO) {
            return Ok(None);
        }
        match self.channel.receive() {
            Ok((Reply::Failed(cause), _)) => self.condemn(Death::reported(cause)),
            Ok((reply, _)) => return Ok(self.doom.is_none().then_some(reply)),
            Err(_) => {
                self.kill();
                self.is_reaped = true;
                let observed = match self.child.wait() {
                    Ok(status) => Death::observed(status, self.memory_kills_before),
                    Err(error) => Death::reported(error.to_string()),
                };
                return Err(self.doom.take().unwrap_or(observed));
            }
        }
        Ok(None)
    }

    /// Kills the child, and has [`Self::poll`] give this as the reason.
    pub(crate) fn condemn(&mut self, death: Death) {
        self.doom.get_or_insert(death);
        self.kill();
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
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        while !self.is_reaped && wait_for_any([&*self], EXIT_TIMEOUT) {
            let _ = self.poll();
        }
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
