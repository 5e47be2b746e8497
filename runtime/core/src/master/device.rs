//! The master's record of a device.

use crate::Readiness;

/// What the master knows about one device, besides its rate.
#[derive(Clone, Debug, Default)]
pub(super) struct DeviceState {
    pub(super) readiness: Readiness,
    /// Whether any work has succeeded on it.
    pub(super) has_committed: bool,
    /// The units that it was granted, and has neither committed nor released.
    pub(super) owned: u64,
    /// The most times that any of its units has been recalled.
    pub(super) recalls: u8,
    /// A cap on its chunks, since it ran out of memory.
    pub(super) most_units: Option<u64>,
    pub(super) memory_kills: u32,
    pub(super) commits_under_cap: u64,
}
