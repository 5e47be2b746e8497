//! All that a GPU's pipeline holds, on the device and of its current round.

use std::collections::VecDeque;
use std::time::Instant;

use hetrun_core::Layout;

use super::bus::Bus;
use super::memory::{Budget, GrowingBuffer};
use super::resident::Resident;
use super::slot::Slot;
use super::sums::DeviceSums;
use crate::gpu::driver::Driver;
use crate::gpu::modules::Modules;
use crate::sum::slicer::{Slice, Slicer};

/// The most launches that are queued at once.
pub(super) const SLOTS: usize = 2;

/// Its buffers only grow and its modules stay loaded, so a kernel that it has run before costs neither
/// an allocation nor a compilation.
pub(super) struct Pipeline<D: Driver> {
    pub(super) slots: [Slot<D>; SLOTS],
    pub(super) bus: Bus<D>,
    pub(super) resident: Resident<D>,
    /// What `prepare_items` has made for the launch that follows it.
    pub(super) prepared: GrowingBuffer<D>,
    pub(super) sums: DeviceSums<D>,
    pub(super) modules: Modules<D>,
    pub(super) driver: D,
    pub(super) budget: Budget,
    /// The launches whose end the host has yet to see, oldest first.
    pub(super) queued: VecDeque<Queued>,
    pub(super) round: Option<RoundPlan>,
    /// The slicers of earlier rounds, by the hashes of their sources. The latest is at the end.
    pub(super) paces: Vec<(u64, Slicer)>,
}

/// How the current round is cut into launches.
pub(super) struct RoundPlan {
    pub(super) layout: Layout,
    pub(super) source_hash: u64,
    pub(super) slicer: Slicer,
    /// The most outputs that the device holds at once: whole granules.
    pub(super) window_outputs: usize,
    /// The most items in a launch, by the room for their outputs and for preparing them.
    pub(super) items_max: usize,
    /// For a kernel that does not state the size of an item: that of the items that were packed last,
    /// and the most bytes to pack at once.
    pub(super) packing: Option<(usize, usize)>,
}

/// A launch whose end the host has yet to see.
pub(super) struct Queued {
    pub(super) slice: Slice,
    pub(super) slot: usize,
    /// The bus's uploads that it has waited for.
    pub(super) uploads: usize,
    /// When the host began it, or saw the launch before it end.
    pub(super) started: Instant,
}

impl<D: Driver> Pipeline<D> {
    pub(super) fn round(&self) -> &RoundPlan {
        self.round.as_ref().expect("a round has begun")
    }
}

impl<D: Driver> Drop for Pipeline<D> {
    fn drop(&mut self) {
        // The fields are freed next, which needs the context. The slots and the bus go first, and wait.
        let _ = self.driver.enter();
    }
}
