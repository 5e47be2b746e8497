//! The GPU device for sums. While one launch runs, the items of the next are packed and uploaded,
//! unless the device holds them already.
//!
//! ```text
//! host     pack 0 | pack 1 | wait 0 ....... | pack 2 | wait 1 ..... |
//! copy            | up 0   | up 1 |                  | up 2 |
//! compute                  | kernel 0       | kernel 1              | kernel 2
//! ```
//!
//! Launches alternate between two slots. A kernel waits for its uploads, and the host waits for a
//! slot's launch before it touches that slot again. The last launch of a chunk may still run when the
//! next chunk begins.

mod bus;
mod copies;
mod launches;
mod memory;
mod resident;
mod rows;
mod slot;
mod state;
mod sums;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::{Chunk, Error, ErrorKind, Layout, Partition, cut};
use xxhash_rust::xxh3::xxh3_64;

use self::bus::Bus;
use self::launches::{Kernels, failure_bytes};
use self::memory::{Budget, GrowingBuffer};
use self::resident::Resident;
use self::slot::Slot;
use self::state::{Pipeline, RoundPlan, SLOTS};
use self::sums::{DeviceSums, SUM_BYTES};
use super::device::Device;
use super::kernel::{GpuKernel, Kernel};
use super::slicer::Slicer;
use crate::gpu::cuda::Cuda;
use crate::gpu::driver::Driver;
use crate::gpu::identity::{Api, Gpu};
use crate::gpu::launch::LaunchLimits;
use crate::gpu::modules::Modules;
use crate::gpu::opencl::OpenCl;
use crate::gpu::source::full_source;
use crate::journal;
use crate::partial::Partial;
use crate::pool::start_pool;
use crate::progress::Progress;

/// How long one launch should take.
const LAUNCH_S: f64 = 0.05;
/// Kernels may count the items of a launch in an `int`.
const LAUNCH_ITEMS_MAX: usize = 1 << 30;
/// The pace of so many sources is remembered.
const PACES_MAX: usize = 32;
const PACKER_STACK_BYTES: usize = 8 << 20;

/// What a GPU may use of its node and of its own memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuAllowance {
    /// The threads that pack its items. One is the calling thread.
    pub packing_threads: usize,
    /// `--device-memory`.
    pub memory_bytes: Option<usize>,
}

/// Creates a context on `gpu`, for sums.
pub fn open_gpu(gpu: &Gpu, allowance: GpuAllowance) -> Result<Box<dyn Device>, Error> {
    Ok(match gpu.api {
        Api::Cuda => Box::new(Pipeline::<Cuda>::open(gpu, allowance)?),
        Api::OpenCl => Box::new(Pipeline::<OpenCl>::open(gpu, allowance)?),
    })
}

impl<D: Driver> Pipeline<D> {
    fn open(gpu: &Gpu, allowance: GpuAllowance) -> Result<Self, Error> {
        let driver = D::open(gpu.ordinal, journal::now_s().is_some())?;
        let threads = Some(allowance.packing_threads).filter(|threads| *threads > 1);
        let packers = threads.map(|it| start_pool(it, PACKER_STACK_BYTES, |_| {})).transpose()?;
        Ok(Self {
            slots: [Slot::new(), Slot::new()],
            bus: Bus::new(&driver, packers)?,
            resident: Resident::new(),
            prepared: GrowingBuffer::default(),
            sums: DeviceSums::new(),
            modules: Modules::new(),
            budget: Budget::new(gpu, &driver, allowance.memory_bytes)?,
            driver,
            queued: VecDeque::new(),
            round: None,
            paces: Vec::new(),
        })
    }

    /// Lets this thread use the device.
    fn enter(&mut self) -> Result<(), Error> {
        self.driver.enter()?;
        self.bus.stopwatch.start(&self.driver)
    }

    /// What the device allows the kernel's function for so many `outputs`.
    fn limits(&mut self, kernel: &dyn GpuKernel, outputs: usize) -> Result<LaunchLimits, Error> {
        let function = self.modules.function(&self.driver, kernel.entry(outputs));
        Ok(function.map_err(as_unsupported)?.1)
    }

    /// Makes the kernel's source the current one, and goes on at the pace that it had last.
    fn load(&mut self, kernel: &dyn GpuKernel, layout: &Layout) -> Result<(u64, Slicer), Error> {
        self.paces.extend(self.round.take().map(|last| (last.source_hash, last.slicer)));
        self.paces.drain(..self.paces.len().saturating_sub(PACES_MAX));
        let source = full_source(&kernel.source(), layout, kernel.arithmetic());
        let hash = xxh3_64(source.as_bytes());
        self.modules.load(&self.driver, source)?;
        let slicer = Slicer::new(LAUNCH_S, layout, layout.shape.block_items);
        Ok(match self.paces.iter().position(|pace| pace.0 == hash) {
            Some(place) => (hash, slicer.inherit(&self.paces.remove(place).1)),
            None => (hash, slicer),
        })
    }

    /// Uploads the round's parameters, and takes the memory that it cannot do without. Returns the
    /// outputs in a window, and the most items in a launch.
    fn reserve(&mut self, kernel: &dyn GpuKernel, layout: &Layout) -> Result<[usize; 2], Error> {
        let (shape, budget) = (&layout.shape, self.budget);
        let limits = self.limits(kernel, shape.outputs)?;
        // A launch has a block at least.
        let items_in = |bytes: usize, item_bytes: usize| {
            let fitting = bytes.checked_div(item_bytes).unwrap_or(usize::MAX);
            fitting.min(LAUNCH_ITEMS_MAX).max(shape.block_items).min(shape.items)
        };
        let output_bytes = shape.item_outputs * SUM_BYTES;
        let mut items_max = items_in(budget.result_bytes(), output_bytes);
        let result_bytes = failure_bytes(kernel) + items_max * output_bytes;
        let item_bytes = kernel.prepared_item_bytes().unwrap_or(0);
        let [prepared_bytes, prepared_bytes_min] =
            [budget.prepared_bytes(), 0].map(|bytes| items_in(bytes, item_bytes) * item_bytes);
        let other_bytes = SLOTS * result_bytes.max(self.slots[0].results.bytes())
            + prepared_bytes.max(self.prepared.bytes());

        // Resident items make way before any buffer grows.
        let Self { driver, resident, .. } = self;
        resident.keep_within(budget.resident_bytes(other_bytes + self.sums.buffer.bytes()));
        resident.upload_params(driver, &mut self.bus, kernel)?;
        let make_room = |sum_bytes, is_short| {
            resident.keep_within(if is_short {
                0
            } else {
                budget.resident_bytes(other_bytes + sum_bytes)
            })
        };
        let window_outputs =
            self.sums.reserve(driver, (kernel, &limits), layout, budget, make_room)?;
        for slot in &mut self.slots {
            slot.reserve_results(driver, result_bytes)?;
            slot.is_sized = false;
        }
        if item_bytes > 0 {
            self.prepared.reserve_up_to(driver, prepared_bytes, prepared_bytes_min)?;
            items_max = items_max.min(items_in(self.prepared.bytes(), item_bytes));
        }
        resident.keep_within(budget.resident_bytes(other_bytes + self.sums.buffer.bytes()));
        let has_tiles = layout.partition == Partition::Output || window_outputs < shape.outputs;
        resident.begin_items(kernel, shape, budget, has_tiles || !kernel.has_one_round());
        // No launch needs a limit that all items keep to.
        Ok([window_outputs, if items_max == shape.items { LAUNCH_ITEMS_MAX } else { items_max }])
    }

    /// Makes `outputs` the window, and adds any other to `partial` first.
    fn open_window(
        &mut self,
        kernel: &dyn GpuKernel,
        outputs: &Range<usize>,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        if self.sums.window.as_ref().is_some_and(|window| window.outputs == *outputs) {
            return Ok(());
        }
        let (layout, limits) = (self.round().layout, self.limits(kernel, outputs.len())?);
        self.await_launches(0, kernel, partial, progress)?;
        self.sums.unload(&self.driver, &mut self.bus, &layout, partial)?;
        self.sums.clear(&self.driver, (kernel, &limits), &layout.shape, outputs.clone())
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
        let (source_hash, slicer) = self.load(kernel, &layout)?;
        let [window_outputs, items_max] = match self.reserve(kernel, &layout) {
            // What earlier rounds have left on the device may be in the way.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                (self.resident, self.sums) = (Resident::new(), DeviceSums::new());
                self.reserve(kernel, &layout)
            }
            reserved => reserved,
        }?;
        let limits = self.limits(kernel, window_outputs)?;
        kernel.launch(window_outputs).grid(1, &limits).map_err(as_unsupported)?;
        self.round = Some(RoundPlan {
            layout,
            source_hash,
            slicer,
            window_outputs,
            items_max,
            packing: None,
        });
        self.bus.stopwatch.finish()
    }

    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error> {
        let added = self.add_ahead(kernel, chunk, partial, progress)?;
        self.finish(kernel, partial, progress).map(|()| added)
    }

    fn add_ahead(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error> {
        let kernels = Kernels { any_thread: kernel, gpu: gpu_kernel(kernel)? };
        self.enter()?;
        let RoundPlan { layout, window_outputs, .. } = *self.round();
        let mut items = chunk.items.clone();
        // All outputs must get the same items, so only the first window can end the chunk.
        let mut may_end = layout.partition != Partition::Output;
        let may_go_on = may_end && chunk.outputs.len() <= window_outputs;
        for outputs in cut(chunk.outputs.clone(), window_outputs) {
            self.open_window(kernels.gpu, &outputs, partial, progress)?;
            let part = Chunk { items: items.clone(), outputs };
            let may_end = std::mem::take(&mut may_end);
            items.end = self.queue_chunk(kernels, part, may_end, partial, progress)?;
        }
        if !may_go_on || progress.is_cancelled.load(Relaxed) {
            self.await_launches(0, kernels.gpu, partial, progress)?;
        }
        self.bus.stopwatch.finish()?;
        Ok(Chunk { items, outputs: chunk.outputs.clone() })
    }

    fn items_under_way(&self) -> Option<Range<usize>> {
        self.queued.back().map(|launch| launch.slice.items.clone())
    }

    fn finish(
        &mut self,
        kernel: &dyn Kernel,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        self.await_launches(0, gpu_kernel(kernel)?, partial, progress)
    }

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        assert!(self.queued.is_empty(), "the sums were handed over before they were finished");
        self.enter()?;
        if let Some(RoundPlan { layout, .. }) = &self.round {
            self.sums.unload(&self.driver, &mut self.bus, layout, partial)?;
        }
        self.bus.stopwatch.finish()
    }

    /// The download is queued behind the last launch, so that the host wakes only once.
    fn finish_and_hand_over(
        &mut self,
        kernel: &dyn Kernel,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let queued = std::mem::take(&mut self.queued);
        let has_download = self.sums.window.is_some();
        self.hand_over(partial)?;
        for slot in self.slots.iter_mut().filter(|_| has_download) {
            // SAFETY: the host has waited for the sums, which came behind all launches.
            unsafe { slot.assume_done() };
        }
        self.queued = queued;
        self.finish(kernel, partial, progress)
    }

    fn discard(&mut self) {
        // Launches that are given up, or that a failure has left, read buffers that will be reused.
        // A wait fails only if the context is lost, which the next call reports.
        let _ = self.driver.enter();
        self.slots.iter_mut().for_each(|slot| _ = slot.wait());
        self.queued.clear();
        self.sums.window = None;
    }
}
