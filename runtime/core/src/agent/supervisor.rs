//! Follows a worker's health, and decides when to give up on it and on its device.

use serde::{Deserialize, Serialize};

use crate::Readiness;

/// Without `--stall-timeout`, a worker may show no progress for this long at least. Uneven items
/// have no limit, and get a warning after this time.
const STALL_DEFAULT_S: f64 = 60.0;
/// And for this many times the longest pause that it has come back from.
const STALL_PAUSES: f64 = 10.0;
/// A start has at least this long, since it may include compiling a kernel.
const START_S: f64 = 300.0;
/// A worker that a signal has stopped is not just slow, so by default it has only this long.
const SUSPENDED_S: f64 = 2.0;
/// An order ends early after so many times its expected time, and so many seconds more.
const EVEN_LEASE: (f64, f64) = (4.0, 0.1);
const UNEVEN_LEASE: (f64, f64) = (2.0, 0.01);
/// The lease of uneven items that have not been timed yet.
const FIRST_LEASE_S: f64 = 0.1;

/// How workers are watched and replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Supervision {
    /// How often a device's worker may be replaced.
    pub max_restarts: u32,
    /// How often a busy worker is looked at.
    pub monitor_interval_s: f64,
    /// How long it may show no progress, if the user said.
    pub stall_timeout_s: Option<f64>,
    /// A partial older than this is handed over after its current chunk, whatever that costs.
    pub partial_age_max_s: f64,
    /// Whether the worker runs a user's items on a CPU, of which any one may take any time.
    pub has_uneven_items: bool,
    /// Whether the device takes grants only once its worker is up.
    pub joins_when_ready: bool,
}

impl Supervision {
    /// The device's readiness while a worker starts.
    pub(super) fn starting_readiness(&self) -> Readiness {
        if self.joins_when_ready { Readiness::Joining } else { Readiness::Starting }
    }
}

impl Default for Supervision {
    fn default() -> Self {
        Self {
            max_restarts: 3,
            monitor_interval_s: 0.1,
            stall_timeout_s: None,
            partial_age_max_s: 10.0,
            has_uneven_items: false,
            joins_when_ready: false,
        }
    }
}

/// The health of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum WorkerState {
    /// Nothing has been heard of it.
    #[default]
    Unknown,
    /// It is starting.
    Init,
    /// It is up, and answers.
    Healthy,
    /// It has stalled, or has not answered a recall.
    Unhealthy,
    /// It was ended before the job was.
    Stopped,
    /// It was there when the job finished.
    Succeeded,
    /// It died, or was killed for stalling. Unless a new one starts, its device is retired.
    Failed,
}

#[derive(Debug)]
pub(super) struct Supervisor {
    pub(super) rules: Supervision,
    /// Counts the device's workers from 0.
    pub(super) incarnation: u32,
    /// How many of them were replaced without having failed.
    pub(super) renewals: u32,
    restarts_counted: u32,
    longest_pause_s: f64,
    has_warned: bool,
}

impl Supervisor {
    pub(super) fn new(rules: Supervision) -> Self {
        Self {
            rules,
            incarnation: 0,
            renewals: 0,
            restarts_counted: 0,
            longest_pause_s: 0.0,
            has_warned: false,
        }
    }

    /// The worker showed progress after this long without.
    pub(super) fn record_pause(&mut self, pause_s: f64) {
        self.longest_pause_s = self.longest_pause_s.max(pause_s);
    }

    /// How long a worker may be silent.
    pub(super) fn patience_s(&self, is_starting: bool, is_suspended: bool) -> f64 {
        let chosen = self.rules.stall_timeout_s;
        let usual = chosen.unwrap_or(STALL_DEFAULT_S.max(STALL_PAUSES * self.longest_pause_s));
        match (is_suspended, is_starting) {
            (true, _) => chosen.unwrap_or(SUSPENDED_S),
            (false, true) => usual.max(START_S),
            (false, false) if self.rules.has_uneven_items => chosen.unwrap_or(f64::INFINITY),
            (false, false) => usual,
        }
    }

    /// Whether the user should now hear of a worker that has no limit, and has been silent so long.
    pub(super) fn should_warn(&mut self, silent_s: f64) -> bool {
        let has_no_limit = self.rules.has_uneven_items && self.rules.stall_timeout_s.is_none();
        has_no_limit && silent_s > STALL_DEFAULT_S && !std::mem::replace(&mut self.has_warned, true)
    }

    /// After how long an order that should take `expected_s` is told to end early, if ever.
    pub(super) fn lease_s(&self, expected_s: Option<f64>, interval_scale: f64) -> Option<f64> {
        let is_uneven = self.rules.has_uneven_items;
        let (factor, margin_s) = if is_uneven { UNEVEN_LEASE } else { EVEN_LEASE };
        let timed = expected_s.map(|expected_s| factor * expected_s + interval_scale * margin_s);
        timed.or(is_uneven.then_some(interval_scale * FIRST_LEASE_S))
    }

    pub(super) fn renew(&mut self) {
        self.incarnation += 1;
        self.renewals += 1;
    }

    /// Whether a failed worker is to be replaced.
    pub(super) fn grant_restart(&mut self, is_free: bool) -> bool {
        let is_free = is_free && self.rules.max_restarts > 0;
        let is_granted = is_free || self.restarts_counted < self.rules.max_restarts;
        self.restarts_counted += u32::from(is_granted && !is_free);
        self.incarnation += 1;
        is_granted
    }
}
