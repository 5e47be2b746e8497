//! The memory that a job holds on a node: all its ranks and workers, with what they share counted once.
//!
//! Nothing samples it. Memory peaks at one of three moments, and the kernel keeps each process's
//! high-water mark in between: while the input is handed out, just before the workers end, and while
//! the master is alone with the input or the result.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::os::proc::{ResidentBytes, memory_file_bytes};

/// What one rank and its workers hold.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    rank: ResidentBytes,
    /// The rank's shared memory, and the workers' own at its peak.
    workers_bytes: u64,
    /// The most that any of them has of mapped files. The others have the same pages, or fewer.
    file_bytes: u64,
}

impl Footprint {
    /// Of this process and those `workers`, now.
    pub(crate) fn take(workers: impl Iterator<Item = u32>) -> Self {
        let (rank, shared_bytes) =
            (ResidentBytes::of(std::process::id()), memory_file_bytes(&[std::process::id()]));
        let mut all = Self { rank, workers_bytes: shared_bytes, file_bytes: rank.files };
        for worker in workers.map(ResidentBytes::of) {
            // A GPU's pinned buffers are shared memory of the worker's own.
            all.workers_bytes +=
                worker.private + worker.freed() + worker.shared.saturating_sub(shared_bytes);
            all.file_bytes = all.file_bytes.max(worker.files);
        }
        all
    }

    fn own_bytes(&self) -> u64 {
        self.rank.private + self.workers_bytes
    }
}

/// The footprints that the master has collected.
#[derive(Debug, Default)]
pub(crate) struct Footprints {
    /// The master's while it still had the input.
    at_start: Footprint,
    /// The copy of the input that each other rank with a device had then.
    input_bytes: u64,
    /// Each rank's, as its workers ended.
    at_end: HashMap<usize, Footprint>,
}

impl Footprints {
    /// Call it when the ranks have their copies of the input, of so many bytes.
    pub(crate) fn begin(input_bytes: usize) -> Self {
        let at_start = Footprint::take(std::iter::empty());
        Self { at_start, input_bytes: input_bytes as u64, at_end: HashMap::new() }
    }

    /// A rank's first counts, since its workers are gone after that.
    pub(crate) fn note(&mut self, rank: usize, footprint: Footprint) {
        self.at_end.entry(rank).or_insert(footprint);
    }

    /// The most that any node has held so far.
    pub(crate) fn peak_bytes<'a>(&self, host_of: impl Fn(usize) -> &'a str) -> u64 {
        self.peak_with(host_of, ResidentBytes::of(std::process::id()))
    }

    fn peak_with<'a>(&self, host_of: impl Fn(usize) -> &'a str, master_now: ResidentBytes) -> u64 {
        let mut nodes: HashMap<&str, (u64, u64)> = HashMap::new();
        let (mut idle_bytes, mut copies) = (0, 0);
        for (rank, footprint) in &self.at_end {
            let (own, files) = nodes.entry(host_of(*rank)).or_default();
            (*own, *files) = (*own + footprint.own_bytes(), footprint.file_bytes.max(*files));
            if *rank > 0 && host_of(*rank) == host_of(0) {
                idle_bytes += footprint.rank.private;
                copies += u64::from(footprint.workers_bytes > 0);
            } else if *rank == 0 && footprint.rank.peak > self.at_start.rank.peak {
                // It had this much more between two rounds.
                *own += footprint.rank.freed();
            }
        }
        let starting =
            self.at_start.own_bytes() + self.at_start.file_bytes + copies * self.input_bytes;
        let computing = nodes.values().map(|(own, files)| own + files);
        computing.fold(idle_bytes + starting.max(master_now.peak), u64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_that_of_the_fullest_node_at_its_fullest_moment() {
        let rank = |private, workers_bytes, file_bytes| Footprint {
            rank: ResidentBytes { private, files: 5, shared: 0, peak: private + 5 },
            workers_bytes,
            file_bytes,
        };
        let mut all =
            Footprints { at_start: rank(40, 0, 5), input_bytes: 20, ..Default::default() };
        for (place, footprint) in [rank(10, 0, 5), rank(3, 100, 9), rank(3, 50, 9), rank(3, 150, 9)]
            .into_iter()
            .enumerate()
        {
            all.note(place, footprint);
            all.note(place, rank(1, 0, 0));
        }
        let peak = |all: &Footprints, peak| {
            all.peak_with(
                |rank| ["a", "a", "a", "b"][rank],
                ResidentBytes { peak, ..Default::default() },
            )
        };
        assert_eq!(peak(&all, 45), 10 + 103 + 53 + 9);
        assert_eq!(peak(&all, 500), 500 + 3 + 3);
        all.input_bytes = 200;
        assert_eq!(peak(&all, 45), 45 + 2 * 203);
    }
}
