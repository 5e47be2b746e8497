//! The master's record of which units are pending, owned or committed.

use std::ops::Range;

use rangemap::RangeMap;

use crate::{DeviceId, UnitSet, count_units};

/// Every unit is in exactly one state: pending, owned by one device, or committed.
///
/// Committed units are those in neither collection, so the ledger's size follows the ranges in
/// flight and not the length of the job.
#[derive(Debug)]
pub struct Ledger {
    pending: UnitSet,
    owned: RangeMap<u64, DeviceId>,
    pending_units: u64,
    owned_units: u64,
}

impl Ledger {
    /// A ledger in which all of `0..units` is pending, but for what is `committed`.
    pub fn new(units: u64, committed: &UnitSet) -> Self {
        let pending: UnitSet = committed.gaps(&(0..units)).collect();
        Self {
            pending_units: count_units(&pending),
            pending,
            owned: RangeMap::new(),
            owned_units: 0,
        }
    }

    /// The units that no device owns.
    pub fn pending(&self) -> &UnitSet {
        &self.pending
    }

    /// How many of those are not `held`.
    pub fn pending_outside(&self, held: &UnitSet) -> u64 {
        self.pending_units - self.pending.intersection(held).map(|r| r.end - r.start).sum::<u64>()
    }

    /// The first pending range that is not `held`, cut to `most` units.
    pub fn first_pending(&self, most: u64, held: &UnitSet) -> Option<Range<u64>> {
        let first = self.pending.iter().find_map(|range| held.gaps(range).next())?;
        (most > 0).then(|| first.start..first.start + most.min(first.end - first.start))
    }

    /// How many units no device owns.
    pub fn pending_units(&self) -> u64 {
        self.pending_units
    }

    /// Whether every unit is committed.
    pub fn is_complete(&self) -> bool {
        self.pending_units == 0 && self.owned_units == 0
    }

    /// Makes `device` the owner of `units`, which must be pending.
    pub fn grant(&mut self, device: DeviceId, units: Range<u64>) {
        let is_pending = self.pending.get(&units.start).is_some_and(|range| units.end <= range.end);
        assert!(is_pending, "units {units:?} were granted, but are not pending");
        self.pending_units -= units.end - units.start;
        self.owned_units += units.end - units.start;
        self.pending.remove(units.clone());
        self.owned.insert(units, device);
    }

    /// Makes `units`, which `device` must own, pending again.
    pub fn release(&mut self, device: DeviceId, units: Range<u64>) {
        self.commit(device, units.clone());
        self.pending_units += units.end - units.start;
        self.pending.insert(units);
    }

    /// Records that `units` are in the local output of `device`.
    ///
    /// # Panics
    ///
    /// If `device` does not own all of them: the sum would count a unit twice.
    pub fn commit(&mut self, device: DeviceId, units: Range<u64>) {
        // Neighbouring ranges of one owner are merged, so one entry must cover the commit.
        let entry = self.owned.get_key_value(&units.start);
        assert!(
            entry.is_some_and(|(range, owner)| *owner == device && units.end <= range.end),
            "device {device} gave up units {units:?}, which it does not own"
        );
        self.owned_units -= units.end - units.start;
        self.owned.remove(units);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum UnitState {
        Pending,
        Owned(DeviceId),
        Committed,
    }

    proptest! {
        /// The model keeps one state per unit, which is obviously right and too slow to ship.
        #[test]
        fn agrees_with_a_state_per_unit(
            units in 0..200_u64,
            steps in prop::collection::vec((0..4_usize, 0..30_u64, any::<bool>()), 0..120),
        ) {
            let mut ledger = Ledger::new(units, &UnitSet::new());
            let mut model = vec![UnitState::Pending; units as usize];
            let mut granted: Vec<(DeviceId, Range<u64>)> = Vec::new();
            for (device, size, is_grant) in steps {
                if is_grant {
                    let expected = size.min(ledger.pending_units());
                    let range = ledger.first_pending(size, &UnitSet::new());
                    prop_assert_eq!(range.is_some(), expected > 0);
                    range.iter().for_each(|range| ledger.grant(device, range.clone()));
                    for unit in range.clone().into_iter().flatten() {
                        prop_assert_eq!(model[unit as usize], UnitState::Pending);
                        model[unit as usize] = UnitState::Owned(device);
                    }
                    granted.extend(range.map(|range| (device, range)));
                } else if !granted.is_empty() {
                    let (owner, range) = granted.swap_remove(size as usize % granted.len());
                    let state = if device == 0 { UnitState::Pending } else { UnitState::Committed };
                    match state {
                        UnitState::Pending => ledger.release(owner, range.clone()),
                        _ => ledger.commit(owner, range.clone()),
                    }
                    range.for_each(|unit| model[unit as usize] = state);
                }
                let count = |state| model.iter().filter(|s| **s == state).count() as u64;
                prop_assert_eq!(ledger.pending_units(), count(UnitState::Pending));
                prop_assert_eq!(ledger.is_complete(), count(UnitState::Committed) == units);
                prop_assert!(ledger.owned.len() <= granted.len());
            }
        }
    }

    #[test]
    #[should_panic(expected = "does not own")]
    fn a_second_commit_is_refused() {
        let mut ledger = Ledger::new(10, &UnitSet::new());
        ledger.grant(0, 0..4);
        ledger.commit(0, 0..4);
        ledger.commit(0, 0..4);
    }

    #[test]
    #[should_panic(expected = "does not own")]
    fn a_commit_that_reaches_into_another_owners_units_is_refused() {
        let mut ledger = Ledger::new(10, &UnitSet::new());
        ledger.grant(0, 0..4);
        ledger.grant(1, 4..8);
        ledger.commit(0, 0..5);
    }
}
