//! The agent: keeps one device's worker busy and commits its partials.

use std::collections::VecDeque;
use std::ops::Range;

use crate::meter::Meter;
use crate::{Status, ToAgent, ToMaster, UnitSet};

/// The agent asks for more when the worker has this much left: several times the master's
/// longest sleep, yet late enough that the grant is sized from a fresh rate.
const LEAD_S: f64 = 0.025;
/// A busy device reports this often.
const STATUS_INTERVAL_S: f64 = 0.125;
/// A partial is handed over once it holds this many times the cost of doing so.
const WORK_PER_HAND_OVER: f64 = 50.0;
/// A partial older than this is handed over after its current chunk, whatever that costs.
const PARTIAL_AGE_MAX_S: f64 = 10.0;

/// What the agent wants its driver to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this to the master.
    Send(ToMaster),
    /// Have the worker add these units to its partial.
    Compute(Range<u64>),
    /// Have the worker finish its partial, so that the agent can commit it.
    HandOver,
    /// Make the partial that was handed over, of these units, part of the local output.
    Commit(UnitSet),
}

#[derive(Debug, PartialEq)]
enum Worker {
    Starting,
    Idle,
    /// `seen` of the units were finished at the latest sample.
    Computing {
        units: Range<u64>,
        seen: f64,
    },
    HandingOver,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Supply {
    /// The master owes an answer.
    Asked,
    /// The agent may ask for more.
    Open,
    /// No more will come in this round.
    Drained,
}

/// The state machine of one device's agent.
///
/// Feed it with the `handle_` methods, and call [`Self::handle_progress`] by
/// [`Self::wake_at_s`]. After each call, carry out what [`Self::poll_action`] gives, in order.
/// The worker has one order at a time.
#[derive(Debug)]
pub struct Agent {
    round: u32,
    worker: Worker,
    supply: Supply,
    /// Owned, and not yet given to the worker.
    queue: VecDeque<Range<u64>>,
    /// Computed, and not yet handed over.
    partial: UnitSet,
    partial_started_s: f64,
    hand_over_s: f64,
    meter: Meter,
    /// Totals for this round, as of `sampled_s`.
    granted: u64,
    computed: f64,
    busy_s: f64,
    sampled_s: f64,
    reported_s: f64,
    actions: VecDeque<Action>,
}

impl Agent {
    /// An agent whose worker is starting. `hand_over_s` is a first guess at a hand-over's cost.
    pub fn new(hand_over_s: f64) -> Self {
        Self {
            round: 0,
            worker: Worker::Starting,
            supply: Supply::Asked,
            queue: VecDeque::new(),
            partial: UnitSet::new(),
            partial_started_s: 0.0,
            hand_over_s,
            meter: Meter::default(),
            granted: 0,
            computed: 0.0,
            busy_s: 0.0,
            sampled_s: 0.0,
            reported_s: 0.0,
            actions: VecDeque::new(),
        }
    }

    /// Takes in a message from the master.
    pub fn handle_message(&mut self, now_s: f64, message: ToAgent) {
        let (ToAgent::Grant { round, .. } | ToAgent::Drain { round }) = message;
        if round < self.round {
            return;
        }
        if round > self.round {
            assert!(
                self.queue.is_empty() && self.partial.is_empty(),
                "round {round} began while this agent owned units of round {}",
                self.round
            );
            (self.round, self.granted, self.computed, self.busy_s) = (round, 0, 0.0, 0.0);
        }
        self.supply = match message {
            ToAgent::Grant { units, .. } => {
                self.granted += units.end - units.start;
                self.queue.push_back(units);
                Supply::Open
            }
            ToAgent::Drain { .. } => Supply::Drained,
        };
        self.advance(now_s, UnitSet::new());
    }

    /// The worker has started, or has carried out its order.
    pub fn handle_worker_idle(&mut self, now_s: f64) {
        let mut committed = UnitSet::new();
        match std::mem::replace(&mut self.worker, Worker::Idle) {
            Worker::Starting | Worker::Idle => {}
            Worker::Computing { units, seen } => {
                self.sample(now_s, (units.end - units.start) as f64 - seen);
                // Whole chunks hold whole units; this drops the rounding of the samples.
                self.computed = self.computed.round();
                self.partial.insert(units);
            }
            Worker::HandingOver => {
                let took_s = now_s - self.sampled_s;
                self.busy_s += took_s;
                // One hand-over that the OS held up should not put off the next for long.
                self.hand_over_s = took_s.min(4.0 * self.hand_over_s);
                committed = std::mem::take(&mut self.partial);
                self.actions.push_back(Action::Commit(committed.clone()));
            }
        }
        self.advance(now_s, committed);
    }

    /// The worker has finished this part of its current order, from 0 to 1.
    pub fn handle_progress(&mut self, now_s: f64, part: f64) {
        if let Worker::Computing { units, seen } = &mut self.worker {
            let step = part.min(1.0) * (units.end - units.start) as f64 - *seen;
            if step > 0.0 {
                *seen += step;
                self.sample(now_s, step);
            }
        }
        self.advance(now_s, UnitSet::new());
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When the agent next wants to hear of the worker's progress.
    pub fn wake_at_s(&self) -> Option<f64> {
        let Worker::Computing { .. } = self.worker else {
            return None;
        };
        let report_at_s = self.reported_s + STATUS_INTERVAL_S;
        Some(self.request_at_s().map_or(report_at_s, |at_s| at_s.min(report_at_s)))
    }

    /// Whether the agent waits for the master, so that its driver should listen closely.
    pub fn expects_message(&self) -> bool {
        self.supply == Supply::Asked || self.worker == Worker::Idle
    }

    fn sample(&mut self, now_s: f64, units: f64) {
        let time_s = now_s - std::mem::replace(&mut self.sampled_s, now_s);
        self.meter.record(units, time_s);
        self.computed += units;
        self.busy_s += time_s;
    }

    /// When to ask for the next grant, if that can be told yet.
    fn request_at_s(&self) -> Option<f64> {
        if self.supply != Supply::Open || self.worker == Worker::Starting {
            return None;
        }
        let left_s = (self.granted as f64 - self.computed) / self.meter.rate()?;
        Some(self.sampled_s + left_s - LEAD_S)
    }

    fn advance(&mut self, now_s: f64, committed: UnitSet) {
        if self.worker == Worker::Idle {
            self.give_order(now_s);
        }
        // Each sample of a slowing worker moves the moment a little later. Without the margin
        // the agent would chase it in ever shorter sleeps.
        let request = self.request_at_s().is_some_and(|at_s| at_s <= now_s + LEAD_S / 4.0);
        let report_due = self.wake_at_s().is_some_and(|at_s| at_s <= now_s);
        if request || report_due || !committed.is_empty() {
            if request {
                self.supply = Supply::Asked;
            }
            self.reported_s = now_s;
            let status =
                Status { rate: self.meter.rate(), computed: self.computed, busy_s: self.busy_s };
            let message = ToMaster { round: self.round, status, committed, request };
            self.actions.push_back(Action::Send(message));
        }
    }

    fn give_order(&mut self, now_s: f64) {
        let worthwhile_s = (WORK_PER_HAND_OVER * self.hand_over_s).min(PARTIAL_AGE_MAX_S);
        let is_last = self.queue.is_empty() && self.supply == Supply::Drained;
        if !self.partial.is_empty() && (is_last || now_s - self.partial_started_s >= worthwhile_s) {
            self.worker = Worker::HandingOver;
            self.actions.push_back(Action::HandOver);
        } else if let Some(units) = self.queue.pop_front() {
            if self.partial.is_empty() {
                self.partial_started_s = now_s;
            }
            self.worker = Worker::Computing { units: units.clone(), seen: 0.0 };
            self.actions.push_back(Action::Compute(units));
        } else {
            return;
        }
        self.sampled_s = now_s;
    }
}
