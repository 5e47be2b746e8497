//! One rank's part of a sum's result, whose memory is taken before the sum begins.

use std::ops::Range;

use hetrun_core::{Error, Fold};

use super::chunk::Value;
use super::memory;
use super::sum::{Settings, Totals};

pub(super) struct Receipt<T> {
    totals: Totals<T>,
    fold: Fold,
    /// Where this rank's outputs and its items' outputs lie in the stored result.
    outputs: Range<usize>,
    item_outputs: Range<usize>,
}

impl<T: Value> Receipt<T> {
    /// For a rank that has passed the items `own`.
    pub(super) fn new(
        settings: &Settings<'_>,
        own: Range<usize>,
        is_root: bool,
    ) -> Result<Self, Error> {
        let outputs = 0..if is_root || !settings.is_for_root { settings.outputs } else { 0 };
        // A sum without outputs is stored with one.
        let place = |item: usize| settings.outputs.max(1) + item * settings.item_outputs;
        let item_outputs = place(own.start)..place(own.end);
        let totals = Totals {
            outputs: memory::reserve("the outputs", outputs.len())?,
            item_outputs: memory::reserve("the items' outputs", item_outputs.len())?,
        };
        Ok(Self { totals, fold: settings.fold, outputs, item_outputs })
    }

    /// Takes this rank's values from the next part of the `stored` result, which starts at `first`.
    pub(super) fn take(&mut self, first: usize, stored: &[f64]) {
        let within = |range: &Range<usize>| {
            let [start, end] = [range.start, range.end].map(|at| at.saturating_sub(first));
            &stored[start.min(stored.len())..end.min(stored.len())]
        };
        let Totals { outputs, item_outputs } = &mut self.totals;
        outputs.extend(within(&self.outputs).iter().map(|it| T::from_wide(self.fold.decode(*it))));
        item_outputs.extend(within(&self.item_outputs).iter().map(|it| T::from_wide(it.to_bits())));
    }

    /// Outputs that no part has given are those of a sum without items.
    pub(super) fn close(mut self) -> Totals<T> {
        self.totals.outputs.resize(self.outputs.len(), T::from_wide(self.fold.decode(0.0)));
        self.totals
    }
}
