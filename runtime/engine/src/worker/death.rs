//! Why a worker died, for the user and for the master.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use hetrun_core::{Error, ErrorKind, Fault};

use crate::os::proc::memory_kills;

const MEMORY_KILL: &str = "out of memory, killed by signal 9 (SIGKILL)";

#[derive(Clone, Debug)]
pub struct Death {
    pub cause: String,
    pub fault: Fault,
}

impl Death {
    /// From the worker's last words.
    pub(crate) fn reported(error: Error) -> Self {
        let fault = match error.kind() {
            ErrorKind::Unsupported => Fault::Unfit,
            ErrorKind::OutOfMemory => Fault::Memory,
            _ => Fault::Own,
        };
        Self { cause: error.to_string(), fault }
    }

    /// Whether the node's memory ran out, as opposed to a GPU's.
    pub(crate) fn is_kill_for_memory(&self) -> bool {
        self.cause == MEMORY_KILL
    }

    /// From its exit status, and what [`memory_kills`] gave when it started.
    pub fn observed(status: ExitStatus, memory_kills_before: u64) -> Self {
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

pub fn describe_exit(status: ExitStatus) -> String {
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
