//! Finds out whether a failed chunk or its device is to blame, and narrows a bad chunk down.
//!
//! A chunk that a worker died of becomes a *case*, and goes next to a device on which it has not
//! failed. It is *guilty* once it has failed on two devices that have both done other work, or
//! twice and on every device there is. A guilty case is halved, and the halves are *trials*, which
//! cost no restarts. A guilty single unit ends the job, once it has failed twice on devices that
//! have done other work, or twice on each device that is left.
//!
//! Most first failures are chance, and the next device may be a hundred times slower. So such a case
//! is cut into pieces that suit the devices which try them.

use std::ops::Range;

use super::Seat;
use crate::{DeviceId, Grant, Readiness, UnitSet};

#[derive(Debug)]
struct Case {
    grant: Grant,
    /// A device for each failure.
    failed_on: Vec<DeviceId>,
}

impl Case {
    fn has_failed_on_all(&self, seats: &[Seat], counts: impl Fn(Readiness) -> bool) -> bool {
        let mut seats = seats.iter().enumerate();
        seats.all(|(id, seat)| !counts(seat.readiness) || self.failed_on.contains(&id))
    }

    fn tries(&self, device: DeviceId) -> usize {
        self.failed_on.iter().filter(|other| **other == device).count()
    }

    /// Whether more than one chance failure beside a broken device speaks against the case.
    fn has_failed_twice(&self, seats: &[Seat]) -> bool {
        let mut left = seats.iter().enumerate().filter(|(_, s)| s.readiness != Readiness::Retired);
        self.failed_on.iter().filter(|device| seats[**device].has_committed).count() >= 2
            || left.all(|(id, _)| self.tries(id) >= 2)
    }

    fn is_guilty(&self, seats: &[Seat]) -> bool {
        let mut proven = self.failed_on.iter().filter(|device| seats[**device].has_committed);
        let has_two_witnesses =
            proven.next().is_some_and(|first| proven.any(|other| other != first));
        let is_left = |readiness| readiness != Readiness::Retired;
        // A device on which nothing has ever worked proves nothing, unless that is true of all.
        let is_credible = self.failed_on.iter().any(|device| seats[*device].has_committed)
            || seats.iter().all(|seat| !seat.has_committed);
        let has_failed_everywhere =
            self.failed_on.len() >= 2 && self.has_failed_on_all(seats, is_left);
        has_two_witnesses || (has_failed_everywhere && is_credible)
    }
}

/// The open cases. They never overlap, and each is granted whole.
#[derive(Debug, Default)]
pub(super) struct Inquiry {
    cases: Vec<Case>,
}

impl Inquiry {
    /// Records that `units` killed the worker of `device`. If that proves one unit guilty,
    /// returns the devices on which it has failed.
    pub(super) fn accuse(
        &mut self,
        units: Range<u64>,
        device: DeviceId,
        seats: &[Seat],
    ) -> Option<Vec<DeviceId>> {
        let mut case = match self.cases.iter().position(|case| case.grant.units == units) {
            Some(index) => self.cases.swap_remove(index),
            None => Case {
                grant: Grant { units: units.clone(), is_trial: false, is_suspect: true },
                failed_on: Vec::new(),
            },
        };
        case.failed_on.push(device);
        let (is_guilty, middle) = (case.is_guilty(seats), units.start.midpoint(units.end));
        if middle > units.start && (is_guilty || case.grant.is_trial) {
            let trial = |units| Case {
                grant: Grant { units, is_trial: true, is_suspect: true },
                failed_on: Vec::new(),
            };
            self.cases.extend([units.start..middle, middle..units.end].map(trial));
        } else if is_guilty && case.has_failed_twice(seats) {
            return Some(case.failed_on);
        } else {
            self.cases.push(case);
        }
        None
    }

    /// Closes the cases within `units`, which have been committed or are to be cut up.
    pub(super) fn acquit(&mut self, units: &Range<u64>) {
        self.cases.retain(|case| !units.contains(&case.grant.units.start));
    }

    /// The units that must not go into an ordinary grant.
    pub(super) fn held(&self) -> UnitSet {
        self.cases.iter().map(|case| case.grant.units.clone()).collect()
    }

    /// Cuts the case of `grant` after `most` units, if it is far longer and has failed only once,
    /// on another device. Returns what `device` is to try.
    pub(super) fn cut(&mut self, mut grant: Grant, device: DeviceId, most: u64) -> Grant {
        // A piece inherits the failure, which must not count against a single unit.
        let (most, count) = (most.max(2), grant.units.end - grant.units.start);
        if let Some(case) = self.cases.iter_mut().find(|case| case.grant.units == grant.units)
            && matches!(case.failed_on[..], [other] if other != device)
            && !case.grant.is_trial
            && count / 2 >= most
        {
            grant.units.end = grant.units.start + most;
            case.grant.units.start = grant.units.end;
            let failed_on = case.failed_on.clone();
            self.cases.push(Case { grant: grant.clone(), failed_on });
        }
        grant
    }

    /// A case for `device` to try, among those that are `pending`.
    pub(super) fn next_for(
        &self,
        device: DeviceId,
        pending: &UnitSet,
        seats: &[Seat],
    ) -> Option<Grant> {
        let open = self.cases.iter().filter(|case| pending.contains(&case.grant.units.start));
        // A device that is away is waited for, but not before one more try has been made here.
        let suits = |case: &&Case| match case.tries(device) {
            0 => true,
            1 => case.has_failed_on_all(seats, Readiness::takes_grants),
            _ => case.has_failed_on_all(seats, |readiness| readiness != Readiness::Retired),
        };
        // Only a first try is free, or a broken device could fail on one unit for ever.
        let grant = |case: &Case| Grant {
            is_trial: case.grant.is_trial && case.tries(device) == 0,
            ..case.grant.clone()
        };
        open.filter(suits).map(grant).min_by_key(|grant| grant.units.start)
    }
}
