//! What a model computes with.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hetrun_core::offload::Direction;
use hetrun_core::{Error, ErrorKind};

use super::accumulator::Accumulator;
use super::blueprint::{Saved, Weights};
use super::executor::{Executor, Product, SendTarget};
use super::gradient::Gradient;
use super::manager::Manager;
use super::resident::Resident;
use super::tensor::{Argument, Matrix, Tensor};
use crate::gpu::launch::Launch;
use crate::progress::Progress;

/// For showing progress, a layer's backward step counts as this many forward steps.
const BACKWARD_COST: u64 = 3;

/// One trip of some items through a model's layers.
///
/// On a GPU the calls only queue their work, which takes effect in their order. After an error, return
/// it from [`Model::pass`](crate::Model::pass). A layer that the blueprint lacks is a panic.
pub struct Pass<'a> {
    pub(super) manager: &'a mut Manager,
    /// If the whole model is on a GPU. The manager then has no layers.
    pub(super) resident: Option<&'a mut Resident>,
    sums: Accumulator<'a>,
    progress: &'a Progress,
    started: Instant,
    /// The pairs that this pass stands for, and those that the progress counts already.
    pairs: u64,
    pairs_shown: u64,
    /// The work of the whole pass, in weights that it goes through, and the part that is done.
    work: u64,
    work_done: u64,
    is_in_layer: bool,
    /// How the guards released their layers, since a drop cannot return an error.
    released: Result<(), Error>,
    /// The kind of the latest error, which the model gets as plain text.
    error_kind: ErrorKind,
}

impl<'a> Pass<'a> {
    pub(super) fn begin(
        manager: &'a mut Manager,
        resident: Option<&'a mut Resident>,
        sums: Accumulator<'a>,
        progress: &'a Progress,
        pairs: u64,
    ) -> Result<Self, Error> {
        manager.begin_pass()?;
        let blueprint = &manager.blueprint;
        let forward: usize = match &resident {
            Some(resident) => resident.layers.iter().map(|layer| layer.values).sum(),
            None => (0..blueprint.layers.len()).map(|layer| blueprint.layer_values(layer)).sum(),
        };
        let cost = if blueprint.saved.is_empty() { 1 } else { 1 + BACKWARD_COST };
        Ok(Self {
            work: (forward as u64 * cost).max(1),
            work_done: 0,
            manager,
            resident,
            sums,
            progress,
            started: Instant::now(),
            pairs,
            pairs_shown: 0,
            is_in_layer: false,
            released: Ok(()),
            error_kind: ErrorKind::Failure,
        })
    }

    pub(super) fn end(mut self) -> Result<(), Error> {
        let timing = self.manager.executor.finish(&mut self.sums)?;
        let stats = self.manager.end_pass(timing, self.started.elapsed().as_secs_f64());
        stats.inspect(|stats| self.progress.offload.add(stats));
        self.advance(self.work);
        self.released
    }

    /// The error that the model has returned, with the kind of the device's error that led to it.
    pub(super) fn error(&self, message: String) -> Error {
        Error::new(self.error_kind, message)
    }

    /// Does `work` for the model. If it fails, the model gets the message and the kind stays here.
    pub(super) fn attempt<T>(
        &mut self,
        work: impl FnOnce(&mut Manager, &mut Accumulator<'a>) -> Result<T, Error>,
    ) -> Result<T, String> {
        work(self.manager, &mut self.sums).map_err(|error| {
            self.error_kind = error.kind();
            error.to_string()
        })
    }

    /// Whether the device sums all of `outputs` itself.
    pub(super) fn holds_gradient_of(&self, outputs: &Range<usize>) -> bool {
        let gradient = self.resident.as_ref().and_then(|resident| resident.gradient.as_ref());
        gradient.is_some_and(|gradient| !outputs.is_empty() && outputs.end <= gradient.outputs())
    }

    /// As [`Self::attempt`], for `work` on those sums.
    pub(super) fn on_gradient(
        &mut self,
        work: impl FnOnce(&mut Gradient, &mut dyn Executor, &mut Accumulator<'a>) -> Result<(), Error>,
    ) -> Result<(), String> {
        let gradient = self.resident.as_mut().and_then(|resident| resident.gradient.as_mut());
        let gradient = gradient.ok_or("the device holds no gradient")?;
        let outcome = work(gradient, &mut *self.manager.executor, &mut self.sums);
        self.attempt(|_, _| outcome)
    }

    fn advance(&mut self, work: u64) {
        self.work_done = (self.work_done + work).min(self.work);
        let [all_pairs, total, done] = [self.pairs, self.work, self.work_done].map(u128::from);
        let pairs = (all_pairs * done / total) as u64;
        let shown = std::mem::replace(&mut self.pairs_shown, pairs);
        self.progress.pairs_done.fetch_add(pairs - shown, Relaxed);
    }

    /// Holds `layer` on the device until the guard is dropped, and prefetches those after it.
    pub fn forward(&mut self, layer: usize) -> Result<LayerGuard<'_, 'a>, String> {
        self.enter(layer, Direction::Forward, 1)
    }

    /// Holds `layer` on the device until the guard is dropped, and prefetches those before it.
    pub fn backward(&mut self, layer: usize) -> Result<LayerGuard<'_, 'a>, String> {
        self.enter(layer, Direction::Backward, BACKWARD_COST)
    }

    fn enter(
        &mut self,
        layer: usize,
        direction: Direction,
        cost: u64,
    ) -> Result<LayerGuard<'_, 'a>, String> {
        let released = self.released.clone();
        self.attempt(|_, _| released)?;
        if self.progress.is_cancelled.load(Relaxed) {
            return Err("the chunk has been recalled".into());
        } else if self.is_in_layer {
            return Err("the model holds two layers at once".into());
        }
        let own = self.resident.as_ref().map(|resident| resident.layers[layer]);
        let weights = self.attempt(|manager, _| match own {
            Some(own) => manager.executor.acquire(own.buffer).map(|()| own),
            None => manager.enter(layer, direction),
        })?;
        self.is_in_layer = true;
        Ok(LayerGuard { pass: self, weights, work: weights.values as u64 * cost })
    }

    /// Begins to copy `layer` to the device, where the guards would not foresee the need.
    pub fn prefetch(&mut self, layer: usize) -> Result<(), String> {
        if self.resident.is_some() {
            return Ok(());
        }
        self.attempt(|manager, _| {
            manager.window().prefetch(layer).map_or(Ok(()), |fetch| manager.fetch(fetch))
        })
    }

    /// Gives up the place of `layer` before that of any other, unless it is resident or held. Nothing
    /// is copied back, since weights do not change on a device.
    pub fn offload(&mut self, layer: usize) {
        if self.resident.is_none() {
            self.manager.window().offload(layer);
        }
    }

    /// Reads `pieces` of weights straight from the slow tier into `values`, one after another. This
    /// suits a few rows of a large table.
    pub fn read_weights(&mut self, pieces: &[Weights], values: &mut [f32]) -> Result<(), String> {
        self.manager.weights.announce(pieces);
        self.manager.weights.read(pieces, values)
    }

    /// Keeps the values of `from` for the backward pass.
    pub fn save(&mut self, to: Saved, from: Tensor) -> Result<(), String> {
        match self.manager.find(to, from.values) {
            Ok(kept) => self.copy(kept, from),
            Err(start) => self.send(from, SendTarget::Saved(start)),
        }
    }

    /// Brings back what [`Self::save`] has kept in this pass.
    pub fn restore(&mut self, to: Tensor, from: Saved) -> Result<(), String> {
        match self.manager.find(from, to.values) {
            Ok(kept) => self.copy(to, kept),
            Err(start) => self.attempt(|manager, sums| manager.executor.restore(to, start, sums)),
        }
    }

    /// Whether each block's terms must be added on their own.
    pub fn is_reproducible(&self) -> bool {
        self.sums.rounding().is_some()
    }

    /// Adds `terms`, such as a layer's gradient, to consecutive outputs from `output` on.
    pub fn add_tensor(&mut self, output: usize, terms: Tensor) -> Result<(), String> {
        if self.holds_gradient_of(&(output..output.saturating_add(terms.values))) {
            return self.on_gradient(|own, executor, sums| own.add(executor, output, terms, sums));
        }
        self.send(terms, SendTarget::Sums(output))
    }

    /// As [`Self::add_tensor`], for terms on the host.
    pub fn add<T: Copy + Into<f64> + Sync>(
        &mut self,
        output: usize,
        terms: &[T],
    ) -> Result<(), String> {
        self.attempt(|_, sums| sums.add(output, terms))
    }

    fn send(&mut self, from: Tensor, to: SendTarget) -> Result<(), String> {
        self.manager.stats.offload_bytes += (from.values * size_of::<f32>()) as u64;
        self.manager.stats.offload_ops += 1;
        self.attempt(|manager, sums| manager.executor.send(from, to, sums))
    }

    /// Copies `values` from the host.
    pub fn write(&mut self, to: Tensor, values: &[f32]) -> Result<(), String> {
        require(to.values == values.len(), "a write has another length than its tensor")?;
        self.attempt(|manager, _| manager.executor.write(to, values))
    }

    /// Waits for the values of `from`.
    pub fn read(&mut self, from: Tensor) -> Result<Vec<f32>, String> {
        let mut values = vec![0.0; from.values];
        self.attempt(|manager, sums| manager.executor.read(from, &mut values, sums))
            .map(|()| values)
    }

    /// Sets all values to zero.
    pub fn zero(&mut self, tensor: Tensor) -> Result<(), String> {
        self.attempt(|manager, _| manager.executor.set(tensor, None))
    }

    /// Copies between tensors of one length, which do not overlap.
    pub fn copy(&mut self, to: Tensor, from: Tensor) -> Result<(), String> {
        require(to.values == from.values && !to.overlaps(from), "a copy's ends do not suit")?;
        self.attempt(|manager, _| manager.executor.set(to, Some(from)))
    }

    /// Sets the rows of `result` to `left × right`. The bits do not depend on the number of threads.
    pub fn multiply(&mut self, result: Tensor, left: Matrix, right: Matrix) -> Result<(), String> {
        self.product(Product { result, left, right, adds: false })
    }

    /// As [`Self::multiply`], but adds to `result`.
    pub fn multiply_add(
        &mut self,
        result: Tensor,
        left: Matrix,
        right: Matrix,
    ) -> Result<(), String> {
        self.product(Product { result, left, right, adds: true })
    }

    fn product(&mut self, product: Product) -> Result<(), String> {
        let Product { result, left, right, .. } = product;
        let is_apart = !result.overlaps(left.tensor) && !result.overlaps(right.tensor);
        let fits = left.columns == right.rows
            && left.rows.checked_mul(right.columns) == Some(result.values);
        require(is_apart && fits, "a product's matrices do not suit")?;
        self.attempt(|manager, _| manager.executor.multiply(product))
    }

    /// Whether the model's own operations go through [`Self::launch`], and not [`Self::on_cpu`].
    pub fn is_gpu(&self) -> bool {
        self.manager.executor.is_gpu()
    }

    /// Runs the kernel `name` of the blueprint's GPU source. Its launch has no copies.
    pub fn launch(
        &mut self,
        name: &str,
        launch: Launch,
        arguments: &[Argument],
    ) -> Result<(), String> {
        self.attempt(|manager, _| manager.executor.launch(name, launch, arguments))
    }

    /// Calls `work` with the values of tensors on a CPU device, inside its rayon pool. A tensor that
    /// is written may overlap no other.
    pub fn on_cpu<const W: usize, const R: usize>(
        &mut self,
        written: [Tensor; W],
        read: [Tensor; R],
        work: impl FnOnce([&mut [f32]; W], [&[f32]; R]),
    ) -> Result<(), String> {
        let all: Vec<Tensor> = written.into_iter().chain(read).collect();
        let overlaps =
            |index: usize| all[index + 1..].iter().any(|other| other.overlaps(all[index]));
        require(!(0..W).any(overlaps), "a tensor that is written overlaps another")?;
        let addresses = self.attempt(|manager, _| {
            all.iter()
                .map(|tensor| manager.executor.address(*tensor))
                .collect::<Result<Vec<_>, _>>()
        })?;
        // SAFETY: each address has its tensor's values, which nothing else uses until `work` returns.
        // Those that are written have just been found apart from all others.
        unsafe {
            work(
                std::array::from_fn(|i| {
                    std::slice::from_raw_parts_mut(addresses[i], all[i].values)
                }),
                std::array::from_fn(|i| {
                    std::slice::from_raw_parts(addresses[W + i], all[W + i].values)
                }),
            );
        }
        Ok(())
    }
}

pub(super) fn require(holds: bool, complaint: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| complaint.into())
}

/// A [`Pass`] that holds one layer on the device.
pub struct LayerGuard<'g, 'a> {
    pass: &'g mut Pass<'a>,
    weights: Tensor,
    work: u64,
}

impl LayerGuard<'_, '_> {
    /// The layer's weights, to be read while this guard lives.
    pub fn weights(&self) -> Tensor {
        self.weights
    }
}

impl<'a> Deref for LayerGuard<'_, 'a> {
    type Target = Pass<'a>;

    fn deref(&self) -> &Pass<'a> {
        self.pass
    }
}

impl DerefMut for LayerGuard<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.pass
    }
}

impl Drop for LayerGuard<'_, '_> {
    fn drop(&mut self) {
        let pass = &mut *self.pass;
        pass.manager.window().leave();
        pass.is_in_layer = false;
        pass.released =
            pass.released.clone().and(pass.manager.executor.release(self.weights.buffer));
        pass.advance(self.work);
    }
}
