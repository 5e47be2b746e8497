//! One rank's part of a sum's result, whose memory is taken before the sum begins.

use std::ops::Range;

use hetrun_compiler::Program;
use hetrun_core::{Error, Fold};
use hetrun_engine::rank::room;

use crate::call::settings::Settings;
use crate::chunk::Value;

/// What a [`Sum`](crate::Sum) has given on one rank.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals<T> {
    /// The outputs, each with all its values. After [`Sum::to_root`](crate::Sum::to_root), empty on all ranks but 0.
    pub outputs: Vec<T>,
    /// After [`Sum::indices`](crate::Sum::indices), the item behind each of the outputs, or -1.
    pub indices: Vec<i64>,
    /// The outputs of the items that this rank passed, in their order.
    pub item_outputs: Vec<T>,
    /// For a `scatter` from source, on the ranks that get the outputs: how many calls of `add` had an
    /// index outside them.
    pub outside: u64,
}

/// Fills a [`Totals`] from the parts of a stored result.
pub(crate) struct Collector<T> {
    totals: Totals<T>,
    fold: Fold,
    /// Where this rank's outputs and its items' outputs lie in the stored result.
    outputs: Range<usize>,
    item_outputs: Range<usize>,
    /// The sum that follows the outputs, in which a scatter from source counts its misses.
    misses: f64,
}

impl<T: Value> Collector<T> {
    /// For a rank that has passed the items `own`.
    pub(crate) fn new(
        settings: &Settings<'_>,
        own: Range<usize>,
        is_root: bool,
    ) -> Result<Self, Error> {
        let outputs = 0..if is_root || !settings.is_for_root { settings.outputs } else { 0 };
        // A sum without outputs is stored with one.
        let place = |item: usize| settings.outputs.max(1) + item * settings.item_outputs;
        let item_outputs = place(own.start)..place(own.end);
        let totals = Totals {
            outputs: room::reserve("the outputs", outputs.len())?,
            item_outputs: room::reserve("the items' outputs", item_outputs.len())?,
            indices: Vec::new(),
            outside: 0,
        };
        Ok(Self { totals, fold: settings.fold, outputs, item_outputs, misses: 0.0 })
    }

    /// Takes this rank's values from the next part of the `stored` result, which starts at `first`.
    pub(crate) fn take(&mut self, first: usize, stored: &[f64]) {
        let within = |range: &Range<usize>| {
            let [start, end] = [range.start, range.end].map(|at| at.saturating_sub(first));
            &stored[start.min(stored.len())..end.min(stored.len())]
        };
        let next = self.outputs.end..self.outputs.end + usize::from(!self.outputs.is_empty());
        self.misses = within(&next).first().copied().unwrap_or(self.misses);
        let Totals { outputs, item_outputs, .. } = &mut self.totals;
        outputs.extend(within(&self.outputs).iter().map(|it| T::from_wide(self.fold.decode(*it))));
        item_outputs.extend(within(&self.item_outputs).iter().map(|it| T::from_wide(it.to_bits())));
    }

    /// As [`Self::close`], for a sum that `program` has computed.
    pub(crate) fn close_for(mut self, program: &Program) -> Totals<T> {
        self.totals.outside = program.outside(self.misses);
        self.close()
    }

    /// Outputs that no part has given are those of a sum without items.
    pub(crate) fn close(mut self) -> Totals<T> {
        self.totals.outputs.resize(self.outputs.len(), T::from_wide(self.fold.decode(0.0)));
        self.totals
    }
}
