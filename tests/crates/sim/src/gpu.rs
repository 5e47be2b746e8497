//! A simulated GPU's memory and stream.

use std::ops::Range;

use hetrun_core::{Compute, Fault, UnitSet};

use crate::Device;

const LAUNCH_S: f64 = 0.05;

/// When an order ends, and how if it ends badly.
pub(crate) type End = (f64, Option<Fault>);

#[derive(Default)]
pub(crate) struct Gpu {
    held: UnitSet,
    /// The launch that runs on after the reply, and its end.
    pub(crate) queued: Option<(Range<u64>, End)>,
}

impl Gpu {
    /// When the queued launch has been waited for.
    pub(crate) fn finish(&mut self, now_s: f64) -> End {
        self.queued.take().map_or((now_s, None), |(_, (end_s, fault))| (end_s.max(now_s), fault))
    }

    /// Takes an order that arrives at `from_s`. Returns its end, and the units that it uploads.
    pub(crate) fn compute(
        &mut self,
        from_s: f64,
        order: &Compute,
        model: &Device,
        poison: Option<u64>,
    ) -> (End, u64) {
        if order.is_first {
            self.queued = None;
        }
        let (units, (start_s, earlier_fault)) = (order.units.clone(), self.finish(from_s));
        if earlier_fault.is_some() {
            return ((start_s, earlier_fault), 0);
        }
        let uploads: u64 = self.held.gaps(&units).map(|gap| gap.end - gap.start).sum();
        self.held.insert(units.clone());
        let start_s = start_s + uploads as f64 / model.upload_rate.expect("it is a GPU");
        let end_of = |end: u64| {
            let reached = poison.filter(|unit| (units.start..end).contains(unit));
            let count = reached.unwrap_or(end) - units.start;
            (model.finish_s(start_s, count as f64), reached.map(|_| Fault::Own))
        };
        if order.is_suspect || order.is_trial {
            return (end_of(units.end), uploads);
        }
        let last = units.end - ((model.rate * LAUNCH_S) as u64).clamp(1, units.end - units.start);
        self.queued = Some((last..units.end, end_of(units.end)));
        (end_of(last), uploads)
    }
}
