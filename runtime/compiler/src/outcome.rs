//! Turns the stored words of a finished sum into its result.

use std::borrow::Cow;

use hetrun_core::Join;

use crate::constants::Header;
use crate::program::Program;
use crate::reducer::{Pass, Reducer};

/// What a finished sum holds.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome<'a> {
    /// [`Program::columns`] numbers for each output.
    pub values: Cow<'a, [f64]>,
    /// If they were asked for, the row of the item behind each value, or -1.
    pub indices: Vec<i64>,
    /// The calls of `add` whose index lay outside the outputs, if the program counts them.
    pub outside: Option<u64>,
}

impl Program {
    /// Whether the result is the stored sums as they are.
    pub fn is_plain_sum(&self) -> bool {
        self.reducer.pass == Pass::Whole
            && self.reducer.join() == Join::AddFloats
            && !self.has_item_outputs()
    }

    /// The result, from the last round's `constants`, and its `sums` or any `item_outputs`.
    pub fn outcome<'a>(
        &self,
        constants: &[u8],
        sums: &'a [f64],
        item_outputs: &[f64],
    ) -> Outcome<'a> {
        let (reducer, words) = (self.reducer, self.reducer.words());
        let (mut values, mut indices) = (Vec::new(), Vec::new());
        if self.is_plain_sum() {
            let (values, misses) = sums.split_at(self.outputs() * words);
            let outside = misses.first().map(|sum| self.outside(*sum));
            return Outcome { values: values.into(), indices, outside };
        }
        values.reserve_exact(self.outputs() * self.columns());
        if self.has_two_rounds() {
            let place = Header::of(constants).unwrap_or_default().peaks;
            let peaks = constants[place..].chunks(reducer.values * self.precision().bytes());
            for (words, peaks) in sums.chunks(words).zip(peaks) {
                let peaks: Vec<f64> = self.precision().values(peaks).collect();
                reducer.decode_weights(words, &peaks, self.digit(), &mut values);
            }
        } else if self.has_item_outputs() {
            let mut places = vec![0; self.targets()];
            (0..).zip(self.target_rows(constants)).for_each(|(at, row)| places[row as usize] = at);
            for place in places {
                reducer.decode(&item_outputs[place * words..][..words], &mut values, &mut indices);
            }
        } else {
            sums.chunks(words).for_each(|words| reducer.decode(words, &mut values, &mut indices));
        }
        Outcome { values: values.into(), indices, outside: None }
    }

    /// The result of a sum without pairs.
    pub fn empty_outcome(&self) -> Outcome<'static> {
        let reducer = Reducer { pass: Pass::Whole, ..self.reducer };
        let (mut values, mut indices) = (Vec::new(), Vec::new());
        reducer.decode(&vec![0.0; reducer.words()], &mut values, &mut indices);
        let (values, indices) = (values.repeat(self.outputs()), indices.repeat(self.outputs()));
        Outcome { values: values.into(), indices, outside: self.counts_misses.then_some(0) }
    }

    /// What the second round needs of the first round's `sums`.
    pub fn peaks(&self, sums: &[f64]) -> Vec<u8> {
        let (mut peaks, mut bytes) = (Vec::new(), Vec::new());
        self.reducer.decode(sums, &mut peaks, &mut Vec::new());
        let of_outputs = peaks.chunks(self.reducer.words());
        let scales = of_outputs.flat_map(|peaks| self.reducer.scales(peaks, self.precision()));
        scales.for_each(|scale| self.precision().append(scale, &mut bytes));
        bytes
    }

    /// With a cut-off, the row of the target that each of the job's items is. Otherwise empty.
    pub fn target_rows(&self, constants: &[u8]) -> Vec<u32> {
        let place = Header::of(constants).unwrap_or_default().target_rows;
        let count = if self.names.has_cutoff { self.targets() } else { 0 };
        bytemuck::pod_collect_to_vec(&constants[place..][..count * size_of::<u32>()])
    }

    /// The calls of `add` that missed the outputs, from the `sum` that follows those.
    pub fn outside(&self, sum: f64) -> u64 {
        (sum / 2_f64.powi(self.miss_exponent())) as u64
    }

    /// The cause of the failure that a kernel reports with these `bits`, which `context.h`
    /// describes. `item` is the row for which `add` got NaN.
    pub fn failure(&self, bits: u32, item: usize) -> String {
        let array = (bits.trailing_zeros() as usize).checked_sub(1);
        match array.and_then(|array| self.names.arrays.get(array)) {
            Some((name, _)) => {
                format!("an index lies outside {}", self.caller.named("array", name))
            }
            None => {
                format!("scatter passed NaN to add as an index, for item {item} (counted from 0)")
            }
        }
    }
}
