//! Lower bounds on travel times, by which the CPU skips the samples that a trace cannot reach.

use std::ops::Range;

use super::operator::{Operator, STRIP_SAMPLES};
use crate::simd::{LANES_MAX, Lanes};

/// For each strip of a column, the least of each table: together they bound its times from below.
pub struct Floors {
    depth: Vec<f32>,
    slowness: Vec<f32>,
}

impl Floors {
    pub fn new(operator: &Operator) -> Self {
        let least = |table: &[f32]| {
            let strips = table.chunks(STRIP_SAMPLES);
            let mut floors: Vec<f32> =
                strips.map(|s| s.iter().fold(s[0], |a, b| a.min(*b))).collect();
            floors.resize(floors.len().next_multiple_of(LANES_MAX), floors[floors.len() - 1]);
            floors
        };
        Self { depth: least(&operator.depth), slowness: least(&operator.slowness) }
    }

    /// The samples of a column outside which all terms are zero, since the trace has ended.
    /// `squares` are the column's squared distances from the source and the receiver.
    #[inline(always)]
    pub fn reached<V: Lanes>(
        &self,
        operator: &Operator,
        squares: [f32; 2],
        shift: f32,
    ) -> Range<usize> {
        // Each leg takes `2√s`, and a stacked trace has only one. 1.001 allows for the estimates.
        let factor = if operator.is_prestack { 0.5 } else { 1.0 } * 1.001;
        let end = V::splat((operator.bank.last() as f32 - shift) * factor);
        let (mut first, mut last) = (usize::MAX, 0);
        for index in 0..self.depth.len() / V::COUNT {
            let at = index * V::COUNT;
            let (depth, slowness) = (&self.depth[at..], &self.slowness[at..]);
            let s0 = V::splat(squares[0]).mul_add(V::load(slowness), V::load(depth));
            let s1 = V::splat(squares[1]).mul_add(V::load(slowness), V::load(depth));
            let live = s0.mul_add(s0.rsqrt_estimate(), s1.mul(s1.rsqrt_estimate())).below(end);
            if live != 0 {
                first = first.min(at + live.trailing_zeros() as usize);
                last = at + live.ilog2() as usize + 1;
            }
        }
        first.min(last) * STRIP_SAMPLES..(last * STRIP_SAMPLES).min(operator.depth.len())
    }
}
