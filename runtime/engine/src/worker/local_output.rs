//! A device's local output, and the commit rule that keeps it whole.
//!
//! The sums live in one shared file of *slots*, each as long as the output. One slot is
//! *committed*. The worker builds the next local output in another, the *target*, by adding its
//! chunks to a copy of the committed slot, which it maps read-only. To commit, the agent only
//! notes that the target is now the committed slot. So a worker that dies at any instant, even
//! halfway through a write, has changed nothing that counts.
//!
//! A checkpoint *pins* the committed slot while it is being written, and that is the snapshot. The
//! worker goes on in the other two. The third slot takes no memory until this happens.
//!
//! Under the output partition, chunks share no output, so one slot serves. There the agent
//! commits by noting the chunk's outputs, and reads no others. Item outputs are kept in the
//! same way, in a place of their own after the slots.
//!
//! A GPU that keeps a job's store commits to the first slot at most, and returns the store to the others.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use hetrun_core::{Error, Layout, Partition, Shape, UnitSet};
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use crate::os::random;
use crate::os::shared_memory::{FileLink, HUGE_PAGE_BYTES, large_file};

const SLOTS: usize = 3;

/// The slots of one partial.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartialSlots {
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

/// Where the item outputs lie in the file, which ends with them.
pub fn item_output_bytes(layout: &Layout) -> Range<usize> {
    let slots = if layout.partition == Partition::Output { 1 } else { SLOTS };
    slot_bytes(layout, slots, 0..layout.shape.values() - layout.shape.outputs)
}

/// Where a GPU returns the job's store.
pub(crate) fn store_bytes(layout: &Layout) -> Range<usize> {
    let start = slot_bytes(layout, 1, 0..0).start;
    start..start + layout.shape.store_values * size_of::<f32>()
}

/// The sums of some units, in a slot that nothing writes them to any more.
#[derive(Clone)]
pub(crate) struct Snapshot {
    file: Arc<File>,
    pub(crate) layout: Layout,
    pub(crate) units: UnitSet,
    slot: Option<usize>,
}

/// The parts of `values` of the result to which `units` contribute, in order.
pub(crate) fn covered(layout: &Layout, units: &UnitSet, values: Range<usize>) -> Vec<Range<usize>> {
    let clip = |own: Range<usize>| own.start.max(values.start)..own.end.min(values.end);
    let Shape { outputs, item_outputs: per_item, .. } = layout.shape;
    if layout.partition != Partition::Output {
        let of_items =
            units.iter().filter(|_| per_item > 0).map(|own| layout.span(own.clone()).items);
        let of_items =
            of_items.map(|items| outputs + items.start * per_item..outputs + items.end * per_item);
        let all = units.first().map(|_| 0..outputs).into_iter().chain(of_items);
        return all.map(clip).filter(|part| !part.is_empty()).collect();
    }
    let granule = layout.shape.granule_outputs;
    let near = (values.start / granule) as u64..values.end.div_ceil(granule) as u64;
    units.overlapping(near).map(|own| clip(layout.span(own.clone()).outputs)).collect()
}

/// The part of the job that `units` are, from 0 to 1.
pub(crate) fn share(layout: &Layout, units: &UnitSet) -> f64 {
    units.iter().fold(0.0, |sum, units| sum + layout.share(units.clone()))
}

impl Snapshot {
    /// Copies the result, from value `first` on, into `sums`.
    pub(crate) fn read(&self, first: usize, sums: &mut [f64]) -> io::Result<()> {
        let mut next = 0;
        for outputs in covered(&self.layout, &self.units, first..first + sums.len()) {
            let part = outputs.start - first..outputs.end - first;
            sums[std::mem::replace(&mut next, part.end)..part.start].fill(0.0);
            let at = match outputs.start.checked_sub(self.layout.shape.outputs) {
                Some(value) => item_output_bytes(&self.layout).start + value * size_of::<f64>(),
                None => slot_bytes(&self.layout, self.slot.unwrap_or(0), outputs).start,
            };
            self.file.read_exact_at(bytemuck::cast_slice_mut(&mut sums[part]), at as u64)?;
        }
        sums[next..].fill(0.0);
        Ok(())
    }

    pub(crate) fn share(&self) -> f64 {
        share(&self.layout, &self.units)
    }
}

/// The agent's side of the shared sums.
pub(crate) struct LocalOutput {
    committed: Snapshot,
    /// The file's name, which no other has.
    name: String,
    target: usize,
    pinned: Option<usize>,
}

impl LocalOutput {
    pub(crate) fn new(layout: Layout) -> Result<Self, Error> {
        let name = format!("hetrun-sums-{}", random::id());
        // Sums on disk are never saved, so their third slot stays unused.
        let disk_bytes = layout.shape.is_on_disk.then(|| slot_bytes(&layout, 2, 0..0).start);
        let file = Arc::new(large_file(&name, item_output_bytes(&layout).end, disk_bytes)?);
        let committed = Snapshot { file, layout, units: UnitSet::new(), slot: None };
        Ok(Self { committed, name, target: 0, pinned: None })
    }

    /// Empties it for another round. No snapshot of it may be used any more.
    pub(crate) fn restart(&mut self, layout: Layout) -> Result<(), Error> {
        if layout != self.committed.layout {
            *self = Self::new(layout)?;
        }
        (self.committed.units, self.committed.slot, self.pinned) = Default::default();
        Ok(())
    }

    pub(crate) fn file(&self) -> &File {
        &self.committed.file
    }

    /// Valid until the next commit.
    pub(crate) fn committed(&self) -> &Snapshot {
        &self.committed
    }

    /// Valid until [`Self::unpin`], or until the memory is freed.
    pub(crate) fn pin(&mut self) -> Snapshot {
        self.pinned = self.committed.slot;
        self.committed.clone()
    }

    pub(crate) fn unpin(&mut self) {
        self.pinned = None;
    }

    /// Chooses the slots for a new partial.
    pub(crate) fn begin_partial(&mut self) -> PartialSlots {
        if self.committed.layout.partition == Partition::Output {
            return PartialSlots { target: 0, base: None };
        }
        let is_free = |slot: &usize| ![self.committed.slot, self.pinned].contains(&Some(*slot));
        self.target = (0..SLOTS).find(is_free).expect("two of three are taken at most");
        PartialSlots { target: self.target, base: self.committed.slot }
    }

    /// Makes the partial, which holds `units`, part of the local output.
    pub(crate) fn commit(&mut self, units: UnitSet) {
        self.committed.slot = Some(self.target);
        self.committed.units.extend(units);
    }

    /// Counts `units` as done, though their sums stay on the device.
    pub(crate) fn count(&mut self, units: UnitSet) {
        self.committed.units.extend(units);
    }

    /// Where the store lies that a GPU has returned.
    pub(crate) fn store_address(&self) -> Address {
        let start = store_bytes(&self.committed.layout).start;
        Address { link: FileLink::to(self.file(), &self.name), start }
    }

    /// Gives back the memory of all slots but the committed one. The worker must be gone.
    pub(crate) fn free_spare_slots(&self) {
        for slot in (0..SLOTS).filter(|slot| Some(*slot) != self.committed.slot) {
            self.free(slot, 0..self.committed.layout.shape.outputs);
        }
    }

    /// Gives back the memory of committed `outputs`, which will not be read again.
    pub(crate) fn free_committed(&self, outputs: Range<usize>) {
        let end = outputs.end.min(self.committed.layout.shape.outputs);
        self.free(self.committed.slot.unwrap_or(0), outputs.start.min(end)..end);
    }

    fn free(&self, slot: usize, outputs: Range<usize>) {
        let bytes = slot_bytes(&self.committed.layout, slot, outputs);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the memory is freed when the rank exits.
        let _ = rustix::fs::fallocate(self.file(), flags, bytes.start as u64, bytes.len() as u64);
    }

    /// Where the committed slot is, if there is one.
    pub(crate) fn address(&self) -> Option<Address> {
        let Snapshot { layout, slot, file, .. } = &self.committed;
        Some(Address {
            link: FileLink::to(file, &self.name),
            start: slot_bytes(layout, (*slot)?, 0..0).start,
        })
    }

    /// The same, if that slot holds the whole job.
    pub(crate) fn address_if_complete(&self) -> Option<Address> {
        let Snapshot { layout, units, .. } = &self.committed;
        let is_whole = units.gaps(&(0..layout.units())).next().is_none();
        self.address().filter(|_| is_whole && layout.shape.item_outputs == 0)
    }
}

/// How another process of the same node can find a committed slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub(crate) link: FileLink,
    pub(crate) start: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_outlasts_any_number_of_commits() {
        let shape = Shape::new(9, 1);
        let layout =
            Layout { shape, partition: Partition::Both, reproducible: false, chunk_items: None };
        let mut output = LocalOutput::new(layout).unwrap();
        let commit = |output: &mut LocalOutput, item: u64| {
            let at = slot_bytes(&layout, output.begin_partial().target, 0..1).start;
            output.file().write_all_at(&(item as f64).to_ne_bytes(), at as u64).unwrap();
            output.commit(std::iter::once(item..item + 1).collect());
        };
        commit(&mut output, 1);
        let snapshot = output.pin();
        (2..9).for_each(|item| commit(&mut output, item));
        let (mut then, mut now) = ([0.0], [0.0]);
        snapshot.read(0, &mut then).and(output.committed().read(0, &mut now)).unwrap();
        assert_eq!((then, now), ([1.0], [8.0]));
    }
}
