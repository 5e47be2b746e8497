//! Diagnostics on stderr, and results on stdout.
//!
//! A write to stderr never holds up the job, which must go on hearing signals and its walltime.
//! Text that the reader does not take, as under `2>&1 | less`, is kept until it does.

use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hetrun_core::{Error, cannot};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::signals;

/// How long a reader may pause before the job goes on without it.
const PATIENCE: Duration = Duration::from_secs(1);

static BACKLOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// One write for the whole text keeps it in one piece under `mpirun`.
pub(crate) fn show(text: &str) {
    let mut backlog = BACKLOG.lock().unwrap_or_else(PoisonError::into_inner);
    let patience = if backlog.is_empty() { PATIENCE } else { Duration::ZERO };
    backlog.extend_from_slice(text.as_bytes());
    drain(&mut backlog, patience);
}

/// Waits until the reader has taken all, or a signal has come.
pub(crate) fn flush() {
    let mut backlog = BACKLOG.lock().unwrap_or_else(PoisonError::into_inner);
    while !backlog.is_empty() && !signals::has_come() {
        drain(&mut backlog, PATIENCE);
    }
}

fn drain(backlog: &mut Vec<u8>, patience: Duration) {
    let (stderr, timeout) = (std::io::stderr(), Timespec::try_from(patience).ok());
    while !backlog.is_empty() {
        // A pipe that has room takes this much without blocking.
        let part = &backlog[..backlog.len().min(libc::PIPE_BUF)];
        let written = match poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], timeout.as_ref()) {
            Ok(0) => return,
            ready => ready.and_then(|_| rustix::io::write(&stderr, part)),
        };
        match written {
            Ok(bytes @ 1..) => drop(backlog.drain(..bytes)),
            Err(Errno::INTR | Errno::AGAIN) => {}
            // A closed stderr is no reason to lose a job.
            _ => backlog.clear(),
        }
    }
}

pub fn error(message: &str) {
    show(&format!("hetrun: error: {message}\n"));
}

pub fn warning(message: &str) {
    show(&format!("hetrun: warning: {message}\n"));
}

/// Something that the user must see, even with `--quiet`, and that is no fault.
pub fn notice(message: &str) {
    show(&format!("hetrun: {message}\n"));
}

/// Prints results. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<(), Error> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.map_err(cannot("write to stdout")),
    }
}
