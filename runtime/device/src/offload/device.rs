//! The device for models.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hetrun_core::{Chunk, Error, ErrorKind, Layout, cut};
use rayon::ThreadPool;

use super::accumulator::Accumulator;
use super::blueprint::Blueprint;
use super::course::Course;
use super::cpu::CpuExecutor;
use super::executor::Executor;
use super::files::SlowTier;
use super::gpu::GpuExecutor;
use super::keeping::{Keep, Receipt};
use super::manager::{Manager, OffloadSettings};
use super::model::{Model, Optimiser};
use super::pass::Pass;
use super::resident::{Extent, Resident};
use crate::gpu::cuda::Cuda;
use crate::gpu::identity::{Api, Gpu};
use crate::gpu::opencl::OpenCl;
use crate::partial::Partial;
use crate::progress::Progress;

/// The most outputs after the gradient that a GPU which keeps the store can tell the master of.
const REST_MAX: usize = 4096;

/// Runs a [`Model`] on a CPU or a GPU, as part of a [`Workload`](crate::Workload).
pub struct LayerDevice {
    /// The threads of a CPU device, or those that feed a GPU.
    pool: ThreadPool,
    manager: Manager,
    resident: Option<Resident>,
    /// For the next round.
    keep: Option<Keep>,
    course: Course,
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
        let threads = pool.current_num_threads();
        let manager = Manager::new(executor, weights, weights_change, settings, threads)?;
        Ok(Self {
            pool,
            manager,
            resident: None,
            keep: None,
            course: Course::default(),
            layout: None,
        })
    }

    /// Takes the order for the round that begins next.
    pub fn keep(&mut self, keep: Option<Keep>) {
        self.keep = keep;
    }

    /// The most of `model` that may stay on the device, where it has the `least` blueprint.
    fn extent(&self, model: &dyn Model, least: &Blueprint, layout: &Layout) -> Option<Extent> {
        let (executor, shape) = (&self.manager.executor, &layout.shape);
        let is_trained = model.optimiser().is_some() && executor.can_train();
        // The store returns to the host in the place of two `f64` copies of the outputs.
        let can_return = !shape.is_on_disk
            && shape.store_values <= 4 * shape.outputs
            && shape.outputs <= shape.weight_values + REST_MAX
            && self.manager.weights.has(shape.store_values * size_of::<f32>());
        let extents = [
            (Extent::Store, is_trained && can_return),
            (Extent::Gradient, is_trained),
            (Extent::Weights, executor.is_gpu() && !least.tables.is_empty()),
        ];
        let fits = |extent: &Extent| {
            Resident::new(least, layout, *extent)
                .is_some_and(|it| self.manager.fits(&it.blueprint, layout))
        };
        extents.into_iter().filter_map(|(extent, suits)| suits.then_some(extent)).find(fits)
    }

    pub(crate) fn begin(
        &mut self,
        model: &mut dyn Model,
        state: &[u8],
        layout: Layout,
    ) -> Result<(), Error> {
        if layout.shape.granule_outputs < layout.shape.outputs || layout.shape.fold.is_exact() {
            return Err(Error::unsupported("a model's job must be a sum with a whole output"));
        }
        self.layout = Some(layout);
        let least = model.blueprint().clone();
        loop {
            let extent = self.extent(model, &least, &layout);
            let resident = |blueprint: &Blueprint| Resident::new(blueprint, &layout, extent?);
            let on_device =
                |own: &Blueprint| resident(own).map_or_else(|| own.clone(), |it| it.blueprint);
            self.manager.fit(&least, &layout, on_device, |room| model.fit(room));
            let step = model.optimiser().map(Optimiser::gpu_source);
            let resident = resident(model.blueprint()).map(|it| it.with_kernels(step));
            match self.take_up(model, resident, state, &layout) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && self.manager.expect_less(&least) =>
                {
                    self.resident = None;
                }
                outcome => return outcome,
            }
        }
    }

    /// Lays out the buffers, and brings those of a `resident` model up to this round.
    fn take_up(
        &mut self,
        model: &dyn Model,
        resident: Option<Resident>,
        state: &[u8],
        layout: &Layout,
    ) -> Result<(), Error> {
        let is_new =
            self.resident.as_ref().zip(resident.as_ref()).is_none_or(|(a, b)| !a.is_like(b));
        let Self { pool, manager, keep, course, .. } = self;
        let (keep, resident) = (*keep, {
            self.resident = resident;
            self.resident.as_mut()
        });
        let has_store = pool.install(|| {
            manager
                .begin(resident.as_ref().map_or(model.blueprint(), |it| &it.blueprint), layout)?;
            let Some(resident) = resident else { return Ok(false) };
            match keep.filter(|_| !resident.store.is_empty()) {
                Some(_) if course.can_step(keep) && !is_new => {
                    step(model, manager, resident, state).map(|()| true)
                }
                Some(Keep { follows_on: true, .. }) => Ok(false),
                Some(_) => resident.load(&mut *manager.executor, true, is_new).map(|()| true),
                None if is_new || manager.weights_change => {
                    resident.load(&mut *manager.executor, false, is_new).map(|()| false)
                }
                None => Ok(false),
            }
        })?;
        self.course = self.course.next(keep, has_store, layout);
        Ok(())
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
        if self.course.is_lost() {
            return Ok(());
        }
        let Self { pool, manager, resident, course, .. } = self;
        pool.install(|| {
            for items in cut(chunk.items.clone(), step) {
                let (started, count) = (Instant::now(), items.len());
                if let Some(gradient) = resident.as_mut().and_then(|it| it.gradient.as_mut()) {
                    // A reproducible pass adds to a layer's sums once for each block.
                    gradient.leaves_early = !layout.reproducible
                        && items.end == chunk.items.end
                        && course.expects_end_with(count);
                }
                let pairs = Chunk { items: items.clone(), outputs: chunk.outputs.clone() }.pairs();
                let sums = Accumulator::new(partial, layout.rounding());
                let mut pass = Pass::begin(manager, resident.as_mut(), sums, progress, pairs)?;
                let outcome = model.pass(items, &mut pass).map_err(|cause| pass.error(cause));
                pass.end()?;
                if progress.is_cancelled.load(Relaxed) {
                    break;
                }
                outcome?;
                course.note_pass(count, started.elapsed());
            }
            Ok(())
        })
    }

    pub(crate) fn hand_over(
        &mut self,
        partial: &mut Partial<'_>,
    ) -> Result<Option<Receipt>, Error> {
        let layout = self.layout.expect("a round has begun");
        let Self { pool, manager, resident, course, .. } = self;
        pool.install(|| {
            manager.executor.enter()?;
            course.hand_over(resident.as_mut(), &mut *manager.executor, partial, &layout)
        })
    }

    pub(crate) fn discard(&mut self) {
        self.resident.iter_mut().flat_map(|it| &mut it.gradient).for_each(|it| it.clear());
        self.course.discard();
    }

    /// Whether the device has this round's store.
    pub fn has_store(&self) -> bool {
        self.course.has_store
    }

    /// Whether the master has asked for that with the latest hand-over.
    pub fn owes_store(&self) -> bool {
        self.layout.is_some_and(|layout| self.course.owes_store(&layout))
    }

    /// Copies it into `values`.
    pub fn return_store(&mut self, values: &mut [f32]) -> Result<(), Error> {
        let Self { pool, manager, resident, .. } = self;
        let resident =
            resident.as_ref().ok_or_else(|| Error::failure("the device has no store"))?;
        pool.install(|| resident.read_store(&mut *manager.executor, values))
    }

    pub(crate) fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        self.pool.broadcast(|thread| work(thread.index(), thread.num_threads()));
    }
}

/// Queues the step from the round before to the one with this `state`.
fn step(
    model: &dyn Model,
    manager: &mut Manager,
    resident: &Resident,
    state: &[u8],
) -> Result<(), Error> {
    let (Some(optimiser), Some(gradient)) = (model.optimiser(), &resident.gradient) else {
        unreachable!("only such a model's store is on the device");
    };
    let (mut nothing, progress) = (Partial::new(&mut [], None), Progress::default());
    let mut pass = Pass::begin(manager, None, Accumulator::new(&mut nothing, None), &progress, 0)?;
    let outcome = optimiser.step(state, &mut pass, gradient.tensor(), &resident.store);
    outcome.map_err(|cause| pass.error(cause))
}
