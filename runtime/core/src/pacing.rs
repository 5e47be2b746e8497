//! Keeps the master's load level as a job grows.
//!
//! A device exchanges some 20 messages a second with the master, so a few thousand would take all
//! of its time. In a large job, each time that sets the rate of messages is therefore multiplied
//! by one factor: the length of a chunk, the interval between reports, and how early an agent asks
//! for more.

/// Up to this many devices, the factor is 1.
const DEVICES_AT_FULL_PACE: f64 = 500.0;
/// A chunk then takes 10 s, which is as much work as a failure may cost a device.
const SCALE_MAX: f64 = 40.0;

/// The factor for a job on so many `devices`.
pub(crate) fn interval_scale(devices: usize) -> f64 {
    (devices as f64 / DEVICES_AT_FULL_PACE).clamp(1.0, SCALE_MAX)
}
