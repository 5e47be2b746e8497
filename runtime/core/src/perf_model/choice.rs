//! Which allocation to ask for, and with what margins.

use super::{Allocation, Model, Prediction, Size};

/// What a GPU costs unless the site says otherwise, in cores.
pub const GPU_COST_CORES: f64 = 16.0;

/// A request is the top of the error bar times the first, plus the second: a job that is too short
/// of walltime queues again, and one that is short of memory is killed.
const WALLTIME_MARGIN: (f64, f64) = (1.1, 60.0);
const MEMORY_MARGIN: (f64, f64) = (1.15, (256 << 20) as f64);
/// With no deadline, speed is worth up to this many times the least cost.
const HASTE: f64 = 1.5;

/// An allocation, and what the job would take on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    /// The nodes.
    pub allocation: Allocation,
    /// The time and memory.
    pub prediction: Prediction,
    /// The expected charge, in seconds of one core.
    pub cost_core_s: f64,
}

impl Offer {
    /// Where a GPU costs as much as `gpu_cost_cores` cores.
    pub fn new(allocation: Allocation, prediction: Prediction, gpu_cost_cores: f64) -> Self {
        let cores = allocation.cores() as f64 + gpu_cost_cores * allocation.gpus as f64;
        let cost_core_s = allocation.nodes as f64 * cores * prediction.wall_s.value;
        Self { allocation, prediction, cost_core_s }
    }

    /// Whether the whole error bar is within the deadline.
    pub fn meets(&self, deadline_s: f64) -> bool {
        self.prediction.wall_s.high() <= deadline_s
    }

    /// The walltime to ask a batch system for, in whole minutes.
    pub fn walltime_s(&self) -> f64 {
        let (factor, extra_s) = WALLTIME_MARGIN;
        ((self.prediction.wall_s.high() * factor + extra_s) / 60.0).ceil() * 60.0
    }

    /// The memory to ask for on each node, in whole multiples of 64 MiB.
    pub fn memory_bytes(&self) -> f64 {
        let ((factor, extra), step) = (MEMORY_MARGIN, f64::from(64 << 20));
        ((self.prediction.memory_bytes.high() * factor + extra) / step).ceil() * step
    }
}

impl Model {
    /// An offer for each of `allocations` that can be predicted.
    pub fn offers(
        &self,
        size: &Size,
        allocations: impl IntoIterator<Item = Allocation>,
        gpu_cost_cores: f64,
    ) -> Vec<Offer> {
        let offer = |on| Some(Offer::new(on, self.predict(size, &on)?, gpu_cost_cores));
        allocations.into_iter().filter_map(offer).collect()
    }
}

/// The cheapest offer that meets the deadline, or else the one whose error bar ends soonest.
///
/// With no deadline the cheapest would always be one core. So it is the fastest on the fewest nodes
/// that costs little more than the cheapest there.
pub fn choose(offers: &[Offer], deadline_s: Option<f64>) -> Option<&Offer> {
    let by_cost = |a: &&Offer, b: &&Offer| a.cost_core_s.total_cmp(&b.cost_core_s);
    let by_time =
        |a: &&Offer, b: &&Offer| a.prediction.wall_s.value.total_cmp(&b.prediction.wall_s.value);
    if let Some(deadline_s) = deadline_s {
        let in_time = offers.iter().filter(|offer| offer.meets(deadline_s));
        let latest_s = |offer: &Offer| offer.prediction.wall_s.high();
        let surest = || offers.iter().min_by(|a, b| latest_s(a).total_cmp(&latest_s(b)));
        return in_time.min_by(by_cost).or_else(surest);
    }
    let nodes = offers.iter().map(|offer| offer.allocation.nodes).min()?;
    let smallest = || offers.iter().filter(|offer| offer.allocation.nodes == nodes);
    let limit = HASTE * smallest().min_by(by_cost)?.cost_core_s;
    smallest().filter(|offer| offer.cost_core_s <= limit).min_by(by_time)
}
