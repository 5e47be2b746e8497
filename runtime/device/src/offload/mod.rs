//! The device for models made of layers, which it passes through a window if they do not fit.
//!
//! The core's `offload` decides what is where. An [`Engine`] makes the copies and computes.

mod blueprint;
mod counters;
mod cpu;
pub(crate) mod engine;
mod files;
mod manager;
mod pass;
mod sums;
pub(crate) mod tensor;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::{Chunk, Error, Layout, cut};
use rayon::ThreadPool;

pub use self::blueprint::{Blueprint, Format, Saved, Weights};
pub use self::counters::{OffloadCounters, OffloadStats};
use self::engine::Engine;
pub use self::files::{SlowTier, scratch_file};
use self::manager::Manager;
pub use self::manager::OffloadSettings;
pub use self::pass::{LayerGuard, Pass};
pub(crate) use self::sums::Sums;
pub use self::tensor::{Argument, Matrix, Tensor};
use crate::{CpuDevice, Device, Gpu, Kernel, Partial, Progress, Tile};

/// A kernel that goes through the layers of a model, which need not fit the device.
///
/// `examples/layers.rs` is a whole one. Give it to hetrun through [`layered`].
pub trait Model: Sync {
    /// Takes in a round's state, as [`Kernel::start_round`] does.
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        let _ = state;
        Ok(())
    }

    /// The files that hold the weights, if the job's input or store does not. Asked once, at the start.
    fn slow_tier(&self) -> Option<SlowTier> {
        None
    }

    /// The layers and tensors of this round. The device keeps its buffers while these stay the same.
    fn blueprint(&self) -> &Blueprint;

    /// Takes `items` through the layers together, and adds their terms. In a reproducible job they
    /// start at a multiple of the job's block, and each block's terms must be added on their own.
    fn pass(&self, items: Range<usize>, pass: &mut Pass<'_>) -> Result<(), String>;
}

/// Makes a kernel of `model`, for a job with a whole output. Its weights lie in the job's store if
/// it has one, and else in its input, unless the model has a [`Model::slow_tier`].
pub fn layered<M: Model>(model: M) -> impl Kernel {
    Layered(model)
}

struct Layered<M>(M);

impl<M: Model> Kernel for Layered<M> {
    fn add(&self, _: Range<usize>, tile: &mut Tile<'_>) {
        tile.fail("a model runs only in a job's worker");
    }

    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        self.0.start_round(state)
    }

    fn model(&self) -> Option<&dyn Model> {
        Some(&self.0)
    }
}

/// Runs a [`Model`] on a CPU or a GPU.
pub struct LayerDevice {
    /// The threads of a CPU device, or the one that feeds a GPU.
    pool: ThreadPool,
    manager: Manager,
    layout: Option<Layout>,
}

impl LayerDevice {
    /// Computes on `gpu`, or else on the threads of `host`. `weights` is the slow tier, whose
    /// contents may differ in each round if `weights_change`.
    pub fn open(
        host: CpuDevice,
        gpu: Option<&Gpu>,
        weights: SlowTier,
        weights_change: bool,
        settings: OffloadSettings,
    ) -> Result<Self, Error> {
        let engine: Box<dyn Engine> = match gpu {
            Some(gpu) => crate::gpu::open_engine(gpu, weights.clone(), settings.pins_memory)?,
            None => Box::new(cpu::CpuEngine::new(weights.clone())?),
        };
        let manager = Manager::new(engine, weights, weights_change, settings)?;
        Ok(Self { pool: host.into_pool(), manager, layout: None })
    }
}

fn model_of(kernel: &dyn Kernel) -> &dyn Model {
    kernel.model().expect("this device is opened for a model")
}

impl Device for LayerDevice {
    fn begin(&mut self, kernel: &dyn Kernel, layout: Layout) -> Result<(), Error> {
        if layout.shape.granule_outputs < layout.shape.outputs || layout.shape.fold.is_exact() {
            return Err(Error::unsupported("a model's job must be a sum with a whole output"));
        }
        self.layout = Some(layout);
        self.pool.install(|| self.manager.begin(model_of(kernel).blueprint(), &layout))
    }

    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let (model, layout) = (model_of(kernel), self.layout.expect("a round has begun"));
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
                let sums = Sums::new(partial, layout.rounding());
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

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        self.pool.install(|| Sums::new(partial, None).complete())
    }

    fn discard(&mut self) {}

    fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        self.pool.broadcast(|thread| work(thread.index(), thread.num_threads()));
    }
}
