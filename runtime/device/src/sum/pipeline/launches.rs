//! Cuts a chunk into launches, brings each its items, and takes their results.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hetrun_core::{Chunk, Error, ErrorKind};

use super::bus::TRANSFER_BYTES;
use super::memory::LAUNCH_BYTES_MAX;
use super::rows::{Pages, Rows};
use super::state::{Pipeline, Queued, SLOTS};
use super::sums::SUM_BYTES;
use crate::gpu::driver::{Driver, LaunchArgument, Stream};
use crate::partial::Partial;
use crate::progress::Progress;
use crate::sum::kernel::{Contents, GpuKernel, Kernel};

/// The word in which a kernel reports a bad item; see [`GpuKernel::may_fail`].
const FAILURE_BYTES: usize = size_of::<u64>();

pub(super) fn failure_bytes(kernel: &dyn GpuKernel) -> usize {
    if kernel.may_fail() { FAILURE_BYTES } else { 0 }
}

/// A kernel, and its GPU side for the calling thread.
#[derive(Clone, Copy)]
pub(super) struct Kernels<'a> {
    pub(super) any_thread: &'a dyn Kernel,
    pub(super) gpu: &'a dyn GpuKernel,
}

impl<'a> Kernels<'a> {
    /// The items, if they are of one size.
    fn rows(self) -> Option<Rows<'a>> {
        let (row_bytes, kernel) = (self.gpu.resident_item_bytes()?, self.any_thread);
        let pack = move |items| kernel.gpu().map_or(Cow::default(), |gpu| gpu.pack(items));
        (row_bytes > 0).then(|| Rows { row_bytes, pack: Box::new(pack) })
    }
}

/// How far the next launch may go.
struct Reach {
    /// The end of the segment that its first item lies in.
    end: usize,
    items_max: usize,
    is_resident: bool,
}

impl<D: Driver> Pipeline<D> {
    /// Queues the launches of `chunk`, whose outputs are the window. If it `may_end` early, it queues
    /// some items at least. Returns where they end. One launch at most is queued before and after.
    pub(super) fn queue_chunk(
        &mut self,
        kernels: Kernels<'_>,
        Chunk { mut items, outputs }: Chunk,
        may_end: bool,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<usize, Error> {
        let (first_item, block_items) = (items.start, self.round().layout.shape.block_items);
        let depth = if progress.is_probing.load(Relaxed) { 1 } else { SLOTS };
        let filling_items = self.sums.window.as_ref().map_or(1.0, |it| it.filling_items());
        let blocks_min = (filling_items / block_items as f64).ceil() as usize;
        while !items.is_empty() {
            if may_end && items.start > first_item && progress.should_end() {
                break;
            }
            let slot = self.queued.back().map_or(0, |last| (last.slot + 1) % SLOTS);
            let started = Instant::now();
            let reach = self.reach(kernels, slot, &items)?;
            let mut near =
                Chunk { items: items.start..reach.end.min(items.end), outputs: outputs.clone() };
            let items_max = reach.items_max.min(self.round().items_max);
            let Some(slice) = self.round().slicer.take(&mut near, blocks_min, items_max, progress)
            else {
                break;
            };
            let bytes = self.bring_items(kernels, slot, slice.items.clone(), reach.is_resident)?;
            let uploads = self.bus.precede_computing(&self.driver)?;
            self.launch(kernels.gpu, slot, slice.items.clone(), bytes, reach.is_resident)?;
            items.start = slice.items.end;
            self.queued.push_back(Queued { slice, slot, uploads, started });
            self.await_launches(depth - 1, kernels.gpu, partial, progress)?;
        }
        Ok(items.start)
    }

    /// Waits until only so many launches are `left`, and takes the results of the others.
    pub(super) fn await_launches(
        &mut self,
        left: usize,
        kernel: &dyn GpuKernel,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        while self.queued.len() > left
            && let Some((Queued { slice, slot, uploads, started }, round)) =
                self.queued.pop_front().zip(self.round.as_ref())
        {
            let (failure, returned) = self.slots[slot].wait()?.split_at(failure_bytes(kernel));
            // SAFETY: the launch came behind these uploads, and is over.
            unsafe { self.bus.assume_done(uploads) };
            if let Ok(word @ 1..) = bytemuck::try_pod_read_unaligned(failure) {
                return Err(Error::failure(kernel.failure(word)));
            }
            let (Range { start, end }, per_item) = (&slice.items, round.layout.shape.item_outputs);
            let values = &mut partial.item_outputs[start * per_item..end * per_item];
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
            bytes.copy_from_slice(&returned[..bytes.len()]);
            round.slicer.finish(&slice, started, progress);
            self.queued.iter_mut().for_each(|next| next.started = Instant::now());
        }
        Ok(())
    }

    /// Finds room on the device for a launch that takes the first of `items`.
    fn reach(
        &mut self,
        kernels: Kernels<'_>,
        slot: usize,
        items: &Range<usize>,
    ) -> Result<Reach, Error> {
        let block_items = self.round().layout.shape.block_items.min(items.len());
        let stated = kernels.rows().map(|rows| rows.row_bytes);
        let (end, pages) =
            self.resident.admit(&self.driver, items.start)?.unwrap_or((items.end, None));
        if let Some((pages, item_bytes)) = pages.zip(stated) {
            // Uploads overlap the computing only if they too come in parts.
            let reach = pages.reach(items.start, LAUNCH_BYTES_MAX / item_bytes);
            let items_max = if reach == end { usize::MAX } else { reach - items.start };
            return Ok(Reach { end, items_max, is_resident: true });
        }
        let (item_bytes, most_bytes) = match (stated, self.round().packing) {
            (Some(item_bytes), _) => (item_bytes, usize::MAX),
            (None, Some(known)) => known,
            (None, None) => self.pack(kernels.gpu, items.start..items.start + block_items).1,
        };
        let all_bytes = item_bytes.saturating_mul(self.round().layout.shape.items);
        let wanted = all_bytes.min(most_bytes).min(self.budget.launch_bytes());
        if !std::mem::replace(&mut self.slots[slot].is_sized, true) {
            self.reserve_stream(slot, wanted, block_items * item_bytes)?;
        }
        let bytes = self.slots[slot].items.bytes().min(most_bytes);
        let items_max = if bytes >= all_bytes { usize::MAX } else { bytes / item_bytes };
        Ok(Reach { end, items_max, is_resident: false })
    }

    /// Gives a slot room for items that are streamed, if need be in place of the resident ones.
    fn reserve_stream(&mut self, slot: usize, wanted: usize, least: usize) -> Result<(), Error> {
        match self.slots[slot].items.reserve_up_to(&self.driver, wanted, least) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.resident.keep_within(0);
                self.slots[slot].items.reserve_up_to(&self.driver, wanted, least)
            }
            reserved => reserved,
        }
    }

    /// Packs items of no stated size all at once, and notes their size and how much to pack next time.
    fn pack<'a>(
        &mut self,
        kernel: &'a dyn GpuKernel,
        items: Range<usize>,
    ) -> (Cow<'a, [u8]>, (usize, usize)) {
        let packed = kernel.pack(items.clone());
        // Bytes that have been converted take the host's memory.
        let most_bytes = if matches!(packed, Cow::Owned(_)) { TRANSFER_BYTES } else { usize::MAX };
        let packing = (packed.len().div_ceil(items.len()), most_bytes);
        self.round.iter_mut().for_each(|round| round.packing = Some(packing));
        (packed, packing)
    }

    /// Queues the uploads that a launch of `items` needs. Returns where the items lie in their buffer.
    fn bring_items(
        &mut self,
        kernels: Kernels<'_>,
        slot: usize,
        items: Range<usize>,
        is_resident: bool,
    ) -> Result<Range<usize>, Error> {
        let packed;
        let (rows, wanted) = match kernels.rows() {
            Some(rows) => (rows, items),
            None => {
                packed = self.pack(kernels.gpu, items).0;
                (Rows::of_bytes(&packed), 0..packed.len())
            }
        };
        let bytes = wanted.len() * rows.row_bytes;
        if is_resident {
            let segment = self.resident.segment(wanted.start).0;
            let start = (wanted.start - segment.pages.rows.start) * rows.row_bytes;
            let stream = if D::SHARES_BUFFERS { Stream::Copy } else { Stream::Compute };
            let to = (segment.buffer.get(), &mut segment.pages);
            self.bus.upload(&self.driver, stream, (&rows, wanted), to)?;
            return Ok(start..start + bytes);
        }
        self.reserve_stream(slot, bytes, bytes)?;
        let pages = &mut Pages::new(wanted.clone(), rows.row_bytes, Contents::Fixed);
        let to = (self.slots[slot].items.get(), pages);
        self.bus.upload(&self.driver, Stream::Copy, (&rows, wanted), to).map(|()| 0..bytes)
    }

    /// Queues the launch of `items`, which lie in these `bytes` of their buffer, and its download.
    fn launch(
        &mut self,
        kernel: &dyn GpuKernel,
        slot: usize,
        items: Range<usize>,
        bytes: Range<usize>,
        is_resident: bool,
    ) -> Result<(), Error> {
        let Self { driver, modules, round: Some(round), .. } = self else {
            unreachable!("a round has begun");
        };
        let (slot, window) = (&mut self.slots[slot], self.sums.window.as_mut());
        let window = window.expect("the sums have been cleared");
        if kernel.may_fail() {
            driver.zero(slot.results.get(), FAILURE_BYTES)?;
        }
        let (buffer, params) = if is_resident {
            let (segment, params) = self.resident.segment(items.start);
            (&*segment.buffer.get(), params)
        } else {
            (&*slot.items.get(), self.resident.params())
        };
        let mut input = match bytes.start {
            0 => LaunchArgument::Buffer(buffer),
            start => LaunchArgument::Part(buffer, start, bytes.len()),
        };
        if kernel.prepared_item_bytes().is_some() {
            let prepared = &*self.prepared.get();
            let (function, limits) = modules.function(driver, "prepare_items")?;
            let arguments = [
                LaunchArgument::Buffer(prepared),
                LaunchArgument::Buffer(params),
                std::mem::replace(&mut input, LaunchArgument::Buffer(prepared)),
                LaunchArgument::Count(items.len()),
            ];
            let grid = kernel.preparing_launch(items.len()).grid(1, limits)?;
            driver.launch(function, grid, &arguments)?;
        }
        let (copies, outputs) = (window.use_copies(items.len()), &window.outputs);
        let (function, limits) = modules.function(driver, kernel.entry(outputs.len()))?;
        let grid = kernel.launch(outputs.len()).grid(copies, limits)?;
        let arguments = [
            LaunchArgument::Buffer(&*self.sums.buffer.get()),
            LaunchArgument::Buffer(params),
            input,
            LaunchArgument::Count(outputs.start),
            LaunchArgument::Count(outputs.len()),
            LaunchArgument::Count(items.len()),
            LaunchArgument::Count(items.start),
            LaunchArgument::Count(copies),
            LaunchArgument::Buffer(&*slot.results.get()),
        ];
        // A kernel may leave out the last parameters.
        driver.launch(function, grid, &arguments[..arguments.len().min(limits.parameters_max)])?;
        let output_bytes = items.len() * round.layout.shape.item_outputs * SUM_BYTES;
        slot.close(driver, &mut self.bus.stopwatch, failure_bytes(kernel) + output_bytes)
    }
}
