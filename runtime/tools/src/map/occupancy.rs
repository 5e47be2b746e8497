//! How busy a device's slots were over time, in bounded memory, for the report's timeline.

use hetrun_core::timeline::Span;

/// The most intervals for one device. They double in length when the job outgrows them.
const INTERVALS_MAX: usize = 40;
const FIRST_INTERVAL_S: f64 = 0.01;

#[derive(Clone, Copy, Default)]
struct Interval {
    /// Over all slots.
    busy_s: f64,
    ended: u64,
}

pub(super) struct Occupancy {
    intervals: Vec<Interval>,
    interval_s: f64,
}

impl Default for Occupancy {
    fn default() -> Self {
        Self { intervals: Vec::new(), interval_s: FIRST_INTERVAL_S }
    }
}

impl Occupancy {
    /// A task has run from `start_s`, which is not negative, to `end_s`.
    pub(super) fn add(&mut self, start_s: f64, end_s: f64) {
        while end_s >= self.interval_s * INTERVALS_MAX as f64 {
            let join = |pair: &[Interval]| Interval {
                busy_s: pair.iter().map(|it| it.busy_s).sum(),
                ended: pair.iter().map(|it| it.ended).sum(),
            };
            self.intervals = self.intervals.chunks(2).map(join).collect();
            self.interval_s *= 2.0;
        }
        let [first, last] = [start_s, end_s].map(|time_s| (time_s / self.interval_s) as usize);
        self.intervals.resize(self.intervals.len().max(last + 1), Interval::default());
        for at in first..=last {
            let from_s = at as f64 * self.interval_s;
            let overlap_s = end_s.min(from_s + self.interval_s) - start_s.max(from_s);
            self.intervals[at].busy_s += overlap_s.max(0.0);
        }
        self.intervals[last].ended += 1;
    }

    /// For a device of so many `slots`, in a job that ran from `origin_s` for `length_s`. A span's
    /// busy time is the mean of the slots', and its amount the tasks that ended in it.
    pub(super) fn spans(&self, slots: usize, origin_s: f64, length_s: f64) -> Vec<Span> {
        let span = |(at, interval): (usize, &Interval)| {
            let [start_s, end_s] =
                [at, at + 1].map(|at| origin_s + (at as f64 * self.interval_s).min(length_s));
            let busy_s = interval.busy_s / slots as f64;
            Span { busy_s, ..Span::new(start_s, end_s, interval.ended as f64) }
        };
        self.intervals.iter().enumerate().filter(|(_, it)| it.busy_s > 0.0).map(span).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_task_keeps_one_of_two_slots_busy_after_the_short_ones() {
        let mut occupancy = Occupancy::default();
        (0..500).for_each(|task| occupancy.add(f64::from(task) / 10.0, f64::from(task + 1) / 10.0));
        occupancy.add(0.0, 100.0);
        let spans = occupancy.spans(2, 7.0, 100.0);
        assert!(spans.len() <= INTERVALS_MAX);
        assert_eq!(spans.iter().map(|span| span.amount).sum::<f64>(), 501.0);
        assert_eq!((spans[0].start_s, spans[spans.len() - 1].end_s), (7.0, 107.0));
        for span in spans.iter().filter(|span| span.end_s < 57.0 || span.start_s > 57.0) {
            let expected = if span.end_s < 57.0 { 1.0 } else { 0.5 };
            assert!((span.busy_s / (span.end_s - span.start_s) - expected).abs() < 1e-9);
        }
    }
}
