//! The device for models.

use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::{Chunk, Error, ErrorKind, Layout, cut};
use rayon::ThreadPool;

use super::accumulator::Accumulator;
use super::cpu::CpuExecutor;
use super::executor::Executor;
use super::files::SlowTier;
use super::gpu::GpuExecutor;
use super::manager::{Manager, OffloadSettings};
use super::model::Model;
use super::pass::Pass;
use crate::gpu::cuda::Cuda;
use crate::gpu::identity::{Api, Gpu};
use crate::gpu::opencl::OpenCl;
use crate::partial::Partial;
use crate::progress::Progress;

/// Runs a [`Model`] on a CPU or a GPU, as part of a [`Workload`](crate::Workload).
pub struct LayerDevice {
    /// The threads of a CPU device, or the one that feeds a GPU.
    pool: ThreadPool,
    manager: Manager,
    layout: Option<Layout>,
}

impl LayerDevice {
    /// Computes on `gpu`, or else on the threads of `pool`. `weights` is the slow tier, whose
    /// contents may differ in each round if `weights_change`.
    pub fn open(
        pool: ThreadPool,
        gpu: Option<&Gpu>,
        weights: SlowTier,
        weights_change: bool,
        settings: OffloadSettings,
    ) -> Result<Self, Error> {
        let (tier, pins) = (weights.clone(), settings.pins_memory);
        let executor: Box<dyn Executor> = match gpu.map(|gpu| (gpu.api, gpu.ordinal)) {
            Some((Api::Cuda, ordinal)) => Box::new(GpuExecutor::<Cuda>::open(ordinal, tier, pins)?),
            Some((Api::OpenCl, ordinal)) => {
                Box::new(GpuExecutor::<OpenCl>::open(ordinal, tier, pins)?)
            }
            None => Box::new(CpuExecutor::new(tier)?),
        };
        let manager = Manager::new(executor, weights, weights_change, settings)?;
        Ok(Self { pool, manager, layout: None })
    }

    pub(crate) fn begin(&mut self, model: &mut dyn Model, layout: Layout) -> Result<(), Error> {
        if layout.shape.granule_outputs < layout.shape.outputs || layout.shape.fold.is_exact() {
            return Err(Error::unsupported("a model's job must be a sum with a whole output"));
        }
        self.layout = Some(layout);
        let least = model.blueprint().clone();
        loop {
            self.manager.fit(model, &least, &layout);
            let blueprint = model.blueprint();
            match self.pool.install(|| self.manager.begin(blueprint, &layout)) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && self.manager.expect_less(&least) => {}
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn add(
        &mut self,
        model: &dyn Model,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let layout = self.layout.expect("a round has begun");
        let most = model.blueprint().pass_items;
        // Passes of equal length hide the copies better than a long one and a short one.
        let even = chunk.items.len().div_ceil(chunk.items.len().div_ceil(most));
        let step = even.next_multiple_of(layout.shape.block_items).min(most);
        if !step.is_multiple_of(layout.item_alignment()) {
            return Err(Error::failure("the model's pass is not made of whole blocks"));
        }
        self.pool.install(|| {
            for items in cut(chunk.items.clone(), step) {
                let pairs = Chunk { items: items.clone(), outputs: chunk.outputs.clone() }.pairs();
                let sums = Accumulator::new(partial, layout.rounding());
                let mut pass = Pass::begin(&mut self.manager, sums, progress, pairs)?;
                let outcome = model.pass(items, &mut pass).map_err(|cause| pass.error(cause));
                pass.end()?;
                if progress.is_cancelled.load(Relaxed) {
                    break;
                }
                outcome?;
            }
            Ok(())
        })
    }

    pub(crate) fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        self.pool.install(|| Accumulator::new(partial, None).complete())
    }

    pub(crate) fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        self.pool.broadcast(|thread| work(thread.index(), thread.num_threads()));
    }
}
