//! Lets the program that makes a library call watch the call, and interrupt it.
//!
//! hetrun installs no signal handler in someone else's program. An interpreter such as Python's has
//! handlers of its own, and only needs to be asked now and then whether one of them has run.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hetrun_core::{Error, ErrorKind};

use super::signals;

/// What stands for an interrupt where a signal's name would.
pub const INTERRUPT: &str = "an interrupt";
/// How long a chunk may take to finish after an interrupt.
pub const PATIENCE_S: f64 = 0.3;

/// Watches one call. It is asked only on the thread that makes the call.
pub trait Observer {
    /// Whether the call is to stop. This is asked very often, and once true it stays true.
    fn is_interrupted(&self) -> bool;

    /// On rank 0: the part `done` of the call, from 0 to 1, and a `text` with its rate and the time left.
    /// Returns whether the observer has shown that. If not, hetrun draws a bar on any terminal.
    fn show_progress(&self, done: f64, text: &str) -> bool;
}

thread_local! {
    static OBSERVER: RefCell<Option<Rc<dyn Observer>>> = const { RefCell::new(None) };
    static IS_TAKEN: Cell<bool> = const { Cell::new(false) };
}

/// What an interrupted call returns.
pub(crate) fn interruption() -> Error {
    Error::new(ErrorKind::Interrupted, "the call was interrupted")
}

/// Fails if the caller wants this thread's call to stop.
pub fn check_interrupt() -> Result<(), Error> {
    if is_interrupted() { Err(interruption()) } else { Ok(()) }
}

/// Does `work`, which must not panic, while `observer` watches.
pub fn observe<T>(observer: Rc<dyn Observer>, work: impl FnOnce() -> T) -> T {
    let outer = (OBSERVER.replace(Some(observer)), IS_TAKEN.replace(false));
    let result = work();
    OBSERVER.set(outer.0);
    IS_TAKEN.set(outer.1);
    result
}

/// The observer of the call that this thread is making, if there is one.
pub fn observer() -> Option<Rc<dyn Observer>> {
    OBSERVER.with_borrow(Clone::clone)
}

/// Whether the caller wants this thread's call to stop.
pub fn is_interrupted() -> bool {
    observer().is_some_and(|observer| observer.is_interrupted())
}

/// The name of the latest signal that has asked this process to stop, or of the caller's interrupt.
pub(crate) fn latest_signal() -> Option<&'static str> {
    signals::latest().or_else(|| is_interrupted().then_some(INTERRUPT))
}

/// As [`is_interrupted`], but true only once in a call.
pub fn take_interrupt() -> bool {
    is_interrupted() && !IS_TAKEN.replace(true)
}
