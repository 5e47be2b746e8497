//! Keeps a device's progress visible, however large its chunk and however slow its kernel.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hetrun_core::{Chunk, Layout};

use crate::progress::Progress;

/// Cuts a chunk's items into slices of about one length of time, so that a long chunk does not
/// look like a hang and can be cancelled.
pub(super) struct Slicer {
    target_s: f64,
    block_items: usize,
    alignment: usize,
    slice_pairs: AtomicU64,
}

/// Some items, for all outputs of their chunk.
pub(super) struct Slice {
    pub(super) items: Range<usize>,
    pairs: u64,
    is_whole: bool,
}

impl Slicer {
    pub(super) fn new(target_s: f64, layout: &Layout) -> Self {
        let (block_items, alignment) = (layout.shape.block_items, layout.item_alignment());
        Self { target_s, block_items, alignment, slice_pairs: AtomicU64::new(0) }
    }

    /// Goes on with the pace that `earlier` has found.
    pub(super) fn inherit(self, earlier: &Self) -> Self {
        Self { slice_pairs: earlier.slice_pairs.load(Relaxed).into(), ..self }
    }

    /// Takes the next slice off `chunk`, unless the order is cancelled. It has `blocks_min` at least,
    /// unless that exceeds `items_max`, and never less than one block.
    pub(super) fn take(
        &self,
        chunk: &mut Chunk,
        blocks_min: usize,
        items_max: usize,
        progress: &Progress,
    ) -> Option<Slice> {
        if chunk.items.is_empty() || progress.is_cancelled.load(Relaxed) {
            return None;
        }
        let fitting = self.slice_pairs.load(Relaxed) as usize / chunk.outputs.len();
        let mut wanted =
            (fitting.max(blocks_min * self.block_items).min(items_max) / self.block_items).max(1)
                * self.block_items;
        let start = chunk.items.start;
        if progress.is_probing.load(Relaxed) {
            progress.probed_item.store(start as u64, Relaxed);
            wanted = self.alignment;
        }
        let count = wanted.min(chunk.items.len());
        chunk.items.start += count;
        let pairs = (count as u64).saturating_mul(chunk.outputs.len() as u64);
        Some(Slice { items: start..start + count, pairs, is_whole: count == wanted })
    }

    /// Records that `slice`, whose work began at `started`, is done.
    pub(super) fn finish(&self, slice: &Slice, started: Instant, progress: &Progress) {
        progress.pairs_done.fetch_add(slice.pairs, Relaxed);
        let growth = (self.target_s / started.elapsed().as_secs_f64()).min(4.0);
        // A short last slice says nothing about how long a whole one may be.
        if slice.is_whole || growth < 1.0 {
            self.slice_pairs.store((slice.pairs as f64 * growth) as u64, Relaxed);
        }
    }
}
