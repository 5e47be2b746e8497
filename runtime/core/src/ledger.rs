//! The master's record of which units are pending, owned or committed.

use std::ops::Range;

use rangemap::RangeMap;

use crate::{DeviceId, UnitSet};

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
    /// A ledger in which `0..units` is pending.
    pub fn new(units: u64) -> Self {
        Self {
            pending: (units > 0).then_some(0..units).into_iter().collect(),
            owned: RangeMap::new(),
            pending_units: units,
            owned_units: 0,
        }
    }

    /// Units that no device owns yet.
    pub fn pending_units(&self) -> u64 {
        self.pending_units
    }

    /// Whether every unit is committed.
    pub fn is_complete(&self) -> bool {
        self.pending_units == 0 && self.owned_units == 0
    }

    /// Makes `device` the owner of the first pending units, `most` of them at most.
    pub fn grant(&mut self, device: DeviceId, most: u64) -> Option<Range<u64>> {
        let first = self.pending.first().filter(|_| most > 0)?;
        let count = most.min(first.end - first.start);
        let units = first.start..first.start + count;
        self.pending.remove(units.clone());
        self.owned.insert(units.clone(), device);
        self.pending_units -= count;
        self.owned_units += count;
        Some(units)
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
            "device {device} committed units {units:?}, which it does not own"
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
    enum State {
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
            let mut ledger = Ledger::new(units);
            let mut model = vec![State::Pending; units as usize];
            let mut granted: Vec<(DeviceId, Range<u64>)> = Vec::new();
            for (device, size, is_grant) in steps {
                if is_grant {
                    let expected = size.min(ledger.pending_units());
                    let range = ledger.grant(device, size);
                    prop_assert_eq!(range.clone().map_or(0, Iterator::count) as u64, expected);
                    for unit in range.clone().into_iter().flatten() {
                        prop_assert_eq!(model[unit as usize], State::Pending);
                        model[unit as usize] = State::Owned(device);
                    }
                    granted.extend(range.map(|range| (device, range)));
                } else if !granted.is_empty() {
                    let (owner, range) = granted.swap_remove(size as usize % granted.len());
                    ledger.commit(owner, range.clone());
                    range.for_each(|unit| model[unit as usize] = State::Committed);
                }
                let count = |state| model.iter().filter(|s| **s == state).count() as u64;
                prop_assert_eq!(ledger.pending_units(), count(State::Pending));
                prop_assert_eq!(ledger.is_complete(), count(State::Committed) == units);
                prop_assert!(ledger.owned.len() <= granted.len());
            }
        }
    }

    #[test]
    #[should_panic(expected = "does not own")]
    fn a_second_commit_is_refused() {
        let mut ledger = Ledger::new(10);
        let units = ledger.grant(0, 4).unwrap();
        ledger.commit(0, units.clone());
        ledger.commit(0, units);
    }

    #[test]
    #[should_panic(expected = "does not own")]
    fn a_commit_that_reaches_into_another_owners_units_is_refused() {
        let mut ledger = Ledger::new(10);
        ledger.grant(0, 4);
        ledger.grant(1, 4);
        ledger.commit(0, 0..5);
    }
}
