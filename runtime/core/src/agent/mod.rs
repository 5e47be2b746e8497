//! The agent: keeps one device's worker busy, commits its partials, and replaces it if it fails.

mod action;
mod holding;
mod lease;
mod report;
mod supervisor;

use std::collections::VecDeque;

pub use self::action::{Action, Compute, Unfinished};
use self::holding::Holding;
use self::supervisor::Supervisor;
pub use self::supervisor::{Supervision, WorkerState};
use crate::rate::RateEstimator;
use crate::{Directive, Fault, Grant, Readiness, ToAgent, ToMaster, UnitSet, count_units};

/// A partial is handed over once it holds this many times the cost of doing so.
const WORK_PER_HAND_OVER: f64 = 50.0;
/// So many failures that no single range can be blamed for use no restart. The master needs two to
/// find its suspects.
const FREE_DOUBTFUL_FAILURES: u32 = 2;
/// After a kill for memory, a quarter as many units may be under way. That doubles after so many orders.
const CALM_ORDERS: u32 = 64;

#[derive(Debug, PartialEq)]
enum Worker {
    Starting,
    Idle,
    /// `seen` of the units that it has were finished at the latest sample.
    Computing {
        seen: f64,
        lease: Lease,
    },
    HandingOver,
    /// Its order has been recalled, and its reply will be dropped.
    Cancelling,
    Gone,
}

/// How long the worker may go on beginning units of its order.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lease {
    Unlimited,
    Until(f64),
    /// It was told at this time to begin no more.
    Ended(f64),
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
    /// Whether the worker is to finish what is under way before it gets more.
    needs_rest: bool,
    /// The most units that orders side by side may have since a kill for memory, and the orders since.
    overlap_cap: Option<(u64, u32)>,
    doubtful_failures: u32,
    holding: Holding,
    /// See [`Status::is_overrun`](crate::Status::is_overrun).
    is_overrun: bool,
    is_suspended: bool,
    partial_started_s: f64,
    discarded_s: f64,
    hand_over_s: f64,
    estimator: RateEstimator,
    /// Totals for this round, as of `sampled_s`. Released units are in neither.
    granted: u64,
    computed: f64,
    busy_s: f64,
    /// When the worker last got an order or showed progress.
    sampled_s: f64,
    /// The same, but for orders that it got while units were under way.
    progress_s: f64,
    /// Busy time in which no unit was finished, and which the next sample will include.
    unsampled_s: f64,
    looked_s: f64,
    reported_s: f64,
    recalled_s: f64,
    /// The readiness and the overrun that the master has been told of.
    reported: (Readiness, bool),
    /// The next message to the master, as far as it is known.
    report: ToMaster,
    actions: VecDeque<Action>,
}

impl Agent {
    /// An agent that starts its worker. `hand_over_s` is a first guess at a hand-over's cost.
    pub fn new(now_s: f64, hand_over_s: f64, supervision: Supervision) -> Self {
        let readiness = supervision.starting_readiness();
        Self {
            worker: Worker::Starting,
            state: WorkerState::Init,
            supervisor: Supervisor::new(supervision),
            supply: Supply::Asked,
            interval_scale: 1.0,
            is_stopping: false,
            is_renewing: false,
            most_units: None,
            needs_rest: false,
            overlap_cap: None,
            doubtful_failures: 0,
            holding: Holding::default(),
            is_overrun: false,
            is_suspended: false,
            partial_started_s: now_s,
            discarded_s: 0.0,
            hand_over_s,
            estimator: RateEstimator::default(),
            granted: 0,
            computed: 0.0,
            busy_s: 0.0,
            sampled_s: now_s,
            progress_s: now_s,
            unsampled_s: 0.0,
            looked_s: now_s,
            reported_s: now_s,
            recalled_s: f64::MIN,
            reported: (readiness, false),
            report: ToMaster { readiness, ..ToMaster::default() },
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
            self.estimator.end_round(self.computed, self.busy_s);
            (self.report.round, self.granted, self.computed, self.busy_s) = (round, 0, 0.0, 0.0);
        }
        match directive {
            // It crossed the message which said that this device takes none.
            Directive::Grant(grant) if !self.report.readiness.takes_grants() => {
                self.report.released.insert(grant.units);
                self.supply = Supply::Open;
            }
            Directive::Grant(grant) => {
                self.granted += grant.count();
                self.holding.queue.push_back(grant);
                self.supply = Supply::Open;
                if self.is_overrun {
                    self.return_queue();
                } else if self.holding.order.is_none() && self.can_overlap() {
                    // A worker that only waits for units under way has a free thread.
                    self.end_order(now_s);
                }
            }
            Directive::Drain => self.supply = Supply::Drained,
            Directive::Recall => self.obey_recall(now_s),
        }
        self.advance(now_s);
    }

    /// This incarnation of the worker has started, or has replied to its order.
    pub fn handle_worker_idle(&mut self, now_s: f64, incarnation: u32, unfinished: &Unfinished) {
        if incarnation != self.supervisor.incarnation {
            return;
        }
        match std::mem::replace(&mut self.worker, Worker::Idle) {
            Worker::Starting | Worker::Idle | Worker::Cancelling | Worker::Gone => {}
            Worker::Computing { seen, .. } => {
                if seen == 0.0 && self.has_sped_up(now_s, unfinished) {
                    (self.estimator, self.unsampled_s) = Default::default();
                }
                let step = (self.holding.take_reply(now_s, unfinished) as f64 - seen).max(0.0);
                self.sample(now_s, step);
                self.give_back(unfinished.returned.clone());
                self.is_overrun = unfinished.is_full;
            }
            Worker::HandingOver => {
                let took_s = now_s - self.sampled_s;
                match self.holding.take_reply(now_s, unfinished) {
                    0 => self.busy_s += took_s,
                    units => self.sample(now_s, units as f64),
                }
                self.is_overrun &= unfinished.is_full;
                // One hand-over that the OS held up should not put off the next for long.
                self.hand_over_s = took_s.min(4.0 * self.hand_over_s);
                self.report.committed = std::mem::take(&mut self.holding.partial);
                self.actions.push_back(Action::Commit(self.report.committed.clone()));
            }
        }
        if self.is_overrun {
            self.return_queue();
        }
        // This drops the rounding of the samples.
        self.computed = (self.granted - self.holding.unfinished_units()) as f64;
        (self.report.readiness, self.is_suspended) = (Readiness::Ready, false);
        self.enter(WorkerState::Healthy);
        self.advance(now_s);
    }

    /// The units that a reply with `unfinished` would add to the partial.
    pub fn finished_by(&self, unfinished: &Unfinished) -> UnitSet {
        self.holding.finished_by(unfinished)
    }

    /// Since its order, the worker has finished `part` of the units that it has, from 0 to 1. It
    /// may be stopped by a signal.
    pub fn handle_progress(&mut self, now_s: f64, part: f64, is_suspended: bool) {
        (self.looked_s, self.is_suspended) = (now_s, is_suspended);
        if let Worker::Computing { seen, .. } = &mut self.worker {
            let step = part.min(1.0) * count_units(&self.holding.given()) as f64 - *seen;
            if step > 1e-12 * *seen {
                *seen += step;
                self.sample(now_s, step);
            }
        }
        // Other threads' progress does not hide one that hangs.
        let stuck_s = self.holding.under_way_s().map_or(0.0, |seen_s| seen_s.end - seen_s.start);
        let silent_s = (now_s - self.progress_s).max(stuck_s);
        let patience_s = self.supervisor.patience_s(self.worker == Worker::Starting, is_suspended);
        if self.is_waiting_for_worker() && silent_s > patience_s {
            self.enter(WorkerState::Unhealthy);
            self.actions.push_back(Action::Kill { silent_s });
        } else if let Some(units) = self.holding.slowest()
            && self.supervisor.should_warn(silent_s)
        {
            self.actions.push_back(Action::Warn { units, silent_s });
        }
        self.advance(now_s);
    }

    /// This incarnation of the worker is dead, and with it all that was not committed.
    pub fn handle_worker_failed(&mut self, now_s: f64, incarnation: u32, fault: Fault) {
        if incarnation != self.supervisor.incarnation {
            return;
        }
        let given = self.holding.given();
        let is_trial = self.holding.order.as_ref().is_some_and(|grant| grant.is_trial);
        // A failure is free if it leads to less work at once, so that it cannot go on for long.
        let is_free = match fault {
            Fault::Outside => false,
            Fault::Memory if count_units(&given) > 1 => {
                self.overlap_cap = Some((count_units(&given) / 4, 0));
                true
            }
            _ if given.len() > 1 => {
                self.doubtful_failures += 1;
                self.doubtful_failures <= FREE_DOUBTFUL_FAILURES
            }
            _ => is_trial,
        };
        self.report.failure = (!given.is_empty()).then_some((given, fault));
        self.release_all(now_s);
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
            self.release_all(now_s);
            self.worker = Worker::Idle;
        }
        self.advance(now_s);
    }

    /// Keeps the units that the worker has at once to so many from now on, except those under
    /// suspicion. If it `needs_rest`, it gets no new units while any are under way.
    pub fn limit_orders(&mut self, most_units: Option<u64>, needs_rest: bool) {
        (self.most_units, self.needs_rest) = (most_units, needs_rest);
    }

    /// The size of the grant that the worker will begin next, if there is one.
    pub fn next_units(&self) -> u64 {
        self.holding.queue.front().map_or(0, Grant::count)
    }

    /// How many workers have been replaced without having failed.
    pub fn renewals(&self) -> u32 {
        self.supervisor.renewals
    }

    /// The job is stopping: commit what is finished and what is under way, but begin nothing else.
    pub fn handle_stop(&mut self, now_s: f64) {
        (self.is_stopping, self.is_renewing) = (true, false);
        self.return_queue();
        self.end_order(now_s);
        self.supply = Supply::Drained;
        self.advance(now_s);
    }

    /// The time of the work that has been thrown away, and of that which is not committed yet.
    pub fn discarded_s(&self, now_s: f64) -> f64 {
        let has_work = self.holding.order.is_some() || !self.holding.partial.is_empty();
        let since_s = if has_work { self.partial_started_s } else { now_s };
        let begun_s = self.holding.under_way_s().map_or(now_s, |seen_s| seen_s.start);
        self.discarded_s + now_s - since_s.min(begun_s)
    }

    /// Whether all that the agent was granted has been committed or given up.
    pub fn owns_nothing(&self) -> bool {
        self.holding.is_empty()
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
        let mut at_s = self.request_at_s().map_or(look_at_s, |at_s| at_s.min(look_at_s));
        if let Worker::Computing { lease: Lease::Until(end_s), .. } = self.worker {
            at_s = at_s.min(end_s);
        }
        self.is_waiting_for_worker().then_some(at_s)
    }

    /// Whether the agent waits for the master, so that its driver should listen closely.
    pub fn expects_message(&self) -> bool {
        let has_room = !self.holding.has_new_units() && !self.is_overrun;
        self.supply == Supply::Asked || (has_room && self.holding.partial.is_empty())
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
        self.worker = Worker::Starting;
        self.report.readiness = self.supervisor.rules.starting_readiness();
        (self.sampled_s, self.progress_s, self.looked_s) = (now_s, now_s, now_s);
        (self.is_renewing, self.is_suspended) = (false, false);
        self.enter(WorkerState::Init);
        self.actions.push_back(Action::Start(self.supervisor.incarnation));
    }

    fn advance(&mut self, now_s: f64) {
        match self.worker {
            Worker::Idle => self.give_order(now_s),
            Worker::Computing { lease: Lease::Until(end_s), .. } if end_s <= now_s => {
                self.end_lease(now_s)
            }
            _ => {}
        }
        self.report_if_due(now_s);
    }

    /// Whether the next grant may be begun while other units are under way.
    fn can_overlap(&self) -> bool {
        let is_suspect = self.holding.queue.front().is_some_and(|next| next.is_suspect);
        let caps = self.most_units.into_iter().chain(self.overlap_cap.map(|(most, _)| most));
        let units = count_units(&self.holding.under_way) + self.next_units();
        let fits = caps.min().is_none_or(|most| units <= most);
        fits && !(is_suspect || self.is_renewing || self.needs_rest)
    }

    fn give_order(&mut self, now_s: f64) {
        let Holding { queue, under_way, partial, .. } = &self.holding;
        let gets_no_more = queue.is_empty() && (self.supply == Supply::Drained || self.is_overrun);
        let is_alone = under_way.is_empty();
        let must_wait = !is_alone && (gets_no_more || !self.can_overlap());
        // A trial is likely to kill the worker, and would take the partial with it.
        let is_last = gets_no_more || must_wait || queue.front().is_some_and(|next| next.is_trial);
        let age_max_s = self.supervisor.rules.partial_age_max_s;
        let worthwhile_s = (WORK_PER_HAND_OVER * self.hand_over_s).min(age_max_s);
        let is_ripe = self.is_renewing || now_s - self.partial_started_s >= worthwhile_s;
        // With even items only a GPU's last launch is under way, which a hand-over waits for.
        let has_sums =
            !partial.is_empty() || (must_wait && !self.supervisor.rules.has_uneven_items);
        if has_sums && (is_last || is_ripe) {
            self.worker = Worker::HandingOver;
            self.actions.push_back(Action::HandOver);
        } else if must_wait {
            self.order(now_s, None);
        } else if self.is_renewing {
            self.supervisor.renew();
            self.enter(WorkerState::Stopped);
            self.start_worker(now_s);
        } else if let Some(grant) = self.holding.take_order(self.most_units) {
            self.order(now_s, Some(grant));
        } else {
            return;
        }
        self.sampled_s = now_s;
        if is_alone {
            self.progress_s = now_s;
        }
    }

    /// Has the worker compute `grant`, or else go on with the units that are under way.
    fn order(&mut self, now_s: f64, grant: Option<Grant>) {
        // A GPU has the terms of a launch that is under way among its sums already.
        let has_begun =
            !self.holding.under_way.is_empty() && !self.supervisor.rules.has_uneven_items;
        let is_first = self.holding.partial.is_empty() && !has_begun;
        if is_first {
            self.partial_started_s = now_s;
        }
        let is_trial = grant.as_ref().is_some_and(|grant| grant.is_trial);
        self.actions.push_back(Action::Compute(Compute {
            units: grant.as_ref().map_or(0..0, |grant| grant.units.clone()),
            under_way_units: count_units(&self.holding.under_way),
            is_first,
            is_suspect: grant.as_ref().is_some_and(|grant| grant.is_suspect),
            is_trial,
        }));
        self.overlap_cap = self.overlap_cap.map(|(most, orders)| match orders < CALM_ORDERS {
            true => (most, orders + 1),
            false => (most.saturating_mul(2), 0),
        });
        let lease_s = grant.as_ref().filter(|_| !is_trial).and_then(|grant| {
            let expected_s = self.estimator.planning_rate().map(|rate| grant.count() as f64 / rate);
            self.supervisor.lease_s(expected_s, self.interval_scale)
        });
        let lease = lease_s.map_or(Lease::Unlimited, |lease_s| Lease::Until(now_s + lease_s));
        (self.worker, self.holding.order) = (Worker::Computing { seen: 0.0, lease }, grant);
    }
}
