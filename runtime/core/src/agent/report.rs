//! What an agent measures and tells the master, and when it asks for more.

use super::{Action, Agent, Supply, Unfinished, Worker};
use crate::rate::RateEstimator;
use crate::{Status, ToMaster, count_units};

/// The agent asks for more when the worker has this much left: several times the master's
/// longest sleep, yet late enough that the grant is sized from a fresh rate.
const PREFETCH_S: f64 = 0.025;
/// A worker shows its progress in slices, and so may be this much further than it seems.
const UNSEEN_S: f64 = 0.04;
/// A busy device reports no more often than this, however often its worker is looked at.
const STATUS_INTERVAL_S: f64 = 0.09;
/// Uneven items that go this many times faster than expected make the old rate worthless.
const SPEED_UP_MAX: f64 = 4.0;
/// So do those that go this many times slower. One long item among short ones seldom does.
const SLOWDOWN_MAX: f64 = 100.0;

impl Agent {
    pub(super) fn sample(&mut self, now_s: f64, units: f64) {
        let time_s = now_s - std::mem::replace(&mut self.sampled_s, now_s);
        self.busy_s += time_s;
        self.unsampled_s += time_s;
        if units > 0.0 {
            let expected = self.estimator.rate().map_or(0.0, |rate| rate * self.unsampled_s);
            if self.supervisor.rules.has_uneven_items && expected > SLOWDOWN_MAX * units {
                self.estimator = RateEstimator::default();
            }
            self.estimator.record(units, std::mem::take(&mut self.unsampled_s));
            self.supervisor.record_pause(now_s - std::mem::replace(&mut self.progress_s, now_s));
            self.computed += units;
        }
    }

    /// Whether a reply shows that the items of the order were far cheaper than those before.
    pub(super) fn has_sped_up(&self, now_s: f64, unfinished: &Unfinished) -> bool {
        let Some((grant, rate)) = self.holding.order.as_ref().zip(self.estimator.rate()) else {
            return false;
        };
        let is_whole = self.finished_by(unfinished).gaps(&grant.units).next().is_none();
        let expected = rate * (now_s - self.sampled_s);
        self.supervisor.rules.has_uneven_items
            && is_whole
            && grant.count() as f64 > SPEED_UP_MAX * expected
    }

    /// When to ask for the next grant, if that can be told yet.
    pub(super) fn request_at_s(&self) -> Option<f64> {
        if self.supply != Supply::Open || !self.report.readiness.takes_grants() || self.is_overrun {
            return None;
        }
        let backlog = self.granted as f64 - self.computed;
        if backlog <= 0.0 || !self.holding.has_new_units() {
            return Some(0.0);
        }
        let rate = match self.supervisor.rules.has_uneven_items {
            true => self.estimator.planning_rate(),
            false => self.estimator.rate(),
        };
        let rate = rate.filter(|_| self.worker != Worker::Starting)?;
        let is_midway = matches!(self.worker, Worker::Computing { seen, .. } if seen > 0.0);
        let unseen_s = if is_midway { UNSEEN_S } else { 0.0 };
        Some(self.sampled_s + backlog / rate - unseen_s - self.interval_scale * PREFETCH_S)
    }

    pub(super) fn status(&self, now_s: f64) -> Status {
        let rate = self.estimator.rate();
        let time_for = |units: f64| rate.map_or(0.0, |rate| units / rate);
        let expected_s = match &self.worker {
            Worker::Computing { seen, .. } => {
                time_for(count_units(&self.holding.given()) as f64 - seen)
            }
            Worker::HandingOver if self.supervisor.rules.has_uneven_items => self.hand_over_s,
            Worker::HandingOver => {
                self.hand_over_s + time_for(count_units(&self.holding.under_way) as f64)
            }
            _ => 0.0,
        };
        let silent_s = if self.is_waiting_for_worker() { now_s - self.progress_s } else { 0.0 };
        let backlog = self.granted as f64 - self.computed;
        let backlog_s = self.estimator.cautious_rate().map_or(0.0, |rate| backlog / rate);
        Status {
            rate: self.estimator.planning_rate(),
            computed: self.computed,
            busy_s: self.busy_s,
            left_s: (backlog_s - silent_s.min(expected_s)).max(0.0),
            overdue_s: (silent_s - expected_s).max(0.0),
            is_overrun: self.is_overrun,
        }
    }

    pub(super) fn report_if_due(&mut self, now_s: f64) {
        // Each sample of a slowing worker moves the moment a little later. Without the margin
        // the agent would chase it in ever shorter sleeps.
        let request = self.request_at_s().is_some_and(|at_s| at_s <= now_s + PREFETCH_S / 4.0);
        let ToMaster { round, readiness, ref committed, ref released, ref returned, .. } =
            self.report;
        let has_changed = [committed, released, returned].iter().any(|units| !units.is_empty())
            || (readiness, self.is_overrun) != self.reported;
        let is_due = !self.owns_nothing()
            && now_s >= self.reported_s + self.interval_scale * STATUS_INTERVAL_S;
        if request || has_changed || is_due {
            if request {
                self.supply = Supply::Asked;
            }
            (self.reported_s, self.reported) = (now_s, (readiness, self.is_overrun));
            let next = ToMaster { round, readiness, ..ToMaster::default() };
            let report = std::mem::replace(&mut self.report, next);
            self.actions.push_back(Action::Send(ToMaster {
                status: self.status(now_s),
                request,
                ..report
            }));
        }
    }
}
