//! A simulated worker process. It knows nothing of rounds or owners, and sums what it is told to.

use std::ops::Range;

use hetrun_core::Fault;

use crate::{Device, Faults};

/// How long a worker takes to notice a cancel, if it shows its progress.
const CANCEL_S: f64 = 0.01;

pub(crate) struct Worker {
    pub(crate) incarnation: u32,
    /// What it has summed since its last hand-over, kept apart from the agent's belief.
    pub(crate) partial: Vec<Range<u64>>,
    /// When its current order ends, and how if it ends badly.
    pub(crate) ends: Option<(f64, Option<Fault>)>,
    /// When the current chunk starts to advance, and its size.
    computing: Option<(f64, f64)>,
    frozen_s: Range<f64>,
}

impl Worker {
    pub(crate) fn start(now_s: f64, incarnation: u32, model: &Device) -> Self {
        let ends = Some((now_s + model.start_s, None));
        Self { incarnation, partial: Vec::new(), ends, computing: None, frozen_s: 0.0..0.0 }
    }

    fn take_order(&mut self, end_s: f64, fault: Option<Fault>) {
        assert!(self.ends.is_none(), "the worker got two orders at once");
        self.ends = Some((end_s.max(self.frozen_s.end), fault));
    }

    pub(crate) fn compute(
        &mut self,
        now_s: f64,
        units: Range<u64>,
        model: &Device,
        faults: &Faults,
        is_broken: bool,
    ) {
        let (from_s, count) = (now_s + model.chunk_s, units.end - units.start);
        let (reached, fault) = match faults.poison.filter(|unit| units.contains(unit)) {
            _ if is_broken => (0, Some(Fault::Own)),
            _ if faults.memory_units.is_some_and(|most| count > most) => (0, Some(Fault::Memory)),
            Some(unit) => (unit - units.start, Some(Fault::Own)),
            None => (count, None),
        };
        self.take_order(model.finish_s(from_s, reached as f64), fault);
        self.computing = Some((from_s, count as f64));
        self.partial.push(units);
    }

    pub(crate) fn hand_over(&mut self, now_s: f64, model: &Device) {
        self.take_order(now_s + model.hand_over_s, None);
        self.computing = None;
    }

    pub(crate) fn cancel(&mut self, now_s: f64, model: &Device) {
        let noticed_s = (now_s + CANCEL_S).max(self.frozen_s.end);
        if model.shows_progress && self.ends.is_some_and(|(end_s, _)| noticed_s < end_s) {
            self.ends = Some((noticed_s, None));
        }
    }

    pub(crate) fn freeze(&mut self, now_s: f64, time_s: f64) {
        self.frozen_s = now_s..(now_s + time_s).max(self.frozen_s.end);
        self.ends = self.ends.map(|(end_s, fault)| (end_s.max(self.frozen_s.end), fault));
    }

    /// The part of its chunk that it shows as finished.
    pub(crate) fn progress(&self, now_s: f64, model: &Device) -> f64 {
        let until_s = if self.frozen_s.contains(&now_s) { self.frozen_s.start } else { now_s };
        let visible = self.computing.filter(|_| model.shows_progress);
        visible.map_or(0.0, |(from_s, units)| model.units_in(from_s..until_s) / units)
    }
}
