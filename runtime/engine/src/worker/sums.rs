//! The worker's side of the shared sums. `local_output` explains the slots.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::{io, slice};

use hetrun_core::{Error, Layout, Partition, cannot};
use hetrun_device::{OnDisk, Partial, Workload};

use super::local_output::{PartialSlots, item_output_bytes, slot_bytes, store_bytes};
use crate::os::shared_memory::AlignedMap;

pub(super) struct Sums {
    map: AlignedMap,
    inode: u64,
    file: File,
    layout: Layout,
    /// The slot that may be written.
    target: Option<usize>,
    /// The slots that have their memory.
    backed: Vec<usize>,
    /// The same for the place of a store that a GPU returns.
    has_held_store: bool,
}

impl Sums {
    pub(super) fn new(file: &File, layout: Layout) -> io::Result<Self> {
        let (mut map, inode) = (AlignedMap::new(file)?, file.metadata()?.ino());
        map.set_writable(item_output_bytes(&layout), true)?;
        Ok(Self {
            map,
            inode,
            file: file.try_clone()?,
            layout,
            target: None,
            backed: Vec::new(),
            has_held_store: false,
        })
    }

    /// Whether these are the sums in `file`, which keeps one layout for life.
    pub(super) fn is_of(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|facts| facts.ino() == self.inode)
    }

    /// Gives the place of a store that a GPU returns its memory.
    pub(super) fn back_store(&mut self, workload: &Workload<'_>) {
        if !std::mem::replace(&mut self.has_held_store, true) {
            self.map.prefer_huge_pages(store_bytes(&self.layout), workload);
        }
    }

    /// Has `fill` write the job's store there.
    pub(super) fn fill_store(
        &mut self,
        fill: impl FnOnce(&mut [f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (bytes, values) = (store_bytes(&self.layout), self.layout.shape.store_values);
        let unprotected = cannot("return the job's store");
        self.map.set_writable(bytes.clone(), true).map_err(&unprotected)?;
        // SAFETY: the range is aligned and has just been found to lie in the mapping. No partial is
        // borrowed, and the master reads these bytes only after the reply.
        let place =
            unsafe { slice::from_raw_parts_mut(self.map.address(bytes.start).cast(), values) };
        fill(place)?;
        self.target = self.target.filter(|slot| *slot == 0);
        self.map.set_writable(bytes, false).map_err(unprotected)
    }

    /// Starts a partial whose first chunk covers `outputs`.
    pub(super) fn partial(
        &mut self,
        slots: PartialSlots,
        outputs: Range<usize>,
        workload: &Workload<'_>,
    ) -> io::Result<Partial<'_>> {
        let count = self.layout.shape.outputs;
        let whole = |slot| slot_bytes(&self.layout, slot, 0..count);
        if self.target != Some(slots.target) {
            // A kernel that writes out of bounds must not reach what is committed.
            if let Some(earlier) = self.target.replace(slots.target) {
                self.map.set_writable(whole(earlier), false)?;
            }
            self.map.set_writable(whole(slots.target), true)?;
        }
        let is_on_disk = self.layout.shape.is_on_disk;
        let is_new =
            self.layout.partition == Partition::Output || !self.backed.contains(&slots.target);
        if is_new && !is_on_disk {
            let bytes = slot_bytes(&self.layout, slots.target, outputs);
            self.map.prefer_huge_pages(bytes, workload);
            self.backed.retain(|slot| *slot != slots.target);
            self.backed.push(slots.target);
        }
        assert_ne!(slots.base, Some(slots.target));
        let start = |slot| self.map.address(whole(slot).start).cast::<f64>();
        let own = item_output_bytes(&self.layout);
        let byte = |slot| whole(slot).start as u64;
        let on_disk = OnDisk {
            file: &self.file,
            target_byte: byte(slots.target),
            base_byte: slots.base.map(byte),
        };
        // SAFETY: the slots and the item outputs are aligned, apart and this long, and any bytes are
        // valid sums. The agent writes to none, and reads no part of them before its commit.
        unsafe {
            let base = slots.base.map(|base| slice::from_raw_parts(start(base), count));
            let item_outputs = slice::from_raw_parts_mut(
                self.map.address(own.start).cast(),
                own.len() / size_of::<f64>(),
            );
            Ok(Partial::new(slice::from_raw_parts_mut(start(slots.target), count), base)
                .with_item_outputs(item_outputs)
                .on_disk(is_on_disk.then_some(on_disk)))
        }
    }
}
