//! Why a worker died, for the user and for the master.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use hetrun_core::Fault;

/// What CUDA and OpenCL call an allocation that failed.
const MEMORY_ERRORS: [&str; 3] = ["OUT_OF_MEMORY", "OUT_OF_HOST_MEMORY", "ALLOCATION_FAILURE"];

const MEMORY_KILL: &str = "out of memory, killed by signal 9 (SIGKILL)";

#[derive(Clone, Debug)]
pub(crate) struct Death {
    pub(crate) cause: String,
    pub(crate) fault: Fault,
}

impl Death {
    /// From the worker's last words.
    pub(crate) fn reported(cause: String) -> Self {
        let is_memory = MEMORY_ERRORS.iter().any(|name| cause.contains(name));
        Self { cause, fault: if is_memory { Fault::Memory } else { Fault::Own } }
    }

    /// From the last words of a worker whose device cannot run the job.
    pub(crate) fn unfit(cause: String) -> Self {
        Self { cause, fault: Fault::Unfit }
    }

    /// Whether the node's memory ran out, as opposed to a GPU's.
    pub(crate) fn is_kill_for_memory(&self) -> bool {
        self.cause == MEMORY_KILL
    }

    /// From its exit status, and what [`memory_kills`] gave when it started.
    pub(crate) fn observed(status: ExitStatus, memory_kills_before: u64) -> Self {
        let cause = describe_exit(status);
        let crashes = [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGFPE, libc::SIGILL];
        match status.signal() {
            Some(libc::SIGKILL) if memory_kills() > memory_kills_before => {
                Self { cause: MEMORY_KILL.into(), fault: Fault::Memory }
            }
            Some(signal) if !crashes.contains(&signal) => Self { cause, fault: Fault::Outside },
            _ => Self { cause, fault: Fault::Own },
        }
    }
}

/// How many processes the kernel has killed on this node for want of memory, in any cgroup.
pub(crate) fn memory_kills() -> u64 {
    hetrun_device::limits::read_field(Path::new("/proc/vmstat"), "oom_kill").unwrap_or(0)
}

/// The letter for a process's state: `T` if a signal has stopped it, `Z` if it has died.
pub(crate) fn state_of(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

pub(crate) fn describe_exit(status: ExitStatus) -> String {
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
