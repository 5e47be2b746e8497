//! The executor of a GPU, whose slow tier is the host's memory.
//!
//! ```text
//! copy     | layer 3 | layer 2 |     | layer 1 |       | layer 0 |
//! compute            | layer 3       | layer 2         | layer 1 ...
//! download                           | gradient 3 |    | gradient 2 |
//! ```
//!
//! The host runs up to two layers ahead, and events keep the order. Computing waits until its layer has
//! arrived. A copy waits until the layer before it in that buffer has been released. A gradient's
//! download waits until it is computed, and the next use of its tensor waits for the download.

use std::collections::{HashMap, VecDeque};

use hetrun_core::timeline::Activity;
use hetrun_core::{Error, Layout, cut};
use rayon::prelude::*;

use super::accumulator::Accumulator;
use super::blueprint::Weights;
use super::executor::{CopyTimes, Executor, Product, SendTarget};
use super::files::SlowTier;
use super::tensor::{Argument, Tensor};
use crate::gpu::arithmetic::Arithmetic;
use crate::gpu::driver::{Driver, Gemm, LaunchArgument, Operand, Stream};
use crate::gpu::launch::{Launch, LaunchLimits};
use crate::gpu::modules::Modules;
use crate::gpu::precision::Precision;
use crate::gpu::source::full_source;
use crate::gpu::staging::Staging;
use crate::gpu::stopwatch::{Lap, Stopwatch};

const VALUE_BYTES: usize = size_of::<f32>();
/// Tensors pass through pinned memory in pieces of this many values.
const PIECE_VALUES: usize = 2 << 20;
/// The most pieces that are under way in each direction.
const PIECES: usize = 8;
/// The values that a thread copies at a time.
const THREAD_VALUES: usize = 1 << 16;
/// The side of the square of a product that one group of `kernels.c` computes, and its threads.
const PRODUCT_TILE: usize = 64;
const PRODUCT_THREADS: usize = 256;

pub(super) struct GpuExecutor<D: Driver> {
    memory: ModelMemory<D>,
    modules: Modules<D>,
    stopwatch: Stopwatch<D>,
    driver: D,
    weights: SlowTier,
    pins_layers: bool,
    /// If so the vendor's library is not used, since it rounds differently from one version to the next.
    is_reproducible: bool,
}

/// A blueprint's buffers, and all that is replaced with them.
struct ModelMemory<D: Driver> {
    /// The pinned copy of each layer that comes again, and whether that is up to date.
    pinned_layers: HashMap<usize, (Staging<D>, bool)>,
    /// Shared in turn by the other layers, oldest first.
    layer_stagings: VecDeque<Staging<D>>,
    /// Oldest first.
    uploads: VecDeque<Staging<D>>,
    downloads: VecDeque<Download<D>>,
    /// Dropped after the downloads, which wait for their copies.
    buffers: Vec<D::Buffer>,
    buffer_values: Vec<usize>,
    /// By buffer, the events that no stream has been told to wait for yet.
    arrived: HashMap<usize, D::Event>,
    released: HashMap<usize, D::Event>,
    /// The tensors that are being downloaded beside the computing, oldest first, each with the end of that.
    leaving: VecDeque<(Tensor, D::Event)>,
    /// The ends of the layers that may still be computing, oldest first.
    queued: VecDeque<D::Event>,
    /// Whether the compute stream has been given work that the host has not waited for.
    is_computing: bool,
    /// The saved activations that have left the device.
    saved: Vec<f32>,
    /// The start and end of each copy of a layer in this pass, and of each wait for one.
    copies: Vec<[D::Event; 2]>,
    stalls: Vec<[D::Event; 2]>,
}

impl<D: Driver> ModelMemory<D> {
    fn empty() -> Self {
        Self {
            pinned_layers: HashMap::new(),
            layer_stagings: VecDeque::new(),
            uploads: VecDeque::new(),
            downloads: VecDeque::new(),
            buffers: Vec::new(),
            buffer_values: Vec::new(),
            arrived: HashMap::new(),
            released: HashMap::new(),
            leaving: VecDeque::new(),
            queued: VecDeque::new(),
            is_computing: false,
            saved: Vec::new(),
            copies: Vec::new(),
            stalls: Vec::new(),
        }
    }

    /// The buffer that holds `tensor`.
    fn find(&self, tensor: Tensor) -> Result<&D::Buffer, Error> {
        match self.buffer_values.get(tensor.buffer) {
            Some(values) if tensor.range().end <= *values => Ok(&self.buffers[tensor.buffer]),
            _ => Err(Error::failure("the model uses a tensor that is not on the device")),
        }
    }

    /// An even number, so that no `f64` is cut.
    fn piece_values(&self) -> usize {
        let largest = self.buffer_values.iter().fold(1, |most, values| most.max(*values));
        largest.min(PIECE_VALUES).next_multiple_of(2)
    }

    /// Pinned memory for a layer that has none of its own. With two that fit, the host fills one
    /// while the other is being copied, so a lone one is not taken.
    fn take_layer_staging(&mut self, bytes: usize) -> Option<Staging<D>> {
        let stagings = self.layer_stagings.iter().enumerate();
        let mut fitting = stagings.filter(|(_, staging)| staging.bytes() >= bytes);
        let ((oldest, _), _) = (fitting.next()?, fitting.next()?);
        self.layer_stagings.remove(oldest)
    }
}

/// A piece on its way to the host.
struct Download<D: Driver> {
    staging: Staging<D>,
    /// Where its values go and how many they are, until they have been delivered.
    pending: Option<(SendTarget, usize)>,
}

impl<D: Driver> Download<D> {
    /// Waits for the values, and puts them where they belong.
    fn deliver(&mut self, saved: &mut [f32], sums: &mut Accumulator<'_>) -> Result<(), Error> {
        let values = wait_for_values(&mut self.staging)?;
        match self.pending.take() {
            Some((SendTarget::Sums(output), count)) => sums.add(output, &values[..count])?,
            Some((SendTarget::ExactSums(output), count)) => {
                sums.add_exact(output, bytemuck::cast_slice(&values[..count]))?;
            }
            Some((SendTarget::Saved(start), count)) => {
                copy(&mut saved[start..][..count], &values[..count]);
            }
            None => {}
        }
        Ok(())
    }
}

fn wait_for_values<D: Driver>(staging: &mut Staging<D>) -> Result<&mut [f32], Error> {
    staging.wait().map(bytemuck::cast_slice_mut)
}

/// Copies on all the worker's threads, since one is slower than the bus.
fn copy(to: &mut [f32], from: &[f32]) {
    let pieces = to.par_chunks_mut(THREAD_VALUES).zip(from.par_chunks(THREAD_VALUES));
    pieces.for_each(|(to, from)| to.copy_from_slice(from));
}

impl<D: Driver> GpuExecutor<D> {
    /// Keeps the layers that come again in pinned memory if it `pins_layers`.
    pub(super) fn open(
        ordinal: usize,
        weights: SlowTier,
        pins_layers: bool,
    ) -> Result<Self, Error> {
        // The depth of the prefetch is chosen by the times of the copies.
        let mut driver = D::open(ordinal, true)?;
        driver.load_blas();
        Ok(Self {
            memory: ModelMemory::empty(),
            modules: Modules::new(),
            stopwatch: Stopwatch::new(),
            driver,
            weights,
            pins_layers,
            is_reproducible: false,
        })
    }

    fn pin(&self, values: usize) -> Result<Staging<D>, Error> {
        Staging::new(&self.driver, values * VALUE_BYTES).map_err(|error| {
            Error::new(error.kind(), format!("{error} (see --tensor-offload-pin-memory)"))
        })
    }

    /// Queues the download of a piece. If too many are under way, it delivers the oldest first.
    fn download(
        &mut self,
        piece: Tensor,
        stream: Stream,
        sums: &mut Accumulator<'_>,
    ) -> Result<Staging<D>, Error> {
        let is_full = self.memory.downloads.len() >= PIECES;
        let mut staging = match is_full.then(|| self.memory.downloads.pop_front()).flatten() {
            Some(mut oldest) => {
                oldest.deliver(&mut self.memory.saved, sums).map(|()| oldest.staging)
            }
            None => self.pin(self.memory.piece_values()),
        }?;
        let (buffer, bytes) = (self.memory.find(piece)?, piece.values * VALUE_BYTES);
        let lap = Lap::new(Activity::Download, stream, bytes);
        self.stopwatch.time(&self.driver, lap, || {
            staging.download_on(&self.driver, stream, bytes, buffer, piece.start * VALUE_BYTES)
        })?;
        Ok(staging)
    }

    /// Call this before the compute stream is given work on `tensors`. It waits for their downloads.
    fn reclaim(&mut self, tensors: impl Iterator<Item = Tensor> + Clone) -> Result<(), Error> {
        self.memory.is_computing = true;
        let leaving = &mut self.memory.leaving;
        let is_wanted = |(own, _): &(Tensor, _)| tensors.clone().any(|it| it.overlaps(*own));
        let last =
            leaving.iter().rposition(is_wanted).and_then(|at| leaving.drain(..=at).next_back());
        last.map_or(Ok(()), |(_, left)| self.driver.stream_wait(Stream::Compute, &left))
    }

    /// Queues the upload of `to` in pieces, which `fill` writes. It gets each piece's start in `to`.
    fn write_with(
        &mut self,
        to: Tensor,
        fill: impl Fn(usize, &mut [f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.memory.find(to)?;
        self.reclaim([to].into_iter())?;
        let piece_values = self.memory.piece_values();
        for part in cut(0..to.values, piece_values) {
            let is_full = self.memory.uploads.len() >= PIECES;
            let oldest = is_full.then(|| self.memory.uploads.pop_front()).flatten();
            let mut staging = oldest.map_or_else(|| self.pin(piece_values), Ok)?;
            fill(part.start, &mut wait_for_values(&mut staging)?[..part.len()])?;
            let (bytes, at) = (part.len() * VALUE_BYTES, (to.start + part.start) * VALUE_BYTES);
            let buffer = &mut self.memory.buffers[to.buffer];
            let lap = Lap::new(Activity::Upload, Stream::Compute, bytes);
            self.stopwatch.time(&self.driver, lap, || {
                staging.upload(&self.driver, Stream::Compute, bytes, buffer, at)
            })?;
            self.memory.uploads.push_back(staging);
        }
        Ok(())
    }

    fn deliver_where(
        &mut self,
        is_due: impl Fn(SendTarget) -> bool,
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        let ModelMemory { downloads, saved, .. } = &mut self.memory;
        downloads
            .iter_mut()
            .filter(|download| download.pending.is_some_and(|(target, _)| is_due(target)))
            .try_for_each(|download| download.deliver(saved, sums))
    }

    /// Waits until all uploads and launches are over.
    fn drain(&mut self) -> Result<(), Error> {
        let is_computing = std::mem::take(&mut self.memory.is_computing);
        let streams =
            [(Stream::Copy, !self.memory.copies.is_empty()), (Stream::Compute, is_computing)];
        let mut busy = streams.into_iter().filter(|(_, is_busy)| *is_busy);
        busy.try_for_each(|(stream, _)| D::wait(&self.driver.mark(stream)?))
    }
}

impl<D: Driver> Executor for GpuExecutor<D> {
    fn enter(&mut self) -> Result<(), Error> {
        self.driver.enter()?;
        // Some copies are made outside a pass.
        self.stopwatch.finish()?;
        self.stopwatch.start(&self.driver)
    }

    fn free_bytes(&mut self) -> Result<usize, Error> {
        self.driver.free_bytes()
    }

    fn load(&mut self, source: &str, layout: &Layout) -> Result<(), Error> {
        self.is_reproducible = layout.reproducible;
        let source = format!("{}\n#line 1\n{source}", include_str!("kernels.c"));
        self.modules.load(&self.driver, full_source(&source, layout, Arithmetic::Strict))
    }

    fn set_precision(&mut self, precision: Precision) -> Result<(), Error> {
        self.driver.set_precision(precision)
    }

    fn allocate(&mut self, buffers: &[usize], saved_values: usize) -> Result<(), Error> {
        if !self.memory.buffers.is_empty() {
            self.drain()?;
        }
        // The old buffers are freed first, since there may not be room for both.
        self.memory = ModelMemory::empty();
        let allocate = |values: &usize| self.driver.allocate(values * VALUE_BYTES);
        self.memory.buffers = buffers.iter().map(allocate).collect::<Result<_, _>>()?;
        self.memory.buffer_values = buffers.into();
        self.memory.saved = vec![0.0; saved_values];
        Ok(())
    }

    fn forget_weights(&mut self) {
        self.memory.pinned_layers.values_mut().for_each(|(_, is_current)| *is_current = false);
    }

    fn fetch(
        &mut self,
        layer: usize,
        pieces: &[Weights],
        buffer: usize,
        comes_again: bool,
    ) -> Result<(), Error> {
        let values: usize = pieces.iter().map(|piece| piece.values()).sum();
        let (bytes, is_kept) = (values * VALUE_BYTES, comes_again && self.pins_layers);
        let known = match is_kept {
            true => self.memory.pinned_layers.remove(&layer),
            false => self.memory.take_layer_staging(bytes).map(|staging| (staging, false)),
        };
        let (mut staging, is_current) = match known {
            Some(known) => known,
            None => (self.pin(values)?, false),
        };
        if !is_current {
            let values = wait_for_values(&mut staging)?;
            self.weights.read_in_parallel(pieces, values).map_err(Error::failure)?;
        }
        let Self { driver, memory, stopwatch, .. } = self;
        if let Some(released) = memory.released.remove(&buffer) {
            driver.stream_wait(Stream::Copy, &released)?;
        }
        let began = driver.mark(Stream::Copy)?;
        let lap = Lap::new(Activity::LayerFetch, Stream::Copy, bytes).of_layer(layer);
        stopwatch.time(driver, lap, || {
            staging.upload(driver, Stream::Copy, bytes, &mut memory.buffers[buffer], 0)
        })?;
        memory.copies.push([began, driver.mark(Stream::Copy)?]);
        memory.arrived.insert(buffer, driver.mark(Stream::Copy)?);
        match is_kept {
            true => drop(memory.pinned_layers.insert(layer, (staging, true))),
            false => memory.layer_stagings.push_back(staging),
        }
        Ok(())
    }

    fn acquire(&mut self, buffer: usize) -> Result<(), Error> {
        let Self { driver, memory, stopwatch, .. } = self;
        // One queued layer keeps the device busy. With more, progress would stand still while the
        // host waited for them all, and the worker would be taken for hung.
        while memory.queued.len() > 1 {
            memory.queued.pop_front().map_or(Ok(()), |end| D::wait(&end))?;
        }
        if let Some(arrived) = memory.arrived.remove(&buffer) {
            memory.is_computing = true;
            let idle = driver.mark(Stream::Compute)?;
            let lap = Lap::new(Activity::LayerWait, Stream::Compute, 0);
            stopwatch.time(driver, lap, || driver.stream_wait(Stream::Compute, &arrived))?;
            memory.stalls.push([idle, driver.mark(Stream::Compute)?]);
        }
        Ok(())
    }

    fn release(&mut self, buffer: usize) -> Result<(), Error> {
        let values = self.memory.buffer_values[buffer];
        self.reclaim([Tensor { buffer, start: 0, values }].into_iter())?;
        self.memory.released.insert(buffer, self.driver.mark(Stream::Compute)?);
        self.memory.queued.push_back(self.driver.mark(Stream::Compute)?);
        Ok(())
    }

    fn write(&mut self, to: Tensor, values: &[f32]) -> Result<(), Error> {
        self.write_with(to, |start, piece| {
            copy(piece, &values[start..][..piece.len()]);
            Ok(())
        })
    }

    fn upload(&mut self, to: Tensor, pieces: &[Weights]) -> Result<(), Error> {
        let tier = self.weights.clone();
        self.write_with(to, |start, values| {
            let (wanted, mut end) = (start..start + values.len(), 0);
            let clip = |piece: &Weights| {
                let first = end;
                end += piece.values;
                let own = wanted.start.max(first)..wanted.end.min(end);
                (!own.is_empty()).then(|| piece.part(own.start - first, own.len()))
            };
            let own: Vec<_> = pieces.iter().filter_map(clip).collect();
            tier.read_in_parallel(&own, values).map_err(Error::failure)
        })
    }

    fn read(
        &mut self,
        from: Tensor,
        values: &mut [f32],
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        // The next piece crosses the bus while the host copies this one.
        let mut parts = cut(0..from.values, self.memory.piece_values());
        let mut next = |own: &mut Self, sums: &mut Accumulator<'_>| {
            let Some(part) = parts.next() else { return Ok(None) };
            let staging = own.download(from.part(part.start, part.len()), Stream::Compute, sums);
            staging.map(|staging| Some((part, staging)))
        };
        let mut under_way = next(self, sums)?;
        while let Some((part, mut staging)) = under_way {
            under_way = next(self, sums)?;
            copy(&mut values[part.clone()], &wait_for_values(&mut staging)?[..part.len()]);
            self.memory.downloads.push_back(Download { staging, pending: None });
            self.memory.is_computing = false;
        }
        Ok(())
    }

    fn send(
        &mut self,
        from: Tensor,
        to: SendTarget,
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        // Activations are changed again at once, so the computing would wait for them anyway.
        let is_apart = !matches!(to, SendTarget::Saved(_));
        let stream = if is_apart { Stream::Download } else { Stream::Compute };
        if is_apart && self.memory.is_computing {
            self.driver.stream_wait(stream, &self.driver.mark(Stream::Compute)?)?;
        }
        for part in cut(0..from.values, self.memory.piece_values()) {
            let staging = self.download(from.part(part.start, part.len()), stream, sums)?;
            let to = match to {
                SendTarget::Sums(output) => SendTarget::Sums(output + part.start),
                SendTarget::ExactSums(output) => SendTarget::ExactSums(output + part.start / 2),
                SendTarget::Saved(start) => SendTarget::Saved(start + part.start),
            };
            self.memory.downloads.push_back(Download { staging, pending: Some((to, part.len())) });
        }
        if is_apart {
            self.memory.leaving.push_back((from, self.driver.mark(stream)?));
        }
        Ok(())
    }

    fn restore(
        &mut self,
        to: Tensor,
        start: usize,
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        self.deliver_where(|target| matches!(target, SendTarget::Saved(_)), sums)?;
        let saved = std::mem::take(&mut self.memory.saved);
        let outcome = self.write(to, &saved[start..][..to.values]);
        self.memory.saved = saved;
        outcome
    }

    fn set(&mut self, to: Tensor, from: Option<Tensor>) -> Result<(), Error> {
        let (source, copies) = (from.unwrap_or(to), usize::from(from.is_some()));
        let arguments = [to.into(), source.into(), to.values.into(), copies.into()];
        self.launch("hetrun_set", Launch::covering(to.values), &arguments)
    }

    fn multiply(&mut self, Product { result, left, right, adds }: Product) -> Result<(), Error> {
        self.reclaim([result].into_iter())?;
        let operand = |tensor: Tensor, is_transposed| {
            let offset_bytes = tensor.start * VALUE_BYTES;
            self.memory.find(tensor).map(|buffer| Operand { buffer, offset_bytes, is_transposed })
        };
        let (m, n, k) = (left.rows, right.columns, left.columns);
        let gemm = Gemm {
            result: operand(result, false)?,
            left: operand(left.tensor, left.is_transposed)?,
            right: operand(right.tensor, right.is_transposed)?,
            m,
            n,
            k,
            adds,
        };
        if !self.is_reproducible && self.driver.multiply(&gemm)? {
            return Ok(());
        }
        let counts =
            [m, n, k, adds.into()].into_iter().chain(left.strides()).chain(right.strides());
        let tensors = [result, left.tensor, right.tensor].map(Argument::from);
        let arguments: Vec<_> = tensors.into_iter().chain(counts.map(Argument::from)).collect();
        let groups = m.div_ceil(PRODUCT_TILE) * n.div_ceil(PRODUCT_TILE);
        self.launch("hetrun_multiply", Launch::new(groups, PRODUCT_THREADS), &arguments)
    }

    fn launch(&mut self, name: &str, launch: Launch, arguments: &[Argument]) -> Result<(), Error> {
        self.reclaim(arguments.iter().filter_map(|argument| match argument {
            Argument::Tensor(tensor) => Some(*tensor),
            _ => None,
        }))?;
        let mut values = Vec::with_capacity(2 * arguments.len());
        for argument in arguments {
            match *argument {
                // The two parameters that `TENSOR` in `kernels.c` declares.
                Argument::Tensor(tensor) => values.extend([
                    LaunchArgument::Buffer(self.memory.find(tensor)?),
                    LaunchArgument::Count(tensor.start),
                ]),
                Argument::Count(count) => values.push(LaunchArgument::Count(count)),
                Argument::Number(number) => values.push(LaunchArgument::Number(number)),
            }
        }
        let (function, limits) = self.modules.function(&self.driver, name)?;
        // A model's launch has no copies, so threads beyond those it asks for would only idle.
        let grid = launch.grid(1, &LaunchLimits { filling_threads: 1, ..*limits })?;
        self.driver.launch(function, grid, &values)
    }

    fn address(&mut self, _: Tensor) -> Result<*mut f32, Error> {
        Err(Error::failure("the model has no GPU kernel for one of its steps"))
    }

    fn has_host_memory(&self) -> bool {
        self.driver.has_host_memory()
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn can_train(&self) -> bool {
        self.driver.has_ieee_floats()
    }

    fn finish(&mut self, sums: &mut Accumulator<'_>) -> Result<CopyTimes, Error> {
        self.deliver_where(|_| true, sums)?;
        self.memory.leaving.clear();
        self.drain()?;
        self.stopwatch.finish()?;
        let [copy_s, stall_s] = [&mut self.memory.copies, &mut self.memory.stalls]
            .map(|spans| spans.drain(..).map(|[start, end]| D::elapsed_s(&start, &end)).sum());
        Ok(CopyTimes { copy_s, stall_s })
    }
}

impl<D: Driver> Drop for GpuExecutor<D> {
    fn drop(&mut self) {
        // The fields are freed next, which needs the context and no queued launch.
        let _ = self.driver.enter().and_then(|()| self.drain());
    }
}
