//! Finds out whether a failed chunk or its device is to blame, and bisects a bad chunk.
//!
//! A chunk on which a worker died is a *suspect*, and goes next to a device on which it has not
//! failed. It is *confirmed* once it has failed on two devices that have both done other work, or
//! twice and on every device there is. A confirmed chunk is halved, and the halves are *trials*,
//! whose failures cost no restarts. A confirmed single unit ends the job, once it has failed twice
//! on devices that have done other work, or twice on each device that is left.
//!
//! Most first failures are chance, and the next device may be a hundred times slower. So a suspect
//! that has failed once is cut into pieces that suit the devices which try them.
//!
//! A worker whose threads were in several chunks casts only *doubt* on them, since trying each alone
//! is slow. Units in doubt that meet another such failure become suspects.

use std::ops::Range;

use super::device::DeviceState;
use crate::{DeviceId, Fault, Grant, Readiness, UnitSet};

#[derive(Debug)]
struct Suspect {
    grant: Grant,
    /// A device for each failure.
    failed_on: Vec<DeviceId>,
    /// Whether a try has ended early. So much work may be left that no device can be spared.
    is_costly: bool,
}

impl Suspect {
    fn has_failed_on_all(
        &self,
        states: &[DeviceState],
        counts: impl Fn(Readiness) -> bool,
    ) -> bool {
        let mut states = states.iter().enumerate();
        states.all(|(id, state)| !counts(state.readiness) || self.failed_on.contains(&id))
    }

    fn tries(&self, device: DeviceId) -> usize {
        self.failed_on.iter().filter(|other| **other == device).count()
    }

    /// Whether more than one chance failure beside a broken device speaks against the suspect.
    fn has_failed_twice(&self, states: &[DeviceState]) -> bool {
        let mut left = states.iter().enumerate().filter(|(_, s)| s.readiness != Readiness::Retired);
        self.failed_on.iter().filter(|device| states[**device].has_committed).count() >= 2
            || left.all(|(id, _)| self.tries(id) >= 2)
    }

    fn is_confirmed(&self, states: &[DeviceState]) -> bool {
        let mut proven = self.failed_on.iter().filter(|device| states[**device].has_committed);
        let has_failed_on_two =
            proven.next().is_some_and(|first| proven.any(|other| other != first));
        let is_left = |readiness| readiness != Readiness::Retired;
        // A device on which nothing has ever worked proves nothing, unless that is true of all.
        let is_credible = self.failed_on.iter().any(|device| states[*device].has_committed)
            || states.iter().all(|state| !state.has_committed);
        let has_failed_everywhere =
            self.failed_on.len() >= 2 && self.has_failed_on_all(states, is_left);
        has_failed_on_two || (has_failed_everywhere && is_credible)
    }
}

/// The open suspects. They never overlap, and each is granted whole.
#[derive(Debug, Default)]
pub(super) struct Bisection {
    suspects: Vec<Suspect>,
    doubted: UnitSet,
}

impl Bisection {
    /// The ranges to blame when a worker fails that had these `units`.
    pub(super) fn narrow_blame(&mut self, units: UnitSet, fault: Fault) -> Vec<Range<u64>> {
        if units.len() == 1 {
            return units.into_iter().collect();
        } else if fault != Fault::Own {
            return Vec::new();
        }
        let blamed = units.intersection(&self.doubted).collect();
        self.doubted.extend(units);
        blamed
    }

    /// If a suspect has ended early and `returned` holds its end, only that is still suspected.
    pub(super) fn keep_unbegun(&mut self, returned: &Range<u64>) {
        for Suspect { grant: Grant { units, .. }, failed_on, is_costly } in &mut self.suspects {
            if units.start < returned.start && returned.start < units.end {
                (units.start, *is_costly) = (returned.start, true);
                // An inherited failure must not count against a single unit.
                failed_on.retain(|_| units.end - units.start > 1);
            }
        }
    }

    /// Records that `units` killed the worker of `device`. If that confirms a single unit,
    /// returns the devices on which it has failed.
    pub(super) fn record_failure(
        &mut self,
        units: Range<u64>,
        device: DeviceId,
        states: &[DeviceState],
    ) -> Option<Vec<DeviceId>> {
        let mut suspect =
            match self.suspects.iter().position(|suspect| suspect.grant.units == units) {
                Some(index) => self.suspects.swap_remove(index),
                None => Suspect {
                    grant: Grant { units: units.clone(), is_trial: false, is_suspect: true },
                    failed_on: Vec::new(),
                    is_costly: false,
                },
            };
        suspect.failed_on.push(device);
        let (is_confirmed, middle) =
            (suspect.is_confirmed(states), units.start.midpoint(units.end));
        if middle > units.start && (is_confirmed || suspect.grant.is_trial) {
            let trial = |units| Suspect {
                grant: Grant { units, is_trial: true, is_suspect: true },
                failed_on: Vec::new(),
                is_costly: false,
            };
            self.suspects.extend([units.start..middle, middle..units.end].map(trial));
        } else if is_confirmed && suspect.has_failed_twice(states) {
            return Some(suspect.failed_on);
        } else {
            self.suspects.push(suspect);
        }
        None
    }

    /// Closes the suspects within `units`, which have been committed or are to be cut up.
    pub(super) fn clear(&mut self, units: &Range<u64>) {
        self.suspects.retain(|suspect| !units.contains(&suspect.grant.units.start));
    }

    /// The units that must not go into an ordinary grant.
    pub(super) fn held(&self) -> UnitSet {
        self.suspects.iter().map(|suspect| suspect.grant.units.clone()).collect()
    }

    /// Cuts the suspect of `grant` after `most` units, if it is far longer and has failed only once,
    /// on another device. Returns what `device` is to try.
    pub(super) fn cut(&mut self, mut grant: Grant, device: DeviceId, most: u64) -> Grant {
        // A piece inherits the failure, which must not count against a single unit.
        let (most, count) = (most.max(2), grant.units.end - grant.units.start);
        if let Some(suspect) =
            self.suspects.iter_mut().find(|suspect| suspect.grant.units == grant.units)
            && matches!(suspect.failed_on[..], [other] if other != device || suspect.is_costly)
            && !suspect.grant.is_trial
            && count / 2 >= most
        {
            grant.units.end = grant.units.start + most;
            suspect.grant.units.start = grant.units.end;
            let (failed_on, is_costly) = (suspect.failed_on.clone(), suspect.is_costly);
            self.suspects.push(Suspect { grant: grant.clone(), failed_on, is_costly });
        }
        grant
    }

    /// A suspect for `device` to try, among those that are `pending`.
    pub(super) fn next_for(
        &self,
        device: DeviceId,
        pending: &UnitSet,
        states: &[DeviceState],
    ) -> Option<Grant> {
        let open =
            self.suspects.iter().filter(|suspect| pending.contains(&suspect.grant.units.start));
        // A device that is away is waited for, but not before one more try has been made here.
        let suits = |suspect: &&Suspect| match suspect.tries(device) {
            0 => true,
            1 if suspect.is_costly && suspect.failed_on.len() == 1 => true,
            1 => suspect.has_failed_on_all(states, Readiness::takes_grants),
            _ => suspect.has_failed_on_all(states, |readiness| readiness != Readiness::Retired),
        };
        // Only a first try is free, or a broken device could fail on one unit for ever.
        let grant = |suspect: &Suspect| Grant {
            is_trial: suspect.grant.is_trial && suspect.tries(device) == 0,
            ..suspect.grant.clone()
        };
        open.filter(suits).map(grant).min_by_key(|grant| grant.units.start)
    }
}
