//! What a GPU has been asked to do, and what it has waited for.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// The fields that only a GPU has in the report, which `docs/monitoring.md` explains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct GpuStats {
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    pub launches: u64,
    pub waits: u64,
    pub host_wait_s: f64,
    pub bus_wait_s: f64,
}

/// The same in memory that outlives a worker. Zero bytes are a valid start.
#[derive(Debug, Default)]
#[repr(C)]
pub struct GpuCounters {
    pub(crate) uploaded_bytes: AtomicU64,
    pub(crate) downloaded_bytes: AtomicU64,
    pub(crate) launches: AtomicU64,
    pub(crate) waits: AtomicU64,
    pub(crate) host_wait_ns: AtomicU64,
    pub(crate) bus_wait_ns: AtomicU64,
}

impl GpuCounters {
    /// The totals of all the device's workers so far.
    pub fn read(&self) -> GpuStats {
        GpuStats {
            uploaded_bytes: self.uploaded_bytes.load(Relaxed),
            downloaded_bytes: self.downloaded_bytes.load(Relaxed),
            launches: self.launches.load(Relaxed),
            waits: self.waits.load(Relaxed),
            host_wait_s: self.host_wait_ns.load(Relaxed) as f64 / 1e9,
            bus_wait_s: self.bus_wait_ns.load(Relaxed) as f64 / 1e9,
        }
    }
}
