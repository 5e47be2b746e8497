//! Chooses which nodes of a pool a running job should have, so that it meets a deadline on few.
//!
//! The job's own starts are the samples of a [`Model`], which predicts the rest of it on any set of
//! nodes from their measured rates. Four rules keep the choice from flapping:
//!
//! - A change aims well inside the deadline, and only a prediction that is near it calls for more.
//! - Nodes are released only when a third of them can go.
//! - A reason must hold for several windows in a row.
//! - That number is quadrupled for releases whenever one has had to be taken back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::perf_model::{Allocation, Model, Processor, Sample, Size, Timing};

/// Rates are averaged over this part of the deadline, within these bounds.
const WINDOW_PART: f64 = 0.01;
const WINDOW_S: (f64, f64) = (1.0, 30.0);
/// A job that would take more than this part of the time that is left is late.
const LATE: f64 = 0.95;
/// A change aims for this part.
const AIM: f64 = 0.8;
/// A faster set of nodes must take no more than this part of the time.
const FASTER: f64 = 0.95;
/// A smaller set must have no more than this part of the nodes.
const FEWER: f64 = 2.0 / 3.0;
/// Nodes are not released from a job that has less than this many starts' time to go.
const STARTS_LEFT_MIN: f64 = 10.0;
/// A node is slow below this part of the typical rate.
const SLOW: f64 = 0.5;
/// For how many windows in a row a job must be late, a node slow, or nodes to spare.
const LATE_WINDOWS: u32 = 2;
const SLOW_WINDOWS: u32 = 3;
const SPARE_WINDOWS: u32 = 3;
/// The model is fitted to so many of the latest starts.
const SAMPLES_MAX: usize = 16;

/// How a running job is doing, as its master sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    /// The job's items.
    pub items: f64,
    /// Its outputs.
    pub outputs: f64,
    /// The rounds that it is expected to take.
    pub rounds: f64,
    /// The rounds' worth that is done, in this start and before.
    pub rounds_done: f64,
    /// Since the first grant of this start.
    pub time_s: f64,
    /// Each node, and the rounds a second that its devices have lately computed while busy.
    pub rates: Vec<(String, f64)>,
}

/// Why the nodes change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The job would be late.
    Grow,
    /// It would be in time on far fewer.
    Release,
    /// A node has stayed slow.
    Migrate,
}

/// A decision. [`Scaler::nodes`] gives the new nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// Why.
    pub reason: Reason,
    /// The nodes that come.
    pub added: Vec<String>,
    /// Those that go.
    pub released: Vec<String>,
    /// The time that the job would have taken yet.
    pub before_s: f64,
    /// The time that it is to take now.
    pub after_s: f64,
}

/// What has been measured of a node. It is kept when the node is released.
#[derive(Clone, Copy, Debug, Default)]
struct NodeRates {
    rate: f64,
    best_rate: f64,
    slow_windows: u32,
}

/// What is known of the job's current start.
#[derive(Debug, Default)]
struct Start {
    /// How long it took until the job computed.
    took_s: f64,
    /// The first report of the current window, and the sum of each node's rates since.
    opening: Option<JobProgress>,
    rate_sums: Vec<f64>,
    paces: f64,
    /// Totals over its windows.
    rounds: f64,
    time_s: f64,
    work_s: f64,
    late_windows: u32,
    spare_windows: u32,
}

/// The state machine that sizes one job.
///
/// Run the job on [`Self::nodes`], call [`Self::handle_start`] when it computes there, and give
/// [`Self::observe`] each new [`JobProgress`].
#[derive(Debug)]
pub struct Scaler {
    deadline_s: f64,
    min_nodes: usize,
    chosen: Vec<String>,
    known: BTreeMap<String, NodeRates>,
    samples: Vec<Sample>,
    start: Start,
    spare_windows_wanted: u32,
    has_released: bool,
    overrun_s: Option<f64>,
}

impl Scaler {
    /// For a job that is to end at `deadline_s` on the caller's clock. It begins on `min_nodes`.
    pub fn new(deadline_s: f64, min_nodes: usize) -> Self {
        Self {
            deadline_s,
            min_nodes: min_nodes.max(1),
            chosen: Vec::new(),
            known: BTreeMap::new(),
            samples: Vec::new(),
            start: Start::default(),
            spare_windows_wanted: SPARE_WINDOWS,
            has_released: false,
            overrun_s: None,
        }
    }

    /// The nodes to run on, in the order of the `pool`. Others stand in for any that have left it.
    pub fn nodes(&mut self, pool: &[String]) -> Vec<String> {
        let count = self.chosen.len().max(self.min_nodes);
        if self.chosen.len() < count || self.chosen.iter().any(|name| !pool.contains(name)) {
            let mut ranked = self.rank(pool, &self.chosen);
            ranked.sort_by_key(|(name, _)| !self.chosen.contains(name));
            self.chosen = ranked.into_iter().take(count).map(|(name, _)| name.clone()).collect();
        }
        pool.iter().filter(|name| self.chosen.contains(name)).cloned().collect()
    }

    /// The job has begun to compute, `took_s` after it was started.
    pub fn handle_start(&mut self, took_s: f64) {
        self.samples.drain(..self.samples.len().saturating_sub(SAMPLES_MAX));
        self.start = Start { took_s, ..Start::default() };
    }

    /// By how much the job will miss its deadline, if no nodes of the pool can prevent that.
    pub fn overrun_s(&self) -> Option<f64> {
        self.overrun_s
    }

    /// Takes in the job's latest `progress`. After a change, call it only for the next start.
    pub fn observe(
        &mut self,
        now_s: f64,
        progress: &JobProgress,
        pool: &[String],
    ) -> Option<Change> {
        self.measure(progress)?;
        let current: Vec<String> = progress.rates.iter().map(|(name, _)| name.clone()).collect();
        let model = Model::fit(&self.samples);
        let rounds = (progress.rounds - progress.rounds_done).max(1e-12);
        let size = Size { rounds, ..Size::new(progress.items, progress.outputs) };
        let predict = |nodes, rate: f64| {
            let all = model.predict_at_rate(&size, &Allocation::new(nodes, 1, 0), rate.max(1e-30));
            (all.start_s, all.wall_s.value - all.start_s)
        };
        let (start_s, before_s) =
            predict(current.len(), current.iter().map(|name| self.known[name].rate).sum());

        // The time on the best node, on the best two, and so on. None of a start counts as work.
        let ranked = self.rank(pool, &current);
        let mut total = 0.0;
        let times = (1..).zip(&ranked).map(|(nodes, (_, rate))| {
            total += rate;
            let (start_s, rest_s) = predict(nodes, total);
            (nodes, start_s + rest_s)
        });
        let times: Vec<(usize, f64)> = times.skip(self.min_nodes - 1).collect();
        let left_s = self.deadline_s - now_s;
        let least_s = times.iter().map(|time| time.1).reduce(f64::min)?;
        let aim_s = (AIM * left_s).max(least_s / FASTER.sqrt());
        let enough = *times.iter().find(|time| time.1 <= aim_s)?;

        let count =
            |windows: &mut u32, holds: bool| *windows = if holds { *windows + 1 } else { 0 };
        let is_spare = enough.1 <= AIM * left_s && enough.0 as f64 <= FEWER * current.len() as f64;
        count(&mut self.start.late_windows, before_s > LATE * left_s);
        count(&mut self.start.spare_windows, is_spare);
        let is_late = self.start.late_windows >= LATE_WINDOWS;
        self.overrun_s = Some(least_s.min(before_s) - left_s).filter(|s| is_late && *s > 0.0);
        let is_slow = |name: &String| self.known[name].slow_windows >= SLOW_WINDOWS;
        let slow: Vec<&String> = current.iter().filter(|name| is_slow(name)).collect();
        let leaves_slow = |nodes: usize| {
            slow.iter().any(|slow| ranked[..nodes].iter().all(|(name, _)| name != slow))
        };
        let is_long = before_s > STARTS_LEFT_MIN * start_s;

        let (reason, (nodes, after_s)) = if is_late && enough.1 < FASTER * before_s {
            (if leaves_slow(enough.0) { Reason::Migrate } else { Reason::Grow }, enough)
        } else if is_long && leaves_slow(enough.0) && enough.1 <= (AIM * left_s).max(before_s) {
            (Reason::Migrate, enough)
        } else if is_long && self.start.spare_windows >= self.spare_windows_wanted {
            (Reason::Release, enough)
        } else {
            return None;
        };
        let chosen: Vec<String> = ranked[..nodes].iter().map(|(name, _)| (*name).clone()).collect();
        let lacking = |of: &[String], from: &[String]| -> Vec<String> {
            of.iter().filter(|name| !from.contains(name)).cloned().collect()
        };
        // Nodes that the job could not start on are not chosen again and again.
        if chosen.len() == self.chosen.len() && lacking(&chosen, &self.chosen).is_empty() {
            return None;
        }
        if std::mem::replace(&mut self.has_released, reason == Reason::Release) && is_late {
            self.spare_windows_wanted = self.spare_windows_wanted.saturating_mul(4);
        }
        let (added, released) = (lacking(&chosen, &current), lacking(&current, &chosen));
        self.chosen = chosen;
        Some(Change { reason, added, released, before_s, after_s })
    }

    /// Adds `progress` to the window. Some if that has closed it.
    fn measure(&mut self, progress: &JobProgress) -> Option<()> {
        let start = &mut self.start;
        let Some(opening) =
            start.opening.as_ref().filter(|first| first.rates.len() == progress.rates.len())
        else {
            start.open(progress);
            return None;
        };
        start.rate_sums.iter_mut().zip(&progress.rates).for_each(|(sum, (_, rate))| *sum += rate);
        start.paces += 1.0;
        let time_s = progress.time_s - opening.time_s;
        let total = start.rate_sums.iter().sum::<f64>() / start.paces;
        if time_s < (WINDOW_PART * self.deadline_s).clamp(WINDOW_S.0, WINDOW_S.1) || total <= 0.0 {
            return None;
        }
        let rounds = (progress.rounds_done - opening.rounds_done).max(1e-12);
        if start.time_s > 0.0 {
            self.samples.pop();
        }
        start.rounds += rounds;
        start.time_s += time_s;
        start.work_s += rounds / total;
        self.samples.push(start.sample(progress));
        for ((name, _), sum) in progress.rates.iter().zip(&start.rate_sums) {
            let node = self.known.entry(name.clone()).or_default();
            node.rate = sum / start.paces;
            node.best_rate = node.best_rate.max(node.rate);
        }
        start.open(progress);
        let typical = self.typical_rate(progress.rates.iter().map(|(name, _)| name))?;
        for (name, _) in &progress.rates {
            let node = self.known.get_mut(name)?;
            node.slow_windows = if node.rate < SLOW * typical { node.slow_windows + 1 } else { 0 };
        }
        Some(())
    }

    /// What a node that has not been tried should do: as the middle one of those at work, since
    /// the items may have become dearer for all. A lone node has only its own past to go by.
    fn typical_rate<'a>(&self, current: impl Iterator<Item = &'a String>) -> Option<f64> {
        let mut nodes: Vec<&NodeRates> = current.filter_map(|name| self.known.get(name)).collect();
        nodes.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        match nodes[..] {
            [only] if only.rate < SLOW * only.best_rate => Some(only.best_rate),
            _ => nodes.get(nodes.len() / 2).map(|node| node.rate),
        }
    }

    /// The pool with each node's expected rate, in the order in which nodes are taken: first the
    /// `current` ones that have not stayed slow, so that no change trades like for like.
    fn rank<'a>(&self, pool: &'a [String], current: &[String]) -> Vec<(&'a String, f64)> {
        let typical = self.typical_rate(current.iter()).unwrap_or(f64::MAX);
        let entry = |name: &'a String| match (self.known.get(name), current.contains(name)) {
            (Some(node), true) => (node.slow_windows < SLOW_WINDOWS, name, node.rate),
            (Some(node), false) => (false, name, node.rate.min(typical)),
            (None, is_current) => (is_current, name, typical),
        };
        let mut all: Vec<_> = pool.iter().map(entry).collect();
        all.sort_by(|a, b| b.0.cmp(&a.0).then(b.2.total_cmp(&a.2)));
        all.into_iter().map(|(_, name, rate)| (name, rate)).collect()
    }
}

impl Start {
    fn open(&mut self, progress: &JobProgress) {
        (self.rate_sums, self.paces) = (vec![0.0; progress.rates.len()], 0.0);
        self.opening = Some(progress.clone());
    }

    fn sample(&self, progress: &JobProgress) -> Sample {
        let Self { rounds, work_s: busy_s, .. } = *self;
        Sample {
            size: Size { rounds, ..Size::new(progress.items, progress.outputs) },
            allocation: Allocation::new(progress.rates.len(), 1, 0),
            weight: 1.0,
            timings: vec![Timing { processor: Processor::Cpu(1), rounds, busy_s, weight: 1.0 }],
            start_s: Some(self.took_s),
            reduce_s: Some((self.time_s - busy_s).max(0.0)),
            finish_s: None,
            memory_bytes: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START_S: f64 = 2.0;

    /// Runs an hour of one node's work on a pool of 16, in steps of a second. `speed` gives a node's
    /// at a time, and `serial` is the part of that hour which more nodes do not shorten.
    fn run(deadline_s: f64, serial: f64, speed: impl Fn(usize, f64) -> f64) -> (f64, Vec<Change>) {
        let pool: Vec<String> = (0..16).map(|node| node.to_string()).collect();
        let (mut scaler, mut changes, mut now_s) = (Scaler::new(deadline_s, 1), Vec::new(), 0.0);
        let mut progress =
            JobProgress { items: 1e6, outputs: 1e3, rounds: 100.0, ..JobProgress::default() };
        loop {
            let nodes = scaler.nodes(&pool);
            (now_s, progress.time_s) = (now_s + START_S, 0.0);
            scaler.handle_start(START_S);
            changes.push(loop {
                let rate = |name: &String| speed(name.parse().unwrap(), now_s) / 36.0;
                progress.rates = nodes.iter().map(|name| (name.clone(), rate(name))).collect();
                progress.rounds_done +=
                    1.0 / (1.0 / nodes.iter().map(rate).sum::<f64>() + 36.0 * serial);
                (now_s, progress.time_s) = (now_s + 1.0, progress.time_s + 1.0);
                if progress.rounds_done >= progress.rounds {
                    return (now_s, changes);
                }
                if let Some(change) = scaler.observe(now_s, &progress, &pool) {
                    break change;
                }
            });
        }
    }

    fn reasons(changes: &[Change]) -> Vec<Reason> {
        changes.iter().map(|change| change.reason).collect()
    }

    #[test]
    fn a_job_grows_once_to_what_its_deadline_needs() {
        let (end_s, changes) = run(1000.0, 0.0, |_, _| 1.0);
        assert!((750.0..1000.0).contains(&end_s), "{end_s}");
        // 3,600 s of work in 80% of 1,000 s.
        assert_eq!((changes[0].reason, changes[0].added.len()), (Reason::Grow, 4));
        assert!(changes[1..].iter().all(|change| change.reason == Reason::Release));
        assert_eq!(run(4000.0, 0.0, |_, _| 1.0).1, []);
    }

    #[test]
    fn the_time_that_nodes_do_not_shorten_is_learned() {
        // 540 s are serial, so 3,600 s of work must fit into the rest: 8 nodes at the very least.
        let (end_s, changes) = run(1000.0, 0.15, |_, _| 1.0);
        let grown = reasons(&changes).iter().filter(|reason| **reason == Reason::Grow).count();
        assert!(end_s < 1000.0 && grown <= 2, "{end_s} {changes:?}");
    }

    #[test]
    fn nodes_are_released_when_the_work_gets_easier() {
        let (end_s, changes) = run(1000.0, 0.0, |_, now_s| if now_s < 100.0 { 1.0 } else { 6.0 });
        assert_eq!(reasons(&changes), [Reason::Grow, Reason::Release]);
        assert!(changes[1].released.len() == 4 && end_s < 1000.0);
    }

    #[test]
    fn a_node_that_stays_slow_is_left_and_one_that_recovers_is_not() {
        let slow_in = |from_s: f64, until_s: f64| {
            move |node, now_s| {
                if node == 2 && (from_s..until_s).contains(&now_s) { 0.25 } else { 1.0 }
            }
        };
        let (end_s, changes) = run(1000.0, 0.0, slow_in(100.0, 1e9));
        let left = changes.iter().position(|change| change.released == ["2"]).unwrap();
        assert!(changes[left].reason == Reason::Migrate && end_s < 1000.0);
        assert!(changes[left..].iter().all(|change| !change.added.contains(&"2".into())));
        assert!(!reasons(&run(1000.0, 0.0, slow_in(100.0, 112.0)).1).contains(&Reason::Migrate));
    }

    #[test]
    fn rates_that_swing_do_not_make_it_flap() {
        for period_s in [3.0, 10.0, 30.0, 100.0, 300.0] {
            let swing =
                |node, now_s: f64| 1.0 + 0.3 * (6.3 * now_s / period_s + 0.1 * node as f64).sin();
            let (end_s, changes) = run(1000.0, 0.0, swing);
            assert!(
                end_s < 1000.0 && changes.len() <= 5,
                "{period_s} {end_s} {:?}",
                reasons(&changes)
            );
        }
    }

    #[test]
    fn a_deadline_out_of_reach_takes_the_pool_and_no_more_changes() {
        let (_, changes) = run(100.0, 0.0, |_, _| 1.0);
        assert_eq!((reasons(&changes), changes[0].added.len()), (vec![Reason::Grow], 15));
    }

    #[test]
    fn a_lost_node_has_a_stand_in() {
        let pool = ["a", "b", "c"].map(String::from);
        let mut scaler = Scaler::new(100.0, 2);
        assert_eq!(scaler.nodes(&pool), ["a", "b"]);
        assert_eq!(scaler.nodes(&pool[1..]), ["b", "c"]);
        assert_eq!(scaler.nodes(&pool), ["b", "c"]);
    }
}
