//! Decides when a straggler's units are better done by idle devices.

use std::collections::{BTreeMap, BTreeSet};

use super::device::DeviceState;
use crate::{DeviceId, Readiness, Status};

/// A recall may throw work away, so the idle devices must be faster by this factor and this time.
const GAIN: f64 = 1.5;
const MARGIN_S: f64 = 0.1;
/// The time that the units are taken to need where no device has been timed.
const UNTIMED_S: f64 = 0.5;
/// Units that are slow by nature would be recalled for ever, so each recall multiplies the time
/// that their next owner gets by this.
const PATIENCE_GROWTH: f64 = 4.0;
/// A fixed split is the user's choice, and is broken only for a worker that is overdue by this
/// much, or by ten times as much in starting.
const FROZEN_S: f64 = 2.0;
/// Uneven items that will take longer than this are worth passing on.
const SPARE_S: f64 = 0.03;

/// The devices that have uneven items to spare, and lose no work by sharing them.
#[derive(Debug, Default)]
pub(super) struct Donors {
    /// Until when each has, in microseconds, by its latest report.
    until_us: BTreeMap<DeviceId, u64>,
    by_time: BTreeSet<(u64, DeviceId)>,
}

impl Donors {
    /// Takes in the status of a device that has uneven items.
    pub(super) fn observe(&mut self, now_s: f64, device: DeviceId, status: Status, scale: f64) {
        self.remove(device);
        let spare_s = status.left_s + status.overdue_s - scale * SPARE_S;
        if spare_s > 0.0 && !status.is_overrun {
            let until_us = (1e6 * (now_s + spare_s)).ceil() as u64;
            self.until_us.insert(device, until_us);
            self.by_time.insert((until_us, device));
        }
    }

    /// Tells whether `device` was one.
    pub(super) fn remove(&mut self, device: DeviceId) -> bool {
        self.until_us
            .remove(&device)
            .is_some_and(|until_us| self.by_time.remove(&(until_us, device)))
    }

    /// The device that should have most to spare now, if any has.
    pub(super) fn best(&self, now_s: f64) -> Option<DeviceId> {
        let (until_us, device) = *self.by_time.last()?;
        (until_us as f64 > 1e6 * now_s).then_some(device)
    }
}

/// Whether to recall a device in this `state`, given the rates of some idle ones.
pub(super) fn is_worthwhile(
    state: &DeviceState,
    status: Status,
    idle_rates: &[Option<f64>],
    is_split: bool,
    interval_scale: f64,
) -> bool {
    let rates = || idle_rates.iter().filter_map(|rate| rate.or(status.rate));
    let redo_s = match rates().reduce(f64::max) {
        // No unit can be shared between two devices.
        Some(best) => (state.owned as f64 / rates().sum::<f64>()).max(1.0 / best),
        None => UNTIMED_S,
    };
    let patience = PATIENCE_GROWTH.powi(state.recalls.into());
    let frozen_s = if state.readiness == Readiness::Starting { 10.0 * FROZEN_S } else { FROZEN_S };
    // A worker that is late by some time is expected to need as long again.
    let is_slower =
        status.left_s + status.overdue_s > patience * (GAIN * redo_s + interval_scale * MARGIN_S);
    !idle_rates.is_empty() && is_slower && (!is_split || status.overdue_s > frozen_s)
}
