//! What offload has done on a device.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// The field `offload` of a device in the report, which `docs/offload.md` explains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct OffloadStats {
    pub peak_resident_bytes: u64,
    pub prefetch_bytes: u64,
    pub prefetch_ops: u64,
    pub offload_bytes: u64,
    pub offload_ops: u64,
    pub stall_s: f64,
    pub copy_s: f64,
    pub peak_device_bytes: u64,
    pub prefetch_layers: u64,
}

impl OffloadStats {
    /// Takes in the figures of a later start of the same worker.
    pub fn add(&mut self, later: &Self) {
        self.peak_resident_bytes = self.peak_resident_bytes.max(later.peak_resident_bytes);
        self.peak_device_bytes = self.peak_device_bytes.max(later.peak_device_bytes);
        self.prefetch_layers = self.prefetch_layers.max(later.prefetch_layers);
        self.prefetch_bytes = self.prefetch_bytes.saturating_add(later.prefetch_bytes);
        self.prefetch_ops = self.prefetch_ops.saturating_add(later.prefetch_ops);
        self.offload_bytes = self.offload_bytes.saturating_add(later.offload_bytes);
        self.offload_ops = self.offload_ops.saturating_add(later.offload_ops);
        self.stall_s += later.stall_s;
        self.copy_s += later.copy_s;
    }
}

/// The same in memory that outlives a worker. Zero bytes are a valid start.
#[derive(Debug, Default)]
#[repr(C)]
pub struct OffloadCounters {
    peaks: [AtomicU64; 3],
    totals: [AtomicU64; 6],
}

impl OffloadCounters {
    /// Takes in the figures of one pass.
    pub(crate) fn add(&self, pass: &OffloadStats) {
        let peaks = [pass.peak_resident_bytes, pass.peak_device_bytes, pass.prefetch_layers];
        self.peaks.iter().zip(peaks).for_each(|(peak, value)| _ = peak.fetch_max(value, Relaxed));
        let [stall_ns, copy_ns] = [pass.stall_s, pass.copy_s].map(|time_s| (time_s * 1e9) as u64);
        let OffloadStats { prefetch_bytes, prefetch_ops, offload_bytes, offload_ops, .. } = *pass;
        let totals = [prefetch_bytes, prefetch_ops, offload_bytes, offload_ops, stall_ns, copy_ns];
        self.totals.iter().zip(totals).for_each(|(sum, value)| _ = sum.fetch_add(value, Relaxed));
    }

    /// None if no pass has run with offload.
    pub fn read(&self) -> Option<OffloadStats> {
        let [peak_resident_bytes, peak_device_bytes, prefetch_layers] =
            self.peaks.each_ref().map(|peak| peak.load(Relaxed));
        let [prefetch_bytes, prefetch_ops, offload_bytes, offload_ops, stall_ns, copy_ns] =
            self.totals.each_ref().map(|total| total.load(Relaxed));
        (peak_device_bytes > 0).then_some(OffloadStats {
            peak_resident_bytes,
            prefetch_bytes,
            prefetch_ops,
            offload_bytes,
            offload_ops,
            stall_s: stall_ns as f64 / 1e9,
            copy_s: copy_ns as f64 / 1e9,
            peak_device_bytes,
            prefetch_layers,
        })
    }
}
