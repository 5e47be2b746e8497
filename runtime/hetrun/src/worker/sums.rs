//! The worker's side of the shared sums. `local_output` explains the slots.

use std::fs::File;
use std::ops::Range;
use std::{io, slice};

use hetrun_core::{Layout, Partition};
use hetrun_device::{Device, Partial};

use crate::local_output::{Slots, slot_bytes};
use crate::shared::AlignedMap;

pub(super) struct Sums {
    map: AlignedMap,
    layout: Layout,
    /// The slot that may be written.
    target: Option<usize>,
    /// The slots that have their memory.
    backed: Vec<usize>,
}

impl Sums {
    pub(super) fn new(file: &File, layout: Layout) -> io::Result<Self> {
        Ok(Self { map: AlignedMap::new(file)?, layout, target: None, backed: Vec::new() })
    }

    /// Starts a partial whose first chunk covers `outputs`.
    pub(super) fn partial(
        &mut self,
        slots: Slots,
        outputs: Range<usize>,
        device: &dyn Device,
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
        if self.layout.partition == Partition::Output || !self.backed.contains(&slots.target) {
            let bytes = slot_bytes(&self.layout, slots.target, outputs);
            self.map.prefer_huge_pages(bytes, device);
            self.backed.retain(|slot| *slot != slots.target);
            self.backed.push(slots.target);
        }
        assert_ne!(slots.base, Some(slots.target));
        let start = |slot| self.map.address(whole(slot).start).cast::<f64>();
        // SAFETY: the slots are aligned, apart, and `count` sums long, and any bytes are valid
        // sums. The agent writes to neither, and reads no part of the target before its commit.
        let (target, base) = unsafe {
            let base = slots.base.map(|base| slice::from_raw_parts(start(base), count));
            (slice::from_raw_parts_mut(start(slots.target), count), base)
        };
        Ok(Partial::new(target, base))
    }
}
