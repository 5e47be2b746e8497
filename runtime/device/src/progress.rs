//! The words of shared memory through which a device shows its progress, and is told to stop.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex;

use crate::gpu_stats::GpuCounters;
use crate::offload_stats::OffloadCounters;

/// What a device and its agent tell each other during an order. Zero bytes are a valid start.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Progress {
    /// The pairs that have been finished since the order began.
    pub pairs_done: AtomicU64,
    /// The item that a probing device began last.
    pub probed_item: AtomicU64,
    /// For the whole job: the time for which threads had nothing to do while others computed.
    pub idle_thread_ns: AtomicU64,
    /// Counts the calls of [`Self::wake`].
    wakes: AtomicU32,
    /// Set by the agent. The device then returns early, and its partial must be discarded.
    pub is_cancelled: AtomicBool,
    /// Set by the agent for an order of which the device may add only the beginning.
    pub may_end_early: AtomicBool,
    /// Set by the agent. The device then begins no more of such an order.
    pub is_ending: AtomicBool,
    /// Set by the agent. The device then takes as few items at a time as it can, so that a crash
    /// shows which was to blame.
    pub is_probing: AtomicBool,
    /// For the whole job.
    pub offload: OffloadCounters,
    /// For the whole job.
    pub gpu: GpuCounters,
}

impl Progress {
    /// Whether the device should begin no more of its order.
    pub fn should_end(&self) -> bool {
        self.is_ending.load(Relaxed) && self.may_end_early.load(Relaxed)
    }

    /// Has a device that waits for its threads look at them and at the flags again.
    pub fn wake(&self) {
        self.wakes.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.wakes, futex::Flags::empty(), 1);
    }

    /// Calls `look` until it gives a value: after each [`Self::wake`], and after any time that it
    /// gives instead.
    pub(crate) fn wait_until<T>(&self, mut look: impl FnMut() -> Result<T, Option<Duration>>) -> T {
        loop {
            let wakes = self.wakes.load(SeqCst);
            let timeout = match look() {
                Ok(value) => return value,
                Err(timeout) => timeout.and_then(|timeout| timeout.try_into().ok()),
            };
            let _ = futex::wait(&self.wakes, futex::Flags::empty(), wakes, timeout.as_ref());
        }
    }

    pub(crate) fn add_idle_time(&self, time: Duration) {
        self.idle_thread_ns.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}
