//! Divides a range of work among the threads of a CPU device.

use crossbeam::queue::SegQueue;
use serde::{Deserialize, Serialize};

/// `dynamic` makes pieces small enough for each thread to get this many.
const DYNAMIC_PIECES_PER_THREAD: usize = 16;

/// How a chunk is divided between threads. The names follow OpenMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CpuSchedule {
    /// One equal piece for each thread.
    Static,
    /// Small equal pieces, taken by whichever thread is free.
    Dynamic,
    /// As `Dynamic`, with pieces that shrink toward the end.
    Guided,
}

impl CpuSchedule {
    /// The sizes of the pieces of `length` steps, in order. A piece that any thread may take
    /// has `most` steps at most.
    pub(super) fn sizes(self, length: usize, threads: usize, most: usize) -> Vec<usize> {
        let mut sizes = Vec::new();
        let mut left = length;
        while left > 0 {
            let size = match self {
                Self::Static => left.div_ceil(threads - sizes.len()),
                Self::Dynamic => (length / (DYNAMIC_PIECES_PER_THREAD * threads)).clamp(1, most),
                Self::Guided => (left / (2 * threads)).clamp(1, most),
            };
            sizes.push(size.min(left));
            left -= size.min(left);
        }
        sizes
    }
}

/// Pieces that wait for a thread.
pub(super) struct Pieces<T> {
    /// One queue for each thread under the static schedule, else one for all.
    queues: Vec<SegQueue<T>>,
}

impl<T> Pieces<T> {
    pub(super) fn new(schedule: CpuSchedule, threads: usize, all: impl Iterator<Item = T>) -> Self {
        let count = if schedule == CpuSchedule::Static { threads } else { 1 };
        let queues: Vec<_> = (0..count).map(|_| SegQueue::new()).collect();
        all.zip(queues.iter().cycle()).for_each(|(piece, queue)| queue.push(piece));
        Self { queues }
    }

    /// The next piece for this thread.
    pub(super) fn take(&self, thread: usize) -> Option<T> {
        self.queues[thread % self.queues.len()].pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_schedule_has_its_own_pattern() {
        assert_eq!(CpuSchedule::Static.sizes(10, 4, 2), [3, 3, 2, 2]);
        assert_eq!(CpuSchedule::Static.sizes(2, 4, 2), [1, 1]);
        assert_eq!(CpuSchedule::Dynamic.sizes(99, 2, 50), [3; 33]);
        assert_eq!(CpuSchedule::Guided.sizes(32, 2, 6), [6, 6, 5, 3, 3, 2, 1, 1, 1, 1, 1, 1, 1]);
    }

    #[test]
    fn only_static_pieces_belong_to_a_thread() {
        let fixed = Pieces::new(CpuSchedule::Static, 2, "ab".chars());
        assert_eq!([fixed.take(1), fixed.take(1), fixed.take(0)], [Some('b'), None, Some('a')]);
        let shared = Pieces::new(CpuSchedule::Guided, 2, "ab".chars());
        assert_eq!([shared.take(1), shared.take(1), shared.take(0)], [Some('a'), Some('b'), None]);
    }
}
