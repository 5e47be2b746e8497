//! A rank's handle on one of its child processes.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, io};

use hetrun_core::Error;
use hetrun_device::{VISIBLE_DEVICES, repeated_gpu_list};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use serde::Serialize;

use super::channel::Channel;
use super::death::Death;
use super::handle::{Handle, wait_for_any};
use super::logs::Logs;
use super::orders::{Order, PARENT_VARIABLE, Reply};
use crate::comm::launcher;
use crate::os::proc;

/// A killed child that is stuck in a driver is waited for no longer than this.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to start a child.
#[derive(Default)]
pub struct WorkerSpec<'a> {
    pub visible_devices: Option<&'a str>,
    pub logs: Option<Logs>,
}

/// A running child. Dropping it kills it, and whatever it has started.
pub struct Process {
    child: Child,
    channel: Channel,
    memory_kills_before: u64,
    /// Why it is dying, if that is known before it has gone.
    known_cause: Option<Death>,
    /// Whether its ID has been given back to the system, and must not be signalled.
    is_reaped: bool,
    /// The process that started it. A fork of a library's caller must leave the worker alone.
    parent: u32,
    /// Whether a drop waits for its end. A driver may take a second to let a killed process go.
    is_awaited: bool,
}

/// This program, with its arguments.
fn own_command() -> Command {
    // This path still leads to the running program after a new one has been installed.
    let mut command = Command::new("/proc/self/exe");
    let mut arguments = env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command
}

impl Process {
    /// Starts this program again, with its arguments. The child dies with the thread that calls this.
    pub fn spawn(spec: WorkerSpec<'_>) -> io::Result<Self> {
        Self::spawn_without(own_command(), &[], spec)
    }

    /// The same for a device's worker, which is this program unless there is another `command`.
    pub(crate) fn spawn_worker(command: Option<Command>, spec: WorkerSpec<'_>) -> io::Result<Self> {
        let command = command.unwrap_or_else(own_command);
        Self::spawn_without(command, &hetrun_device::PRECISION_VARIABLES, spec)
    }

    /// Starts `command` without these `variables` of the environment.
    fn spawn_without(
        mut command: Command,
        variables: &[&str],
        spec: WorkerSpec<'_>,
    ) -> io::Result<Self> {
        for name in variables.iter().copied().chain(repeated_gpu_list()) {
            command.env_remove(name);
        }
        Self::spawn_as(command, PARENT_VARIABLE, spec)
    }

    /// Starts a child that may become a GPU's worker. Until it does, its end is not waited for.
    pub(crate) fn spawn_early(visible_devices: Option<&str>) -> io::Result<Self> {
        let spec = WorkerSpec { visible_devices, logs: None };
        let mut child = Self::spawn_worker(None, spec)?;
        child.is_awaited = false;
        Ok(child)
    }

    /// Starts any `command`, which finds this process's ID in `variable`.
    pub fn spawn_as(
        mut command: Command,
        variable: &str,
        spec: WorkerSpec<'_>,
    ) -> io::Result<Self> {
        let (channel, childs_end) = Channel::pair()?;
        for name in launcher::variables() {
            command.env_remove(name);
        }
        command.env(variable, std::process::id().to_string());
        command.envs(spec.visible_devices.map(|list| (VISIBLE_DEVICES, list)));
        spec.logs.map(|logs| logs.redirect(&mut command)).transpose()?;
        let memory_kills_before = proc::memory_kills();
        // In a group of its own, it gets none of the signals that mpirun passes on to its ranks.
        // With no `pre_exec`, this is `posix_spawn`: a fork is not safe after `MPI_Init`.
        let child = command.stdin(childs_end).process_group(0).spawn()?;
        Ok(Self {
            child,
            channel,
            memory_kills_before,
            known_cause: None,
            is_reaped: false,
            parent: std::process::id(),
            is_awaited: true,
        })
    }

    /// Sends a message of any type. If the child has gone, [`Handle::poll`] will say why.
    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd<'_>]) {
        if self.channel.send(message, files).is_err() {
            self.kill();
        }
    }

    /// Lets the child go on, if a signal has stopped it.
    pub fn wake(&self) {
        if !self.is_reaped && proc::state_of(self.pid()) == Some('T') {
            let _ = rustix::process::kill_process(Pid::from_child(&self.child), Signal::CONT);
        }
    }
}

impl Handle for Process {
    fn pid(&self) -> u32 {
        self.child.id()
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) {
        self.send(order, files);
    }

    fn poll(&mut self) -> Result<Option<Reply>, Death> {
        if !wait_for_any([self.socket()], Duration::ZERO) {
            return Ok(None);
        }
        match self.channel.receive() {
            Ok((Reply::Failed(error), _)) => self.kill_because(Death::reported(error)),
            Ok((reply, _)) => return Ok(self.known_cause.is_none().then_some(reply)),
            Err(_) => {
                self.kill();
                self.is_reaped = true;
                let observed = match self.child.wait() {
                    Ok(status) => Death::observed(status, self.memory_kills_before),
                    // A library's caller may ignore SIGCHLD, or collect all children itself.
                    Err(_) => Death::reported(Error::failure(
                        "it has died, and the program has taken its exit status",
                    )),
                };
                return Err(self.known_cause.take().unwrap_or(observed));
            }
        }
        Ok(None)
    }

    fn kill_because(&mut self, death: Death) {
        self.known_cause.get_or_insert(death);
        self.kill();
    }

    /// Its whole process group goes.
    fn kill(&self) {
        if !self.is_reaped {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
    }

    fn set_awaited(&mut self, is_awaited: bool) {
        self.is_awaited = is_awaited;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.is_reaped |= self.parent != std::process::id();
        self.kill();
        if !self.is_reaped && !self.is_awaited {
            let pid = Some(Pid::from_child(&self.child));
            let reap = move || retry_on_intr(|| waitpid(pid, WaitOptions::empty()));
            self.is_reaped = std::thread::Builder::new().spawn(reap).is_ok();
        }
        while !self.is_reaped && wait_for_any([self.socket()], EXIT_TIMEOUT) {
            let _ = self.poll();
        }
    }
}
