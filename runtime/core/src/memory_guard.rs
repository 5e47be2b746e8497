//! Predicts when a node will run out of memory, and chooses the cheapest way to prevent it.
//!
//! | What grows | Remedy |
//! |---|---|
//! | What a worker takes during one order | Smaller orders |
//! | What it keeps from order to order | A new worker, after a hand-over |
//! | What a new worker needs in order to be of use | Offload, else a larger allocation |
//! | The rest of the node | A larger allocation |
//! | Nothing, but the node is over a limit that no cgroup enforces | Offload, else a larger allocation |
//!
//! A job that stays just under its limit is left alone.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// Workers keep out of this part of the limit, and out of no more than so many bytes.
const RESERVE_PART: f64 = 0.1;
const RESERVE_BYTES_MAX: f64 = 2e9;
/// No node fills its memory faster than this, so a look can wait until it might have.
const FILL_BYTES_PER_S: f64 = 1e11;
const LOOK_INTERVAL_MAX_S: f64 = 1.0;
/// Each guard reads the memory of all workers on its node. So that this stays cheap, every worker
/// beyond a usual number puts the next look off.
const USUAL_WORKERS: f64 = 10.0;
const LOOK_DELAY_PER_WORKER_S: f64 = 0.02;
/// Growth per unit counts for this much less with each look that does not bear it out.
const FADING: f64 = 0.5;
/// After so many workers that were of no use, the node is too small.
const STRIKES_MAX: u32 = 2;
/// The rest of the node has a trend after so many rises, each of this part of the limit at least.
const TREND_RISES: usize = 3;
const RISE_PART: f64 = 0.005;
const RISE_INTERVAL_S: f64 = 0.25;
/// The other remedies get this long to bring a node back under its limit.
const EXCESS_S: f64 = 1.0;
/// A larger allocation has this many times the old limit, and this margin over the prediction.
const LARGER: (f64, f64) = (1.5, 4.0);
const LARGER_MARGIN: f64 = 1.25;

/// A look at the memory of a node and of one worker there. None of it counts cached files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// The limit that is nearest to being reached.
    pub limit_bytes: f64,
    /// What counts against it.
    pub used_bytes: f64,
    /// The part of that which all the job's workers hold.
    pub workers_bytes: f64,
    /// What would be freed if this worker ended.
    pub worker_bytes: f64,
    /// How far it is below its peak, if it has reached a new one since the last look.
    pub freed_bytes: f64,
}

impl Reading {
    fn headroom_bytes(&self) -> f64 {
        (self.limit_bytes - self.used_bytes).max(0.0)
    }

    /// The headroom outside the reserve. It may be negative.
    fn spare_bytes(&self) -> f64 {
        self.headroom_bytes() - (RESERVE_PART * self.limit_bytes).min(RESERVE_BYTES_MAX)
    }

    /// What workers may plan with. A job that lives in the reserve still has some.
    fn room_bytes(&self) -> f64 {
        self.spare_bytes().max(self.headroom_bytes() / 4.0)
    }
}

/// What is to be done about a worker's memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Remedy {
    /// Nothing more: [`Guard::most_units`] has begun to cut orders short, to so many units.
    Shrink(u64),
    /// Replace it once it has handed over.
    Replace,
    /// Replace it now, since it would not live to the end of its order.
    Abort,
    /// Replace it with one that keeps its layers within so many bytes.
    Offload(u64),
    /// Nothing on this node will help.
    AskForMore(Shortage),
}

/// A limit that is too low for the job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortage {
    limit_bytes: f64,
    used_bytes: f64,
    /// None if the workers do not fit as things are.
    growth_bytes_per_s: Option<f64>,
}

impl Shortage {
    /// Whether it is the workers that do not fit, and not the rest of the node that grows.
    pub fn is_of_workers(&self) -> bool {
        self.growth_bytes_per_s.is_none()
    }
    /// What a node should have, for a job with `left_s` to go. None if it will end in time.
    pub fn needed_bytes(&self, left_s: f64) -> Option<u64> {
        let Some(growth) = self.growth_bytes_per_s else {
            return Some((2.0 * self.limit_bytes) as u64);
        };
        let at_end = self.used_bytes + growth * left_s;
        let (least, most) = (LARGER.0 * self.limit_bytes, LARGER.1 * self.limit_bytes);
        let most = most.max(LARGER_MARGIN * self.used_bytes);
        (at_end >= self.limit_bytes).then(|| (LARGER_MARGIN * at_end).clamp(least, most) as u64)
    }
}

/// What is known of the current worker.
#[derive(Debug, Default)]
struct Life {
    started_s: f64,
    ready_s: Option<f64>,
    /// Its memory at the last look between orders, and the units that it has computed since.
    resting_bytes: Option<f64>,
    units: u64,
    /// Its memory after its first order. What it takes until then, its successor would take too.
    settled_bytes: Option<f64>,
    /// The most that any look has found, and the part of its order that was done at the last.
    highest_bytes: f64,
    part: f64,
    /// By how much the last look raised that, if it was in the same order.
    last_rise_bytes: f64,
    /// The highest at the last look between orders, and whether it has risen much since.
    rested_highest_bytes: f64,
    needs_rest: bool,
}

/// What a worker takes during an order and gives back by its end.
#[derive(Debug, Default)]
struct Scratch {
    /// The largest order that has been looked at, and the most that any has taken.
    units: u64,
    bytes: f64,
    bytes_per_unit: f64,
}

/// Follows one device's workers, and the node that they are on.
///
/// Whenever [`Self::is_due`], give it a [`Reading`] through [`Self::between_orders`] or
/// [`Self::during_order`], and through [`Self::outlook`]. Keep orders to [`Self::most_units`].
#[derive(Debug, Default)]
pub struct Guard {
    /// The job's workers on this node, which all draw on the same room.
    workers: f64,
    /// None until a worker has shown that it has layers. There is one try.
    can_offload: Option<bool>,
    life: Life,
    /// What workers keep of each unit, and how often one has grown after its first order.
    kept_bytes_per_unit: f64,
    rises: u32,
    scratch: Scratch,
    order_units: u64,
    most_units: Option<u64>,
    announced_units: Option<u64>,
    strikes: u32,
    /// `(time_s, bytes)` of all but the workers, at its latest rises.
    rest: VecDeque<(f64, f64)>,
    /// The least that it has had, and what it is known to need beyond that.
    least_rest_bytes: Option<f64>,
    expected_bytes: f64,
    /// While the node is over its limit, when to act on that.
    excess_due_s: Option<f64>,
    next_look_s: f64,
}

impl Guard {
    /// For one of so many `workers` on a node.
    pub fn new(workers: usize) -> Self {
        Self { workers: workers.max(1) as f64, ..Self::default() }
    }

    /// The rest of the node may take so many `bytes` once, which is no trend.
    pub fn expecting(self, bytes: f64) -> Self {
        Self { expected_bytes: bytes, ..self }
    }

    /// The worker computes a model whose layers it could offload.
    pub fn handle_layers(&mut self) {
        self.can_offload.get_or_insert(true);
    }

    /// One worker's part of the room that the rest of the node leaves.
    pub fn share_bytes(&self, reading: &Reading) -> u64 {
        let without =
            Reading { used_bytes: reading.used_bytes - reading.workers_bytes, ..*reading };
        (without.room_bytes() / self.workers) as u64
    }

    /// A new worker is starting.
    pub fn handle_start(&mut self, now_s: f64) {
        (self.life, self.order_units) = (Life { started_s: now_s, ..Life::default() }, 0);
        self.next_look_s = now_s;
    }

    /// The worker has been told to compute so many units.
    pub fn handle_order(&mut self, units: u64) {
        self.order_units = units;
        self.life.units += units;
        (self.life.part, self.life.last_rise_bytes) = (0.0, 0.0);
    }

    /// The worker has given so many units of its order back.
    pub fn handle_return(&mut self, units: u64) {
        self.order_units = self.order_units.saturating_sub(units);
        self.life.units = self.life.units.saturating_sub(units);
    }

    /// Whether it is time for a look. With much headroom they are rare.
    pub fn is_due(&self, now_s: f64) -> bool {
        now_s >= self.next_look_s
    }

    /// Whether the worker has grown so much since it was last between orders that it should be again.
    /// Only then can a leak be told from what its threads are using.
    pub fn needs_rest(&self) -> bool {
        self.life.needs_rest
    }

    /// The most units that one order may have.
    pub fn most_units(&self) -> Option<u64> {
        self.most_units
    }

    /// The worker has started or has carried out an order, and `next_units` are waiting for it.
    pub fn between_orders(
        &mut self,
        now_s: f64,
        reading: &Reading,
        next_units: u64,
    ) -> Option<Remedy> {
        let ready_s = *self.life.ready_s.get_or_insert(now_s);
        let (bytes, units) = (reading.worker_bytes, std::mem::take(&mut self.life.units));
        self.life.rested_highest_bytes = self.life.highest_bytes.max(bytes);
        self.life.needs_rest = false;
        if units == 0 {
            self.life.resting_bytes.get_or_insert(bytes);
            return None;
        }
        let rise = bytes - self.life.resting_bytes.replace(bytes).unwrap_or(bytes);
        self.life.highest_bytes = self.life.highest_bytes.max(bytes);
        let per_unit = rise.max(0.0) / units as f64;
        self.kept_bytes_per_unit = per_unit.max(FADING * self.kept_bytes_per_unit);
        self.scratch.record(self.order_units, reading.freed_bytes);
        let grown = bytes - *self.life.settled_bytes.get_or_insert(bytes);
        let is_growing = rise > 0.0 && grown > 0.0;
        self.rises += u32::from(is_growing);

        let wanted = next_units.max(self.order_units);
        let busy = self.with_scratch(reading);
        let is_near = 2.0 * self.workers * per_unit * wanted as f64 > busy.spare_bytes();
        let is_worthwhile = self.rises >= 2 && self.workers * grown >= busy.room_bytes();
        if is_growing && ((is_near && is_worthwhile) || per_unit > busy.headroom_bytes()) {
            self.limit_orders(&Reading { used_bytes: reading.used_bytes - grown, ..*reading });
            let was_of_use = now_s - ready_s > ready_s - self.life.started_s;
            self.strikes = if was_of_use { 0 } else { self.strikes + 1 };
            return self.escalate(reading).or(Some(Remedy::Replace));
        }
        self.limit_orders(reading);
        // What a first order has kept may be all that the worker will ever want.
        let is_trend = self.rises > 0 || self.scratch.bytes_per_unit > self.kept_bytes_per_unit;
        let most = self.most_units.filter(|most| is_trend && *most < next_units)?;
        let is_news = self.announced_units.is_none_or(|announced| most <= announced / 2);
        is_news.then(|| Remedy::Shrink(*self.announced_units.insert(most)))
    }

    /// The worker is starting, or has finished `part` of its order.
    pub fn during_order(&mut self, reading: &Reading, part: f64) -> Option<Remedy> {
        let life = &mut self.life;
        let highest = life.highest_bytes.max(life.resting_bytes.unwrap_or(0.0));
        let rise = (reading.worker_bytes - highest).max(0.0);
        life.highest_bytes = highest + rise;
        let unexplained = life.highest_bytes - life.rested_highest_bytes;
        life.needs_rest = 2.0 * self.workers * unexplained > reading.room_bytes();
        let step = part - std::mem::replace(&mut life.part, part);
        // One large allocation is no trend.
        let steady_rise = rise.min(std::mem::replace(&mut life.last_rise_bytes, rise));
        if 2.0 * self.workers * steady_rise <= reading.headroom_bytes() {
            return None;
        }
        if self.order_units == 0 {
            return self.offload(reading);
        }
        let to_come = rise * (1.0 - part) / step;
        if self.order_units == 1 || step <= 0.0 || to_come <= reading.headroom_bytes() {
            return None;
        }
        self.kept_bytes_per_unit = rise / (step * self.order_units as f64);
        let grown = reading.worker_bytes - life.resting_bytes.unwrap_or(0.0);
        self.limit_orders(&Reading { used_bytes: reading.used_bytes - grown, ..*reading });
        self.most_units = self.most_units.map(|most| most.min(self.order_units / 2));
        Some(Remedy::Abort)
    }

    /// The kernel has killed the worker for memory. While its orders can shrink, the master sees to that.
    pub fn after_kill(&mut self, reading: &Reading) -> Option<Remedy> {
        if self.order_units > 1 && self.can_offload != Some(true) {
            return None;
        }
        self.strikes += 1;
        self.escalate(reading)
    }

    /// Whether all that is not a worker will reach the limit before the job could stop, which takes
    /// `stopping_s`, or whether the node stays over its limit.
    pub fn outlook(&mut self, now_s: f64, reading: &Reading, stopping_s: f64) -> Option<Remedy> {
        let safe_s = (reading.spare_bytes() / FILL_BYTES_PER_S).clamp(0.0, LOOK_INTERVAL_MAX_S);
        self.next_look_s =
            now_s + safe_s.max((self.workers - USUAL_WORKERS) * LOOK_DELAY_PER_WORKER_S);
        if let Some(remedy) = self.excess(now_s, reading) {
            return Some(remedy);
        }
        let (bytes, step) =
            (reading.used_bytes - reading.workers_bytes, RISE_PART * reading.limit_bytes);
        let least = self.least_rest_bytes.map_or(bytes, |least| least.min(bytes));
        self.least_rest_bytes = Some(least);
        match self.rest.back() {
            _ if bytes < least + self.expected_bytes + step => self.rest.clear(),
            Some(last) if bytes < last.1 - step => self.rest.clear(),
            Some(last) if bytes < last.1 + step || now_s < last.0 + RISE_INTERVAL_S => return None,
            _ => {}
        }
        self.rest.push_back((now_s, bytes));
        if self.rest.len() <= TREND_RISES {
            return None;
        }
        let rises = self.rest.iter().zip(self.rest.iter().skip(1));
        let (growth, least_rise) = rises.fold((f64::MAX, f64::MAX), |(growth, least), (a, b)| {
            (growth.min((b.1 - a.1) / (b.0 - a.0)), least.min(b.1 - a.1))
        });
        self.rest.pop_front();
        let is_near = reading.headroom_bytes() < growth * stopping_s + 2.0 * least_rise;
        is_near.then(|| ask_for_more(reading, Some(growth)))
    }

    /// A batch system that only counts memory kills the job at its next count, not the worker now.
    fn excess(&mut self, now_s: f64, reading: &Reading) -> Option<Remedy> {
        let is_over = reading.used_bytes > reading.limit_bytes;
        self.excess_due_s = is_over.then(|| self.excess_due_s.unwrap_or(now_s + EXCESS_S));
        self.excess_due_s.filter(|due_s| now_s >= *due_s)?;
        let offload = self.offload(reading);
        // A job that cannot stop is told once.
        self.excess_due_s = offload.is_none().then_some(f64::MAX);
        offload.or(Some(ask_for_more(reading, Some(0.0))))
    }

    /// How things will stand at the height of the workers' next orders.
    fn with_scratch(&self, reading: &Reading) -> Reading {
        Reading { used_bytes: reading.used_bytes + self.workers * self.scratch.bytes, ..*reading }
    }

    /// Each worker's next order may take half of its part of the room.
    fn limit_orders(&mut self, reading: &Reading) {
        let share = |bytes: f64| bytes.max(0.0) / (2.0 * self.workers);
        let Scratch { units, bytes, bytes_per_unit } = self.scratch;
        let kept = self.kept_bytes_per_unit;
        let by_kept = (kept > 0.0).then(|| share(self.with_scratch(reading).room_bytes()) / kept);
        let beside_scratch = share(reading.room_bytes() - self.workers * bytes);
        let by_scratch =
            (bytes_per_unit > 0.0).then(|| units as f64 + beside_scratch / bytes_per_unit);
        let most = by_kept.into_iter().chain(by_scratch).reduce(f64::min);
        self.most_units = most.map(|units| (units as u64).max(1));
    }

    fn escalate(&mut self, reading: &Reading) -> Option<Remedy> {
        if self.strikes == 0 {
            return None;
        }
        let is_hopeless = self.strikes >= STRIKES_MAX;
        self.offload(reading).or(is_hopeless.then(|| ask_for_more(reading, None)))
    }

    /// Half of the worker's share goes to its layers.
    fn offload(&mut self, reading: &Reading) -> Option<Remedy> {
        let is_untried = std::mem::take(self.can_offload.as_mut()?);
        is_untried.then(|| Remedy::Offload(self.share_bytes(reading) / 2))
    }
}

fn ask_for_more(reading: &Reading, growth_bytes_per_s: Option<f64>) -> Remedy {
    let Reading { limit_bytes, used_bytes, .. } = *reading;
    Remedy::AskForMore(Shortage { limit_bytes, used_bytes, growth_bytes_per_s })
}

impl Scratch {
    fn record(&mut self, units: u64, bytes: f64) {
        if units > self.units {
            self.bytes_per_unit = (bytes - self.bytes).max(0.0) / (units - self.units) as f64;
            self.units = units;
        }
        self.bytes = self.bytes.max(bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIMIT: f64 = 1e9;

    fn reading(others: f64, worker: f64, freed_bytes: f64) -> Reading {
        let (limit_bytes, used_bytes) = (LIMIT, others + worker);
        Reading {
            limit_bytes,
            used_bytes,
            workers_bytes: worker,
            worker_bytes: worker,
            freed_bytes,
        }
    }

    #[test]
    fn a_crowded_node_is_looked_at_less_often() {
        let is_due = [2, 128].map(|workers| {
            let mut guard = Guard::new(workers);
            guard.outlook(0.0, &reading(1e8, 1e8, 0.0), 1.0);
            guard.is_due(1.0)
        });
        assert_eq!(is_due, [true, false]);
    }

    /// A worker beside `others` bytes, whose grants grow as the master's do, up to `steady` units.
    /// `memory` gives what it keeps after so many units, and what an order takes on top of that.
    /// Returns the node's peak, the remedies, and the size of the last order.
    fn run(
        others: f64,
        steady: u64,
        memory: impl Fn(u64, u64) -> (f64, f64),
    ) -> (f64, Vec<Remedy>, u64) {
        let (mut guard, mut remedies) = (Guard::new(1), Vec::new());
        let (mut peak, mut own_peak, mut done, mut grant, mut units) = (0.0, 0.0, 0, 1, 0);
        for order in 0..2000 {
            let now_s = f64::from(order);
            if done == 0 {
                guard.handle_start(now_s - 0.1);
                guard.between_orders(now_s, &reading(others, 0.0, 0.0), grant);
                own_peak = 0.0;
            }
            units = grant.min(guard.most_units().unwrap_or(u64::MAX));
            guard.handle_order(units);
            (done, grant) = (done + units, steady.min(16 * grant));
            let (kept, scratch) = memory(done, units);
            let freed = if kept + scratch > own_peak { scratch } else { 0.0 };
            own_peak = f64::max(own_peak, kept + scratch);
            peak = f64::max(peak, others + own_peak);
            let remedy = guard.between_orders(now_s + 1.0, &reading(others, kept, freed), grant);
            done = if remedy == Some(Remedy::Replace) { 0 } else { done };
            remedies.extend(remedy);
        }
        (peak, remedies, units)
    }

    proptest! {
        #[test]
        fn no_leak_and_no_scratch_reaches_the_limit(
            others in 0.0..0.7 * LIMIT,
            leak in (2.0..7.3_f64).prop_map(|power| 10_f64.powf(power)),
            scratch in prop_oneof![Just(0.0), (2.0..7.0_f64).prop_map(|power| 10_f64.powf(power))],
            steady in 1..100_000_u64,
        ) {
            let memory = |done, units| (leak * done as f64, scratch * units as f64);
            let (peak, remedies, _) = run(others, steady, memory);
            prop_assert!(peak < LIMIT, "{peak}");
            prop_assert!(!remedies.iter().any(|remedy| matches!(remedy, Remedy::AskForMore(_))));
        }
    }

    #[test]
    fn a_slow_leak_uses_most_of_the_room_before_each_replacement() {
        // 20 GB leak in all, into the 800 MB that are neither taken nor reserved.
        let (_, remedies, _) = run(0.1 * LIMIT, 1000, |done, _| (1e4 * done as f64, 0.0));
        assert!(remedies.iter().all(|remedy| *remedy == Remedy::Replace));
        assert!((24..=27).contains(&remedies.len()), "{}", remedies.len());
    }

    #[test]
    fn a_worker_that_settles_just_under_the_limit_keeps_its_life_and_its_chunks() {
        for (kept, scratch) in [(0.88 * LIMIT, 0.0), (0.2 * LIMIT, 0.15 * LIMIT)] {
            let (_, remedies, units) = run(0.1 * LIMIT, 5000, |_, _| (kept, scratch));
            let is_left_alive = remedies.iter().all(|remedy| matches!(remedy, Remedy::Shrink(_)));
            assert!(is_left_alive && units == 5000, "{remedies:?}, {units}");
        }
    }

    #[test]
    fn an_order_that_cannot_end_is_given_up_in_time() {
        let watch = |bytes_in_all: f64| {
            let mut guard = Guard::new(1);
            guard.handle_order(1000);
            let look = |step: u32| {
                let part = f64::from(step) / 40.0;
                let remedy = guard.during_order(&reading(0.0, bytes_in_all * part, 0.0), part);
                remedy.map(|remedy| (remedy, bytes_in_all * part))
            };
            ((1..40).find_map(look), guard.most_units())
        };
        assert_eq!(watch(0.99 * LIMIT).0, None);
        let (Some((Remedy::Abort, bytes)), Some(units)) = watch(4.0 * LIMIT) else { panic!() };
        assert!(bytes < LIMIT && (100..250).contains(&units));
    }

    #[test]
    fn a_worker_that_never_fits_is_offloaded_before_more_is_asked_for() {
        let empty = reading(0.1 * LIMIT, 0.0, 0.0);
        let mut guard = Guard::new(2);
        assert_eq!(guard.share_bytes(&reading(0.1 * LIMIT, 0.3 * LIMIT, 0.0)), 400_000_000);
        guard.handle_layers();
        assert_eq!(guard.after_kill(&empty), Some(Remedy::Offload(200_000_000)));
        guard.handle_layers();
        let Some(Remedy::AskForMore(shortage)) = guard.after_kill(&empty) else { panic!() };
        assert_eq!(shortage.needed_bytes(1.0), Some(2_000_000_000));
        assert_eq!(Guard::new(2).after_kill(&empty), None);
    }

    #[test]
    fn a_node_that_stays_over_its_limit_asks_once_for_what_it_holds() {
        let needs = |worker: &dyn Fn(u32) -> f64| {
            let mut guard = Guard::new(1);
            let look = |n| guard.outlook(f64::from(n) / 10.0, &reading(0.0, worker(n), 0.0), 3.0);
            let need = |remedy| match remedy {
                Remedy::AskForMore(own) if !own.is_of_workers() => own.needed_bytes(0.0),
                _ => None,
            };
            (0..100).filter_map(look).map(need).collect::<Vec<_>>()
        };
        assert_eq!(needs(&|_| 8.0 * LIMIT), [Some(10_000_000_000)]);
        assert_eq!(needs(&|n| if n % 8 == 0 { 0.5 * LIMIT } else { 1.1 * LIMIT }), []);
    }

    #[test]
    fn the_sums_of_a_checkpoint_are_no_trend() {
        // They take two seconds to read, and twelve to save.
        let is_alarmed = |expected_bytes| {
            let mut guard = Guard::new(1).expecting(expected_bytes);
            (0..50).map(|look| f64::from(look) / 10.0).any(|now_s| {
                let look = reading(1e8 * now_s.min(2.0), 0.5 * LIMIT, 0.0);
                guard.outlook(now_s, &look, 12.0).is_some()
            })
        };
        assert_eq!([0.0, 0.5e8, 2e8].map(is_alarmed), [true, true, false]);
    }

    #[test]
    fn only_a_lasting_rise_of_the_rest_of_the_node_asks_for_more() {
        let first_alarm = |others: &dyn Fn(f64) -> f64| {
            let mut guard = Guard::new(1);
            (0..2000).map(|look| f64::from(look) / 10.0).find_map(|now_s| {
                Some((now_s, guard.outlook(now_s, &reading(others(now_s), 0.0, 0.0), 3.0)?))
            })
        };
        assert_eq!(first_alarm(&|now_s| if now_s < 50.0 { 1e8 } else { 0.99 * LIMIT }), None);
        assert_eq!(first_alarm(&|now_s| 0.8 * LIMIT + 1e8 * (now_s * 7.0).sin()), None);
        let Some((now_s, Remedy::AskForMore(shortage))) = first_alarm(&|now_s| 1e7 * now_s) else {
            panic!()
        };
        // It would be full at 100 s, and at 200 s hold 2 GB.
        assert!((90.0..97.0).contains(&now_s), "{now_s}");
        assert_eq!(shortage.needed_bytes(99.0 - now_s), None);
        assert!(shortage.needed_bytes(200.0 - now_s).unwrap().abs_diff(2_500_000_000) < 1000);
    }
}
