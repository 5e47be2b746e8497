//! How a job's sum is cut into units of work, and what memory that takes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{FixedPoint, Fold, Join, cut};

/// The most outputs in one thread's tile: 512 KiB of sums, the size of a modest L2 cache.
const CACHE_TILE_OUTPUTS: usize = 64 * 1024;

/// What is known about the time that a job's items take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ItemCosts {
    /// All take about the same, and none takes long, as in the built-in apps.
    Even,
    /// Any item may take any time. The app has chosen its block, so the kernel gets whole ones.
    UnevenBlocks,
    /// The same, but hetrun has chosen the block, and gives the kernel less where items are costly.
    UnevenItems,
}

/// The dimensions of a job's sum, as its app declares them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// The number of inputs.
    pub items: usize,
    /// The length of the output.
    pub outputs: usize,
    /// The kernel sums this many items before it touches the output.
    pub block_items: usize,
    /// Whether items differ in cost.
    pub costs: ItemCosts,
    /// Whether the user wants one equal piece of each chunk for each thread.
    pub has_static_threads: bool,
    /// A model takes this many items through its layers for one copy of each.
    pub pass_items: usize,
    /// The same on a GPU, where that is more.
    pub gpu_pass_items: usize,
    /// So many of the `outputs` make one of the user's, for messages.
    pub output_words: usize,
    /// Every tile starts at a multiple of this.
    pub granule_outputs: usize,
    /// For every output, the terms' magnitudes add up to this at most.
    pub bound: Option<f64>,
    /// How the terms are joined.
    pub fold: Fold,
    /// Whether the first round keeps each output's greatest terms, and the second sums.
    pub finds_peaks: bool,
    /// The values that each item yields besides its terms. Only the input partition has these.
    pub item_outputs: usize,
    /// Whether local outputs lie in files on disk. Only a job with a store has that.
    pub is_on_disk: bool,
    /// The length of the job's store, or zero.
    pub store_values: usize,
    /// How many values at its start are the weights.
    pub weight_values: usize,
}

impl Shape {
    /// A plain sum, which may be cut anywhere.
    pub fn new(items: usize, outputs: usize) -> Self {
        let fold = Fold::default();
        Self {
            items,
            outputs,
            block_items: 1,
            costs: ItemCosts::UnevenBlocks,
            has_static_threads: false,
            pass_items: 1,
            gpu_pass_items: 1,
            output_words: 1,
            granule_outputs: 1,
            bound: None,
            fold,
            finds_peaks: false,
            item_outputs: 0,
            is_on_disk: false,
            store_values: 0,
            weight_values: 0,
        }
    }

    /// Whether a CPU device's threads can take the items from a queue, without waiting for each
    /// other. Each then needs its own copy of the output, and joins it after every slice.
    pub fn suits_queue(&self) -> bool {
        self.costs != ItemCosts::Even
            && !self.has_static_threads
            && self.outputs <= CACHE_TILE_OUTPUTS
    }

    /// The fold of a round, counted from 1.
    pub fn fold_in(&self, round: u32) -> Fold {
        match (self.finds_peaks, round) {
            (false, _) => self.fold,
            (true, 1) => Fold::stored(Join::MaxBits),
            (true, _) => Fold::default(),
        }
    }

    /// The length of a result: the outputs, and after them those of each item.
    pub fn values(&self) -> usize {
        self.outputs.saturating_add(self.items.saturating_mul(self.item_outputs))
    }
}

/// Which way the work is divided among devices and among a CPU device's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Partition {
    /// Devices take items, and threads take tiles of the output.
    Both,
    /// Devices take items, and so do threads, each with a private output.
    Input,
    /// Devices and threads take tiles of the output, and read all items.
    Output,
}

impl Partition {
    /// The copies of the output on a node whose devices have so many `slots` each.
    pub(crate) fn sum_copies(self, devices: usize, cpu_threads: usize, slots: usize) -> usize {
        match self {
            Self::Both => slots * devices,
            Self::Input => slots * devices + cpu_threads,
            Self::Output => 1,
        }
    }
}

/// A range of items, for the whole output or for one tile of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The items to add.
    pub items: Range<usize>,
    /// The outputs to add them to.
    pub outputs: Range<usize>,
}

impl Chunk {
    /// The chunk's work: one pair for each item and output.
    pub fn pairs(&self) -> u64 {
        (self.items.len() as u64).saturating_mul(self.outputs.len() as u64)
    }
}

/// A round's work as a schedule sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    /// The number of units.
    pub units: u64,
    /// The fewest that are worth the fixed cost of a chunk.
    pub grain_units: u64,
    /// The fewest in a chunk in mid-job, however long they take.
    pub least_units: u64,
    /// Grants are multiples of this where they can be.
    pub step_units: u64,
    /// So many cost little more than fewer, so a device's share is not cut finer.
    pub pass_units: u64,
    /// A chunk in mid-job takes this long at least. See [`Layout::least_call_s`].
    pub least_s: f64,
}

impl Work {
    /// Without a queue, a chunk in mid-job holds so many grains, so that its fixed cost stays small.
    pub const STEADY_GRAINS: u64 = 8;
}

/// Turns the ledger's units into chunks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The sum's dimensions.
    pub shape: Shape,
    /// How it is divided.
    pub partition: Partition,
    /// Whether the result's bits must not depend on the division.
    pub reproducible: bool,
    /// Items per chunk, where the user chose them.
    pub chunk_items: Option<usize>,
}

impl Layout {
    /// A call of a kernel should take this long for each output, since it may end with a pass over
    /// them. That is some twenty times what it takes to allocate, clear and add one.
    pub const CALL_OUTPUT_S: f64 = 2e-7;

    /// Every chunk starts at a multiple of this many items.
    pub fn item_alignment(&self) -> usize {
        if self.reproducible { self.shape.block_items } else { 1 }
    }

    /// The fewest items that a CPU's kernel gets at once, however costly they are.
    pub fn least_slice_items(&self) -> usize {
        match self.shape.costs {
            ItemCosts::UnevenItems => self.item_alignment(),
            ItemCosts::Even | ItemCosts::UnevenBlocks => self.shape.block_items,
        }
    }

    /// How long a call of a user's kernel must take for a pass over the whole output not to show.
    /// A kernel that makes one in each call would otherwise get ever fewer items, as too slow.
    pub fn least_call_s(&self) -> f64 {
        let has_pass = self.partition == Partition::Input && self.shape.costs != ItemCosts::Even;
        if has_pass { Self::CALL_OUTPUT_S * self.shape.outputs as f64 } else { 0.0 }
    }

    /// Whether a CPU device's threads take the items from a queue.
    pub fn is_queued(&self) -> bool {
        self.partition == Partition::Input && self.shape.suits_queue()
    }

    /// The items in a chunk, where the user chose them, in whole units.
    pub fn fixed_chunk_items(&self) -> Option<usize> {
        let items = self.chunk_items?.clamp(1, self.shape.items.max(1));
        Some(items.next_multiple_of(self.item_alignment()))
    }

    /// The length of the axis that devices divide, and of one unit along it.
    fn axis(&self) -> (usize, usize) {
        match self.partition {
            Partition::Output => (self.shape.outputs, self.shape.granule_outputs),
            Partition::Both | Partition::Input => (self.shape.items, self.item_alignment()),
        }
    }

    /// The number of units in a round.
    pub fn units(&self) -> u64 {
        let (length, unit) = self.axis();
        length.div_ceil(unit) as u64
    }

    /// The part of the job that one range of units is, from 0 to 1.
    pub fn share(&self, units: Range<u64>) -> f64 {
        let span = self.span(units);
        (span.items.len() as f64 / self.shape.items as f64)
            * (span.outputs.len() as f64 / self.shape.outputs as f64)
    }

    /// The round's units, and the sizes that suit them.
    pub fn work(&self) -> Work {
        let (grain, step) = match self.partition {
            Partition::Output => (self.cache_tile_outputs(), None),
            Partition::Both | Partition::Input => {
                (self.shape.block_items, self.fixed_chunk_items())
            }
        };
        let units = |length: usize| length.div_ceil(self.axis().1) as u64;
        Work {
            units: self.units(),
            grain_units: units(grain),
            least_units: match self.is_queued() {
                true => units(self.least_slice_items()),
                false => Work::STEADY_GRAINS * units(grain),
            },
            step_units: step.map_or(1, units),
            pass_units: units(self.shape.pass_items),
            least_s: self.least_call_s(),
        }
    }

    /// [`Work::pass_units`] for a GPU.
    pub fn gpu_pass_units(&self) -> u64 {
        self.shape.gpu_pass_items.max(self.shape.pass_items).div_ceil(self.axis().1) as u64
    }

    /// The largest tile that a thread should work on at once: whole granules, one at least.
    pub fn cache_tile_outputs(&self) -> usize {
        let granule = self.shape.granule_outputs;
        (CACHE_TILE_OUTPUTS / granule).max(1) * granule
    }

    /// The items and outputs that a range of units covers.
    pub fn span(&self, units: Range<u64>) -> Chunk {
        let (length, unit) = self.axis();
        let range = units.start as usize * unit..(units.end as usize * unit).min(length);
        match self.partition {
            Partition::Output => Chunk { items: 0..self.shape.items, outputs: range },
            Partition::Both | Partition::Input => {
                Chunk { items: range, outputs: 0..self.shape.outputs }
            }
        }
    }

    /// The items, or under the output partition the outputs, that a range of units covers.
    pub fn range_of(&self, units: Range<u64>) -> Range<usize> {
        let Chunk { items, outputs } = self.span(units);
        if self.partition == Partition::Output { outputs } else { items }
    }

    /// The units that `chunk` covers. It must start and end where units do.
    pub fn units_in(&self, chunk: &Chunk) -> Range<u64> {
        let range = if self.partition == Partition::Output { &chunk.outputs } else { &chunk.items };
        let unit = self.axis().1;
        range.start.div_ceil(unit) as u64..range.end.div_ceil(unit) as u64
    }

    /// The inverse of [`Self::range_of`], if `range` is made of whole units.
    pub fn units_of(&self, range: Range<usize>) -> Option<Range<u64>> {
        let (length, unit) = self.axis();
        let units = (range.start / unit) as u64..range.end.div_ceil(unit) as u64;
        let is_inside = range.start < range.end && range.end <= length;
        (is_inside && self.range_of(units.clone()) == range).then_some(units)
    }

    /// The chunks of a grant: one, unless the user fixed their size.
    pub fn chunks(&self, units: Range<u64>) -> impl ExactSizeIterator<Item = Chunk> + use<> {
        let Chunk { items, outputs } = self.span(units);
        let step = self.fixed_chunk_items().unwrap_or(items.len().max(1));
        cut(items, step).map(move |items| Chunk { items, outputs: outputs.clone() })
    }

    /// The scale for integer sums, if the app declared a bound.
    pub fn fixed_point(&self) -> Option<FixedPoint> {
        self.shape.bound.filter(|_| !self.shape.fold.is_exact()).map(FixedPoint::new)
    }

    /// The rounding that every term gets, on any device.
    pub fn rounding(&self) -> Option<FixedPoint> {
        self.fixed_point().filter(|_| self.reproducible)
    }

    /// The most memory that the sums take on a node whose devices have so many `slots` each.
    ///
    /// The master's result needs none of its own where the node has a device, since each segment
    /// of a local output is freed as it is reduced.
    pub fn node_sum_bytes(&self, devices: usize, cpu_threads: usize, slots: usize) -> u128 {
        let copies = self.partition.sum_copies(devices, cpu_threads, slots);
        (copies.max(1) * size_of::<f64>()) as u128 * self.shape.outputs as u128
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_cut_of_the_units_covers_each_pair_once(
            (items, outputs) in (1..60_usize, 1..40_usize),
            (block_items, granule_outputs) in (1..9_usize, 1..9_usize),
            partition in prop::sample::select(&[Partition::Both, Partition::Input, Partition::Output]),
            reproducible: bool,
            chunk_items in prop::option::of(prop_oneof![1..70_usize, Just(usize::MAX)]),
            grant_units in 1..20_u64,
        ) {
            let shape = Shape { block_items, granule_outputs, ..Shape::new(items, outputs) };
            let layout = Layout { shape, partition, reproducible, chunk_items };
            let mut visits = vec![vec![0; outputs]; items];
            let mut share = 0.0;
            for start in (0..layout.units()).step_by(grant_units as usize) {
                let units = start..(start + grant_units).min(layout.units());
                share += layout.share(units.clone());
                for chunk in layout.chunks(units) {
                    prop_assert_eq!(chunk.outputs.start % granule_outputs, 0);
                    prop_assert!(!reproducible || chunk.items.start % block_items == 0);
                    for item in chunk.items {
                        chunk.outputs.clone().for_each(|output| visits[item][output] += 1);
                    }
                }
            }
            prop_assert_eq!(visits, vec![vec![1; outputs]; items]);
            prop_assert!((share - 1.0).abs() < 1e-12);
        }
    }
}
