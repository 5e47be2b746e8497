//! How an agent gives units up: those not begun when a chunk ends early, and all when work is lost.

use std::ops::Range;

use super::{Action, Agent, Lease, Worker, WorkerState};
use crate::{Readiness, count_units};

/// A recalled worker with even items counts as frozen if it is overdue by this much, or has not
/// ended its order this long after it was asked to. A GPU needs two launches for that.
const FROZEN_S: f64 = 0.15;
/// A worker is asked to share its units no more often than this.
const RECALL_INTERVAL_S: f64 = 0.045;

impl Agent {
    /// Gives up what has not been begun. Only a worker that cannot help loses its work.
    pub(super) fn obey_recall(&mut self, now_s: f64) {
        // The worker has caught up since the report that the master acted on.
        if self.owns_nothing() || self.worker == Worker::Idle {
            return;
        }
        let is_deaf = matches!(self.worker, Worker::Computing { lease: Lease::Ended(at_s), .. } if now_s - at_s > FROZEN_S);
        let is_late = is_deaf || self.status(now_s).overdue_s > FROZEN_S;
        let is_frozen = self.is_suspended || (is_late && !self.supervisor.rules.has_uneven_items);
        if self.worker != Worker::Starting && !is_frozen {
            // The master may have no other device for these units, and would recall them again at once.
            if now_s >= self.recalled_s + RECALL_INTERVAL_S {
                self.recalled_s = now_s;
                self.end_lease(now_s);
            }
            return;
        }
        self.release_all(now_s);
        self.report.readiness = Readiness::Away;
        if self.worker != Worker::Starting {
            self.worker = Worker::Cancelling;
            self.actions.push_back(Action::Cancel);
            self.enter(WorkerState::Unhealthy);
        }
    }

    /// Gives back all that the worker has not begun, and takes no more until it has room.
    pub(super) fn end_lease(&mut self, now_s: f64) {
        self.return_queue();
        if self.holding.order.is_some() {
            self.is_overrun = true;
            self.end_order(now_s);
        }
    }

    pub(super) fn end_order(&mut self, now_s: f64) {
        if let Worker::Computing { lease, .. } = &mut self.worker
            && !matches!(lease, Lease::Ended(_))
        {
            *lease = Lease::Ended(now_s);
            self.actions.push_back(Action::EndEarly);
        }
    }

    pub(super) fn return_queue(&mut self) {
        while let Some(grant) = self.holding.queue.pop_front() {
            self.give_back(grant.units);
        }
    }

    pub(super) fn give_back(&mut self, units: Range<u64>) {
        if !units.is_empty() {
            self.granted -= units.end - units.start;
            self.report.returned.insert(units);
        }
    }

    /// The partial goes too: the current chunk has been mixed into it.
    pub(super) fn release_all(&mut self, now_s: f64) {
        self.discarded_s = self.discarded_s(now_s);
        let released = self.holding.take_all();
        self.granted -= count_units(&released);
        (self.computed, self.unsampled_s, self.is_overrun) = (self.granted as f64, 0.0, false);
        self.report.released.extend(released);
    }
}
