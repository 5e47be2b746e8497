//! The agent: keeps one device's worker busy, commits its partials, and replaces it if it fails.

mod supervisor;

use std::collections::VecDeque;
use std::ops::Range;

use self::supervisor::Supervisor;
pub use self::supervisor::{Supervision, WorkerState};
use crate::rate::RateEstimator;
use crate::{Directive, Fault, Grant, Readiness, Status, ToAgent, ToMaster, UnitSet, count_units};

/// The agent asks for more when the worker has this much left: several times the master's
/// longest sleep, yet late enough that the grant is sized from a fresh rate.
const PREFETCH_S: f64 = 0.025;
/// A worker shows its progress in slices, and so may be this much further than it seems.
const UNSEEN_S: f64 = 0.04;
/// A busy device reports no more often than this, however often its worker is looked at.
const STATUS_INTERVAL_S: f64 = 0.09;
/// A partial is handed over once it holds this many times the cost of doing so.
const WORK_PER_HAND_OVER: f64 = 50.0;

/// What the agent wants its driver to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this to the master.
    Send(ToMaster),
    /// End the worker if there is one, start another, and name this incarnation in all that is
    /// heard from it.
    Start(u32),
    /// Have the worker add these units to its partial.
    Compute {
        /// The units.
        units: Range<u64>,
        /// Whether they begin a partial, so that the worker must drop any that it has.
        is_first: bool,
        /// Whether they may have killed a worker before.
        is_suspect: bool,
    },
    /// Have the worker finish its partial, so that the agent can commit it.
    HandOver,
    /// Make the partial that was handed over, of these units, part of the local output.
    Commit(UnitSet),
    /// Ask the worker to cut its order short. It replies as usual, if it can.
    Cancel,
    /// Kill the worker, which has shown no progress for this long, and report that it failed.
    Kill {
        /// The time since its last progress.
        silent_s: f64,
    },
    /// The worker's health has changed.
    Enter(WorkerState),
}

#[derive(Debug, PartialEq)]
enum Worker {
    Starting,
    Idle,
    /// `seen` of the units were finished at the latest sample.
    Computing {
        grant: Grant,
        seen: f64,
    },
    HandingOver,
    /// Its order has been recalled, and its reply will be dropped.
    Cancelling,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Supply {
    /// The master owes an answer.
    Asked,
    /// The agent may ask for more.
    Open,
    /// The master will say when there is more.
    Drained,
}

/// The state machine of one device's agent.
///
/// Feed it with the `handle_` methods, and call [`Self::handle_progress`] by
/// [`Self::wake_at_s`]. After each call, carry out what [`Self::poll_action`] gives, in order.
/// The worker has one order at a time.
#[derive(Debug)]
pub struct Agent {
    worker: Worker,
    state: WorkerState,
    supervisor: Supervisor,
    supply: Supply,
    /// The master's latest [`ToAgent::interval_scale`].
    interval_scale: f64,
    is_stopping: bool,
    /// Whether the worker is to be replaced once it has handed over.
    is_renewing: bool,
    /// A longer grant is computed in several orders.
    most_units: Option<u64>,
    /// Owned, and not yet given to the worker.
    queue: VecDeque<Grant>,
    /// Computed, and not yet committed.
    partial: UnitSet,
    partial_started_s: f64,
    hand_over_s: f64,
    estimator: RateEstimator,
    /// Totals for this round, as of `sampled_s`. Released units are in neither.
    granted: u64,
    computed: f64,
    busy_s: f64,
    /// When the worker last got an order or showed progress.
    sampled_s: f64,
    looked_s: f64,
    reported_s: f64,
    reported_readiness: Readiness,
    /// The next message to the master, as far as it is known.
    report: ToMaster,
    actions: VecDeque<Action>,
}

impl Agent {
    /// An agent that starts its worker. `hand_over_s` is a first guess at a hand-over's cost.
    pub fn new(now_s: f64, hand_over_s: f64, supervision: Supervision) -> Self {
        Self {
            worker: Worker::Starting,
            state: WorkerState::Init,
            supervisor: Supervisor::new(supervision),
            supply: Supply::Asked,
            interval_scale: 1.0,
            is_stopping: false,
            is_renewing: false,
            most_units: None,
            queue: VecDeque::new(),
            partial: UnitSet::new(),
            partial_started_s: now_s,
            hand_over_s,
            estimator: RateEstimator::default(),
            granted: 0,
            computed: 0.0,
            busy_s: 0.0,
            sampled_s: now_s,
            looked_s: now_s,
            reported_s: now_s,
            reported_readiness: Readiness::Starting,
            report: ToMaster::default(),
            actions: [Action::Enter(WorkerState::Init), Action::Start(0)].into(),
        }
    }

    /// Takes in a message from the master.
    pub fn handle_message(
        &mut self,
        now_s: f64,
        ToAgent { round, directive, interval_scale }: ToAgent,
    ) {
        self.interval_scale = interval_scale;
        if round < self.report.round || self.is_stopping {
            return;
        }
        if round > self.report.round {
            assert!(self.owns_nothing(), "round {round} began while this agent owned units");
            (self.report.round, self.granted, self.computed, self.busy_s) = (round, 0, 0.0, 0.0);
        }
        match directive {
            // It crossed the message which said that this device takes none.
            Directive::Grant(grant) if !self.report.readiness.takes_grants() => {
                self.report.released.insert(grant.units);
                self.supply = Supply::Open;
            }
            Directive::Grant(grant) => {
                self.granted += grant.units.end - grant.units.start;
                self.queue.push_back(grant);
                self.supply = Supply::Open;
            }
            Directive::Drain => self.supply = Supply::Drained,
            Directive::Recall => self.obey_recall(),
        }
        self.advance(now_s);
    }

    /// This incarnation of the worker has started, or has carried out its order.
    pub fn handle_worker_idle(&mut self, now_s: f64, incarnation: u32) {
        if incarnation != self.supervisor.incarnation {
            return;
        }
        match std::mem::replace(&mut self.worker, Worker::Idle) {
            Worker::Starting | Worker::Idle | Worker::Cancelling | Worker::Gone => {}
            Worker::Computing { grant: Grant { units, .. }, seen } => {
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
                self.report.committed = std::mem::take(&mut self.partial);
                self.actions.push_back(Action::Commit(self.report.committed.clone()));
            }
        }
        self.report.readiness = Readiness::Ready;
        self.enter(WorkerState::Healthy);
        self.advance(now_s);
    }

    /// The worker has finished `part` of its order, from 0 to 1, and may be stopped by a signal.
    pub fn handle_progress(&mut self, now_s: f64, part: f64, is_suspended: bool) {
        self.looked_s = now_s;
        if let Worker::Computing { grant, seen } = &mut self.worker {
            let step = part.min(1.0) * (grant.units.end - grant.units.start) as f64 - *seen;
            if step > 1e-12 * *seen {
                *seen += step;
                self.sample(now_s, step);
            }
        }
        let silent_s = now_s - self.sampled_s;
        let patience_s = self.supervisor.patience_s(self.worker == Worker::Starting, is_suspended);
        if self.is_waiting_for_worker() && silent_s > patience_s {
            self.enter(WorkerState::Unhealthy);
            self.actions.push_back(Action::Kill { silent_s });
        }
        self.advance(now_s);
    }

    /// This incarnation of the worker is dead, and with it all that was not committed.
    pub fn handle_worker_failed(&mut self, now_s: f64, incarnation: u32, fault: Fault) {
        if incarnation != self.supervisor.incarnation {
            return;
        }
        let mut is_free = false;
        if let Worker::Computing { grant, .. } = &self.worker {
            // Both lead to a smaller chunk, so neither can go on for long.
            let can_shrink = fault == Fault::Memory && grant.units.end - grant.units.start > 1;
            is_free = can_shrink || (grant.is_trial && fault != Fault::Outside);
            self.report.failed_chunk = Some((grant.units.clone(), fault));
        }
        self.release_all();
        self.enter(WorkerState::Failed);
        if self.supervisor.grant_restart(is_free) && !self.is_stopping && fault != Fault::Unfit {
            self.start_worker(now_s);
        } else {
            (self.worker, self.report.readiness) = (Worker::Gone, Readiness::Retired);
        }
        self.advance(now_s);
    }

    /// Replaces a worker that has not failed, which uses no restart. It first hands over what it
    /// has, so nothing is lost. `at_once` it does not, and all that is not committed is released.
    pub fn renew_worker(&mut self, now_s: f64, at_once: bool) {
        if self.is_stopping || self.worker == Worker::Gone {
            return;
        }
        self.is_renewing = true;
        if at_once {
            self.release_all();
            self.worker = Worker::Idle;
        }
        self.advance(now_s);
    }

    /// Keeps the worker's orders to so many units from now on, except those under suspicion.
    pub fn limit_orders(&mut self, most_units: Option<u64>) {
        self.most_units = most_units;
    }

    /// The size of the grant that the worker will begin next, if there is one.
    pub fn next_units(&self) -> u64 {
        self.queue.front().map_or(0, |grant| grant.units.end - grant.units.start)
    }

    /// How many workers have been replaced without having failed.
    pub fn renewals(&self) -> u32 {
        self.supervisor.renewals
    }

    /// The job is stopping: finish the current chunk and commit it, but begin no other.
    pub fn handle_stop(&mut self, now_s: f64) {
        (self.is_stopping, self.is_renewing) = (true, false);
        self.queue.clear();
        self.supply = Supply::Drained;
        self.advance(now_s);
    }

    /// Whether all that the agent was granted has been committed or given up.
    pub fn owns_nothing(&self) -> bool {
        self.queue.is_empty() && self.partial.is_empty() && !self.is_computing()
    }

    /// Whether the worker is at work on some units.
    pub fn is_computing(&self) -> bool {
        matches!(self.worker, Worker::Computing { .. })
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When the agent next wants to hear of the worker's progress.
    pub fn wake_at_s(&self) -> Option<f64> {
        let look_at_s = self.looked_s + self.supervisor.rules.monitor_interval_s;
        let at_s = self.request_at_s().map_or(look_at_s, |at_s| at_s.min(look_at_s));
        self.is_waiting_for_worker().then_some(at_s)
    }

    /// Whether the agent waits for the master, so that its driver should listen closely.
    pub fn expects_message(&self) -> bool {
        self.supply == Supply::Asked || self.owns_nothing()
    }

    fn is_waiting_for_worker(&self) -> bool {
        !matches!(self.worker, Worker::Idle | Worker::Gone)
    }

    fn enter(&mut self, state: WorkerState) {
        if std::mem::replace(&mut self.state, state) != state {
            self.actions.push_back(Action::Enter(state));
        }
    }

    fn start_worker(&mut self, now_s: f64) {
        (self.worker, self.report.readiness) = (Worker::Starting, Readiness::Starting);
        (self.sampled_s, self.looked_s, self.is_renewing) = (now_s, now_s, false);
        self.enter(WorkerState::Init);
        self.actions.push_back(Action::Start(self.supervisor.incarnation));
    }

    /// The next order, within `most_units`. A suspect grant is never split, since the master
    /// recognises it by its range when it fails again.
    fn take_order(&mut self) -> Option<Grant> {
        let (count, next) = (self.next_units(), self.queue.front_mut()?);
        match self.most_units.filter(|most| *most < count && !next.is_suspect && !next.is_trial) {
            Some(most) => {
                next.units.start += most;
                Some(Grant { units: next.units.start - most..next.units.start, ..*next })
            }
            None => self.queue.pop_front(),
        }
    }

    fn sample(&mut self, now_s: f64, units: f64) {
        let time_s = now_s - std::mem::replace(&mut self.sampled_s, now_s);
        self.estimator.record(units, time_s);
        self.supervisor.record_pause(time_s);
        self.computed += units;
        self.busy_s += time_s;
    }

    fn obey_recall(&mut self) {
        // The worker has caught up since the report that the master acted on.
        if self.owns_nothing() || self.worker == Worker::Idle {
            return;
        }
        self.release_all();
        self.report.readiness = Readiness::Away;
        if self.worker != Worker::Starting {
            self.worker = Worker::Cancelling;
            self.actions.push_back(Action::Cancel);
            self.enter(WorkerState::Unhealthy);
        }
    }

    /// The partial goes too: the current chunk has been mixed into it.
    fn release_all(&mut self) {
        let mut released = std::mem::take(&mut self.partial);
        released.extend(self.queue.drain(..).map(|grant| grant.units));
        if let Worker::Computing { grant, .. } = &self.worker {
            released.insert(grant.units.clone());
        }
        self.granted -= count_units(&released);
        self.computed = self.granted as f64;
        self.report.released.extend(released);
    }

    /// When to ask for the next grant, if that can be told yet.
    fn request_at_s(&self) -> Option<f64> {
        if self.supply != Supply::Open || !self.report.readiness.takes_grants() {
            return None;
        }
        let backlog = self.granted as f64 - self.computed;
        if backlog <= 0.0 {
            return Some(0.0);
        }
        let rate = self.estimator.rate().filter(|_| self.worker != Worker::Starting)?;
        let is_midway = matches!(self.worker, Worker::Computing { seen, .. } if seen > 0.0);
        let unseen_s = if is_midway { UNSEEN_S } else { 0.0 };
        Some(self.sampled_s + backlog / rate - unseen_s - self.interval_scale * PREFETCH_S)
    }

    fn status(&self, now_s: f64) -> Status {
        let rate = self.estimator.rate();
        let time_for = |units: f64| rate.map_or(0.0, |rate| units / rate);
        let expected_s = match &self.worker {
            Worker::Computing { grant, seen } => {
                time_for((grant.units.end - grant.units.start) as f64 - seen)
            }
            Worker::HandingOver => self.hand_over_s,
            _ => 0.0,
        };
        let silent_s = if self.is_waiting_for_worker() { now_s - self.sampled_s } else { 0.0 };
        let backlog = self.granted as f64 - self.computed;
        let backlog_s = self.estimator.cautious_rate().map_or(0.0, |rate| backlog / rate);
        Status {
            rate: self.estimator.planning_rate(),
            computed: self.computed,
            busy_s: self.busy_s,
            left_s: (backlog_s - silent_s.min(expected_s)).max(0.0),
            overdue_s: (silent_s - expected_s).max(0.0),
        }
    }

    fn advance(&mut self, now_s: f64) {
        if self.worker == Worker::Idle {
            self.give_order(now_s);
        }
        // Each sample of a slowing worker moves the moment a little later. Without the margin
        // the agent would chase it in ever shorter sleeps.
        let request = self.request_at_s().is_some_and(|at_s| at_s <= now_s + PREFETCH_S / 4.0);
        let ToMaster { round, readiness, ref committed, ref released, .. } = self.report;
        let has_changed =
            !committed.is_empty() || !released.is_empty() || readiness != self.reported_readiness;
        let is_due = !self.owns_nothing()
            && now_s >= self.reported_s + self.interval_scale * STATUS_INTERVAL_S;
        if request || has_changed || is_due {
            if request {
                self.supply = Supply::Asked;
            }
            (self.reported_s, self.reported_readiness) = (now_s, readiness);
            let next = ToMaster { round, readiness, ..ToMaster::default() };
            let report = std::mem::replace(&mut self.report, next);
            self.actions.push_back(Action::Send(ToMaster {
                status: self.status(now_s),
                request,
                ..report
            }));
        }
    }

    fn give_order(&mut self, now_s: f64) {
        let age_max_s = self.supervisor.rules.partial_age_max_s;
        let worthwhile_s = (WORK_PER_HAND_OVER * self.hand_over_s).min(age_max_s);
        // A trial is likely to kill the worker, and would take the partial with it.
        let is_last = match self.queue.front() {
            Some(next) => next.is_trial,
            None => self.supply == Supply::Drained,
        };
        let is_ripe = self.is_renewing || now_s - self.partial_started_s >= worthwhile_s;
        if !self.partial.is_empty() && (is_last || is_ripe) {
            self.worker = Worker::HandingOver;
            self.actions.push_back(Action::HandOver);
        } else if self.is_renewing {
            self.supervisor.renew();
            self.enter(WorkerState::Stopped);
            self.start_worker(now_s);
        } else if let Some(grant) = self.take_order() {
            let is_first = self.partial.is_empty();
            if is_first {
                self.partial_started_s = now_s;
            }
            let Grant { units, is_suspect, .. } = grant.clone();
            self.actions.push_back(Action::Compute { units, is_first, is_suspect });
            self.worker = Worker::Computing { grant, seen: 0.0 };
        } else {
            return;
        }
        self.sampled_s = now_s;
    }
}
