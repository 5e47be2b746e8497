//! The child processes of a launch: its jobs' `mpirun`, and short commands whose output it wants.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use hetrun_engine::os::capture::Capture;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

/// How long an `mpirun` gets to end its ranks before it is killed. One with a silent node never does.
const END_GRACE: Duration = Duration::from_millis(300);
/// Long enough to load a program from a busy shared disk.
const ASK_TIMEOUT: Duration = Duration::from_secs(120);
const ANSWER_BYTES_MAX: u64 = 64 << 10;
/// Signals its process group when its input closes.
const GUARD: &str = "trap '' HUP INT TERM USR1; read -r _; kill -s TERM 0; kill -s CONT 0";

/// An `mpirun`. Dropping it ends it, with its whole process group.
pub(super) struct ProcessGroup {
    child: Child,
    /// Ends the group if the launch dies, and so an `mpirun` behind a wrapper script too.
    guard: Option<Child>,
    /// Whether an exit with 0 is no proof that its ranks have finished.
    pub(super) may_hide_loss: bool,
}

impl ProcessGroup {
    /// The caller chooses the command's input. A pipe stays open and empty until this is dropped.
    pub(super) fn start(command: &mut Command) -> io::Result<Self> {
        // SAFETY: the closure makes one system call, which is safe between a fork and an exec.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                Ok(())
            })
        };
        // In a group of its own, it does not get the Ctrl-C that asks the launch to stop cleanly.
        let child = command.process_group(0).spawn()?;
        let mut own = Self { child, guard: None, may_hide_loss: false };
        let mut guard = Command::new("/bin/sh");
        guard.args(["-c", GUARD, "hetrun-guard"]).process_group(own.pid() as i32);
        own.guard =
            Some(guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        Ok(own)
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its exit status as a shell would give it, once it has ended. It stays a zombie until it
    /// is dropped, so that its group's ID cannot pass to another.
    pub(super) fn poll(&self) -> Option<i32> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status =
            rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.child)), options).ok()??;
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    }

    fn wait_until(&self, deadline: Instant) -> Option<i32> {
        while self.poll().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        self.poll()
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let pid = Pid::from_child(&self.child);
        let _ = rustix::process::kill_process(pid, Signal::TERM);
        self.wait_until(Instant::now() + END_GRACE);
        let _ = rustix::process::kill_process_group(pid, Signal::KILL);
        let _ = self.child.wait();
        let _ = self.guard.as_mut().map(Child::wait);
    }
}

/// A command that must end in time, and whose output is kept.
pub(super) struct Query {
    running: ProcessGroup,
    capture: Capture,
    started: Instant,
    timeout: Duration,
}

pub(super) struct QueryOutput {
    pub(super) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Query {
    pub(super) fn start(command: &mut Command, timeout: Duration) -> io::Result<Self> {
        let capture = Capture::attach(command)?;
        Ok(Self {
            running: ProcessGroup::start(command)?,
            capture,
            started: Instant::now(),
            timeout,
        })
    }

    pub(super) fn finish(self) -> io::Result<QueryOutput> {
        let late =
            || io::Error::other(format!("it gave no answer in {} s", self.timeout.as_secs()));
        let code = self.running.wait_until(self.started + self.timeout).ok_or_else(late)?;
        let (stdout, stderr) = self.capture.read(ANSWER_BYTES_MAX)?;
        Ok(QueryOutput { code, stdout, stderr })
    }
}

pub(super) fn ask(program: &Path, arguments: &[&str]) -> io::Result<QueryOutput> {
    Query::start(Command::new(program).args(arguments).stdin(Stdio::null()), ASK_TIMEOUT)?.finish()
}
