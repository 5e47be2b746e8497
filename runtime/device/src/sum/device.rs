//! What a worker asks of a device that computes sums.

use std::ops::Range;

use hetrun_core::{Chunk, Error, Layout};
use rayon::ThreadPool;

use super::kernel::Kernel;
use crate::partial::Partial;
use crate::progress::Progress;

/// Something that adds chunks to a partial. It may serve one kernel after another.
///
/// `tests/crates/gpu-check/src/conformance` holds every device to the same behaviour.
pub trait Device: Send {
    /// Gets ready for a round of `kernel`, and forgets the sums that it has not handed over.
    fn begin(&mut self, kernel: &dyn Kernel, layout: Layout) -> Result<(), Error>;

    /// Adds `chunk` to `partial`, or to a sum of its own that it keeps until the hand-over.
    /// `kernel` is the one that the round began with. Returns the part that was added: all of it, or
    /// its first units if [`Progress::may_end_early`] is set.
    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error>;

    /// As [`Self::add`], but the device may still be computing the last items when this returns. The
    /// next chunk then follows them without a pause. Call [`Self::finish`] before a hand-over.
    fn add_ahead(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error> {
        self.add(kernel, chunk, partial, progress)
    }

    /// Those last items.
    fn items_under_way(&self) -> Option<Range<usize>> {
        None
    }

    /// Waits for them.
    fn finish(&mut self, _: &dyn Kernel, _: &mut Partial<'_>, _: &Progress) -> Result<(), Error> {
        Ok(())
    }

    /// The threads for a [`Queue`](crate::Queue), if that is to compute this round's items.
    fn queue_pool(&self) -> Option<&ThreadPool> {
        None
    }

    /// Whether [`Self::add`] takes several chunks as one, and keeps to their fixed size itself.
    fn cuts_chunks(&self) -> bool {
        false
    }

    /// Adds to `partial` the sums that the device holds.
    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error>;

    /// Both [`Self::finish`] and [`Self::hand_over`].
    fn finish_and_hand_over(
        &mut self,
        kernel: &dyn Kernel,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        self.finish(kernel, partial, progress).and_then(|()| self.hand_over(partial))
    }

    /// Forgets the sums that the device holds.
    fn discard(&mut self);

    /// Frees the copies of the output that the device keeps in the host's memory for its next chunk.
    fn free_host_sums(&mut self) {}

    /// Calls `work` on each of the device's host threads, with its index and their number.
    fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        work(0, 1);
    }
}
