//! Where the one GPU of a worker process is counted, and the clock of that worker's chunks.
//!
//! The driver is opened deep inside the devices, so the meter belongs to the process. Until it is
//! opened, nothing is counted.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use super::stalls::{ChunkClock, HostTime};
use crate::gpu_stats::GpuCounters;

struct Meter {
    counters: &'static GpuCounters,
    times_stalls: bool,
    origin: Instant,
    chunks: Mutex<ChunkClock>,
}

static METER: OnceLock<Meter> = OnceLock::new();

impl Meter {
    fn chunks(&self) -> (MutexGuard<'_, ChunkClock>, f64) {
        let chunks = self.chunks.lock().unwrap_or_else(PoisonError::into_inner);
        (chunks, self.origin.elapsed().as_secs_f64())
    }
}

/// Begins to count in `counters`. If it `times_stalls`, it also measures what the GPU waits for,
/// which costs a few events for each wait. Call it before the device is opened.
pub fn open(counters: &'static GpuCounters, times_stalls: bool) {
    let origin = Instant::now();
    METER.get_or_init(|| Meter { counters, times_stalls, origin, chunks: Mutex::default() });
}

/// Does the `work` of a chunk. A GPU that stands idle at other times has not been kept waiting.
pub fn in_chunk<T>(work: impl FnOnce() -> T) -> T {
    let Some(meter) = METER.get().filter(|meter| meter.times_stalls) else { return work() };
    let set = |is_in_chunk| {
        let (mut chunks, now_s) = meter.chunks();
        chunks.set(now_s, is_in_chunk);
    };
    set(true);
    let outcome = work();
    set(false);
    outcome
}

/// None unless stalls are timed.
pub(super) fn host_time() -> Option<HostTime> {
    let (chunks, now_s) = METER.get().filter(|meter| meter.times_stalls)?.chunks();
    Some(chunks.read(now_s))
}

pub(super) fn count(counter: impl FnOnce(&GpuCounters) -> &AtomicU64, amount: u64) {
    METER.get().map(|meter| counter(meter.counters).fetch_add(amount, Relaxed));
}
