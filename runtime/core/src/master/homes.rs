//! Gives each GPU the units whose items it holds already.
//!
//! Each unit has one GPU as its home. A GPU works through its home from the front, and any other device
//! helps from the back. An upload can take a hundred times as long as the computing, so a GPU takes what
//! only another holds just if that one is far behind. Homes that stay unequal are evened out between
//! rounds, once the waiting has cost as much as the move will.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

use crate::{DeviceId, Status, UnitSet, apportion, count_units};

/// A GPU is far behind if its home will take this part of the round's time so far, within these bounds.
const BEHIND_PART: f64 = 0.2;
const BEHIND_MIN_S: f64 = 0.05;
const BEHIND_MAX_S: f64 = 0.25;
/// For units that the helper holds too, this is far enough.
const SHARED_BEHIND_S: f64 = 0.005;
/// Homes are unequal if a round takes this much longer than it would with equal ones, so many times in a row.
const UNEQUAL_PART: f64 = 0.05;
const UNEQUAL_ROUNDS: u32 = 3;
/// A move costs this time besides its upload, since the rates that it rests on may be wrong.
const MOVE_S: f64 = 0.05;
/// Noise would in time bring every unit to every GPU. So for each whole table that has been uploaded twice,
/// a further upload must gain this many times more.
const RELUCTANCE: f64 = 10.0;
/// Noise only slows a round, so a GPU's rate is its best one, which fades by this much in each round.
const FADING: f64 = 0.95;
/// A GPU is timed only on this part of an equal share, or more.
const TIMED_PART: f64 = 0.1;
/// CPUs that would save a round less than this time, and less than this part of it, cost more than that:
/// their threads must be woken, and their sums reduced.
const CPU_GAIN_MIN_S: f64 = 0.001;
const CPU_GAIN_MIN_PART: f64 = 0.25;
/// A device that helps chooses among this many homes at most.
const HOME_SAMPLE: usize = 64;

/// What the master knows of a device just now.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) rate: Option<f64>,
    /// Whether it takes grants and keeps to its time, and it will ask for more.
    pub(super) is_working: bool,
}

#[derive(Debug, Default)]
struct Gpu {
    home: UnitSet,
    /// All that its worker has been granted.
    held: UnitSet,
    /// Whether that has grown in this round.
    has_uploaded: bool,
    /// Its rate in rounds without uploads, and its lowest in any.
    resident_rate: Option<f64>,
    lowest_rate: Option<f64>,
}

impl Gpu {
    fn holds(&self, units: &Range<u64>) -> bool {
        self.held.gaps(units).next().is_none()
    }
}

#[derive(Debug, Default)]
pub(super) struct Homes {
    gpus: BTreeMap<DeviceId, Gpu>,
    owners: RangeMap<u64, DeviceId>,
    /// The part of the units that lay on more than one GPU when this round began.
    doubled: f64,
    started_s: f64,
    /// Whether any GPU may take from any home.
    pub(super) are_open: bool,
    has_cpus: bool,
    /// The GPU that has this round's CPUs sit out, while it works.
    replaces_cpus: Option<DeviceId>,
    /// The latest rounds in which the homes were unequal, and the time that this has cost.
    unequal_rounds: u32,
    lost_s: f64,
}

impl Homes {
    pub(super) fn is_empty(&self) -> bool {
        self.gpus.is_empty()
    }

    pub(super) fn add_gpu(&mut self, device: DeviceId) {
        self.gpus.insert(device, Gpu::default());
        if self.gpus.values().all(|gpu| gpu.held.is_empty()) {
            self.owners.clear();
        }
    }

    /// The worker of `device` has gone, and its items with it.
    pub(super) fn forget(&mut self, device: DeviceId) {
        self.gpus.entry(device).and_modify(|gpu| gpu.held.clear());
    }

    /// Learns from the round that has ended. `status` is None for a device that is not ready.
    pub(super) fn end_round(&mut self, units: u64, status: impl Fn(DeviceId) -> Option<Status>) {
        // The time of a few units is that of a launch and a hand-over.
        let least = units as f64 / self.gpus.len() as f64 * TIMED_PART;
        for (device, gpu) in &mut self.gpus {
            let has_uploaded = std::mem::take(&mut gpu.has_uploaded);
            let timed = status(*device).filter(|it| it.computed >= least && it.busy_s > 0.0);
            let Some(rate) = timed.map(|it| it.computed / it.busy_s) else { continue };
            gpu.lowest_rate = Some(gpu.lowest_rate.map_or(rate, |lowest| lowest.min(rate)));
            if !has_uploaded {
                gpu.resident_rate = Some(rate.max(FADING * gpu.resident_rate.unwrap_or(0.0)));
            }
        }
        let held: u64 = self.gpus.values().map(|gpu| count_units(&gpu.held)).sum();
        self.doubled = held.saturating_sub(units) as f64 / units as f64;
        let known: Vec<f64> = self.gpus.values().filter_map(|gpu| gpu.resident_rate).collect();
        let mean = known.iter().sum::<f64>() / known.len() as f64;
        let weight = |(device, gpu): (&DeviceId, &Gpu)| {
            status(*device).map_or(0.0, |_| gpu.resident_rate.unwrap_or(mean))
        };
        let rates: Vec<f64> = self.gpus.iter().map(weight).collect();
        if !known.is_empty() && rates.iter().any(|rate| *rate > 0.0) && !self.owners.is_empty() {
            self.even_out(units, &rates);
        }
    }

    /// Moves the homes to suit these `rates`, if that has become worth the uploads.
    fn even_out(&mut self, units: u64, rates: &[f64]) {
        let (shares, equal_s) = (apportion(units, rates), units as f64 / rates.iter().sum::<f64>());
        let lowest = self.gpus.values().filter_map(|gpu| gpu.lowest_rate).fold(f64::MAX, f64::min);
        let (mut longest_s, mut move_s) = (0.0_f64, 0.0_f64);
        for ((gpu, rate), share) in self.gpus.values().zip(rates).zip(&shares) {
            let count = count_units(&gpu.home);
            longest_s = longest_s.max(if *rate > 0.0 { count as f64 / rate } else { 0.0 });
            move_s = move_s.max(share.saturating_sub(count) as f64 / lowest);
        }
        (self.unequal_rounds, self.lost_s) = match longest_s > (1.0 + UNEQUAL_PART) * equal_s {
            true => (self.unequal_rounds + 1, self.lost_s + longest_s - equal_s),
            false => (0, 0.0),
        };
        if self.unequal_rounds >= UNEQUAL_ROUNDS
            && self.lost_s >= (move_s + MOVE_S) * self.reluctance()
        {
            (self.unequal_rounds, self.lost_s) = (0, 0.0);
            self.resize(UnitSet::new(), &shares);
        }
    }

    /// Gives each home its share, from the `spare` units and from the backs of the homes that are too large.
    fn resize(&mut self, mut spare: UnitSet, shares: &[u64]) {
        for (gpu, share) in self.gpus.values_mut().zip(shares) {
            let surplus = count_units(&gpu.home).saturating_sub(*share);
            spare.extend(take_back(&mut gpu.home, surplus));
        }
        for ((device, gpu), share) in self.gpus.iter_mut().zip(shares).rev() {
            for units in take_back(&mut spare, share - count_units(&gpu.home)) {
                self.owners.insert(units.clone(), *device);
                gpu.home.insert(units);
            }
        }
    }

    /// Begins a round of so many pending `units`. `rates` has those of the devices that are ready.
    pub(super) fn start_round(&mut self, now_s: f64, units: u64, rates: &[Option<f64>]) {
        let of_gpus = || self.gpus.keys().filter_map(|device| Some((*device, rates[*device]?)));
        let gpus_s = units as f64 / of_gpus().map(|it| it.1).sum::<f64>();
        let gain_s = gpus_s - units as f64 / rates.iter().flatten().sum::<f64>();
        let fastest = of_gpus().max_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0);
        self.replaces_cpus =
            fastest.filter(|_| gain_s < CPU_GAIN_MIN_S.min(CPU_GAIN_MIN_PART * gpus_s));
        (self.started_s, self.has_cpus) = (now_s, rates.len() > self.gpus.len());
    }

    /// Divides all `units` among the GPUs, unless that has been done.
    pub(super) fn settle(&mut self, units: u64, pace: impl Fn(DeviceId) -> Pace) {
        if self.owners.is_empty() {
            let rates: Option<Vec<f64>> =
                self.gpus.keys().map(|device| pace(*device).rate).collect();
            self.gpus.values_mut().for_each(|gpu| gpu.home.clear());
            let shares = apportion(units, &rates.unwrap_or_else(|| vec![1.0; self.gpus.len()]));
            self.resize(std::iter::once(0..units).collect(), &shares);
        }
    }

    /// The units that `device` should get in any case, at this `rate`: a short rest of its home, which
    /// no other device would take.
    pub(super) fn short_rest(&self, device: DeviceId, rate: f64, pending: &UnitSet) -> u64 {
        let gpu = self.gpus.get(&device).filter(|_| !self.has_cpus || self.replaces_cpus.is_some());
        let own = gpu.and_then(|gpu| within(&gpu.home, pending).next().filter(|it| gpu.holds(it)));
        let count = own.map_or(0, |own| own.end - own.start);
        if count as f64 / rate <= BEHIND_MIN_S { count } else { 0 }
    }

    /// Up to `most` of the `pending` units for `device`. If it `may_wait`, it gets none where a GPU
    /// that is working does better without it.
    pub(super) fn choose(
        &self,
        now_s: f64,
        (device, most, may_wait): (DeviceId, u64, bool),
        pending: &UnitSet,
        pace: impl Fn(DeviceId) -> Pace,
    ) -> Option<Range<u64>> {
        let gpu = self.gpus.get(&device);
        if let Some(own) = gpu.and_then(|gpu| within(&gpu.home, pending).next()) {
            return Some(own.start..own.start + most.min(own.end - own.start));
        }
        let is_early = may_wait && gpu.is_none() && now_s < self.started_s + BEHIND_MIN_S;
        if is_early && self.replaces_cpus.is_some_and(|gpu| pace(gpu).is_working) {
            return None;
        }
        let homes = pending.iter().flat_map(|units| {
            let homes = self.owners.overlapping(units);
            homes
                .map(|(home, owner)| (home.start.max(units.start)..home.end.min(units.end), *owner))
        });
        let offers = homes.filter_map(|(Range { start, end }, owner)| {
            let Pace { rate, is_working } = pace(owner);
            let count = end - start;
            let rate = rate.or(pace(device).rate);
            let left_s = rate.filter(|_| is_working).map_or(f64::MAX, |rate| count as f64 / rate);
            let Some(gpu) = gpu.filter(|_| may_wait && is_working && !self.are_open) else {
                return Some(((false, left_s, count), start..end));
            };
            // Units that both hold cost no upload, and have not been moved away from this GPU.
            let shared =
                gpu.held.get(&(end - 1)).filter(|_| self.gpus[&owner].held.contains(&(end - 1)));
            let first = shared.map_or(0, |held| held.start).max(start + count / 2);
            let least_s = if shared.is_some() { SHARED_BEHIND_S } else { self.behind_s(now_s) };
            (left_s > least_s).then_some(((shared.is_some(), left_s, count), first..end))
        });
        let best = offers.take(HOME_SAMPLE).reduce(|a, b| if b.0 > a.0 { b } else { a });
        best.map(|(_, units)| units.end - most.min(units.end - units.start)..units.end)
    }

    fn reluctance(&self) -> f64 {
        1.0 + RELUCTANCE * self.doubled
    }

    fn behind_s(&self, now_s: f64) -> f64 {
        (BEHIND_PART * (now_s - self.started_s)).clamp(BEHIND_MIN_S, BEHIND_MAX_S)
            * self.reluctance()
    }

    /// Whether `device` is a GPU that needs help with its home, at this `rate`.
    pub(super) fn is_behind(
        &self,
        now_s: f64,
        device: DeviceId,
        rate: f64,
        pending: &UnitSet,
    ) -> bool {
        let mut own = self.gpus.get(&device).into_iter().flat_map(|gpu| within(&gpu.home, pending));
        own.any(|units| (units.end - units.start) as f64 / rate > self.behind_s(now_s))
    }

    /// A GPU becomes the home of any of these `units` that their home does not hold.
    pub(super) fn record_grant(&mut self, device: DeviceId, units: &Range<u64>) {
        let Some(gpu) = self.gpus.get_mut(&device) else { return };
        gpu.has_uploaded |= !gpu.holds(units);
        gpu.held.insert(units.clone());
        let homes = self.owners.overlapping(units).filter(|(_, owner)| **owner != device);
        let unheld = homes.flat_map(|(home, owner)| {
            let part = home.start.max(units.start)..home.end.min(units.end);
            self.gpus[owner].held.gaps(&part).map(|gap| (gap, *owner)).collect::<Vec<_>>()
        });
        for (units, owner) in unheld.collect::<Vec<_>>() {
            self.gpus.entry(owner).and_modify(|gpu| gpu.home.remove(units.clone()));
            self.gpus.entry(device).and_modify(|gpu| gpu.home.insert(units.clone()));
            self.owners.insert(units, device);
        }
    }
}

/// The units of `few` that are in `many` too, in a time that follows the ranges of `few`.
fn within<'a>(few: &'a UnitSet, many: &'a UnitSet) -> impl Iterator<Item = Range<u64>> + 'a {
    few.iter().flat_map(|a| many.overlapping(a).map(|b| a.start.max(b.start)..a.end.min(b.end)))
}

/// Removes the last so many units of `set`, and returns them.
fn take_back(set: &mut UnitSet, mut count: u64) -> Vec<Range<u64>> {
    let mut taken = Vec::new();
    while let Some(last) = set.last().filter(|_| count > 0) {
        let units = last.end - count.min(last.end - last.start)..last.end;
        count -= units.end - units.start;
        set.remove(units.clone());
        taken.push(units);
    }
    taken
}
