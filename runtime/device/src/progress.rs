//! Keeps a device's progress visible, however large its chunk and however slow its kernel.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use hetrun_core::Chunk;

/// What a device and its agent tell each other during an order. Zero bytes are a valid start.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Progress {
    /// The pairs of the order that are finished.
    pub pairs_done: AtomicU64,
    /// Set by the agent. The device then returns early, and its partial must be discarded.
    pub is_cancelled: AtomicBool,
}

/// Cuts a chunk's items into slices of about one length of time, so that a long chunk does not
/// look like a hang and can be cancelled.
pub(crate) struct Slicer {
    target_s: f64,
    block_items: usize,
    blocks_max: usize,
    slice_pairs: AtomicU64,
}

impl Slicer {
    pub(crate) fn new(target_s: f64, block_items: usize, blocks_max: usize) -> Self {
        Self { target_s, block_items, blocks_max, slice_pairs: AtomicU64::new(0) }
    }

    /// Calls `add` on each slice of the chunk's items in turn, unless the order is cancelled.
    pub(crate) fn run<E>(
        &self,
        Chunk { mut items, outputs }: Chunk,
        progress: &Progress,
        mut add: impl FnMut(Range<usize>) -> Result<(), E>,
    ) -> Result<(), E> {
        while !items.is_empty() && !progress.is_cancelled.load(Relaxed) {
            let fitting =
                self.slice_pairs.load(Relaxed) as usize / outputs.len() / self.block_items;
            let wanted = fitting.clamp(1, self.blocks_max).saturating_mul(self.block_items);
            let slice = items.start..items.start + wanted.min(items.len());
            let (started, pairs) = (Instant::now(), slice.len() as u64 * outputs.len() as u64);
            add(slice.clone())?;
            progress.pairs_done.fetch_add(pairs, Relaxed);
            let growth = (self.target_s / started.elapsed().as_secs_f64()).min(4.0);
            // A short last slice says nothing about how long a whole one may be.
            if slice.len() == wanted || growth < 1.0 {
                self.slice_pairs.store((pairs as f64 * growth) as u64, Relaxed);
            }
            items.start = slice.end;
        }
        Ok(())
    }
}
