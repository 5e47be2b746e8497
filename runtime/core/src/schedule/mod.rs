//! Decides how many units each device gets next.

mod forecast;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::forecast::{DeviceForecast, Forecast};
use crate::pacing::interval_scale;
use crate::{DeviceId, Status, Work};

/// The length of a chunk in mid-job. It bounds the work that a wrong rate can misplace.
const STEADY_CHUNK_S: f64 = 0.25;
/// The same while a device is about to join, which may be so fast that it would soon wait for such a chunk.
const BEFORE_JOIN_CHUNK_S: f64 = 0.05;
/// A large output makes chunks longer, up to this, which is as much as a failure may cost.
const LONGEST_CHUNK_S: f64 = 10.0;
/// A grant is at most this many times the device's earlier work: early rates are rough.
const GROWTH: u64 = 16;
/// A device may become this many times slower as it begins a chunk, and still end it in time.
const SLOWDOWN_MAX: f64 = 4.0;
/// Chunks stop shrinking at this part of the round's length, and within the bounds below.
const TAIL_PART: f64 = 0.01;
const TAIL_MIN_S: f64 = 0.005;
const TAIL_MAX_S: f64 = 0.1;
/// With a large output they stop sooner, at one in so many parts of [`Work::least_s`].
const TAIL_PARTS_OF_LEAST: f64 = 8.0;
/// No chunk is shorter than this, however little seems to be left.
const CHUNK_MIN_S: f64 = 0.001;
/// `learned` times the devices on one part in this many of the job.
const TIMING_PARTS: u64 = 32;

/// A rate from another job may be wrong, so a device's first chunk is at most one in this many
/// parts of what it should do.
const WARM_PARTS: f64 = 8.0;

/// How the work is divided between devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Schedule {
    /// Chunks follow each device's measured rate, and shrink toward the end.
    Dynamic,
    /// Each device gets a fixed part, in proportion to its weight.
    Static {
        /// One for each device: none negative, and not all zero.
        weights: Vec<f64>,
    },
    /// Times equal work on each device and splits the rest by rate. Each later round is split by
    /// the rates of the round before, and evened out at its end.
    Learned,
}

/// What an earlier job measured of a device, for a warm start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PriorRate {
    /// Units a second.
    pub rate: f64,
    /// The units in one of its chunks.
    pub chunk_units: u64,
}

#[derive(Debug)]
enum SchedulePhase {
    /// Each grant is sized when it is asked for.
    Dynamic,
    /// As `Dynamic`, until this many more devices have finished their first chunk.
    Timing { devices_left: usize },
    /// Each device has this many units still to be granted. They add up to the pending units.
    Split { quotas: Vec<u64> },
}

/// One device's account in the current round.
#[derive(Clone, Copy, Debug, Default)]
struct Account {
    /// What it was granted in the round before.
    granted_before: u64,
    granted: u64,
    status: Status,
}

/// The state of a [`Schedule`] through the rounds of a job.
#[derive(Debug)]
pub struct Scheduler {
    schedule: Schedule,
    units: u64,
    grain_units: u64,
    least_units: u64,
    step_units: u64,
    pass_units: u64,
    /// The devices whose passes have another length.
    own_pass_units: BTreeMap<DeviceId, u64>,
    least_s: f64,
    started_s: f64,
    phase: SchedulePhase,
    accounts: Vec<Account>,
    forecast: Forecast,
    /// For each device, whether it runs a user's items on a CPU.
    has_uneven_items: Vec<bool>,
    /// Whether a device is about to join.
    pub(crate) expects_device: bool,
    is_warm: bool,
    /// Whether anything was granted in the round before.
    follows_work: bool,
    /// After a warm start, the chunk of each device whose rate is still the assumed one.
    warm_units: BTreeMap<DeviceId, u64>,
}

impl Scheduler {
    /// For rounds of `work` on so many `devices`.
    pub fn new(schedule: Schedule, devices: usize, work: Work) -> Self {
        let Work { units, grain_units, least_units, step_units, pass_units, least_s } = work;
        Self {
            schedule,
            units,
            grain_units,
            least_units,
            step_units,
            pass_units,
            own_pass_units: BTreeMap::new(),
            least_s,
            started_s: 0.0,
            phase: SchedulePhase::Dynamic,
            accounts: vec![Account::default(); devices],
            forecast: Forecast::new(&vec![None; devices], 0.0),
            has_uneven_items: vec![false; devices],
            expects_device: false,
            is_warm: false,
            follows_work: false,
            warm_units: BTreeMap::new(),
        }
    }

    /// Makes room for one more device in a dynamic schedule. It counts from its [`Self::rejoin`] on.
    pub fn add_device(&mut self) {
        assert!(self.schedule == Schedule::Dynamic, "a split has no part for another device");
        self.accounts.push(Account::default());
        self.has_uneven_items.push(false);
        self.forecast.add_device();
    }

    /// Starts a round of so many `units`. Each device's rate is its mean over the last round in
    /// which it worked.
    pub fn start_round(&mut self, now_s: f64, units: u64) {
        self.units = units;
        let mean_rate = |(account, entry): (&Account, &DeviceForecast)| {
            let Status { computed, busy_s, .. } = account.status;
            (computed > 0.0 && busy_s > 0.0).then_some(computed / busy_s).or(entry.rate)
        };
        let rates: Vec<_> =
            self.accounts.iter().zip(self.forecast.devices()).map(mean_rate).collect();
        self.phase = match &self.schedule {
            Schedule::Dynamic => SchedulePhase::Dynamic,
            Schedule::Static { weights } => {
                SchedulePhase::Split { quotas: apportion(self.units, weights) }
            }
            Schedule::Learned if rates.iter().all(Option::is_none) => {
                SchedulePhase::Timing { devices_left: rates.len() }
            }
            Schedule::Learned => {
                let weights: Vec<f64> = rates.iter().map(|rate| rate.unwrap_or(0.0)).collect();
                SchedulePhase::Split { quotas: apportion(self.units, &weights) }
            }
        };
        self.started_s = now_s;
        self.follows_work = self.accounts.iter().any(|account| account.granted > 0);
        for account in &mut self.accounts {
            *account = Account { granted_before: account.granted, ..Account::default() };
        }
        self.forecast = Forecast::new(&rates, now_s);
    }

    /// Takes `rate` for that of `device` until it is measured. Call it between rounds.
    pub fn assume_rate(&mut self, device: DeviceId, rate: f64) {
        self.forecast
            .set(device, DeviceForecast { rate: Some(rate), ..self.forecast.devices()[device] });
    }

    /// Says that `device` takes so many `units` in a pass, in place of [`Work::pass_units`].
    pub fn set_pass_units(&mut self, device: DeviceId, units: u64) {
        self.own_pass_units.insert(device, units);
    }

    fn pass_units(&self, device: DeviceId) -> u64 {
        self.own_pass_units.get(&device).copied().unwrap_or(self.pass_units)
    }

    /// Says that `device` runs a user's items on a CPU.
    pub fn expect_uneven_items(&mut self, device: DeviceId) {
        self.has_uneven_items[device] = true;
    }

    /// Whether that has been said of `device`.
    pub fn has_uneven_items(&self, device: DeviceId) -> bool {
        self.has_uneven_items[device]
    }

    /// Takes each device's rate and chunk from an earlier job, until it is measured in this one.
    pub fn warm_start(&mut self, known: &[Option<PriorRate>]) {
        // A split would leave out a device that has no rate.
        if self.schedule == Schedule::Learned && known.contains(&None) {
            return;
        }
        let total: f64 = known.iter().flatten().map(|prior| prior.rate).sum();
        self.is_warm = true;
        for (device, &PriorRate { rate, chunk_units }) in
            known.iter().enumerate().flat_map(|(d, k)| Some((d, k.as_ref()?)))
        {
            let most = self.units as f64 * rate / total / WARM_PARTS;
            self.warm_units
                .insert(device, chunk_units.max(self.grain_units).min(most as u64).max(1));
            self.assume_rate(device, rate);
        }
    }

    /// The schedule that it follows.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The latest status of `device` in this round.
    pub fn status(&self, device: DeviceId) -> Status {
        self.accounts[device].status
    }

    /// Takes in a device's status.
    pub fn observe(&mut self, now_s: f64, device: DeviceId, status: Status, pending: u64) {
        let earlier = std::mem::replace(&mut self.accounts[device].status, status);
        if let Some(rate) = status.rate {
            self.warm_units.remove(&device);
            let backlog = self.accounts[device].granted as f64 - status.computed;
            let entry = self.forecast.devices()[device];
            let free_at_s = now_s + backlog.max(0.0) / rate;
            self.forecast.set(device, DeviceForecast { rate: Some(rate), free_at_s, ..entry });
        }
        if status.is_overrun && matches!(self.phase, SchedulePhase::Dynamic) {
            self.deactivate(device);
        }
        let timed_units = self.first_units() as f64;
        if let SchedulePhase::Timing { devices_left } = &mut self.phase
            && earlier.computed < timed_units
            && status.computed >= timed_units
        {
            *devices_left -= 1;
            if *devices_left == 0 && pending > 0 {
                self.phase = SchedulePhase::Split { quotas: self.split_by_rate(now_s, pending) };
            }
        }
    }

    /// How many units `device` should get now. Zero ends its part in the round.
    pub fn next_units(&self, now_s: f64, device: DeviceId, pending: u64) -> u64 {
        if pending == 0 {
            return 0;
        }
        let entry = self.forecast.devices()[device];
        let most = entry.rate.map_or(self.first_units(), |rate| self.steady_units(device, rate));
        let units = match (&self.phase, entry.rate) {
            (SchedulePhase::Split { .. }, _) if !self.is_split_provisional() => most,
            (_, Some(rate)) if self.accounts.len() > 1 => {
                self.fair_units(now_s, device, rate, pending).min(most)
            }
            _ => most,
        };
        let whole_steps = (units / self.step_units).max(units.min(1)) * self.step_units;
        match &self.phase {
            SchedulePhase::Split { quotas } => whole_steps.min(quotas[device]),
            _ => whole_steps.min(pending),
        }
    }

    /// Records what [`Self::next_units`] led to.
    pub fn record_grant(&mut self, now_s: f64, device: DeviceId, units: u64) {
        self.accounts[device].granted += units;
        if let SchedulePhase::Split { quotas } = &mut self.phase {
            quotas[device] -= units;
            if quotas[device] == 0 && self.is_split_provisional() {
                self.abandon_split();
            }
        }
        let entry = self.forecast.devices()[device];
        let work_s = entry.rate.map_or(0.0, |rate| units as f64 / rate);
        let free_at_s = entry.free_at_s.max(now_s) + work_s;
        self.forecast.set(device, DeviceForecast { free_at_s, active: units > 0, ..entry });
    }

    /// Records that `device` has given so many `units` back, and whether it `has_lost_work` with
    /// them. Under a split they stay its own.
    pub fn record_release(&mut self, device: DeviceId, units: u64, has_lost_work: bool) {
        self.accounts[device].granted -= units;
        match &mut self.phase {
            SchedulePhase::Split { quotas } => quotas[device] += units,
            SchedulePhase::Timing { .. } if has_lost_work => self.abandon_split(),
            _ => {}
        }
    }

    /// Plans without `device`, whose part the others must take over.
    pub fn withdraw(&mut self, device: DeviceId) {
        self.abandon_split();
        self.warm_units.remove(&device);
        self.deactivate(device);
    }

    fn deactivate(&mut self, device: DeviceId) {
        self.forecast
            .set(device, DeviceForecast { active: false, ..self.forecast.devices()[device] });
    }

    /// Plans with `device` again, if it had been given nothing.
    pub fn rejoin(&mut self, now_s: f64, device: DeviceId) {
        let entry = self.forecast.devices()[device];
        self.forecast.set(
            device,
            DeviceForecast { active: true, free_at_s: entry.free_at_s.max(now_s), ..entry },
        );
    }

    /// Schedules the rest of the round dynamically.
    pub fn abandon_split(&mut self) {
        self.phase = SchedulePhase::Dynamic;
    }

    /// Whether each device has a fixed part.
    pub fn is_split(&self) -> bool {
        matches!(self.phase, SchedulePhase::Split { .. })
    }

    /// The rate of `device`, once it has been timed.
    pub fn rate(&self, device: DeviceId) -> Option<f64> {
        self.forecast.devices()[device].rate
    }

    /// Rates drift from round to round. So a split by an earlier round's, or job's, is granted in
    /// shrinking chunks, and the device that runs out first helps the others with what they have left.
    fn is_split_provisional(&self) -> bool {
        self.schedule == Schedule::Learned && (self.is_warm || self.follows_work)
    }

    fn scaled(&self, time_s: f64) -> f64 {
        time_s * interval_scale(self.accounts.len())
    }

    /// The size of the chunk that times a device.
    fn first_units(&self) -> u64 {
        let even = self.units / self.accounts.len() as u64;
        let wanted = match self.schedule {
            Schedule::Learned => self.grain_units.max(even / TIMING_PARTS),
            Schedule::Dynamic | Schedule::Static { .. } => self.grain_units,
        };
        // A lone device has no other to be compared with.
        wanted.min(even / 8).max(if self.accounts.len() == 1 { self.pass_units(0) } else { 1 })
    }

    fn steady_units(&self, device: DeviceId, rate: f64) -> u64 {
        let (usual_s, least_units) = match self.expects_device {
            true => (BEFORE_JOIN_CHUNK_S, self.least_units.min(self.grain_units)),
            false => (STEADY_CHUNK_S, self.least_units),
        };
        let steady_s = self.scaled(usual_s).max(self.least_s.min(LONGEST_CHUNK_S));
        let steady = ((rate * steady_s) as u64).max(least_units);
        let Account { granted, granted_before, .. } = self.accounts[device];
        let experience = granted.max(granted_before).max(self.first_units());
        let warm = self.warm_units.get(&device).copied();
        steady.min(warm.unwrap_or(experience.saturating_mul(GROWTH))).max(self.pass_units(device))
    }

    /// A part of what the device can do before all finish. The part grows to a half as the end
    /// nears, and to all once that is little.
    fn fair_units(&self, now_s: f64, device: DeviceId, rate: f64, pending: u64) -> u64 {
        // No device is sent away on the word of a rate that has yet to be measured, or that may
        // differ from the best only by the items that each has had.
        let rivals = [Some(device), self.forecast.fastest()];
        let is_luck = rivals.into_iter().flatten().all(|id| self.has_uneven_items[id]);
        if self.warm_units.is_empty() && !is_luck && self.forecast.is_too_slow(device, pending) {
            return 0;
        }
        let finish_s = self.forecast.finish_s(pending, now_s, rate);
        let share = rate * (finish_s - self.forecast.devices()[device].free_at_s);
        let tail_s = (TAIL_PART * (finish_s - self.started_s))
            .clamp(self.scaled(TAIL_MIN_S), self.scaled(TAIL_MAX_S))
            .max(self.least_s / TAIL_PARTS_OF_LEAST);
        let least = self.first_units().min(self.grain_units).min(self.least_units);
        let tail = (rate * tail_s).max(least as f64);
        let little = tail.max(self.pass_units(device) as f64);
        let units = match share <= little {
            true => share.round(),
            false => (share / SLOWDOWN_MAX).max((share / 2.0).min(2.0 * little)),
        };
        // A device that is overdue makes the forecast too early, and every other share negative.
        (units.max(rate * self.scaled(CHUNK_MIN_S)) as u64).max(1)
    }

    /// Quotas with which the active devices finish together.
    fn split_by_rate(&self, now_s: f64, pending: u64) -> Vec<u64> {
        let finish_s = self.forecast.finish_s(pending, now_s, 0.0);
        let share = |entry: &DeviceForecast| match entry.rate {
            Some(rate) if entry.active => rate * (finish_s - entry.free_at_s).max(1e-12),
            _ => 0.0,
        };
        apportion(pending, &self.forecast.devices().iter().map(share).collect::<Vec<_>>())
    }
}

/// Divides `total` in proportion to `weights`, each part within one of its exact share.
pub fn apportion(total: u64, weights: &[f64]) -> Vec<u64> {
    let sum: f64 = weights.iter().sum();
    let (mut running, mut given) = (0.0, 0);
    let part = |weight: &f64| {
        running += weight;
        let exact = total as f64 * (running / sum);
        let end = if running == sum { total } else { (exact.round() as u64).min(total) };
        end - std::mem::replace(&mut given, end)
    };
    weights.iter().map(part).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn apportioned_parts_add_up_and_follow_the_weights(
            total in 0..1_u64 << 40,
            weights in prop::collection::vec(prop_oneof![Just(0.0), 0.001..1000.0], 1..30),
        ) {
            let sum: f64 = weights.iter().sum();
            prop_assume!(sum > 0.0);
            let parts = apportion(total, &weights);
            prop_assert_eq!(parts.iter().sum::<u64>(), total);
            for (part, weight) in parts.iter().zip(&weights) {
                prop_assert!((*part as f64 - total as f64 * weight / sum).abs() <= 1.01);
                prop_assert!(*weight > 0.0 || *part == 0);
            }
        }
    }
}
