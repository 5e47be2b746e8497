//! One round of a model on its device: what it begins with, and what a hand-over gives the host.
//!
//! In a round that a GPU keeps, hand-overs give the host nothing, and the gradient grows on the device.
//! A worker that has not seen all of such a round cannot go on from it. The master then goes back.

use std::time::Duration;

use hetrun_core::{Error, Layout};

use super::accumulator::Accumulator;
use super::executor::Executor;
use super::keeping::{Handed, Keep, Receipt, Returns, Summary};
use super::resident::Resident;
use crate::partial::Partial;

#[derive(Default)]
pub(super) struct Course {
    /// Set if the device keeps this round.
    keep: Option<Keep>,
    /// Whether the device has this round's store.
    pub(super) has_store: bool,
    /// The items of this round that it has added, and the time that their passes took.
    items: usize,
    computing: Duration,
    /// The same for the round before, unless that was kept.
    earlier_items: Option<usize>,
    /// The outputs after the gradient, over the hand-overs so far.
    rest: Vec<f64>,
    /// Whether the device has the whole gradient, and the master its summary.
    is_summarised: bool,
}

impl Course {
    /// Whether the device can take the step that a round with this order begins with.
    pub(super) fn can_step(&self, keep: Option<Keep>) -> bool {
        keep.is_some_and(|keep| keep.follows_on) && self.is_summarised
    }

    /// That of the next round.
    pub(super) fn next(&self, keep: Option<Keep>, has_store: bool, layout: &Layout) -> Self {
        // A device with no room for the store adds its sums as any other does.
        let keep = keep.filter(|keep| has_store || keep.follows_on);
        let rest = layout.shape.outputs.saturating_sub(layout.shape.weight_values);
        Self {
            keep,
            has_store,
            earlier_items: Some(self.items).filter(|items| *items > 0 && self.keep.is_none()),
            rest: vec![0.0; if keep.is_some() { rest } else { 0 }],
            ..Self::default()
        }
    }

    /// Whether computing is of no use, since the weights of this round are gone.
    pub(super) fn is_lost(&self) -> bool {
        self.keep.is_some() && !self.has_store
    }

    /// Whether a pass of so many `items` is likely to be the device's last in a shared round. A wrong
    /// guess costs a download more, or one that is not hidden.
    pub(super) fn expects_end_with(&self, items: usize) -> bool {
        self.keep.is_none() && self.earlier_items.is_some_and(|all| self.items + 2 * items > all)
    }

    pub(super) fn note_pass(&mut self, items: usize, took: Duration) {
        (self.items, self.computing) = (self.items + items, self.computing + took);
    }

    /// The gradient on the device has been cleared.
    pub(super) fn discard(&mut self) {
        (self.items, self.computing) = Default::default();
        self.rest.fill(0.0);
    }

    /// Whether the store is to go to the host with the latest hand-over.
    pub(super) fn owes_store(&self, layout: &Layout) -> bool {
        self.items == layout.shape.items && self.keep.is_some_and(|it| it.returns >= Returns::Store)
    }

    /// Completes `partial`, or else moves its terms here. Only a device with room for the store has a receipt.
    pub(super) fn hand_over(
        &mut self,
        resident: Option<&mut Resident>,
        executor: &mut dyn Executor,
        partial: &mut Partial<'_>,
        layout: &Layout,
    ) -> Result<Option<Receipt>, Error> {
        let has_room = resident.as_ref().is_some_and(|resident| !resident.store.is_empty());
        let gradient = resident.and_then(|resident| resident.gradient.as_mut());
        let (weights, is_whole) = (layout.shape.weight_values, self.items == layout.shape.items);
        if self.keep.is_some() {
            self.take_rest(partial, weights)?;
        }
        let mut sums = Accumulator::new(partial, layout.rounding());
        let handed = match (self.keep.map(|keep| keep.returns), gradient) {
            (None, gradient) => {
                gradient.map(|gradient| gradient.hand_over(executor, &mut sums)).transpose()?;
                sums.complete().map(|()| Handed::Sums)?
            }
            (Some(Returns::All), Some(gradient)) if is_whole => {
                gradient.hand_over(executor, &mut sums)?;
                sums.add_exact(weights, &self.rest)?;
                sums.complete().map(|()| Handed::KeptSums)?
            }
            (Some(_), Some(gradient)) if is_whole => {
                let is_sound = |sum| layout.rounding().is_none_or(|fixed| fixed.holds(sum));
                let rest = self.rest.iter().map(|sum| if is_sound(*sum) { *sum } else { f64::NAN });
                let (rest, norm) = (rest.collect(), gradient.norm(executor, &mut sums)?);
                self.is_summarised = true;
                Handed::Summary(Summary { norm, rest })
            }
            (Some(_), _) => Handed::Nothing,
        };
        let rounds = self.items as f64 / layout.shape.items as f64;
        let round_s = (self.items > 0).then(|| self.computing.as_secs_f64() / rounds);
        Ok((has_room || self.keep.is_some()).then_some(Receipt { handed, round_s }))
    }

    /// Moves the terms of `partial`, which has no base, to [`Self::rest`].
    fn take_rest(&mut self, partial: &mut Partial<'_>, weights: usize) -> Result<(), Error> {
        for outputs in std::mem::take(&mut partial.started) {
            let start = outputs.start.checked_sub(weights).ok_or_else(|| {
                Error::failure("a model with an optimiser adds to its gradient on the host")
            })?;
            let pairs = self.rest[start..].iter_mut().zip(&partial.sums[outputs]);
            pairs.for_each(|(sum, term)| *sum += term);
        }
        Ok(())
    }
}
