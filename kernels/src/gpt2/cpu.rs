//! The operations of `ops.rs` on a CPU, as loops that the compiler vectorises.
//!
//! Every value has one writer, and every sum a fixed order. So the threads change no bit.

use std::ops::Add;
use std::sync::LazyLock;

use rayon::prelude::*;

use crate::simd::{Isa, Lanes, Vectorised};

/// A row's running softmax: its largest logit, its sum of exponentials below that, and its target's logit.
pub const SCAN_VALUES: usize = 3;
/// The partial sums in a reduction.
const LANES: usize = 16;
/// The columns that a thread sums over all rows.
const STRIP_COLUMNS: usize = 64;
/// Beyond this `exp` is constant, which keeps its results' products clear of slow subnormals.
const EXPONENT_MAX: f32 = 50.0;
/// GELU is `x / (1 + exp(-x (LINEAR + CUBIC x²)))`.
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = 0.044_715 * LINEAR;

/// Runs `work`, which must be marked to be inlined, with the CPU's widest vectors.
#[inline(always)]
pub fn wide(work: impl FnOnce()) {
    struct Work<F>(F);
    impl<F: FnOnce()> Vectorised for Work<F> {
        #[inline(always)]
        fn run<V: Lanes>(self) {
            self.0()
        }
    }
    static ISA: LazyLock<Isa> = LazyLock::new(|| Isa::choose().unwrap_or(Isa::available()[0]));
    ISA.run(Work(work));
}

/// Has the threads run the body on each item of a parallel iterator, with the widest vectors.
macro_rules! each {
    ($item:pat in $items:expr => $body:block) => {
        $items.for_each(|$item| {
            wide(
                #[inline(always)]
                || $body,
            )
        })
    };
}

/// Within 2e-7 of the truth, relatively.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = x.clamp(-EXPONENT_MAX, EXPONENT_MAX);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let doublings = shifted - ROUNDER;
    let rest = x - doublings * LN_2_HIGH - doublings * LN_2_LOW;
    let series = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = series.into_iter().fold(1.0 / 5040.0, |sum, factor| sum * rest + factor);
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// Joins the terms that `term` makes of equally long `lists`, in `LANES` interleaved runs.
#[inline(always)]
fn fold<T: Copy, const N: usize>(
    lists: [&[T]; N],
    start: T,
    term: impl Fn([T; N]) -> T,
    join: impl Fn(T, T) -> T,
) -> T {
    let (mut lanes, count) = ([start; LANES], lists[0].len());
    let mut values = [start; N];
    for first in (0..count / LANES).map(|group| group * LANES) {
        let mut groups = [[start; LANES]; N];
        for list in 0..N {
            groups[list].copy_from_slice(&lists[list][first..first + LANES]);
        }
        for lane in 0..LANES {
            (0..N).for_each(|list| values[list] = groups[list][lane]);
            lanes[lane] = join(lanes[lane], term(values));
        }
    }

    let rest = (count / LANES * LANES..count).map(|at| term(lists.map(|list| list[at])));
    rest.fold(lanes.into_iter().fold(start, &join), &join)
}

#[inline(always)]
pub fn sum_of<T: Copy + Default + Add<Output = T>, const N: usize>(
    lists: [&[T]; N],
    term: impl Fn([T; N]) -> T,
) -> T {
    fold(lists, T::default(), term, |sum, term| sum + term)
}

/// A NaN is passed over, and shows in the sums that follow.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    fold(
        [values],
        f32::NEG_INFINITY,
        |[value]| value,
        |most, value| if value > most { value } else { most },
    )
}

/// A row's mean, and the reciprocal of its deviation.
#[inline(always)]
fn moments(row: &[f32], epsilon: f32) -> [f32; 2] {
    let mean = sum_of([row], |[x]| x) / row.len() as f32;
    let variance = sum_of([row], |[x]| (x - mean) * (x - mean)) / row.len() as f32;
    [mean, (variance + epsilon).sqrt().recip()]
}

pub fn norm(output: &mut [f32], input: &[f32], norm: &[f32], epsilon: f32) {
    let (gains, biases) = norm.split_at(norm.len() / 2);
    each!((output, input) in output.par_chunks_mut(gains.len()).zip(input.par_chunks(gains.len())) => {
        let [mean, scale] = moments(input, epsilon);
        for (((y, x), gain), bias) in output.iter_mut().zip(input).zip(gains).zip(biases) {
            *y = (x - mean) * scale * gain + bias;
        }
    });
}

pub fn norm_backward(
    [gradient, all_moments, gain_sums]: [&mut [f32]; 3],
    [upstream, input, norm]: [&[f32]; 3],
    epsilon: f32,
) {
    let (width, gains) = (gain_sums.len(), &norm[..gain_sums.len()]);
    let written = gradient.par_chunks_mut(width).zip(all_moments.par_chunks_mut(2));
    let read = upstream.par_chunks(width).zip(input.par_chunks(width));
    each!(((gradient, noted), (upstream, input)) in written.zip(read) => {
        let [mean, scale] = moments(input, epsilon);
        noted.copy_from_slice(&[mean, scale]);
        let level = sum_of([upstream, gains], |[grad, gain]| grad * gain) / width as f32;
        let tilt = sum_of([upstream, gains, input], |[grad, gain, x]| grad * gain * (x - mean));
        let tilt = tilt * scale * scale / width as f32;
        for (((sum, grad), gain), x) in gradient.iter_mut().zip(upstream).zip(gains).zip(input) {
            *sum += scale * (grad * gain - level - (x - mean) * tilt);
        }
    });
    let all_moments: &[[f32; 2]] = all_moments.as_chunks().0;
    each!((strip, sums) in gain_sums.par_chunks_mut(STRIP_COLUMNS).enumerate() => {
        let first = strip * STRIP_COLUMNS;
        for ((upstream, input), [mean, scale]) in upstream.chunks(width).zip(input.chunks(width)).zip(all_moments) {
            for ((sum, grad), x) in sums.iter_mut().zip(&upstream[first..]).zip(&input[first..]) {
                *sum += grad * (x - mean) * scale;
            }
        }
    });
}

/// Adds `bias` to each of `rows`, after copying that from any `input`.
pub fn add_bias(rows: &mut [f32], input: Option<&[f32]>, bias: &[f32]) {
    each!((index, row) in rows.par_chunks_mut(bias.len()).enumerate() => {
        if let Some(input) = input {
            row.copy_from_slice(&input[index * bias.len()..][..bias.len()]);
        }
        row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
    });
}

pub fn add_columns(sums: &mut [f32], rows: &[f32]) {
    let width = sums.len();
    each!((strip, sums) in sums.par_chunks_mut(STRIP_COLUMNS).enumerate() => {
        for row in rows.chunks(width) {
            sums.iter_mut().zip(&row[strip * STRIP_COLUMNS..]).for_each(|(sum, x)| *sum += x);
        }
    });
}

/// Sets `values` to the activations, or multiplies them by the derivatives.
pub fn gelu<const BACKWARD: bool>(values: &mut [f32], input: &[f32], bias: &[f32]) {
    each!((values, input) in values.par_chunks_mut(bias.len()).zip(input.par_chunks(bias.len())) => {
        for ((value, x), bias) in values.iter_mut().zip(input).zip(bias) {
            let x = x + bias;
            let gate = 1.0 / (1.0 + exp(-x * (LINEAR + CUBIC * x * x)));
            *value = match BACKWARD {
                false => x * gate,
                true => *value * gate * (1.0 + x * (1.0 - gate) * (LINEAR + 3.0 * CUBIC * x * x)),
            };
        }
    });
}

/// The place of a row's `target` among the tokens from `first` on.
#[inline(always)]
fn place(target: f32, first: usize) -> usize {
    (target as i64 - first as i64) as usize
}

pub fn scan(scans: &mut [f32], logits: &[f32], targets: &[f32], first: usize) {
    let rows = logits.par_chunks(logits.len() / targets.len()).zip(targets);
    each!((scan, (logits, target)) in scans.par_chunks_mut(SCAN_VALUES).zip(rows) => {
        let [before, sum, own] = if first == 0 { [f32::MIN, 0.0, 0.0] } else { [scan[0], scan[1], scan[2]] };
        let most = largest(logits).max(before);
        let sum = sum * exp(before - most) + sum_of([logits], #[inline(always)] |[logit]| exp(logit - most));
        scan.copy_from_slice(&[most, sum, *logits.get(place(*target, first)).unwrap_or(&own)]);
    });
}

pub fn softmax_backward(
    logits: &mut [f32],
    scans: &[f32],
    targets: &[f32],
    first: usize,
    scale: f32,
) {
    let (columns, read) =
        (logits.len() / targets.len(), scans.par_chunks(SCAN_VALUES).zip(targets));
    each!((logits, (scan, target)) in logits.par_chunks_mut(columns).zip(read) => {
        let (most, factor) = (scan[0], scale / scan[1]);
        for logit in logits.iter_mut() {
            *logit = exp(*logit - most) * factor;
        }
        if let Some(own) = logits.get_mut(place(*target, first)) {
            *own -= scale;
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_as_good_as_it_says_and_keeps_nan() {
        for x in (-50_000..=50_000).map(|step| step as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan());
    }
}
