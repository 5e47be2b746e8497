//! The resources that a plan proposes to ask a batch system for.

use hetrun_core::Partition;
use hetrun_core::perf_model::{Offer, Size};
use serde::Serialize;

use super::PlanOptions;

/// What to ask a batch system for. All but `nodes` and `walltime_s` is for each node.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Proposal {
    pub(crate) nodes: usize,
    pub(crate) ncpus: usize,
    pub(crate) ngpus: usize,
    /// With the margin, in whole multiples of 64 MiB.
    pub(crate) memory_bytes: u64,
    /// With the margin, in whole minutes.
    pub(crate) walltime_s: u64,
}

impl Proposal {
    pub(super) fn new(chosen: &Offer, size: &Size, constraints: &PlanOptions) -> Self {
        // The next job of a chain also holds the sums that it inherits. An iterative one has that
        // copy anyway. The margin covers the rounding.
        let inherits = size.is_saved && size.rounds <= 1.0 && size.partition != Partition::Output;
        let inherited_bytes = if inherits { (8.0 * size.outputs) as u64 >> 26 << 26 } else { 0 };
        Self {
            nodes: chosen.allocation.nodes,
            ncpus: constraints.ncpus.unwrap_or(chosen.allocation.cores()),
            ngpus: constraints.ngpus.unwrap_or(chosen.allocation.gpus),
            memory_bytes: (chosen.memory_bytes() as u64).saturating_add(inherited_bytes),
            walltime_s: chosen.walltime_s() as u64,
        }
    }
}
