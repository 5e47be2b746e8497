//! The threads of a simulated CPU worker, which take a user's items from a queue one at a time.

use std::ops::Range;

use hetrun_core::{Compute, Unfinished};

/// How long the worker waits for its other threads when the queue has run dry.
const GRACE_S: f64 = 5e-4;

/// Says when a thread that begins a unit at some time has finished it.
pub(crate) type Timing<'a> = &'a dyn Fn(u64, f64) -> f64;

pub(crate) struct QueueWorker {
    threads: usize,
    waiting: Range<u64>,
    returned: Range<u64>,
    /// Each unit that a thread is at, and when that ends.
    under_way: Vec<(u64, f64)>,
    /// Since the last hand-over.
    pub(crate) finished: Vec<u64>,
    /// How many units have been finished since the last order.
    pub(crate) done_in_order: u64,
    /// Whether any has been since the last reply.
    has_news: bool,
    order: Option<Compute>,
    is_ending: bool,
    is_cancelled: bool,
}

impl QueueWorker {
    pub(crate) fn new(threads: usize) -> Self {
        Self {
            threads,
            waiting: 0..0,
            returned: 0..0,
            under_way: Vec::new(),
            finished: Vec::new(),
            done_in_order: 0,
            has_news: false,
            order: None,
            is_ending: false,
            is_cancelled: false,
        }
    }

    /// Finishes the next unit if that is by `until_s`, and returns when.
    fn step(&mut self, until_s: f64, timing: Timing<'_>) -> Option<f64> {
        let ends = self.under_way.iter().enumerate().filter(|(_, unit)| unit.1 <= until_s);
        let (index, _) = ends.min_by(|a, b| a.1.1.total_cmp(&b.1.1))?;
        let (unit, end_s) = self.under_way.swap_remove(index);
        self.finished.push(unit);
        (self.done_in_order, self.has_news) = (self.done_in_order + 1, true);
        self.under_way.extend(self.waiting.next().map(|next| (next, timing(next, end_s))));
        Some(end_s)
    }

    pub(crate) fn advance(&mut self, now_s: f64, timing: Timing<'_>) {
        while self.step(now_s, timing).is_some() {}
    }

    pub(crate) fn compute(&mut self, now_s: f64, order: Compute, timing: Timing<'_>) {
        if order.is_first && order.under_way_units == 0 {
            self.under_way.clear();
            self.finished.clear();
        }
        (self.waiting, self.done_in_order) = (order.units.clone(), 0);
        (self.order, self.is_ending, self.is_cancelled) = (Some(order), false, false);
        let begun = self.waiting.by_ref().take(self.threads - self.under_way.len());
        self.under_way.extend(begun.map(|unit| (unit, timing(unit, now_s))));
    }

    pub(crate) fn end_early(&mut self, is_cancelled: bool) {
        if self.order.as_ref().is_some_and(|order| is_cancelled || !order.is_trial) {
            (self.is_ending, self.is_cancelled) = (true, self.is_cancelled || is_cancelled);
            if !self.waiting.is_empty() {
                self.returned = std::mem::take(&mut self.waiting);
            }
        }
    }

    pub(crate) fn delay(&mut self, time_s: f64) {
        self.under_way.iter_mut().for_each(|(_, end_s)| *end_s += time_s);
    }

    /// When the worker will reply to its order to compute, if it has one and nothing else happens.
    pub(crate) fn reply_s(&self, mut now_s: f64, timing: Timing<'_>) -> Option<f64> {
        let order = self.order.as_ref()?;
        let mut future = self.forecast();
        let may_leave = !order.is_suspect && !self.is_cancelled;
        let mut deadline_s = if may_leave && self.is_ending { now_s } else { f64::INFINITY };
        while !future.under_way.is_empty() {
            let has_room = future.under_way.len() < self.threads;
            if may_leave && has_room && (future.has_news || !order.units.is_empty()) {
                deadline_s = deadline_s.min(now_s + GRACE_S);
            }
            let Some(end_s) = future.step(deadline_s, timing) else { return Some(deadline_s) };
            now_s = end_s;
        }
        Some(now_s)
    }

    /// When a thread will have finished `unit`, if the worker has it.
    pub(crate) fn end_of(&self, unit: u64, timing: Timing<'_>) -> Option<f64> {
        let mut future = self.forecast();
        while future.waiting.contains(&unit) {
            future.step(f64::INFINITY, timing)?;
        }
        future.under_way.iter().find(|other| other.0 == unit).map(|other| other.1)
    }

    /// A copy to run ahead, without what it has finished.
    fn forecast(&self) -> Self {
        let (waiting, under_way) = (self.waiting.clone(), self.under_way.clone());
        Self { waiting, under_way, has_news: self.has_news, ..Self::new(self.threads) }
    }

    pub(crate) fn reply(&mut self) -> Unfinished {
        assert!(self.waiting.is_empty(), "the worker replied with units still waiting");
        (self.order, self.has_news) = (None, false);
        Unfinished {
            returned: std::mem::take(&mut self.returned),
            under_way: self.under_way.iter().map(|(unit, _)| *unit..unit + 1).collect(),
            is_full: self.under_way.len() == self.threads,
        }
    }
}
