//! Decides when a straggler's units are better done by idle devices.

use super::device::DeviceState;
use crate::{Readiness, Status};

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

/// Whether a device with uneven items should share them with idle ones. It loses no work by that.
pub(super) fn has_work_to_spare(status: Status, interval_scale: f64) -> bool {
    !status.is_overrun && status.left_s + status.overdue_s > interval_scale * SPARE_S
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
