//! The units that an agent owns, by how far each has come.

use std::collections::VecDeque;
use std::ops::Range;

use super::action::Unfinished;
use crate::{Grant, UnitSet, count_units};

/// A unit moves from `queue` to `order`, perhaps to `under_way`, and then to `partial`.
#[derive(Debug, Default)]
pub(super) struct Holding {
    /// Not yet given to the worker.
    pub(super) queue: VecDeque<Grant>,
    /// In the worker's current order.
    pub(super) order: Option<Grant>,
    /// Begun in earlier orders, and not finished at the worker's last reply.
    pub(super) under_way: UnitSet,
    /// Computed, and not yet committed.
    pub(super) partial: UnitSet,
    /// One of the units under way, and the times of the first and the last reply that had it so.
    watched: Option<(u64, Range<f64>)>,
}

impl Holding {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_new_units() && self.under_way.is_empty() && self.partial.is_empty()
    }

    /// Whether there are units that the worker may not have begun.
    pub(super) fn has_new_units(&self) -> bool {
        !self.queue.is_empty() || self.order.is_some()
    }

    /// The units that the worker has been given, and has not reported finished.
    pub(super) fn given(&self) -> UnitSet {
        let mut given = self.under_way.clone();
        given.extend(self.order.iter().map(|grant| grant.units.clone()));
        given
    }

    /// How many units are not computed yet, as of the worker's last reply.
    pub(super) fn unfinished_units(&self) -> u64 {
        let grants = self.queue.iter().chain(&self.order);
        count_units(&self.under_way) + grants.map(Grant::count).sum::<u64>()
    }

    /// The units that a reply with `unfinished` adds to the partial.
    pub(super) fn finished_by(&self, unfinished: &Unfinished) -> UnitSet {
        let mut finished = self.given();
        let others = unfinished.under_way.iter().chain([&unfinished.returned]);
        others.filter(|units| !units.is_empty()).for_each(|units| finished.remove(units.clone()));
        finished
    }

    /// Takes in a reply, and returns how many units it adds to the partial.
    pub(super) fn take_reply(&mut self, now_s: f64, unfinished: &Unfinished) -> u64 {
        let finished = self.finished_by(unfinished);
        let count = count_units(&finished);
        self.partial.extend(finished);
        (self.order, self.under_way) = (None, unfinished.under_way.iter().cloned().collect());
        self.watched = match self.watched.take().filter(|it| self.under_way.contains(&it.0)) {
            Some((unit, seen_s)) => Some((unit, seen_s.start..now_s)),
            None => self.under_way.first().map(|units| (units.start, now_s..now_s)),
        };
        count
    }

    /// The next order, of `most_units` at most. A suspect grant is never split, since the master
    /// recognises it by its range when it fails again.
    pub(super) fn take_order(&mut self, most_units: Option<u64>) -> Option<Grant> {
        let next = self.queue.front_mut()?;
        match most_units.filter(|most| *most < next.count() && !next.is_suspect && !next.is_trial) {
            Some(most) => {
                next.units.start += most;
                Some(Grant { units: next.units.start - most..next.units.start, ..*next })
            }
            None => self.queue.pop_front(),
        }
    }

    /// From when until when one unit is known to have been under way, if any is.
    pub(super) fn under_way_s(&self) -> Option<Range<f64>> {
        self.watched.as_ref().map(|(_, seen_s)| seen_s.clone())
    }

    /// The units among which the worker has been longest at one.
    pub(super) fn slowest(&self) -> Option<Range<u64>> {
        let watched = self.watched.as_ref().and_then(|(unit, _)| self.under_way.get(unit));
        watched.or(self.order.as_ref().map(|grant| &grant.units)).cloned()
    }

    /// Gives up every unit, and returns them.
    pub(super) fn take_all(&mut self) -> UnitSet {
        let mut all = self.given();
        let Self { queue, partial, .. } = std::mem::take(self);
        all.extend(partial.into_iter().chain(queue.into_iter().map(|grant| grant.units)));
        all
    }
}
