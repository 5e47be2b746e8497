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
    /// A slice of costly items is a multiple of this.
    least_items: usize,
    alignment: usize,
    slice_pairs: AtomicU64,
}

/// Some items, for all outputs of their chunk.
pub(super) struct Slice {
    pub(super) items: Range<usize>,
    pairs: u64,
    is_whole: bool,
}

impl Slice {
    /// The part of the slice before item `end`, if there is any.
    pub(super) fn ending_at(self, end: usize) -> Option<Self> {
        let items = Some(self.items.start..end).filter(|items| !items.is_empty())?;
        let pairs = self.pairs / self.items.len() as u64 * items.len() as u64;
        Some(Self { is_whole: self.is_whole && items == self.items, items, pairs })
    }
}

impl Slicer {
    pub(super) fn new(target_s: f64, layout: &Layout, least_items: usize) -> Self {
        let (block_items, alignment) = (layout.shape.block_items, layout.item_alignment());
        Self { target_s, block_items, least_items, alignment, slice_pairs: AtomicU64::new(0) }
    }

    /// Goes on with the pace that `earlier` has found.
    pub(super) fn inherit(self, earlier: &Self) -> Self {
        Self { slice_pairs: earlier.slice_pairs.load(Relaxed).into(), ..self }
    }

    /// A block, or less where the items are costly, for so many `outputs`.
    pub(super) fn step_items(&self, outputs: usize) -> usize {
        let patience = (Layout::CALL_OUTPUT_S * outputs as f64 / self.target_s).max(1.0);
        let fitting = patience * self.slice_pairs.load(Relaxed) as f64 / outputs as f64;
        (fitting as usize / self.least_items * self.least_items)
            .clamp(self.least_items, self.block_items)
    }

    /// Takes the next slice off `chunk`, unless the order is cancelled. It has `steps_min` at least,
    /// unless that exceeds `items_max`, and never less than one step.
    pub(super) fn take(
        &self,
        chunk: &mut Chunk,
        steps_min: usize,
        items_max: usize,
        progress: &Progress,
    ) -> Option<Slice> {
        if chunk.items.is_empty() || progress.is_cancelled.load(Relaxed) {
            return None;
        }
        let fitting = self.slice_pairs.load(Relaxed) as usize / chunk.outputs.len();
        let step = self.step_items(chunk.outputs.len());
        let mut wanted = (fitting.max(steps_min * step).min(items_max) / step).max(1) * step;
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
