//! Chooses how many items a thread takes at once, or how many outputs.
//!
//! A call of the kernel cannot be cut short, and cheap items may be followed by costly ones. So a
//! slice is as small as it can be without the cost of calling showing. That cost is measured, since
//! a user's kernel may have any: it is what one item alone takes beyond its part of a larger slice.

/// A slice takes so many times the fixed cost of a call, but no longer than `SLICE_MAX_S`.
const WORK_PER_CALL: f64 = 100.0;
const SLICE_MAX_S: f64 = 0.03;
/// In a first round, each thread may spend this long in each chunk on making slices smaller still.
const CAUTION_S: f64 = 5e-4;
/// It may also spend this long in the whole round on cutting its part into up to so many slices.
const ROUND_CAUTION_S: f64 = 0.02;
const ROUND_SLICES: f64 = 256.0;
/// Taking a slice from the queue, and joining one of its sums to the others.
const TAKE_S: f64 = 1e-7;
const JOIN_S: f64 = 2.5e-10;
/// One call in so many is of a single step, and the calls whose numbers are four times a power of
/// it try a larger slice.
const SAMPLE_CALLS: u64 = 16;
/// Such a try has enough steps to fill a vector, unless they take too long. Steps under
/// `TRY_STEP_MIN_S` need none, since their slices are long enough anyway.
const TRY_STEPS: f64 = 32.0;
const TRY_S: f64 = 0.016;
const TRY_STEP_MIN_S: f64 = 5e-7;
/// A try takes at most one in so many parts of a thread's share, since its steps may be costly.
const TRY_PARTS: f64 = 8.0;
/// The first try of outputs may take more.
const WIDE_TRY_PARTS: f64 = 4.0;
/// So many outputs fill the vectors of a kernel. A slice has a multiple of this where it can.
pub(super) const VECTOR_STEPS: usize = 64;

/// It counts in steps, each of the fewest items that the kernel may get.
#[derive(Debug)]
pub(super) struct Pacer {
    threads: usize,
    /// What the queue itself spends on a slice.
    own_s: f64,
    slice_max_s: f64,
    /// Whether the first try fills a vector, however long that takes.
    has_wide_try: bool,
    /// While a try is due, the steps of the largest that fell short.
    tried_steps: Option<f64>,
    /// The steps of the round, if it is a first one.
    first_round_steps: Option<usize>,
    calls: u64,
    /// The shortest call so far, and the shortest time for each step of a call.
    call_min_s: f64,
    step_min_s: f64,
    /// The time for each step of the latest call.
    step_s: f64,
    /// The size that the time of a slice calls for.
    steps: f64,
}

impl Pacer {
    pub(super) fn new(threads: usize, outputs: usize, first_round_steps: Option<usize>) -> Self {
        // The threads take turns at the queue.
        let own_s = (TAKE_S + JOIN_S * outputs as f64) * (1.0 + threads as f64 / 8.0);
        let (call_min_s, step_min_s, step_s) = (f64::MAX, f64::MAX, f64::MAX);
        Self {
            threads,
            own_s,
            slice_max_s: SLICE_MAX_S,
            has_wide_try: false,
            tried_steps: None,
            first_round_steps,
            calls: 0,
            call_min_s,
            step_min_s,
            step_s,
            steps: 1.0,
        }
    }

    /// Lets a slice take `time_s`, if the cost of a call asks for that.
    pub(super) fn allowing(self, time_s: f64) -> Self {
        Self { slice_max_s: time_s.max(SLICE_MAX_S), ..self }
    }

    /// For steps that are outputs. A kernel may compute many in the time of one, however long that is.
    pub(super) fn for_outputs(self) -> Self {
        Self { slice_max_s: f64::INFINITY, has_wide_try: true, ..self }
    }

    fn fixed_s(&self) -> f64 {
        // A call of two steps shows only half of the cost.
        self.own_s + 2.0 * (self.call_min_s - self.step_min_s)
    }

    /// The steps of the next slice, when so many are `left` of a `chunk`.
    pub(super) fn next(&mut self, chunk: usize, left: usize) -> usize {
        self.calls += 1;
        let (threads, left) = (self.threads as f64, left as f64);
        let cautious = self.first_round_steps.map_or(f64::MAX, |all| {
            let of_round = all as f64 / (ROUND_CAUTION_S / self.fixed_s()).min(ROUND_SLICES);
            of_round.min(chunk as f64 * self.fixed_s() / CAUTION_S) / threads
        });
        // The threads should run out together.
        let fair = match self.threads {
            1 => left,
            _ => (left / (2.0 * threads)).max(4.0 * self.fixed_s() / self.step_s),
        };
        let usual = self.steps.min(cautious).min(fair);
        let steps = if let Some(steps) = self.next_try(left / threads) {
            usual.max(steps)
        } else if self.calls < 4 || self.calls.is_multiple_of(SAMPLE_CALLS) {
            1.0
        } else {
            usual
        };
        (steps as usize).max(1)
    }

    /// The steps of a try, if one is due and fits a thread's `part` of what is left. Until a try
    /// has had its full size, another follows as soon as one of twice the size fits.
    fn next_try(&mut self, part: f64) -> Option<f64> {
        // A try that is held up shows no fixed cost. Where that may be great, it is soon repeated.
        let may_be_stuck = !self.has_wide_try && self.slice_max_s > SLICE_MAX_S && self.steps < 4.0;
        if self.calls == 4 * SAMPLE_CALLS.pow(self.calls.ilog(SAMPLE_CALLS))
            || (may_be_stuck && self.calls % SAMPLE_CALLS == 4)
        {
            self.tried_steps = Some(1.0);
        }
        let tried = self.tried_steps.filter(|_| self.step_s < f64::MAX)?;
        let (full, parts) = match self.has_wide_try && self.calls < 4 * SAMPLE_CALLS {
            true => (VECTOR_STEPS as f64, WIDE_TRY_PARTS),
            false => ((TRY_S / self.step_s).clamp(2.0, TRY_STEPS), TRY_PARTS),
        };
        if tried >= full || !(TRY_STEP_MIN_S..self.slice_max_s).contains(&self.step_s) {
            self.tried_steps = None;
            return None;
        }
        // Slow calls make the chunks small, so there the least try may take a thread's whole part.
        let room = (part / parts).max(if may_be_stuck { part.min(2.0) } else { 0.0 });
        let steps = Some(full.min(room)).filter(|it| *it >= full.min(2.0 * tried))?;
        self.tried_steps = Some(steps).filter(|steps| *steps < full);
        Some(steps)
    }

    /// Records that a slice of so many `steps` took `time_s`.
    pub(super) fn record(&mut self, steps: usize, time_s: f64) {
        let (steps, time_s) = (steps as f64, time_s.max(1e-9));
        self.step_s = time_s / steps;
        self.call_min_s = self.call_min_s.min(time_s);
        self.step_min_s = self.step_min_s.min(self.step_s);
        let growth = ((WORK_PER_CALL * self.fixed_s()).min(self.slice_max_s) / time_s).min(4.0);
        // A slice that was cut short says nothing about how long a whole one may be.
        if growth < 1.0 || steps * growth > self.steps {
            self.steps = steps * growth;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// The slices of one chunk on one thread, if a call on some items takes `cost_s` of them.
    fn slices(items: usize, cost_s: impl Fn(Range<usize>) -> f64) -> Vec<(usize, f64)> {
        slices_of(Pacer::new(1, 1, Some(items)), items, cost_s)
    }

    fn slices_of(
        mut pacer: Pacer,
        items: usize,
        cost_s: impl Fn(Range<usize>) -> f64,
    ) -> Vec<(usize, f64)> {
        let (mut next, mut all) = (0, Vec::new());
        while next < items {
            let wanted = pacer.next(items, items - next);
            // The queue rounds it in this way.
            let count = if wanted < 16 { wanted } else { wanted / 16 * 16 }.min(items - next);
            all.push((count, cost_s(next..next + count)));
            pacer.record(count, cost_s(next..next + count));
            next += count;
        }
        all
    }

    fn total_s(slices: &[(usize, f64)]) -> f64 {
        slices.iter().map(|slice| slice.1).sum()
    }

    #[test]
    fn costly_items_after_free_ones_come_one_at_a_time() {
        for free in [0, 1, 56, 700, 2000] {
            let cost = |item| if item < free { 2e-9 } else { 1.0 };
            let all = slices(free + 8, |items| 4e-8 + items.map(cost).sum::<f64>());
            assert!(all.iter().all(|slice| slice.1 < 1.5), "after {free}");
        }
    }

    #[test]
    fn slices_stay_small_in_a_short_job_although_calls_are_costly() {
        let all =
            slices(2200, |items| 1e-4 + 0.05 * items.filter(|item| *item >= 2000).count() as f64);
        assert!(all.iter().all(|slice| slice.1 < 1.3) && total_s(&all) < 10.05);
    }

    #[test]
    fn a_fixed_cost_of_calling_stays_small() {
        for (call_s, item_s) in [(4e-8, 1e-9), (1e-5, 1e-8), (1e-4, 1e-5)] {
            let items = (0.25 / item_s) as usize;
            let all = slices(items, |items| call_s + item_s * items.len() as f64);
            let most_s = 0.25 * 1.02 + ROUND_CAUTION_S / 2.0;
            assert!(total_s(&all) < most_s, "{call_s} and {item_s}: {}", total_s(&all));
        }
    }

    #[test]
    fn a_long_pass_over_a_large_output_is_not_taken_for_a_costly_item() {
        let pacer = Pacer::new(1, 0, Some(10_000)).allowing(1.0);
        let all = slices_of(pacer, 10_000, |items| 0.05 + 1e-3 * items.len() as f64);
        assert!(total_s(&all) < 11.5, "{all:?}");
    }

    #[test]
    fn a_try_that_a_small_chunk_has_no_room_for_comes_in_the_next() {
        let mut pacer = Pacer::new(1, 0, Some(1000)).allowing(1.0);
        let mut calls = 0;
        for chunk in [8, 992] {
            let mut left = chunk;
            while left > 0 {
                let steps = pacer.next(chunk, left).min(left);
                pacer.record(steps, 0.01);
                (left, calls) = (left - steps, calls + 1);
            }
        }
        assert!(calls < 30, "{calls}");
    }

    /// A chunk takes a second, so slow calls of one item leave each thread only a few items.
    #[test]
    fn a_slow_pass_over_a_large_output_is_found_in_the_small_chunks_that_it_causes() {
        for (threads, call_s) in [(1, 0.1), (2, 0.1), (2, 0.3), (64, 0.1)] {
            let mut pacer = Pacer::new(threads, 0, Some(100_000)).allowing(1.0);
            let chunk = (threads as f64 / call_s) as usize;
            let mut calls = 0;
            for _ in 0..20 {
                let mut left = chunk;
                while left > 0 {
                    let steps = pacer.next(chunk, left).min(left);
                    pacer.record(steps, call_s);
                    (left, calls) = (left - steps, calls + 1);
                }
            }
            assert!(calls < 20 * chunk * 3 / 4, "{threads} threads, {call_s} s: {calls} calls");
        }
    }

    #[test]
    fn slices_of_outputs_fill_a_vector_however_long_one_takes() {
        let pacer = Pacer::new(1, 0, Some(4096)).for_outputs();
        let cost_s = |outputs: Range<usize>| (outputs.len() / 64 + outputs.len() % 64) as f64;
        let all = slices_of(pacer, 4096, cost_s);
        assert!(total_s(&all) < 4096.0 / 16.0, "{all:?}");
    }

    #[test]
    fn slices_fill_a_vector_that_only_whole_groups_of_items_use() {
        let all = slices(100_000, |items| 2e-5 * (items.len() / 16 + items.len() % 16) as f64);
        assert!(total_s(&all) < 1.15 * 2e-5 * 100_000.0 / 16.0, "{}", total_s(&all));
    }

    #[test]
    fn a_pass_over_a_large_output_is_found_though_the_first_tries_are_held_up() {
        let (mut pacer, mut left, mut calls) =
            (Pacer::new(2, 0, None).allowing(0.24), 2_500_000, 0);
        while left > 0 {
            let steps = pacer.next(2_500_000, left).min(left);
            let held_up_s = if steps > 1 && calls < 70 { 0.03 } else { 0.0 };
            pacer.record(steps, 3e-3 + 2e-9 * steps as f64 + held_up_s);
            (left, calls) = (left - steps, calls + 1);
        }
        assert!(calls < 150, "{calls} calls");
    }
}
