//! Joins the policy to an executor: lays out a blueprint's buffers, and makes the copies.

use hetrun_core::offload::{Direction, Fetch, Limits, Needs, Place, Plan, Window, depth_for};
use hetrun_core::{Error, ErrorKind, Layout};

use super::blueprint::{Blueprint, Saved};
use super::executor::{CopyTimes, Executor};
use super::files::SlowTier;
use super::room::Room;
use super::tensor::Tensor;
use crate::gpu::precision::{Precision, lacks_tf32};
use crate::host::memory::available_memory_bytes;
use crate::offload_stats::OffloadStats;

const VALUE_BYTES: usize = size_of::<f32>();
/// What a job with a store takes of the host's memory for each output, beside a device's buffers: two
/// sums in `f64`, and three values of the store. Pages that are still untouched show in no reading.
const TRAINING_BYTES: usize = 2 * 8 + 3 * 4;

/// The run options for offload.
#[derive(Clone, Copy, Debug)]
pub struct OffloadSettings {
    /// `--enable-tensor-offload`.
    pub is_forced: bool,
    /// `--tensor-offload-pin-memory`.
    pub pins_memory: bool,
    /// `--tensor-offload-num-prefetch-layers`: none for `auto`.
    pub depth: Option<usize>,
    /// `--device-memory`.
    pub budget_bytes: Option<usize>,
    /// The worker's part of the host's memory. A CPU device keeps under it, unless the model needs more.
    pub soft_limit_bytes: Option<usize>,
}

/// What a blueprint would take.
#[derive(Clone, Copy)]
struct Footprint {
    is_offloaded: bool,
    /// With as few resident layers as it can have.
    device_bytes: usize,
    host_bytes: usize,
}

/// What a worker of so many `threads` may take of the host's memory.
fn host_bytes(settings: &OffloadSettings, threads: usize) -> usize {
    let available_bytes = available_memory_bytes().map_or(usize::MAX, |bytes| bytes as usize);
    // Under `--memory-limit off` nobody has divided the memory, and all workers see the same.
    let by_threads = || {
        // SAFETY: the call only returns a number.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
        (available_bytes / cpus).saturating_mul(threads)
    };
    settings.soft_limit_bytes.unwrap_or_else(by_threads).min(available_bytes)
}

/// A blueprint's buffers: its tensors, then its saved activations, its layers, and the slots. Those
/// that are not on the device are empty.
pub(super) struct Manager {
    pub(super) executor: Box<dyn Executor>,
    pub(super) weights: SlowTier,
    pub(super) weights_change: bool,
    settings: OffloadSettings,
    device_bytes: usize,
    /// What the worker may take of the host's memory.
    host_bytes: usize,
    /// The size of the latest plan whose buffers were asked for.
    asked_bytes: usize,
    pub(super) blueprint: Blueprint,
    layer_bytes: Vec<usize>,
    window: Option<Window>,
    /// What `auto` has asked for so far, which only grows.
    wanted_depth: usize,
    /// These two are of the current pass.
    pub(super) stats: OffloadStats,
    layers_entered: usize,
}

impl Manager {
    pub(super) fn new(
        mut executor: Box<dyn Executor>,
        weights: SlowTier,
        weights_change: bool,
        settings: OffloadSettings,
        threads: usize,
    ) -> Result<Self, Error> {
        Ok(Self {
            device_bytes: executor.free_bytes()?,
            host_bytes: host_bytes(&settings, threads),
            asked_bytes: 0,
            executor,
            weights,
            weights_change,
            settings,
            blueprint: Blueprint::new(0),
            layer_bytes: Vec::new(),
            window: None,
            wanted_depth: settings.depth.unwrap_or(1),
            stats: OffloadStats::default(),
            layers_entered: 0,
        })
    }

    /// Lets a model `choose` among the blueprints that may take the place of its `least` one. Each
    /// counts as what it would be `on_device`.
    pub(super) fn fit(
        &self,
        least: &Blueprint,
        layout: &Layout,
        on_device: impl Fn(&Blueprint) -> Blueprint,
        choose: impl FnOnce(&Room<'_>),
    ) {
        let measure = |blueprint: &Blueprint| self.measure(&on_device(blueprint));
        let least = measure(least);
        let device_bytes = self.device_bytes.min(self.settings.budget_bytes.unwrap_or(usize::MAX));
        let training_bytes = self.training_bytes(layout);
        let allows = |larger: &Blueprint| {
            let Some((least, larger)) = least.zip(measure(larger)) else { return false };
            let spare_bytes = self.host_bytes.saturating_sub(training_bytes + least.host_bytes);
            let leaves_layers = least.is_offloaded && larger.device_bytes <= device_bytes / 2;
            (!larger.is_offloaded || leaves_layers)
                && larger.host_bytes <= least.host_bytes + spare_bytes / 2
        };
        let is_offloaded = least.is_none_or(|least| least.is_offloaded);
        choose(&Room {
            is_gpu: self.executor.is_gpu(),
            is_reproducible: layout.reproducible,
            is_offloaded,
            allows: &allows,
        });
    }

    fn training_bytes(&self, layout: &Layout) -> usize {
        TRAINING_BYTES * layout.shape.outputs * usize::from(self.weights_change)
    }

    /// None if the device has no room for it at all.
    fn measure(&self, blueprint: &Blueprint) -> Option<Footprint> {
        let (layer_bytes, depth) = (blueprint.layer_bytes(), self.settings.depth.unwrap_or(1));
        let needs = blueprint.needs(&layer_bytes);
        let plan = self.plan_for(needs, depth).ok()?;
        let has_saved = self.executor.is_gpu() && !plan.keeps_saved;
        let host_bytes = needs.saved_bytes * usize::from(has_saved)
            + needs.bytes(&plan) * usize::from(self.executor.has_host_memory());
        let device_bytes = needs.bytes(&needs.least(depth));
        Some(Footprint { is_offloaded: plan.is_on, device_bytes, host_bytes })
    }

    /// The device had no room for the latest plan, since another process has taken memory. Counts on
    /// less from now on, and tells whether the `least` blueprint has a plan for that.
    pub(super) fn expect_less(&mut self, least: &Blueprint) -> bool {
        let (layer_bytes, asked_bytes) =
            (least.layer_bytes(), std::mem::take(&mut self.asked_bytes));
        let free_bytes = self.executor.free_bytes().unwrap_or(0);
        self.device_bytes = self.device_bytes.min(free_bytes).min(asked_bytes.saturating_sub(1));
        self.plan_for(least.needs(&layer_bytes), self.settings.depth.unwrap_or(0)).is_ok()
    }

    pub(super) fn begin(&mut self, blueprint: &Blueprint, layout: &Layout) -> Result<(), Error> {
        self.executor.enter()?;
        if self.window.is_some() && self.blueprint == *blueprint {
            if self.weights_change {
                self.executor.forget_weights();
                self.window().forget();
            }
            return Ok(());
        }
        if blueprint.precision == Precision::Tf32 && layout.reproducible && self.executor.is_gpu() {
            return Err(lacks_tf32("that needs cuBLAS, which --reproducible does not use"));
        }
        self.executor.set_precision(blueprint.precision)?;
        self.executor.load(&blueprint.gpu_source, layout)?;
        (self.blueprint, self.layer_bytes) = (blueprint.clone(), blueprint.layer_bytes());
        // `auto` does without prefetch before it gives up.
        let depths = self.settings.depth.map_or(0..=self.wanted_depth, |depth| depth..=depth);
        let plans = depths.map(|depth| self.plan(depth));
        let plan =
            plans.reduce(|shallower, deeper| deeper.or(shallower)).expect("there is a depth");
        let plan = plan.map_err(|least| Error::unsupported(self.explain_lack(least)))?;
        // Any other failure, such as a full disk, would strike the next worker too.
        self.follow(plan).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory | ErrorKind::DeviceFault => error,
            _ => error.with_kind(ErrorKind::Unsupported),
        })
    }

    /// Whether all of a `blueprint` without layers stays on the device, with offload off.
    pub(super) fn fits(&self, blueprint: &Blueprint, layout: &Layout) -> bool {
        let needs = blueprint.needs(&[]);
        let spare_bytes = match self.executor.has_host_memory() {
            true => self.host_bytes.saturating_sub(self.training_bytes(layout)) / 2,
            false => usize::MAX,
        };
        self.plan_for(needs, 0).is_ok_and(|plan| !plan.is_on && needs.bytes(&plan) <= spare_bytes)
    }

    fn needs(&self) -> Needs<'_> {
        self.blueprint.needs(&self.layer_bytes)
    }

    fn plan(&self, depth: usize) -> Result<Plan, usize> {
        self.plan_for(self.needs(), depth)
    }

    fn plan_for(&self, needs: Needs<'_>, depth: usize) -> Result<Plan, usize> {
        let OffloadSettings { is_forced, budget_bytes, soft_limit_bytes, .. } = self.settings;
        // A GPU's layers are not in the host's memory.
        let counts = !self.executor.is_gpu() && (!is_forced || budget_bytes.is_some());
        let soft_limit_bytes = soft_limit_bytes.filter(|_| counts);
        let soft_limit_bytes =
            soft_limit_bytes.map(|bytes| bytes.max(needs.bytes(&needs.least(depth))));
        let budget_bytes = budget_bytes.into_iter().chain(soft_limit_bytes).min();
        needs.plan(Limits { is_forced, budget_bytes, device_bytes: self.device_bytes }, depth)
    }

    fn explain_lack(&self, least_bytes: usize) -> String {
        let mib = |bytes: usize| bytes as f64 / f64::from(1 << 20);
        let lack = match self.settings.budget_bytes.filter(|bytes| *bytes < least_bytes) {
            Some(bytes) => format!("--device-memory is {:.1}MiB", mib(bytes)),
            None => format!("the device has {:.0}MiB free", mib(self.device_bytes).floor()),
        };
        format!(
            "{lack}, but the minimum for this model is {}MiB, of which {:.1}MiB are to compute in; \
             a smaller batch or less prefetch needs less",
            mib(least_bytes).ceil(),
            mib(self.needs().working_bytes)
        )
    }

    fn follow(&mut self, plan: Plan) -> Result<(), Error> {
        let Blueprint { tensors, saved, .. } = &self.blueprint;
        let only_if = |is_here: bool, values: usize| if is_here { values } else { 0 };
        let mut buffers = tensors.clone();
        buffers.extend(saved.iter().map(|values| only_if(plan.keeps_saved, *values)));
        let layers = self.layer_bytes.iter().zip(&plan.is_resident);
        buffers.extend(layers.map(|(bytes, stays)| only_if(*stays, bytes / VALUE_BYTES)));
        buffers.extend(vec![plan.slot_bytes / VALUE_BYTES; plan.slots]);
        (self.window, self.asked_bytes) = (None, self.needs().bytes(&plan));
        self.executor.allocate(&buffers, only_if(!plan.keeps_saved, saved.iter().sum()))?;
        self.window = Some(Window::new(&self.needs(), plan));
        Ok(())
    }

    pub(super) fn window(&mut self) -> &mut Window {
        self.window.as_mut().expect("a round has begun")
    }

    fn buffer(&self, place: Place) -> usize {
        let Blueprint { tensors, saved, layers, .. } = &self.blueprint;
        tensors.len()
            + saved.len()
            + match place {
                Place::Own(layer) => layer,
                Place::Slot(slot) => layers.len() + slot,
            }
    }

    /// The tensor for saved activations, or else their start in the slow tier.
    pub(super) fn find(&mut self, Saved(index): Saved, values: usize) -> Result<Tensor, usize> {
        let keeps_saved = self.window().plan().keeps_saved;
        let Blueprint { tensors, saved, .. } = &self.blueprint;
        let whole = Tensor { buffer: tensors.len() + index, start: 0, values: saved[index] };
        Some(whole.part(0, values)).filter(|_| keeps_saved).ok_or(saved[..index].iter().sum())
    }

    pub(super) fn fetch(&mut self, Fetch { layer, place }: Fetch) -> Result<(), Error> {
        self.stats.prefetch_bytes += self.layer_bytes[layer] as u64;
        self.stats.prefetch_ops += 1;
        let (buffer, comes_again) = (self.buffer(place), matches!(place, Place::Slot(_)));
        self.executor.fetch(layer, &self.blueprint.layers[layer], buffer, comes_again)
    }

    /// Returns the layer's weights, which computing that is queued from now on may use.
    pub(super) fn enter(&mut self, layer: usize, direction: Direction) -> Result<Tensor, Error> {
        let (place, fetches) = self.window().enter(layer, direction);
        fetches.into_iter().try_for_each(|fetch| self.fetch(fetch))?;
        let buffer = self.buffer(place);
        self.layers_entered += 1;
        self.executor.acquire(buffer)?;
        Ok(Tensor { buffer, start: 0, values: self.layer_bytes[layer] / VALUE_BYTES })
    }

    /// Deepens the prefetch if the last pass showed the need, and the budget allows it.
    pub(super) fn begin_pass(&mut self) -> Result<(), Error> {
        self.executor.enter()?;
        (self.stats, self.layers_entered) = Default::default();
        let depth = self.window().plan().depth;
        let deeper = (depth + 1..=self.wanted_depth).rev().find_map(|depth| self.plan(depth).ok());
        deeper.map_or(Ok(()), |plan| self.follow(plan))
    }

    /// The figures of a pass that took `duration_s`, if offload is on.
    pub(super) fn end_pass(&mut self, timing: CopyTimes, duration_s: f64) -> Option<OffloadStats> {
        let (plan, CopyTimes { copy_s, stall_s }) = (self.window().plan().clone(), timing);
        let entered = self.layers_entered.max(1) as f64;
        let fetched = self.stats.prefetch_ops.max(1) as f64;
        if self.settings.depth.is_none() && plan.slots > 0 {
            let depth = depth_for(copy_s / fetched, (duration_s - stall_s) / entered);
            self.wanted_depth = self.wanted_depth.max(depth);
        }
        plan.is_on.then(|| OffloadStats {
            peak_resident_bytes: self.needs().resident_bytes(&plan) as u64,
            peak_device_bytes: self.needs().bytes(&plan) as u64,
            prefetch_layers: plan.depth as u64,
            stall_s,
            copy_s,
            ..self.stats
        })
    }
}
