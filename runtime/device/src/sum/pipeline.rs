//! The GPU device for sums. While one launch runs, the items of the next are packed and uploaded.
//!
//! ```text
//! host     pack 0 | pack 1 | wait 0 ....... | pack 2 | wait 1 ..... |
//! copy            | up 0   | up 1 |                  | up 2 |
//! compute                  | kernel 0       | kernel 1              | kernel 2
//! ```
//!
//! Launches alternate between two sets of buffers. A kernel waits for its upload. The host waits for
//! a set's launch before it touches that set again, and for both before it returns.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hetrun_core::timeline::Activity;
use hetrun_core::{Chunk, Error, ErrorKind, Layout, Partition, Shape, cut};

use super::copies::CopyJoiner;
use super::device::Device;
use super::kernel::{GpuKernel, Kernel};
use super::slicer::{Slice, Slicer};
use crate::gpu::cuda::Cuda;
use crate::gpu::driver::{Driver, LaunchArgument, Stream};
use crate::gpu::identity::{Api, Gpu};
use crate::gpu::modules::Modules;
use crate::gpu::opencl::OpenCl;
use crate::gpu::source::full_source;
use crate::gpu::staging::Staging;
use crate::gpu::stopwatch::{Lap, Stopwatch};
use crate::journal;
use crate::partial::Partial;
use crate::progress::Progress;

/// The sets of buffers, and so the most launches that are queued at once.
const SETS: usize = 2;
/// How long one launch should take.
const LAUNCH_S: f64 = 0.05;
/// The most that one copy moves, unless a single block of items is larger.
const TRANSFER_BYTES: usize = 8 << 20;
/// Kernels may count the items of a launch in an `int`.
const LAUNCH_ITEMS_MAX: usize = 1 << 30;
/// The most sums in all copies of a small output.
const COPIED_SUMS_MAX: usize = 1 << 24;
/// There is room for so many sums from the start, so that small jobs share one allocation.
const RESERVED_SUMS_MIN: usize = 1 << 21;
const SUM_BYTES: usize = size_of::<f64>();
/// The word in which a kernel reports a bad item; see [`GpuKernel::may_fail`].
const FAILURE_BYTES: usize = size_of::<u64>();

/// Creates a context on `gpu`, for sums.
pub fn open_gpu(gpu: &Gpu) -> Result<Box<dyn Device>, Error> {
    Ok(match gpu.api {
        Api::Cuda => Box::new(Pipeline::<Cuda>::open(gpu)?),
        Api::OpenCl => Box::new(Pipeline::<OpenCl>::open(gpu)?),
    })
}

/// Its memory only grows and its modules stay loaded, so a kernel that it has run before costs neither
/// an allocation nor a compilation.
struct Pipeline<D: Driver> {
    sets: [BufferSet<D>; SETS],
    params: GrowingBuffer<D>,
    prepared: GrowingBuffer<D>,
    sums: GrowingBuffer<D>,
    modules: Modules<D>,
    joiner: CopyJoiner<D>,
    stopwatch: Stopwatch<D>,
    driver: D,
    /// The largest buffer that the device is to have.
    buffer_bytes_max: usize,
    round: Option<RoundPlan>,
    resident: Option<ResidentSums>,
}

/// The memory of one launch.
struct BufferSet<D: Driver> {
    /// It stays busy until the launch, and any download behind it, is over.
    staging: Staging<D>,
    items: GrowingBuffer<D>,
    item_outputs: GrowingBuffer<D>,
}

impl<D: Driver> BufferSet<D> {
    /// Pinning memory stalls the device, so the staging gets its usual size at once.
    fn new(driver: &D) -> Result<Self, Error> {
        let staging = Staging::new(driver, TRANSFER_BYTES)?;
        Ok(Self { staging, items: GrowingBuffer::empty(), item_outputs: GrowingBuffer::empty() })
    }
}

/// Device memory that is replaced when it is too short.
struct GrowingBuffer<D: Driver> {
    buffer: Option<D::Buffer>,
    bytes: usize,
}

impl<D: Driver> GrowingBuffer<D> {
    fn empty() -> Self {
        Self { buffer: None, bytes: 0 }
    }

    /// Makes it this long at least, and never empty. If it grows, its contents are lost.
    fn reserve(&mut self, driver: &D, bytes: usize) -> Result<&mut D::Buffer, Error> {
        let bytes = bytes.max(1);
        if self.bytes < bytes {
            // The old one is freed first, since there may not be room for both.
            *self = Self::empty();
            *self = Self { buffer: Some(driver.allocate(bytes)?), bytes };
        }
        Ok(self.get())
    }

    fn get(&mut self) -> &mut D::Buffer {
        self.buffer.as_mut().expect("the buffer has been reserved")
    }
}

/// How the current round is cut into launches.
struct RoundPlan {
    layout: Layout,
    slicer: Slicer,
    /// The most outputs that the device holds at once: whole granules.
    window_outputs: usize,
    /// The most items in a launch, by the size of those that were packed last.
    items_max: usize,
}

/// The sums that are in device memory, and in no partial yet.
struct ResidentSums {
    outputs: Range<usize>,
    /// How many copies have been cleared, and how many of those may have terms.
    copies: usize,
    copies_used: usize,
    /// The fewest items that are worth a copy.
    copy_items: f64,
}

impl<D: Driver> Pipeline<D> {
    fn open(gpu: &Gpu) -> Result<Self, Error> {
        let driver = D::open(gpu.ordinal, journal::now_s().is_some())?;
        Ok(Self {
            sets: [BufferSet::new(&driver)?, BufferSet::new(&driver)?],
            params: GrowingBuffer::empty(),
            prepared: GrowingBuffer::empty(),
            sums: GrowingBuffer::empty(),
            modules: Modules::new(),
            joiner: CopyJoiner::new(),
            stopwatch: Stopwatch::new(),
            driver,
            buffer_bytes_max: gpu.buffer_bytes as usize,
            round: None,
            resident: None,
        })
    }

    /// Lets this thread use the device, and waits for what a failure or a panic has left queued.
    fn enter(&mut self) -> Result<(), Error> {
        self.driver.enter()?;
        self.sets.iter_mut().try_for_each(|set| set.staging.wait().map(drop))?;
        self.stopwatch.start(&self.driver)
    }

    fn round(&self) -> &RoundPlan {
        self.round.as_ref().expect("a round has begun")
    }

    fn upload_params(&mut self, from: &[u8]) -> Result<(), Error> {
        let Self { sets: [BufferSet { staging, .. }, _], params, stopwatch, driver, .. } = self;
        let to = params.reserve(driver, from.len())?;
        cut(0..from.len(), TRANSFER_BYTES).try_for_each(|part| {
            staging.wait()?[..part.len()].copy_from_slice(&from[part.clone()]);
            let lap = Lap::new(Activity::Upload, Stream::Copy, part.len());
            stopwatch.time(driver, lap, || {
                staging.upload(driver, Stream::Copy, part.len(), to, part.start)
            })?;
            staging.wait().map(drop)
        })
    }

    fn capacity_sums(&self) -> usize {
        self.sums.bytes / SUM_BYTES
    }

    /// The copies of so many `outputs` that fill the device, if they have `room` sums and the job
    /// has work for them.
    fn count_copies(
        &mut self,
        kernel: &dyn GpuKernel,
        shape: &Shape,
        outputs: usize,
        room: usize,
    ) -> Result<usize, Error> {
        let entry = self.modules.function(&self.driver, kernel.entry(outputs));
        let filling = kernel.launch(outputs).copies(&entry.map_err(as_unsupported)?.1);
        let busy = (shape.items as f64 / copy_items(kernel, shape, outputs)).ceil() as usize;
        Ok(filling.min(busy).min(room.min(COPIED_SUMS_MAX) / outputs.max(1)).max(1))
    }

    /// Takes room for the whole output and its `copies`, or else for as much of it as fits. Returns
    /// the outputs that the device can hold at once.
    fn reserve_sums(&mut self, layout: &Layout, copies: usize) -> Result<usize, Error> {
        let (outputs, granule) = (layout.shape.outputs, layout.shape.granule_outputs);
        let (least, wanted) = (granule.min(outputs), (copies * outputs).max(RESERVED_SUMS_MIN));
        if self.capacity_sums() < wanted {
            let room_bytes = self.driver.free_bytes()?.min(self.buffer_bytes_max);
            // The other half is left for items, the driver and displays.
            let room = self.capacity_sums().max(room_bytes / 2 / SUM_BYTES);
            let mut count = wanted.min(room).max(least);
            while let Err(error) = self.sums.reserve(&self.driver, count * SUM_BYTES) {
                if count == least || error.kind() != ErrorKind::OutOfMemory {
                    return Err(error);
                }
                count = (count / 2).max(least);
            }
        }
        let capacity = self.capacity_sums();
        Ok(if capacity >= outputs { outputs } else { capacity / granule * granule })
    }

    /// Makes `outputs` the resident ones, with no term yet.
    fn clear(&mut self, kernel: &dyn GpuKernel, outputs: Range<usize>) -> Result<(), Error> {
        let shape = self.round().layout.shape;
        let copies = self.count_copies(kernel, &shape, outputs.len(), self.capacity_sums())?;
        let copy_items = copy_items(kernel, &shape, outputs.len());
        self.driver.zero(self.sums.get(), copies * outputs.len() * SUM_BYTES)?;
        self.resident = Some(ResidentSums { outputs, copies, copies_used: 1, copy_items });
        Ok(())
    }

    /// Adds `chunk`, whose outputs are the resident ones. If it `may_end` early, it adds some items
    /// at least. Returns where they end.
    fn add_to_resident(
        &mut self,
        kernel: &dyn GpuKernel,
        mut chunk: Chunk,
        may_end: bool,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<usize, Error> {
        let first_item = chunk.items.start;
        let depth = if progress.is_probing.load(Relaxed) { 1 } else { SETS };
        let (mut queued, mut next_set) = (VecDeque::<(usize, Slice)>::new(), 0);
        // The copies work side by side, so work for each takes no longer than work for one.
        let items_min = self.resident.as_ref().map_or(1.0, |it| it.copies as f64 * it.copy_items);
        let blocks_min = (items_min / self.round().layout.shape.block_items as f64).ceil() as usize;
        let mut started = Instant::now();
        loop {
            let RoundPlan { layout, slicer, items_max, .. } =
                self.round.as_ref().expect("a round has begun");
            let is_ending = may_end && chunk.items.start > first_item && progress.should_end();
            if queued.len() < depth
                && !is_ending
                && let Some(slice) = slicer.take(&mut chunk, blocks_min, *items_max, progress)
            {
                self.submit(kernel, next_set, slice.items.clone())?;
                queued.push_back((next_set, slice));
                next_set = (next_set + 1) % SETS;
            } else if let Some((set, slice)) = queued.pop_front() {
                let returned = self.sets[set].staging.wait()?;
                let (failure, returned) = returned.split_at(failure_bytes(kernel));
                if let Ok(word @ 1..) = bytemuck::try_pod_read_unaligned(failure) {
                    return Err(Error::failure(kernel.failure(word)));
                }
                let (Range { start, end }, per_item) = (&slice.items, layout.shape.item_outputs);
                let values = &mut partial.item_outputs[start * per_item..end * per_item];
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
                bytes.copy_from_slice(&returned[..bytes.len()]);
                slicer.finish(&slice, std::mem::replace(&mut started, Instant::now()), progress);
            } else {
                return Ok(chunk.items.start);
            }
        }
    }

    /// Queues one launch, with the copies before and after it, in a set that is free.
    fn submit(
        &mut self,
        kernel: &dyn GpuKernel,
        set: usize,
        items: Range<usize>,
    ) -> Result<(), Error> {
        let Self { driver, stopwatch, round: Some(round), resident: Some(resident), .. } = self
        else {
            unreachable!("the sums have been cleared");
        };
        let (packed, shape) = (kernel.pack(items.clone()), round.layout.shape);
        let (output_bytes, failure_bytes) =
            (items.len() * shape.item_outputs * SUM_BYTES, failure_bytes(kernel));
        let returned_bytes = failure_bytes + output_bytes;
        let moved_bytes = packed.len().max(returned_bytes);
        round.items_max = match packed.len().max(output_bytes).div_ceil(items.len()) {
            0 => LAUNCH_ITEMS_MAX,
            item_bytes => (TRANSFER_BYTES - failure_bytes) / item_bytes,
        };
        // To grow later would stall both streams, so a buffer takes all that it can come to need.
        let most = |bytes: usize| {
            bytes.max((bytes.div_ceil(items.len()) * shape.items).min(TRANSFER_BYTES))
        };
        let BufferSet { staging, items: inputs, item_outputs } = &mut self.sets[set];
        let inputs = inputs.reserve(driver, most(packed.len()))?;
        let item_outputs = item_outputs.reserve(driver, failure_bytes + most(output_bytes))?;
        if failure_bytes > 0 {
            driver.zero(item_outputs, failure_bytes)?;
        }
        if staging.bytes() < moved_bytes {
            *staging = Staging::new(driver, moved_bytes)?;
        }
        if !packed.is_empty() {
            staging.wait()?[..packed.len()].copy_from_slice(&packed);
            let lap = Lap::new(Activity::Upload, Stream::Copy, packed.len());
            stopwatch.time(driver, lap, || {
                staging.upload(driver, Stream::Copy, packed.len(), inputs, 0)
            })?;
            staging.precede(driver, Stream::Compute)?;
        }
        let copies =
            resident.copies.min((items.len() as f64 / resident.copy_items).ceil() as usize);
        resident.copies_used = resident.copies_used.max(copies);
        let mut inputs = &*inputs;
        if let Some(bytes) = kernel.prepared_item_bytes() {
            let prepared = self.prepared.reserve(driver, bytes * items.len())?;
            let (function, limits) = self.modules.function(driver, "prepare_items")?;
            let arguments = [
                LaunchArgument::Buffer(&*prepared),
                LaunchArgument::Buffer(&*self.params.get()),
                LaunchArgument::Part(inputs, 0, packed.len()),
                LaunchArgument::Count(items.len()),
            ];
            let grid = kernel.preparing_launch(items.len()).grid(1, limits)?;
            driver.launch(function, grid, &arguments)?;
            inputs = prepared;
        }
        let _ = D::SHARES_BUFFERS;
        let (function, limits) =
            self.modules.function(driver, kernel.entry(resident.outputs.len()))?;
        let grid = kernel.launch(resident.outputs.len()).grid(copies, limits)?;
        let arguments = [
            LaunchArgument::Buffer(&*self.sums.get()),
            LaunchArgument::Buffer(&*self.params.get()),
            LaunchArgument::Buffer(inputs),
            LaunchArgument::Count(resident.outputs.start),
            LaunchArgument::Count(resident.outputs.len()),
            LaunchArgument::Count(items.len()),
            LaunchArgument::Count(items.start),
            LaunchArgument::Count(copies),
            LaunchArgument::Buffer(&*item_outputs),
        ];
        // A kernel may leave out the last parameters.
        driver.launch(function, grid, &arguments[..arguments.len().min(limits.parameters_max)])?;
        match returned_bytes {
            0 => staging.fence(driver),
            bytes => {
                let lap = Lap::new(Activity::Download, Stream::Compute, bytes);
                stopwatch.time(driver, lap, || staging.download(driver, bytes, item_outputs, 0))
            }
        }
    }

    /// Adds the resident sums to `partial`. One piece is added while the next is on its way.
    fn unload(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        let Some(ResidentSums { outputs, copies_used, .. }) = self.resident.take() else {
            return Ok(());
        };
        let copies = self.joiner.join(&self.driver, self.sums.get(), outputs.len(), copies_used)?;
        let (sums, layout) = (partial.section(outputs).open(), self.round().layout);
        let piece_sums = layout.shape.fold.join().whole_records(TRANSFER_BYTES / SUM_BYTES);
        let pieces: Vec<_> = cut(0..copies * sums.len(), piece_sums).collect();
        for step in 0..=pieces.len() {
            if let Some(piece) = pieces.get(step) {
                let (staging, bytes) =
                    (&mut self.sets[step % SETS].staging, piece.len() * SUM_BYTES);
                let lap = Lap::new(Activity::Download, Stream::Compute, bytes);
                self.stopwatch.time(&self.driver, lap, || {
                    staging.download(&self.driver, bytes, self.sums.get(), piece.start * SUM_BYTES)
                })?;
            }
            let Some(arrived) = step.checked_sub(1) else { continue };
            let (bytes, piece) = (self.sets[arrived % SETS].staging.wait()?, &pieces[arrived]);
            let mut raw: &[f64] = bytemuck::cast_slice(&bytes[..piece.len() * SUM_BYTES]);
            let mut first = piece.start % sums.len();
            while !raw.is_empty() {
                let (own, others) = raw.split_at(raw.len().min(sums.len() - first));
                join(&layout, &mut sums[first..], own);
                (raw, first) = (others, 0);
            }
        }
        Ok(())
    }
}

fn failure_bytes(kernel: &dyn GpuKernel) -> usize {
    if kernel.may_fail() { FAILURE_BYTES } else { 0 }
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

fn gpu_kernel(kernel: &dyn Kernel) -> Result<&dyn GpuKernel, Error> {
    kernel.gpu().ok_or_else(|| Error::unsupported("the app has no GPU kernel"))
}

/// For a step that every worker would fail alike, unless the device's memory or context is to blame.
fn as_unsupported(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Failure => error.with_kind(ErrorKind::Unsupported),
        _ => error,
    }
}

impl<D: Driver> Device for Pipeline<D> {
    fn begin(&mut self, kernel: &dyn Kernel, layout: Layout) -> Result<(), Error> {
        let kernel = gpu_kernel(kernel)?;
        self.enter()?;
        self.discard();
        let source = full_source(&kernel.source(), &layout, kernel.arithmetic());
        let mut slicer = Slicer::new(LAUNCH_S, &layout, layout.shape.block_items);
        match self.round.take() {
            Some(last) if self.modules.is_current(&source) => slicer = slicer.inherit(&last.slicer),
            _ => self.modules.load(&self.driver, source)?,
        }
        let shape = layout.shape;
        let copies = self.count_copies(kernel, &shape, shape.outputs, COPIED_SUMS_MAX)?;
        self.joiner.begin(&self.driver, &layout, (copies - 1) * shape.outputs)?;
        self.upload_params(kernel.params())?;
        let window_outputs = self.reserve_sums(&layout, copies)?;
        let limits = self.modules.function(&self.driver, kernel.entry(window_outputs))?.1;
        kernel.launch(window_outputs).grid(1, &limits).map_err(as_unsupported)?;
        self.round = Some(RoundPlan { layout, slicer, window_outputs, items_max: 1 });
        self.stopwatch.finish()
    }

    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error> {
        let kernel = gpu_kernel(kernel)?;
        self.enter()?;
        let mut items = chunk.items.clone();
        // All outputs must get the same items, so only the first window can end the chunk.
        let mut may_end = self.round().layout.partition != Partition::Output;
        for outputs in cut(chunk.outputs.clone(), self.round().window_outputs) {
            if self.resident.as_ref().is_none_or(|resident| resident.outputs != outputs) {
                self.unload(partial)?;
                self.clear(kernel, outputs.clone())?;
            }
            let part = Chunk { items: items.clone(), outputs };
            let may_end = std::mem::take(&mut may_end);
            items.end = self.add_to_resident(kernel, part, may_end, partial, progress)?;
        }
        // A cancelled order may have queued a clearing with no launch behind it to wait for.
        if progress.is_cancelled.load(Relaxed) {
            self.sets[0].staging.fence(&self.driver)?;
        }
        self.stopwatch.finish()?;
        Ok(Chunk { items, outputs: chunk.outputs.clone() })
    }

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        self.enter()?;
        self.unload(partial)?;
        self.stopwatch.finish()
    }

    fn discard(&mut self) {
        self.resident = None;
    }
}

impl<D: Driver> Drop for Pipeline<D> {
    fn drop(&mut self) {
        // The fields are freed next, which needs the context. The sets go first, and wait.
        let _ = self.driver.enter();
    }
}
