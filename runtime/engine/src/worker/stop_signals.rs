//! What a rank's children do about the signals that ask a job to stop.
//!
//! `qdel`, `qsig` and `scancel` signal every process of the job. A worker that died at once would
//! lose its chunk and be reported as failed, so it leaves its rank the time to stop it.
//! These are handlers, since the programs that a child starts would inherit an ignored signal.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use signal_hook::{flag, low_level};

use crate::os::signals::SIGNALS;

/// If its rank has not ended a worker by then, the signal was meant for the worker alone.
const DELAY: Duration = Duration::from_secs(3);

/// Lets the signals end this process only after a while. A second call does nothing.
pub(super) fn put_off() -> io::Result<()> {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.swap(true, Ordering::SeqCst) {
        return Ok(());
    }
    let ((mut reader, writer), latest) = (UnixStream::pair()?, Arc::new(AtomicUsize::new(0)));
    for signal in SIGNALS {
        flag::register_usize(signal, Arc::clone(&latest), signal as usize)?;
        low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    let wait = move || {
        reader.read_exact(&mut [0])?;
        thread::sleep(DELAY);
        low_level::emulate_default_handler(latest.load(Ordering::SeqCst) as i32)
    };
    thread::Builder::new().name("hetrun-signals".into()).spawn(wait).map(drop)
}

/// For the subreaper of a user's program, which ends by itself once its rank has gone.
pub fn ignore() -> io::Result<()> {
    SIGNALS.into_iter().try_for_each(|signal| flag::register(signal, Arc::default()).map(drop))
}
