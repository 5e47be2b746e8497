//! Clocks.

use std::time::{Instant, SystemTime};

/// No loop that reads the clock sleeps longer than this between two readings.
const GAP_MAX_S: f64 = 0.5;

/// Counts only the time for which its owner was there to look.
///
/// A scheduler may suspend a whole job for an hour. Its processes must not take each other for
/// dead when they wake.
pub struct Clock {
    read: Instant,
    now_s: f64,
}

impl Clock {
    pub fn start() -> Self {
        Self { read: Instant::now(), now_s: 0.0 }
    }

    pub fn now_s(&mut self) -> f64 {
        let earlier = std::mem::replace(&mut self.read, Instant::now());
        self.now_s += (self.read - earlier).as_secs_f64().min(GAP_MAX_S);
        self.now_s
    }
}

pub fn unix_time_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_secs_f64())
}

/// The node's monotonic clock, which all its processes share and which nobody can set.
pub(crate) fn now_s() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`, and Linux always has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
