//! Waiting that costs next to nothing: MPI's own waits spin, on a core that a worker needs.

use std::time::{Duration, Instant};

/// The master's longest sleep, which is the longest that a request waits for its grant.
pub const SLEEP_MAX: Duration = Duration::from_millis(8);
/// An answer that comes this soon is worth spinning for.
const SPIN: Duration = Duration::from_micros(100);

/// Sleeps that grow with the time since something last happened.
pub(crate) struct Backoff {
    since: Instant,
}

impl Backoff {
    pub(crate) fn new() -> Self {
        Self { since: Instant::now() }
    }

    /// Sleeps so that a wait ends about an eighth later than it could have, at worst.
    pub(crate) fn sleep(&self) {
        match self.since.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 8).min(SLEEP_MAX)),
        }
    }
}
