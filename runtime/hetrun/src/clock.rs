//! A clock for timeouts.

use std::time::Instant;

/// No loop that reads the clock sleeps longer than this between two readings.
const GAP_MAX_S: f64 = 0.5;

/// Counts only the time for which its owner was there to look.
///
/// A scheduler may suspend a whole job for an hour. Its processes must not take each other for
/// dead when they wake.
pub(crate) struct Clock {
    read: Instant,
    now_s: f64,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { read: Instant::now(), now_s: 0.0 }
    }

    pub(crate) fn now_s(&mut self) -> f64 {
        let earlier = std::mem::replace(&mut self.read, Instant::now());
        self.now_s += (self.read - earlier).as_secs_f64().min(GAP_MAX_S);
        self.now_s
    }
}
