//! The signals that ask a job to save and stop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::flag;

pub const SIGNALS: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGUSR1];
const NAMES: [&str; SIGNALS.len()] = ["SIGTERM", "SIGINT", "SIGUSR1"];

/// One more than the place in `NAMES` of the latest signal.
static LATEST: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
/// The same, until it is taken.
static UNTAKEN: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Catches the signals from now on. Call it after `MPI_Init`, which displaces handlers.
/// A second Ctrl-C still ends the process at once.
pub fn catch() {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    // These fail only for signals that cannot be caught.
    let _ = flag::register_conditional_default(libc::SIGINT, Arc::clone(&is_interrupted));
    let _ = flag::register(libc::SIGINT, is_interrupted);
    for (place, signal) in SIGNALS.into_iter().enumerate() {
        let _ = flag::register_usize(signal, Arc::clone(&LATEST), place + 1);
        let _ = flag::register_usize(signal, Arc::clone(&UNTAKEN), place + 1);
    }
}

/// Whether any has come, taken or not.
pub fn has_come() -> bool {
    latest().is_some()
}

/// The name of the latest signal, taken or not.
pub(crate) fn latest() -> Option<&'static str> {
    name(LATEST.load(Ordering::Relaxed))
}

/// The name of a signal that has come since the last call.
pub fn take() -> Option<&'static str> {
    name(UNTAKEN.swap(0, Ordering::Relaxed))
}

fn name(number: usize) -> Option<&'static str> {
    number.checked_sub(1).map(|place| NAMES[place])
}
