//! Waiting that costs next to nothing: MPI's own waits spin, on a core that a worker needs.

use std::time::{Duration, Instant};

/// The master's longest sleep, which is the longest that a request waits for its grant.
pub const SLEEP_MAX: Duration = Duration::from_millis(8);
/// An answer that comes this soon is worth spinning for.
const SPIN: Duration = Duration::from_micros(100);
/// A yield that lasts this long gave the core to a process that computes, and not to another rank.
const LONG_YIELD: Duration = Duration::from_micros(500);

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

/// Shares the core during a transfer, since the rank at the other end may be waiting for it.
pub(crate) struct Yielder {
    next: Instant,
}

impl Yielder {
    pub(crate) fn new() -> Self {
        Self { next: Instant::now() }
    }

    /// Yields, unless that has just cost a time slice: a busy process would take one for every few
    /// kilobytes. The core is then kept for half as long, so that two ranks soon stop keeping it
    /// from each other.
    pub(crate) fn offer_core(&mut self) {
        let before = Instant::now();
        if before >= self.next {
            std::thread::yield_now();
            let lost = before.elapsed();
            if lost > LONG_YIELD {
                self.next = before + lost + lost / 2;
            }
        }
    }
}
