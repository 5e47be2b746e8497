//! How an output's terms become its stored words, and those its result. `terms.h` is the device's side.

use std::f64::consts::LN_2;

use hetrun_core::{Error, Fold, Join, Number, Reduction};
use serde::{Deserialize, Serialize};

use crate::precision::Precision;
use crate::request::Request;

/// The most values of a term, and the most terms that are kept.
const COUNT_MAX: usize = 1024;
const LEAST: Fold = Fold { reduction: Reduction::Min, number: Number::Float };

/// A pass over all pairs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pass {
    /// The only one.
    Whole,
    /// The first of a reproducible sum of exponentials, which finds the greatest terms.
    Peaks,
    /// The second, which scales the terms by those.
    Weights,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reducer {
    pub reduction: Reduction,
    /// Those that the function gives for a pair.
    pub values: usize,
    pub has_indices: bool,
    pub pass: Pass,
}

impl Reducer {
    /// Refuses options that do not go together.
    pub fn of(request: &Request) -> Result<Self, Error> {
        let Request { reduction, values, has_indices, caller, .. } = *request;
        let reducer =
            Self { reduction, values: values.unwrap_or(1), has_indices, pass: Pass::Whole };
        let (name, option) = (caller.reduction(reduction), caller.option("values"));
        let cause = if !(1..=COUNT_MAX).contains(&reducer.values) {
            format!("{option} must be from 1 to {COUNT_MAX}")
        } else if !(1..=COUNT_MAX).contains(&reducer.kept()) {
            format!("{name} is out of range: from 1 to {COUNT_MAX} terms can be kept")
        } else if reducer.is_list() && reducer.values > 1 {
            format!("{name} ranks one value of each pair, so it cannot go with {option}")
        } else if reduction == Reduction::Softmax && reducer.values < 2 {
            let values = caller.option_with("values", "V");
            format!("{name} needs {values} of 2 or more: out[0] weights the values after it")
        } else if has_indices && (reduction == Reduction::Sum || reducer.has_exponents()) {
            let indices = caller.option("indices");
            format!("{indices} needs a reduction that keeps some terms, and {name} joins them all")
        } else {
            return Ok(reducer);
        };
        Err(Error::input(cause))
    }

    pub fn is_list(self) -> bool {
        matches!(self.reduction, Reduction::Smallest(_) | Reduction::Largest(_))
    }

    pub fn has_exponents(self) -> bool {
        matches!(self.reduction, Reduction::LogSumExp | Reduction::Softmax)
    }

    fn is_greatest_first(self) -> bool {
        matches!(self.reduction, Reduction::Max | Reduction::Largest(_)) || self.pass == Pass::Peaks
    }

    /// The terms that are kept of each value.
    pub fn kept(self) -> usize {
        match self.reduction {
            Reduction::Smallest(count) | Reduction::Largest(count) => count,
            _ => 1,
        }
    }

    /// The numbers in an output's result.
    pub fn columns(self) -> usize {
        self.values * self.kept() - usize::from(self.reduction == Reduction::Softmax)
    }

    pub fn join(self) -> Join {
        match (self.pass, self.reduction) {
            (Pass::Weights, _) | (_, Reduction::Sum) => Join::AddFloats,
            (Pass::Peaks, _) => Join::MaxBits,
            (_, Reduction::LogSumExp) => Join::Shifted(2),
            (_, Reduction::Softmax) => Join::Shifted(1 + self.values),
            _ if self.has_indices || self.kept() > 1 => Join::Best(self.kept()),
            _ => Join::MaxBits,
        }
    }

    /// The values that the loops get for a pair.
    pub fn loop_values(self) -> usize {
        if self.pass == Pass::Whole { self.values } else { 2 * self.values }
    }

    /// The words that are stored for an output.
    pub fn words(self) -> usize {
        match (self.join(), self.reduction) {
            (Join::Shifted(width), Reduction::Softmax) => width,
            (join, _) => self.loop_values() * join.width(),
        }
    }

    /// The macros that `terms.h` describes.
    pub fn macros(self) -> [(&'static str, usize); 13] {
        let join = self.join();
        [
            ("HETRUN_TERM_VALUES", self.values),
            ("HETRUN_VALUES", self.loop_values()),
            ("HETRUN_WORDS", self.words()),
            ("HETRUN_SUM", (join == Join::AddFloats).into()),
            ("HETRUN_BEST", matches!(join, Join::Best(_) | Join::MaxBits).into()),
            ("HETRUN_SHIFTED", matches!(join, Join::Shifted(_)).into()),
            ("HETRUN_KEPT", self.kept()),
            ("HETRUN_INDEXED", matches!(join, Join::Best(_)).into()),
            ("HETRUN_GROUP", if let Join::Shifted(width) = join { width - 1 } else { 1 }),
            ("HETRUN_GREATEST_FIRST", self.is_greatest_first().into()),
            ("HETRUN_EXPONENTS", self.has_exponents().into()),
            ("HETRUN_SOFTMAX", (self.reduction == Reduction::Softmax).into()),
            ("HETRUN_ROUND", self.pass as usize),
        ]
    }

    /// Appends the result of one output's `words` to `values`, and any row numbers to `indices`.
    /// This is not for [`Pass::Weights`].
    pub fn decode(self, words: &[f64], values: &mut Vec<f64>, indices: &mut Vec<i64>) {
        match self.join() {
            Join::Shifted(2) if self.reduction == Reduction::LogSumExp => {
                values.extend(words.chunks(2).map(|record| record[0] + record[1].ln()));
            }
            // Terms of infinity have no ratio.
            Join::Shifted(_) => {
                let weight = if words[0] == f64::INFINITY { f64::NAN } else { words[1] };
                values.extend(words[2..].iter().map(|sum| sum / weight));
            }
            join @ (Join::Best(_) | Join::MaxBits) => {
                for place in words.chunks(join.width().min(2)) {
                    let least = f64::from_bits(LEAST.decode(place[0]));
                    let value = if self.is_greatest_first() { 0.0 - least } else { least };
                    values.push(if value.is_nan() { f64::NAN } else { value });
                    // The complement of an empty place is -1.
                    indices.extend(self.has_indices.then(|| !place[1].to_bits() as i64));
                }
            }
            Join::AddFloats | Join::AddBits => values.extend(words),
        }
    }

    /// What the second round scales each value of an output by, from the `peaks` of the first: an
    /// exponent is lowered by its greatest, and a weighted value is divided by a bound of its size.
    pub fn scales(self, peaks: &[f64], precision: Precision) -> impl Iterator<Item = f64> {
        let (epsilon, least) = match precision {
            Precision::F32 => (f32::EPSILON.into(), f32::MIN_EXP),
            Precision::F64 => (f64::EPSILON, f64::MIN_EXP),
        };
        peaks.as_chunks().0.iter().enumerate().map(move |(value, &[exponent, size])| {
            if self.reduction == Reduction::LogSumExp || value == 0 {
                return exponent;
            }
            // More than the device may have lost in the logarithm and its sum.
            let rounding = 2.0 * epsilon * (exponent.abs() + 1000.0);
            let power = ((exponent - peaks[0] + rounding) / LN_2).ceil() + 1.0;
            let bound = 2_f64.powi(power.max(least.into()) as i32);
            if size.is_finite() && power.is_finite() { size.min(bound) } else { size }
        })
    }

    /// As [`Self::decode`] for [`Pass::Weights`], with the output's [`Self::scales`] as `peaks`, and the size of a `digit`.
    pub fn decode_weights(self, words: &[f64], peaks: &[f64], digit: f64, values: &mut Vec<f64>) {
        let sum = |value: usize| words[2 * value] + words[2 * value + 1] * digit;
        if self.reduction == Reduction::LogSumExp {
            let result = |(value, &peak): (usize, &f64)| match peak.is_finite() {
                true => peak + sum(value).ln(),
                false => peak,
            };
            values.extend(peaks.iter().enumerate().map(result));
        } else {
            let mean = |value: usize| match peaks[0].is_finite() && peaks[value].is_finite() {
                true => sum(value) / sum(0) * peaks[value],
                false => f64::NAN,
            };
            values.extend((1..self.values).map(mean));
        }
    }
}
