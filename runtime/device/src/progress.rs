//! The words of shared memory through which a device shows its progress, and is told to stop.

use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::offload_stats::OffloadCounters;

/// What a device and its agent tell each other during an order. Zero bytes are a valid start.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Progress {
    /// The pairs of the order that are finished.
    pub pairs_done: AtomicU64,
    /// The item that a probing device began last.
    pub probed_item: AtomicU64,
    /// Set by the agent. The device then returns early, and its partial must be discarded.
    pub is_cancelled: AtomicBool,
    /// Set by the agent. The device then takes as few items at a time as it can, so that a crash
    /// shows which was to blame.
    pub is_probing: AtomicBool,
    /// For the whole job.
    pub offload: OffloadCounters,
}
