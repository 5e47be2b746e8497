//! Divides a range of work among the threads of a CPU device.

use std::sync::{Mutex, PoisonError};

use crossbeam::queue::SegQueue;
use serde::{Deserialize, Serialize};

use super::pacer::{Pacer, VECTOR_STEPS};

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

/// A piece that a thread has finished: its steps, and the seconds that it took.
pub(super) type Finished = Option<(usize, f64)>;

/// The pieces of a range of steps. `C` cuts the next one off, given its steps.
pub(super) enum Pieces<'a, T, C> {
    /// Cut in advance: one queue for each thread under the static schedule, else one for all.
    Planned(Vec<SegQueue<(usize, T)>>),
    /// Cut when a thread asks, by the time that the earlier ones took.
    Paced(Mutex<Cutter<'a, C>>),
}

pub(super) struct Cutter<'a, C> {
    pacer: &'a mut Pacer,
    cut: C,
    length: usize,
    left: usize,
    most: usize,
}

impl<'a, T, C: FnMut(usize) -> Option<T>> Pieces<'a, T, C> {
    /// Pieces of `length` steps in all, and of `most` each unless the schedule is static.
    pub(super) fn planned(
        schedule: CpuSchedule,
        threads: usize,
        length: usize,
        most: usize,
        mut cut: C,
    ) -> Self {
        let count = if schedule == CpuSchedule::Static { threads } else { 1 };
        let queues: Vec<_> = (0..count).map(|_| SegQueue::new()).collect();
        let sizes = schedule.sizes(length, threads, most).into_iter();
        let all = sizes.map_while(|size| Some((size, cut(size)?)));
        all.zip(queues.iter().cycle()).for_each(|(piece, queue)| queue.push(piece));
        Self::Planned(queues)
    }

    /// The same, with sizes from `pacer`.
    pub(super) fn paced(pacer: &'a mut Pacer, length: usize, most: usize, cut: C) -> Self {
        Self::Paced(Mutex::new(Cutter { pacer, cut, length, left: length, most }))
    }

    /// The next piece for a thread that has just `finished` one, and its steps.
    pub(super) fn take(&self, thread: usize, finished: Finished) -> Option<(usize, T)> {
        let mut cutter = match self {
            Self::Planned(queues) => return queues[thread % queues.len()].pop(),
            Self::Paced(cutter) => cutter.lock().unwrap_or_else(PoisonError::into_inner),
        };
        let Cutter { pacer, cut, length, left, most } = &mut *cutter;
        finished.inspect(|(steps, time_s)| pacer.record(*steps, *time_s));
        let wanted = (*left > 0).then(|| pacer.next(*length, *left).min(*most))?;
        let multiple = if wanted < VECTOR_STEPS { 1 } else { VECTOR_STEPS };
        let steps = (wanted / multiple * multiple).min(*left);
        *left -= steps;
        Some((steps, cut(steps)?))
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
        let taken = |schedule, threads: [usize; 3]| {
            let mut letters = "ab".chars();
            let pieces = Pieces::planned(schedule, 2, 2, 1, |_| letters.next());
            threads.map(|thread| pieces.take(thread, None).map(|piece| piece.1))
        };
        assert_eq!(taken(CpuSchedule::Static, [1, 1, 0]), [Some('b'), None, Some('a')]);
        assert_eq!(taken(CpuSchedule::Guided, [1, 1, 0]), [Some('a'), Some('b'), None]);
    }
}
