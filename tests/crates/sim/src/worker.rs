//! A simulated worker process. It knows nothing of rounds or owners, and sums what it is told to.

use std::ops::Range;

use hetrun_core::{Compute, DeviceId, Fault, Unfinished};

use crate::gpu::Gpu;
use crate::queue_worker::QueueWorker;
use crate::{Device, Scenario};

/// How long a worker takes to notice that its order is to end, if it shows its progress.
const NOTICE_S: f64 = 0.01;

pub(crate) struct Worker<'a> {
    scenario: &'a Scenario,
    model: &'a Device,
    is_broken: bool,
    pub(crate) incarnation: u32,
    /// What it has summed since its last hand-over, kept apart from the agent's belief.
    pub(crate) partial: Vec<Range<u64>>,
    /// When its current order ends, and how if it ends badly.
    pub(crate) ends: Option<(f64, Option<Fault>)>,
    /// The current order to compute, and when it starts to advance.
    computing: Option<(f64, Compute)>,
    returned: Range<u64>,
    queue: Option<QueueWorker>,
    gpu: Option<Gpu>,
    /// The units that it has uploaded, and that have yet to be counted.
    pub(crate) uploads: u64,
    /// When the order ends if it is a start or a hand-over, or is bound to fail.
    fixed_end: Option<(f64, Option<Fault>)>,
    frozen_s: Range<f64>,
}

impl<'a> Worker<'a> {
    pub(crate) fn start(
        now_s: f64,
        incarnation: u32,
        scenario: &'a Scenario,
        id: DeviceId,
    ) -> Self {
        let model = &scenario.devices[id];
        let ends = Some((now_s + model.start_s, None));
        Self {
            scenario,
            model,
            is_broken: scenario.faults.broken_device == Some(id),
            incarnation,
            partial: Vec::new(),
            ends,
            computing: None,
            returned: 0..0,
            queue: model.queue_threads.map(QueueWorker::new),
            gpu: model.upload_rate.map(|_| Gpu::default()),
            uploads: 0,
            fixed_end: ends,
            frozen_s: 0.0..0.0,
        }
    }

    /// Brings the queue up to date, lets `change` alter it, and finds out how the order ends now.
    fn change_queue(
        &mut self,
        now_s: f64,
        change: impl FnOnce(&mut QueueWorker, &dyn Fn(u64, f64) -> f64),
    ) {
        let (Some(queue), model, scenario) = (&mut self.queue, self.model, self.scenario) else {
            return;
        };
        let (threads, thaw_s) = (model.queue_threads.unwrap_or(1) as f64, self.frozen_s.end);
        let timing = |unit, start_s: f64| {
            model.finish_s(start_s.max(thaw_s), threads * scenario.cost_of(unit))
        };
        let poison = scenario.faults.poison;
        let crash_s = |queue: &QueueWorker| poison.and_then(|unit| queue.end_of(unit, &timing));
        queue.advance(crash_s(queue).map_or(now_s, |at_s| now_s.min(at_s.next_down())), &timing);
        change(queue, &timing);
        let reply = queue.reply_s(now_s, &timing).map(|at_s| (at_s.max(thaw_s), None));
        let crash = crash_s(queue).map(|at_s| (at_s, Some(Fault::Own)));
        let ends = crash.into_iter().chain(self.fixed_end.or(reply));
        self.ends = ends.min_by(|a, b| a.0.total_cmp(&b.0));
    }

    fn take_order(&mut self, end_s: f64, fault: Option<Fault>) {
        assert!(self.fixed_end.is_none(), "the worker got two orders at once");
        self.fixed_end = Some((end_s.max(self.frozen_s.end), fault));
        self.ends = self.fixed_end;
    }

    pub(crate) fn compute(&mut self, now_s: f64, order: Compute) {
        let (faults, units) = (&self.scenario.faults, order.units.clone());
        let (from_s, count) = (now_s + self.model.chunk_s, units.end - units.start);
        if order.is_first {
            self.partial.clear();
        }
        self.computing = Some((from_s, order.clone()));
        let (reached, fault) = match faults.poison.filter(|unit| units.contains(unit)) {
            _ if self.is_broken => (0, Some(Fault::Own)),
            _ if faults.memory_units.is_some_and(|most| count + order.under_way_units > most) => {
                (0, Some(Fault::Memory))
            }
            _ if self.queue.is_some() => {
                return self
                    .change_queue(now_s, |queue, timing| queue.compute(from_s, order, timing));
            }
            _ if self.gpu.is_some() => return self.compute_on_gpu(from_s, &order),
            Some(unit) => (unit - units.start, Some(Fault::Own)),
            None => (count, None),
        };
        self.take_order(self.model.finish_s(from_s, reached as f64), fault);
        self.partial.push(units);
    }

    fn compute_on_gpu(&mut self, from_s: f64, order: &Compute) {
        let gpu = self.gpu.as_mut().expect("it is a GPU");
        let ((end_s, fault), uploads) =
            gpu.compute(from_s, order, self.model, self.scenario.faults.poison);
        self.uploads += uploads;
        self.take_order(end_s, fault);
        self.partial.push(order.units.clone());
    }

    pub(crate) fn hand_over(&mut self, now_s: f64) {
        let (from_s, fault) = self.gpu.as_mut().map_or((now_s, None), |gpu| gpu.finish(now_s));
        self.take_order(from_s + self.model.hand_over_s, fault);
        self.computing = None;
        self.change_queue(now_s, |_, _| {});
    }

    /// The order has ended well.
    pub(crate) fn reply(&mut self, now_s: f64) -> Unfinished {
        let mut unfinished =
            Unfinished { returned: std::mem::take(&mut self.returned), ..Unfinished::default() };
        let queued = self.gpu.iter().flat_map(|gpu| &gpu.queued);
        unfinished.under_way.extend(queued.map(|(units, _)| units.clone()));
        let (is_hand_over, mut finished) = (self.computing.is_none(), Vec::new());
        (self.ends, self.fixed_end) = (None, None);
        self.change_queue(now_s, |queue, _| {
            unfinished = queue.reply();
            if is_hand_over {
                finished = std::mem::take(&mut queue.finished);
            }
        });
        self.partial.extend(finished.into_iter().map(|unit| unit..unit + 1));
        unfinished
    }

    /// Has the worker begin no more units. If the order `is_cancelled`, its sums may be anything.
    pub(crate) fn end_early(&mut self, now_s: f64, is_cancelled: bool) {
        if self.queue.is_some() {
            return self.change_queue(now_s, |queue, _| queue.end_early(is_cancelled));
        }
        let noticed_s = (now_s + NOTICE_S).max(self.frozen_s.end);
        if !self.model.shows_progress || self.ends.is_none_or(|(end_s, _)| end_s <= noticed_s) {
            return;
        }
        match (&self.computing, self.ends) {
            _ if is_cancelled => self.fixed_end = Some((noticed_s, None)),
            (Some((from_s, order)), Some((_, None))) if !order.is_trial => {
                let begun = (self.model.units_in(*from_s..noticed_s).ceil() as u64).max(1);
                let end = order.units.end.min(order.units.start + begun);
                let end_s = self.model.finish_s(*from_s, (end - order.units.start) as f64);
                self.fixed_end = Some((end_s.max(noticed_s), None));
                self.returned = end..order.units.end;
                self.partial.last_mut().expect("the order is in the partial").end = end;
            }
            _ => {}
        }
        self.ends = self.fixed_end;
    }

    pub(crate) fn freeze(&mut self, now_s: f64, time_s: f64) {
        self.change_queue(now_s, |queue, _| queue.delay(time_s));
        self.frozen_s = now_s..(now_s + time_s).max(self.frozen_s.end);
        self.fixed_end = self.fixed_end.map(|(end_s, fault)| (end_s.max(self.frozen_s.end), fault));
        self.ends = self.fixed_end;
        self.change_queue(now_s, |_, _| {});
    }

    /// The part of its units that it shows as finished, and whether it is seen to be stopped.
    pub(crate) fn progress(&mut self, now_s: f64) -> (f64, bool) {
        let is_frozen = self.frozen_s.contains(&now_s);
        let Some((from_s, order)) = self.computing.clone().filter(|_| self.model.shows_progress)
        else {
            return (0.0, is_frozen && self.queue.is_some());
        };
        let mut done =
            self.model.units_in(from_s..if is_frozen { self.frozen_s.start } else { now_s });
        // A look must not move the end of the order.
        let ends = self.ends;
        self.change_queue(now_s, |queue, _| done = queue.done_in_order as f64);
        self.ends = ends;
        let units = order.units.end - order.units.start + order.under_way_units;
        (done / units as f64, is_frozen && self.queue.is_some())
    }
}
