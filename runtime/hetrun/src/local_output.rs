//! A device's local output, and the commit rule that keeps it whole.
//!
//! The sums live in one shared file of *slots*, each as long as the output. One slot is
//! *committed*. The worker builds the next local output in another, the *target*, by adding its
//! chunks to a copy of the committed slot, which it maps read-only. To commit, the agent only
//! notes that the target is now the committed slot. So a worker that dies at any instant, even
//! halfway through a write, has changed nothing that counts.
//!
//! Under the output partition, chunks share no output, so one slot serves. There the agent
//! commits by noting the chunk's outputs, and reads no others.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use hetrun_core::{Layout, Partition, UnitSet};
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use crate::shared::{AlignedMap, HUGE_PAGE_BYTES, memory_file};

const SLOTS: usize = 2;

/// The slots of one partial.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slots {
    /// Where the worker writes.
    pub(crate) target: usize,
    /// What it starts from, unless that is zero.
    pub(crate) base: Option<usize>,
}

/// Where `outputs` of a slot lie in the file.
pub(crate) fn slot_bytes(layout: &Layout, slot: usize, outputs: Range<usize>) -> Range<usize> {
    let stride = (layout.shape.outputs * size_of::<f64>()).next_multiple_of(HUGE_PAGE_BYTES);
    let at = |output: usize| slot * stride + output * size_of::<f64>();
    at(outputs.start)..at(outputs.end)
}

/// The agent's side of the shared sums.
pub(crate) struct LocalOutput {
    file: File,
    /// The file's name, which no other has.
    name: String,
    layout: Layout,
    units: UnitSet,
    committed_slot: Option<usize>,
}

impl LocalOutput {
    pub(crate) fn new(layout: Layout) -> io::Result<Self> {
        let slots = if layout.partition == Partition::Output { 1 } else { SLOTS };
        let name = format!("hetrun-sums-{:016x}", RandomState::new().hash_one(()));
        let file = memory_file(&name, slot_bytes(&layout, slots, 0..0).start)?;
        Ok(Self { file, name, layout, units: UnitSet::new(), committed_slot: None })
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// The slots for the worker's current partial.
    pub(crate) fn slots(&self) -> Slots {
        let base = self.committed_slot.filter(|_| self.layout.partition != Partition::Output);
        Slots { target: base.map_or(0, |base| 1 - base), base }
    }

    /// Makes the partial, which holds `units`, part of the local output.
    pub(crate) fn commit(&mut self, units: UnitSet) {
        self.committed_slot = Some(self.slots().target);
        self.units.extend(units);
    }

    /// The part of the job that is committed here, from 0 to 1.
    pub(crate) fn share(&self) -> f64 {
        self.units.iter().fold(0.0, |sum, units| sum + self.layout.share(units.clone()))
    }

    /// The parts of `outputs` that hold committed sums, in order.
    fn filled(&self, outputs: &Range<usize>) -> Vec<Range<usize>> {
        if self.layout.partition != Partition::Output {
            return self.committed_slot.iter().map(|_| outputs.clone()).collect();
        }
        let granule = self.layout.shape.granule_outputs;
        let units = (outputs.start / granule) as u64..outputs.end.div_ceil(granule) as u64;
        let spans = self.units.overlapping(units).map(|own| self.layout.span(own.clone()).outputs);
        spans.map(|own| own.start.max(outputs.start)..own.end.min(outputs.end)).collect()
    }

    /// Copies the local output, from output `first` on, into `sums`.
    pub(crate) fn read(&self, first: usize, sums: &mut [f64]) -> io::Result<()> {
        let mut next = 0;
        for outputs in self.filled(&(first..first + sums.len())) {
            let part = outputs.start - first..outputs.end - first;
            sums[std::mem::replace(&mut next, part.end)..part.start].fill(0.0);
            let at = slot_bytes(&self.layout, self.committed_slot.unwrap_or(0), outputs).start;
            self.file.read_exact_at(bytemuck::cast_slice_mut(&mut sums[part]), at as u64)?;
        }
        sums[next..].fill(0.0);
        Ok(())
    }

    /// Gives back the memory of all slots but the committed one. The worker must be gone.
    pub(crate) fn free_spare_slots(&self) {
        for slot in (0..SLOTS).filter(|slot| Some(*slot) != self.committed_slot) {
            self.free(slot, 0..self.layout.shape.outputs);
        }
    }

    /// Gives back the memory of committed `outputs`, which will not be read again.
    pub(crate) fn free_committed(&self, outputs: Range<usize>) {
        self.free(self.committed_slot.unwrap_or(0), outputs);
    }

    fn free(&self, slot: usize, outputs: Range<usize>) {
        let bytes = slot_bytes(&self.layout, slot, outputs);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the memory is freed when the rank exits.
        let _ = rustix::fs::fallocate(&self.file, flags, bytes.start as u64, bytes.len() as u64);
    }

    /// Where the committed slot is, if it holds the whole job.
    pub(crate) fn address_if_complete(&self) -> Option<Address> {
        let is_complete = self.units.gaps(&(0..self.layout.units())).next().is_none();
        let slot = self.committed_slot.filter(|_| is_complete)?;
        Some(Address {
            path: format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()),
            name: self.name.clone(),
            start: slot_bytes(&self.layout, slot, 0..0).start,
        })
    }
}

/// How another process of the same node can find a committed slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    path: String,
    name: String,
    pub(crate) start: usize,
}

impl Address {
    /// Fails on another node, or in another container, where the path leads elsewhere.
    pub(crate) fn map(&self) -> Option<AlignedMap> {
        let target = std::fs::read_link(&self.path).ok()?;
        let file = target.to_str()?.contains(&self.name).then(|| File::open(&self.path))?;
        AlignedMap::new(&file.ok()?).ok()
    }
}
