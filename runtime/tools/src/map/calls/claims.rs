//! The memory through which a worker claims the tasks of its batch, one at a time.
//!
//! A batch spares the worker a message for each task. The claims keep what a batch would otherwise
//! lose: the rank knows which task was running when a worker died, and can take back the tasks
//! that wait behind a long one, without the worker's help. Both sides change one atomic word, so
//! each task is either claimed or taken back, and never both.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use hetrun_engine::os::shared_memory::memory_file;
use memmap2::{MmapOptions, MmapRaw};

/// The most tasks in a batch. Their rows must fit one message.
pub(super) const BATCH_MAX: usize = 4096;

#[repr(C)]
struct Shared {
    /// A [`Batch`].
    batch: AtomicU64,
    /// How much of the worker's file of results holds whole records of this batch.
    written: AtomicU64,
}

#[derive(Clone, Copy)]
struct Batch {
    /// A worker may still be looking for a task of one batch when the rank has begun the next.
    number: u32,
    claimed: u16,
    length: u16,
}

impl Batch {
    fn pack(self) -> u64 {
        u64::from(self.number) << 32 | u64::from(self.claimed) << 16 | u64::from(self.length)
    }

    fn unpack(word: u64) -> Self {
        Self { number: (word >> 32) as u32, claimed: (word >> 16) as u16, length: word as u16 }
    }
}

pub(super) struct Claims(MmapRaw);

impl Claims {
    pub(super) fn create() -> io::Result<(Self, File)> {
        let file = memory_file("hetrun-claims", size_of::<Shared>())?;
        Ok((Self::map(&file)?, file))
    }

    pub(super) fn map(file: &File) -> io::Result<Self> {
        MmapOptions::new().len(size_of::<Shared>()).map_raw(file).map(Self)
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping starts on a page, is large enough and lives as long as `self`. Both
        // processes use only atomic operations on it, for which any bytes are valid.
        unsafe { &*self.0.as_ptr().cast() }
    }

    fn batch(&self) -> Batch {
        Batch::unpack(self.shared().batch.load(SeqCst))
    }

    /// Returns the batch as it was before, unless `change` has refused.
    fn update(&self, change: impl Fn(Batch) -> Option<Batch>) -> Option<Batch> {
        let change = |word| change(Batch::unpack(word)).map(Batch::pack);
        self.shared().batch.fetch_update(SeqCst, SeqCst, change).ok().map(Batch::unpack)
    }

    /// For the rank, once it has read all results of the last batch. Returns the new one's number.
    pub(super) fn begin(&self, length: usize) -> u32 {
        let number = self.batch().number.wrapping_add(1);
        self.set_written(0);
        self.shared()
            .batch
            .store(Batch { number, claimed: 0, length: length as u16 }.pack(), SeqCst);
        number
    }

    /// For the worker: the place of its next task in the batch with this `number`, if one is left.
    pub(super) fn claim(&self, number: u32) -> Option<usize> {
        let before = self.update(|batch| {
            let has_task = batch.number == number && batch.claimed < batch.length;
            has_task.then_some(Batch { claimed: batch.claimed + 1, ..batch })
        });
        before.map(|batch| batch.claimed.into())
    }

    pub(super) fn claimed(&self) -> usize {
        self.batch().claimed.into()
    }

    /// For the rank: ends the batch after the tasks that are claimed, but not before the first
    /// `least`. Returns its new length.
    pub(super) fn cut_short(&self, least: u16) -> usize {
        self.update(|batch| {
            Some(Batch { length: batch.claimed.max(least).min(batch.length), ..batch })
        });
        self.batch().length.into()
    }

    pub(super) fn written(&self) -> u64 {
        self.shared().written.load(SeqCst)
    }

    pub(super) fn set_written(&self, bytes: u64) {
        self.shared().written.store(bytes, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_gets_no_task_that_was_taken_back_and_none_of_a_batch_that_it_has_not_read() {
        let (rank, file) = Claims::create().unwrap();
        let (worker, first) = (Claims::map(&file).unwrap(), rank.begin(5));
        assert_eq!([worker.claim(first), worker.claim(first)], [Some(0), Some(1)]);
        assert_eq!((rank.cut_short(1), worker.claim(first)), (2, None));
        let second = rank.begin(5);
        assert_eq!((worker.claim(first), rank.cut_short(1)), (None, 1));
        assert_eq!([worker.claim(second), worker.claim(second)], [Some(0), None]);
    }
}
