//! Starts a task's program.
//!
//! A task must die if its runner is killed, which takes a call between the fork and the exec. With
//! such a call, the standard library copies the runner's address space, and that is a large part of
//! a short task's time. So the child here borrows the runner's memory, as in `posix_spawn`.
//!
//! The program's own children must die too. So each task inherits the reading end of a *lifeline*, a
//! pipe that only the runner could write to. When that closes, the kernel kills the task's process group.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::{env, ptr};

use rustix::process::{Pid, WaitOptions};

/// Room for `execvpe`, which may copy a pointer for each argument to run a script with no `#!`.
const STACK_BYTES: usize = 2 << 20;

/// Chooses the signal of `O_ASYNC`.
const F_SETSIG: c_int = 10;

pub(super) struct Spawner {
    lifeline: (PipeReader, PipeWriter),
    /// As `NAME=VALUE`.
    environment: Vec<CString>,
    /// Of `u128`, for its alignment.
    stack: Vec<u128>,
}

/// What the child reads, and where it leaves the cause of a failure.
struct Plan {
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    streams: [RawFd; 2],
    lifeline: RawFd,
    errno: c_int,
}

impl Spawner {
    /// Its programs get this process's variables, and these `variables`, of which the later count.
    pub(super) fn new(variables: impl Iterator<Item = (String, String)>) -> io::Result<Self> {
        let added = variables.map(|(name, value)| (name.into(), value.into()));
        let all: BTreeMap<OsString, OsString> = env::vars_os().chain(added).collect();
        let entry = |(name, value): (OsString, OsString)| {
            CString::new([name, value].join("=".as_ref()).into_encoded_bytes())
        };
        let environment = all.into_iter().map(entry).collect::<Result<_, _>>()?;
        let lifeline = io::pipe()?;
        for (command, value) in [(F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)] {
            // SAFETY: the descriptor is open, and these commands take an integer.
            if unsafe { libc::fcntl(lifeline.0.as_raw_fd(), command, value) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        // A task that asked for a password on the terminal would be stopped, and wait for ever.
        if let Ok(terminal) = File::open("/dev/tty") {
            // SAFETY: the descriptor is open, and this request takes no argument.
            unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
        }
        Ok(Self { lifeline, environment, stack: vec![0; STACK_BYTES / size_of::<u128>()] })
    }

    /// Starts the command `words` with this process's stdin, and `streams` as stdout and stderr.
    pub(super) fn spawn(
        &mut self,
        words: &[OsString],
        streams: [PipeWriter; 2],
    ) -> io::Result<Pid> {
        let words = words.iter().map(|word| CString::new(word.as_encoded_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let mut plan = Plan {
            arguments: pointers(&words),
            environment: pointers(&self.environment),
            streams: streams.each_ref().map(AsRawFd::as_raw_fd),
            lifeline: self.lifeline.0.as_raw_fd(),
            errno: 0,
        };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        let top = self.stack.as_mut_ptr_range().end;
        // SAFETY: this thread is suspended until the child has called exec or exited. Until then the
        // child alone uses the stack and the plan, and all that the plan points to stays alive.
        let pid = unsafe { libc::clone(become_task, top.cast(), flags, (&raw mut plan).cast()) };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        if plan.errno != 0 {
            let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
            return Err(io::Error::from_raw_os_error(plan.errno));
        }
        Ok(pid)
    }
}

/// A list that ends with a null, as exec takes it.
fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
}

extern "C" fn become_task(plan: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its plan, and does not run meanwhile. None of these calls allocates or
    // takes a lock. The runner's signal handlers, which may run here, only set flags and write to a
    // socket. The child has its own descriptors and dispositions, so the runner's stay as they are.
    unsafe {
        let plan = &mut *plan.cast::<Plan>();
        // hetrun ignores these, and a program would inherit that.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
        // In a group of its own, a script's `kill 0` reaches only the task.
        if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) == 0
            && libc::setpgid(0, 0) == 0
            && libc::fcntl(plan.lifeline, libc::F_SETOWN, -libc::getpid()) == 0
            && libc::fcntl(plan.lifeline, libc::F_SETFD, 0) == 0
            && libc::dup2(plan.streams[0], libc::STDOUT_FILENO) >= 0
            && libc::dup2(plan.streams[1], libc::STDERR_FILENO) >= 0
        {
            libc::execvpe(plan.arguments[0], plan.arguments.as_ptr(), plan.environment.as_ptr());
        }
        plan.errno = *libc::__errno_location();
        libc::_exit(1)
    }
}
