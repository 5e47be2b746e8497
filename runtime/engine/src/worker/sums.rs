//! The worker's side of the shared sums. `local_output` explains the slots.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::{io, slice};

use hetrun_core::{Layout, Partition};
use hetrun_device::{OnDisk, Partial, Workload};

use super::local_output::{PartialSlots, item_output_bytes, slot_bytes};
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
}

impl Sums {
    pub(super) fn new(file: &File, layout: Layout) -> io::Result<Self> {
        let (mut map, inode) = (AlignedMap::new(file)?, file.metadata()?.ino());
        map.set_writable(item_output_bytes(&layout), true)?;
        Ok(Self { map, inode, file: file.try_clone()?, layout, target: None, backed: Vec::new() })
    }

    /// Whether these are the sums in `file`, which keeps one layout for life.
    pub(super) fn is_of(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|facts| facts.ino() == self.inode)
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
