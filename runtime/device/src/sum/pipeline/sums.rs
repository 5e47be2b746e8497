//! The sums that a GPU keeps in its memory between two hand-overs.

use std::ops::Range;

use hetrun_core::{Error, Layout, Shape};

use super::bus::{Bus, TRANSFER_BYTES};
use super::copies::CopyJoiner;
use super::memory::{Budget, GrowingBuffer};
use crate::gpu::driver::Driver;
use crate::gpu::launch::LaunchLimits;
use crate::partial::Partial;
use crate::sum::kernel::GpuKernel;

/// The most sums in all copies of a small output.
const COPIED_SUMS_MAX: usize = 1 << 24;
/// There is room for so many sums from the start, so that small jobs share one allocation.
const RESERVED_SUMS_MIN: usize = 1 << 21;
pub(super) const SUM_BYTES: usize = size_of::<f64>();

pub(super) struct DeviceSums<D: Driver> {
    pub(super) buffer: GrowingBuffer<D>,
    joiner: CopyJoiner<D>,
    /// None while the buffer has no terms that count.
    pub(super) window: Option<Window>,
}

/// The outputs whose sums are in device memory, and in no partial yet.
pub(super) struct Window {
    pub(super) outputs: Range<usize>,
    /// How many copies have been cleared, and how many of those may have terms.
    copies: usize,
    copies_used: usize,
    /// The fewest items that are worth a copy.
    copy_items: f64,
}

impl Window {
    /// The items that give each copy some work. That takes no longer than work for one.
    pub(super) fn filling_items(&self) -> f64 {
        self.copies as f64 * self.copy_items
    }

    /// The copies that a launch of so many `items` adds to.
    pub(super) fn use_copies(&mut self, items: usize) -> usize {
        let copies = self.copies.min((items as f64 / self.copy_items).ceil() as usize);
        self.copies_used = self.copies_used.max(copies);
        copies
    }
}

impl<D: Driver> DeviceSums<D> {
    pub(super) fn new() -> Self {
        Self { buffer: GrowingBuffer::default(), joiner: CopyJoiner::new(), window: None }
    }

    fn capacity(&self) -> usize {
        self.buffer.bytes() / SUM_BYTES
    }

    /// Takes room for the whole output and its copies, or else for as much of it as fits. Before the
    /// buffer grows, `make_room` gets its new size, and whether the device is short of that. Returns
    /// the outputs that it can hold at once.
    pub(super) fn reserve(
        &mut self,
        driver: &D,
        (kernel, limits): (&dyn GpuKernel, &LaunchLimits),
        layout: &Layout,
        budget: Budget,
        make_room: impl FnOnce(usize, bool),
    ) -> Result<usize, Error> {
        let (outputs, granule) = (layout.shape.outputs, layout.shape.granule_outputs);
        let copies = count_copies(kernel, limits, &layout.shape, outputs, COPIED_SUMS_MAX);
        self.joiner.begin(driver, layout, (copies - 1) * outputs)?;
        let least_bytes = granule.min(outputs) * SUM_BYTES;
        let reserved_bytes = (RESERVED_SUMS_MIN * SUM_BYTES).min(budget.segment_bytes());
        let wanted_bytes =
            (copies * outputs * SUM_BYTES).max(reserved_bytes).min(budget.sum_bytes());
        if self.buffer.bytes() < wanted_bytes.max(least_bytes) {
            make_room(wanted_bytes.max(least_bytes), driver.free_bytes()? / 2 < wanted_bytes);
            let room_bytes = self.buffer.bytes().max(driver.free_bytes()? / 2);
            self.buffer.reserve_up_to(driver, wanted_bytes.min(room_bytes), least_bytes)?;
        }
        let capacity = self.capacity();
        Ok(if capacity >= outputs { outputs } else { capacity / granule * granule })
    }

    /// Makes `outputs` the window, with no term yet.
    pub(super) fn clear(
        &mut self,
        driver: &D,
        (kernel, limits): (&dyn GpuKernel, &LaunchLimits),
        shape: &Shape,
        outputs: Range<usize>,
    ) -> Result<(), Error> {
        let copies = count_copies(kernel, limits, shape, outputs.len(), self.capacity());
        let copy_items = copy_items(kernel, shape, outputs.len());
        driver.zero(self.buffer.get(), copies * outputs.len() * SUM_BYTES)?;
        self.window = Some(Window { outputs, copies, copies_used: 1, copy_items });
        Ok(())
    }

    /// Adds the window's sums to `partial`.
    pub(super) fn unload(
        &mut self,
        driver: &D,
        bus: &mut Bus<D>,
        layout: &Layout,
        partial: &mut Partial<'_>,
    ) -> Result<(), Error> {
        let Some(Window { outputs, copies_used, .. }) = self.window.take() else {
            return Ok(());
        };
        let buffer = &*self.buffer.get();
        let copies = self.joiner.join(driver, buffer, outputs.len(), copies_used)?;
        let sums = partial.section(outputs).open();
        let piece_sums = layout.shape.fold.join().whole_records(TRANSFER_BYTES / SUM_BYTES);
        let all = (buffer, copies * sums.len() * SUM_BYTES);
        bus.download(driver, all, piece_sums * SUM_BYTES, |start_bytes, bytes| {
            let mut raw: &[f64] = bytemuck::cast_slice(bytes);
            let mut first = start_bytes / SUM_BYTES % sums.len();
            while !raw.is_empty() {
                let (own, others) = raw.split_at(raw.len().min(sums.len() - first));
                join(layout, &mut sums[first..], own);
                (raw, first) = (others, 0);
            }
        })
    }
}

/// The copies of so many `outputs` that fill the device, if they have `room` sums and the job has
/// work for them.
fn count_copies(
    kernel: &dyn GpuKernel,
    limits: &LaunchLimits,
    shape: &Shape,
    outputs: usize,
    room: usize,
) -> usize {
    let filling = kernel.launch(outputs).copies(limits);
    let busy = (shape.items as f64 / copy_items(kernel, shape, outputs)).ceil() as usize;
    filling.min(busy).min(room.min(COPIED_SUMS_MAX) / outputs.max(1)).max(1)
}

fn copy_items(kernel: &dyn GpuKernel, shape: &Shape, outputs: usize) -> f64 {
    kernel.copy_items(outputs).unwrap_or(shape.block_items as f64)
}

/// Joins sums, as a device keeps them, to the host's.
fn join(layout: &Layout, sums: &mut [f64], raw: &[f64]) {
    let Some(fixed) = layout.fixed_point() else {
        return layout.shape.fold.join().apply(sums, raw);
    };
    for (sum, raw) in sums.iter_mut().zip(raw) {
        // Atomic additions may have moved a sum a little way from the prelude's SUM_INVALID.
        let quanta = raw.to_bits() as i64;
        *sum += if quanta.unsigned_abs() < 1 << 62 {
            quanta as f64 * fixed.quantum()
        } else {
            f64::NAN
        };
    }
}
