//! Cuts short an app's code on the master, in a process that is the caller's and must go on.
//!
//! The code unwinds from its next [`cancellation_point`], through any parallel loop that it is in.

use std::cell::OnceCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hetrun_core::{Error, ErrorKind};

use super::halt::defect;

thread_local! {
    static TOKEN: OnceCell<CancelToken> = const { OnceCell::new() };
}

/// The payload of the unwinding.
struct Cancelled;

#[derive(Clone, Default)]
pub(crate) struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// Makes the calling thread heed this token for the rest of its life.
    pub(crate) fn bind_thread(&self) {
        TOKEN.with(|own| drop(own.set(self.clone())));
    }

    pub(crate) fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Unwinds, without a message, if the calling thread's work has been cancelled. Call it about every
/// millisecond in a long loop, and never while holding a lock. In a command it does nothing.
pub fn cancellation_point() {
    if TOKEN.with(|own| own.get().is_some_and(|token| token.0.load(Ordering::Relaxed))) {
        panic::resume_unwind(Box::new(Cancelled));
    }
}

/// Turns the cancellation of `work` into an error of the kind `Stopped`, and a panic into a failure.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        Err(match payload.is::<Cancelled>() {
            true => Error::new(ErrorKind::Stopped, "cancelled"),
            false => defect(payload),
        })
    })
}
