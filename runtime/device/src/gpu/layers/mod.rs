//! The engine of a GPU, whose slow tier is the host's memory.
//!
//! ```text
//! copy     | layer 0 | layer 1 |     | layer 2 |       | layer 3 |
//! compute            | layer 0       | layer 1         | layer 2 ...
//! ```
//!
//! The host runs up to two layers ahead, and events keep the order. Computing waits until its layer has arrived. A
//! copy waits until the layer before it in that buffer has been released. The host waits for the last
//! transfer of a piece of pinned memory before it touches that again.

pub(super) mod streams;

use std::collections::{HashMap, VecDeque};

use hetrun_core::timeline::Activity;
use hetrun_core::{Error, Layout, cut};

use self::streams::{Stream, Streams};
use super::stopwatch::{Lap, Stopwatch};
use crate::offload::engine::{Destination, Engine, Product, Timing};
use crate::offload::{SlowTier, Sums};
use crate::{Argument, Launch, Tensor, Weights};

/// Tensors pass through pinned pieces of this many values, so many of which are under way at most.
const PIECE_VALUES: usize = 2 << 20;
const PIECES: usize = 8;
/// The side of the square of a product that one group of `kernels.c` computes, and its threads.
const PRODUCT_TILE: usize = 64;
const PRODUCT_THREADS: usize = 256;

/// Pinned memory, and the end of its last transfer.
struct Staging<S: Streams> {
    pinned: S::Pinned,
    values: usize,
    free: Option<S::Event>,
}

/// A piece that is under way, and what to do with how many values once it has arrived.
type Transfer<S> = (Staging<S>, Option<(Destination, usize)>);

pub(super) struct GpuEngine<S: Streams> {
    memory: Memory<S>,
    stopwatch: Stopwatch<S>,
    streams: S,
    weights: SlowTier,
    pins_layers: bool,
    /// A vendor's library rounds differently from one version to the next.
    is_reproducible: bool,
}

/// All that goes with the buffers.
struct Memory<S: Streams> {
    buffer_values: Vec<usize>,
    /// By buffer, where they have not been waited for yet.
    arrived: HashMap<usize, S::Event>,
    released: HashMap<usize, S::Event>,
    /// The ends of the layers that may still be computing, oldest first.
    queued: VecDeque<S::Event>,
    /// The pinned copy of each layer that comes again, and whether that is up to date.
    layers: HashMap<usize, (Staging<S>, bool)>,
    /// For the other layers, in turn.
    stages: VecDeque<Staging<S>>,
    /// Oldest first.
    uploads: VecDeque<Staging<S>>,
    downloads: VecDeque<Transfer<S>>,
    saved: Vec<f32>,
    copies: Vec<[S::Event; 2]>,
    stalls: Vec<[S::Event; 2]>,
}

impl<S: Streams> Memory<S> {
    fn new(buffer_values: Vec<usize>, saved_values: usize) -> Self {
        let (arrived, released, queued, layers, stages, uploads, downloads, copies, stalls) =
            Default::default();
        let saved = vec![0.0; saved_values];
        Self {
            buffer_values,
            arrived,
            released,
            queued,
            layers,
            stages,
            uploads,
            downloads,
            saved,
            copies,
            stalls,
        }
    }
}

impl<S: Streams> GpuEngine<S> {
    pub(super) fn new(streams: S, weights: SlowTier, pins_layers: bool) -> Self {
        let (memory, stopwatch) = (Memory::new(Vec::new(), 0), Stopwatch::new());
        Self { memory, stopwatch, streams, weights, pins_layers, is_reproducible: false }
    }

    fn check(&self, tensor: Tensor) -> Result<Tensor, Error> {
        let values = self.memory.buffer_values.get(tensor.buffer);
        let is_inside = values.is_some_and(|values| tensor.range().end <= *values);
        is_inside
            .then_some(tensor)
            .ok_or_else(|| Error::failure("the model uses a tensor that is not on the device"))
    }

    fn pin(&mut self, values: usize) -> Result<Staging<S>, Error> {
        Ok(Staging { pinned: self.streams.pin(values)?, values, free: None })
    }

    fn await_free(&mut self, staging: &mut Staging<S>) -> Result<(), Error> {
        staging.free.take().map_or(Ok(()), |free| self.streams.wait(&free))
    }

    fn piece_values(&self) -> usize {
        self.memory.buffer_values.iter().fold(1, |most, values| most.max(*values)).min(PIECE_VALUES)
    }

    /// Waits for a download, and puts its values where they belong.
    fn land(&mut self, transfer: &mut Transfer<S>, sums: &mut Sums<'_>) -> Result<(), Error> {
        self.await_free(&mut transfer.0)?;
        let values = self.streams.host(transfer.0.pinned);
        match transfer.1.take() {
            Some((Destination::Sums(output), count)) => return sums.add(output, &values[..count]),
            Some((Destination::Saved(start), count)) => {
                self.memory.saved[start..][..count].copy_from_slice(&values[..count]);
            }
            None => {}
        }
        Ok(())
    }

    fn land_where(
        &mut self,
        is_due: impl Fn(Destination) -> bool,
        sums: &mut Sums<'_>,
    ) -> Result<(), Error> {
        let mut downloads = std::mem::take(&mut self.memory.downloads);
        let mut due =
            downloads.iter_mut().filter(|(_, task)| task.is_some_and(|task| is_due(task.0)));
        let outcome = due.try_for_each(|transfer| self.land(transfer, sums));
        self.memory.downloads = downloads;
        outcome
    }

    /// Queues the download of a piece. The host lands an older one meanwhile.
    fn download(&mut self, piece: Tensor, sums: &mut Sums<'_>) -> Result<Staging<S>, Error> {
        let is_full = self.memory.downloads.len() >= PIECES;
        let mut transfer = match is_full.then(|| self.memory.downloads.pop_front()).flatten() {
            Some(oldest) => oldest,
            None => (self.pin(self.piece_values())?, None),
        };
        self.land(&mut transfer, sums)?;
        let lap = Lap::new(Activity::Download, Stream::Compute, piece.values * size_of::<f32>());
        self.stopwatch
            .time(&mut self.streams, lap, |gpu| gpu.download(transfer.0.pinned, piece))?;
        Ok(Staging { free: Some(self.streams.record(Stream::Compute)?), ..transfer.0 })
    }

    fn drain(&mut self) -> Result<(), Error> {
        [Stream::Copy, Stream::Compute].into_iter().try_for_each(|stream| {
            let end = self.streams.record(stream)?;
            self.streams.wait(&end)
        })
    }
}

impl<S: Streams> Engine for GpuEngine<S> {
    fn enter(&mut self) -> Result<(), Error> {
        self.streams.enter()?;
        self.stopwatch.set(&mut self.streams)
    }

    fn free_bytes(&mut self) -> Result<usize, Error> {
        self.streams.free_bytes()
    }

    fn load(&mut self, source: &str, layout: &Layout) -> Result<(), Error> {
        self.is_reproducible = layout.reproducible;
        let own = include_str!("kernels.c");
        let source = format!("{own}\n#line 1\n{source}");
        self.streams.load(&super::full_source(&source, layout, super::Arithmetic::Strict))
    }

    fn allocate(&mut self, buffers: &[usize], saved_values: usize) -> Result<(), Error> {
        if !self.memory.buffer_values.is_empty() {
            self.drain()?;
        }
        self.memory = Memory::new(buffers.into(), saved_values);
        self.streams.allocate(buffers)
    }

    fn forget_weights(&mut self) {
        self.memory.layers.values_mut().for_each(|(_, is_current)| *is_current = false);
    }

    fn fetch(
        &mut self,
        (layer, pieces): (usize, &[Weights]),
        buffer: usize,
        comes_again: bool,
    ) -> Result<(), Error> {
        let values = pieces.iter().map(|piece| piece.values()).sum();
        let is_kept = comes_again && self.pins_layers;
        let known = match is_kept {
            true => self.memory.layers.remove(&layer),
            false => {
                let stages = &mut self.memory.stages;
                let oldest = stages.iter().position(|stage| stage.values >= values);
                let fitting = stages.iter().filter(|stage| stage.values >= values).count();
                // With two, the host fills one while the other is being copied.
                oldest
                    .filter(|_| fitting >= 2)
                    .and_then(|at| stages.remove(at))
                    .map(|it| (it, false))
            }
        };
        let (mut staging, is_current) = match known {
            Some(known) => known,
            None => (self.pin(values)?, false),
        };
        if !is_current {
            self.await_free(&mut staging)?;
            self.weights.read(pieces, self.streams.host(staging.pinned)).map_err(Error::failure)?;
        }
        if let Some(released) = self.memory.released.remove(&buffer) {
            self.streams.order(Stream::Copy, &released)?;
        }
        let began = self.streams.record(Stream::Copy)?;
        let lap = Lap::new(Activity::LayerFetch, Stream::Copy, values * size_of::<f32>());
        self.stopwatch.time(&mut self.streams, lap.of_layer(layer), |gpu| {
            gpu.upload(Stream::Copy, Tensor { buffer, start: 0, values }, staging.pinned)
        })?;
        self.memory.copies.push([began, self.streams.record(Stream::Copy)?]);
        self.memory.arrived.insert(buffer, self.streams.record(Stream::Copy)?);
        staging.free = Some(self.streams.record(Stream::Copy)?);
        match is_kept {
            true => drop(self.memory.layers.insert(layer, (staging, true))),
            false => self.memory.stages.push_back(staging),
        }
        Ok(())
    }

    fn acquire(&mut self, buffer: usize) -> Result<(), Error> {
        // One queued layer keeps the device busy. With more, progress would stand still while the
        // host waited for them all, and the worker would be taken for hung.
        while self.memory.queued.len() > 1 {
            self.memory.queued.pop_front().map_or(Ok(()), |end| self.streams.wait(&end))?;
        }
        if let Some(arrived) = self.memory.arrived.remove(&buffer) {
            let idle = self.streams.record(Stream::Compute)?;
            let lap = Lap::new(Activity::LayerWait, Stream::Compute, 0);
            self.stopwatch
                .time(&mut self.streams, lap, |gpu| gpu.order(Stream::Compute, &arrived))?;
            self.memory.stalls.push([idle, self.streams.record(Stream::Compute)?]);
        }
        Ok(())
    }

    fn release(&mut self, buffer: usize) -> Result<(), Error> {
        self.memory.released.insert(buffer, self.streams.record(Stream::Compute)?);
        self.memory.queued.push_back(self.streams.record(Stream::Compute)?);
        Ok(())
    }

    fn write(&mut self, to: Tensor, values: &[f32]) -> Result<(), Error> {
        for part in cut(0..self.check(to)?.values, self.piece_values()) {
            let is_full = self.memory.uploads.len() >= PIECES;
            let oldest = is_full.then(|| self.memory.uploads.pop_front()).flatten();
            let mut staging = oldest.map_or_else(|| self.pin(self.piece_values()), Ok)?;
            self.await_free(&mut staging)?;
            self.streams.host(staging.pinned)[..part.len()].copy_from_slice(&values[part.clone()]);
            let lap = Lap::new(Activity::Upload, Stream::Compute, part.len() * size_of::<f32>());
            self.stopwatch.time(&mut self.streams, lap, |gpu| {
                gpu.upload(Stream::Compute, to.part(part.start, part.len()), staging.pinned)
            })?;
            staging.free = Some(self.streams.record(Stream::Compute)?);
            self.memory.uploads.push_back(staging);
        }
        Ok(())
    }

    fn read(&mut self, from: Tensor, values: &mut [f32], sums: &mut Sums<'_>) -> Result<(), Error> {
        for part in cut(0..self.check(from)?.values, self.piece_values()) {
            let mut staging = self.download(from.part(part.start, part.len()), sums)?;
            self.await_free(&mut staging)?;
            values[part.clone()].copy_from_slice(&self.streams.host(staging.pinned)[..part.len()]);
            self.memory.downloads.push_back((staging, None));
        }
        Ok(())
    }

    fn send(&mut self, from: Tensor, to: Destination, sums: &mut Sums<'_>) -> Result<(), Error> {
        for part in cut(0..self.check(from)?.values, self.piece_values()) {
            let staging = self.download(from.part(part.start, part.len()), sums)?;
            let to = match to {
                Destination::Sums(output) => Destination::Sums(output + part.start),
                Destination::Saved(start) => Destination::Saved(start + part.start),
            };
            self.memory.downloads.push_back((staging, Some((to, part.len()))));
        }
        Ok(())
    }

    fn restore(&mut self, to: Tensor, start: usize, sums: &mut Sums<'_>) -> Result<(), Error> {
        self.land_where(|destination| matches!(destination, Destination::Saved(_)), sums)?;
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

    fn multiply(&mut self, product: Product) -> Result<(), Error> {
        let Product { result, left, right, adds } = product;
        [result, left.tensor, right.tensor]
            .into_iter()
            .try_for_each(|it| self.check(it).map(drop))?;
        if !self.is_reproducible && self.streams.multiply(product)? {
            return Ok(());
        }
        let sizes = [left.rows, right.columns, left.columns, adds.into()];
        let counts = sizes.into_iter().chain(left.strides()).chain(right.strides());
        let tensors = [result, left.tensor, right.tensor].map(Argument::from);
        let arguments: Vec<_> = tensors.into_iter().chain(counts.map(Argument::from)).collect();
        let groups = left.rows.div_ceil(PRODUCT_TILE) * right.columns.div_ceil(PRODUCT_TILE);
        self.launch("hetrun_multiply", Launch::new(groups, PRODUCT_THREADS), &arguments)
    }

    fn launch(&mut self, name: &str, launch: Launch, arguments: &[Argument]) -> Result<(), Error> {
        for argument in arguments {
            if let Argument::Tensor(tensor) = argument {
                self.check(*tensor)?;
            }
        }
        let limits = self.streams.limits(name)?;
        let grid = launch.grid(1, &super::launch::Limits { filling_threads: 1, ..limits })?;
        self.streams.launch(name, grid, arguments)
    }

    fn address(&mut self, _: Tensor) -> Result<*mut f32, Error> {
        Err(Error::failure("the model has no GPU kernel for one of its steps"))
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn finish(&mut self, sums: &mut Sums<'_>) -> Result<Timing, Error> {
        self.land_where(|_| true, sums)?;
        self.drain()?;
        self.stopwatch.read(&mut self.streams, None)?;
        let Self { memory, streams, .. } = self;
        let [copy_s, stall_s] = [&mut memory.copies, &mut memory.stalls]
            .map(|spans| spans.drain(..).map(|span| streams.elapsed_s(span.each_ref())).sum());
        Ok(Timing { copy_s, stall_s })
    }
}

impl<S: Streams> Drop for GpuEngine<S> {
    fn drop(&mut self) {
        // Queued copies must not outlive their host memory.
        let _ = self.streams.enter().and_then(|()| self.drain());
    }
}
