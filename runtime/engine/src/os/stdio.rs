//! Diagnostics on stderr, and results on stdout.
//!
//! A write to stderr never holds up the job, which must go on hearing signals and its walltime.
//! Text that the reader does not take, as under `2>&1 | less`, is kept until it does.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use hetrun_core::{Error, cannot};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ioctl_fionread};

use super::signals;

/// How long a reader may pause before the job goes on without it.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

/// How long a launcher may take to read a rank's last output.
const LAUNCHER_PATIENCE: Duration = Duration::from_secs(5);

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

/// Waits until the launcher has read this rank's output. MPICH's may drop the rest at an abort.
pub fn await_launcher_reading() {
    let deadline = Instant::now() + LAUNCHER_PATIENCE;
    let mut backlog = BACKLOG.lock().unwrap_or_else(PoisonError::into_inner);
    while !backlog.is_empty() && Instant::now() < deadline {
        drain(&mut backlog, deadline.saturating_duration_since(Instant::now()));
    }
    drop(backlog);
    let pause = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
    for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
        // With no events asked for, the poll ends early only if the reader has gone.
        let mut reader = [PollFd::new(&stream, PollFlags::empty())];
        while fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo())
            && ioctl_fionread(stream).is_ok_and(|unread| unread > 0)
            && Instant::now() < deadline
            && matches!(poll(&mut reader, Some(&pause)), Ok(0) | Err(Errno::INTR))
        {}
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
