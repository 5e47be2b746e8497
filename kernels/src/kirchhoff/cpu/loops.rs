//! Adds one trace to a span of one column. `operator` explains the arithmetic.
//!
//! The work is cut into short loops, since one would chain more operations than a core can overlap.
//! Those of [`locate`] find where and how to read the bank, and those of [`fetch`] read it.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::vector::{BUNDLED, Bundle, Permuter, mul_add};
use crate::kirchhoff::operator::{Operator, ROUNDER};
use crate::simd::{LANES_MAX, Lanes};

/// The most samples in a span.
pub const SPAN_SAMPLES: usize = 256;

/// How one trace lies from one column.
#[derive(Clone, Copy)]
pub struct Pair {
    /// From the source and from the receiver: the square of the distance, and its two parts
    /// times the sides of a bin.
    pub squares: [f32; 2],
    pub parts: [[f32; 2]; 2],
    pub shift: f32,
    pub taper: f32,
}

/// What one loop leaves for the next, for each sample of a span.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Lookups {
    /// In the bank.
    index: [u32; SPAN_SAMPLES],
    /// The way towards the next sample, and towards the next row.
    fraction: [f32; SPAN_SAMPLES],
    blend: [f32; SPAN_SAMPLES],
    weight: [f32; SPAN_SAMPLES],
    /// The values in the two rows.
    narrow: [f32; SPAN_SAMPLES],
    wide: [f32; SPAN_SAMPLES],
}

#[inline(always)]
pub fn locate<V: Lanes, const PRESTACK: bool, const AREA: bool, const REPRODUCIBLE: bool>(
    operator: &Operator,
    pair: &Pair,
    span: Range<usize>,
    lookups: &mut Lookups,
) {
    let (splat, load) = (Bundle::<V, REPRODUCIBLE>::splat, Bundle::<V, REPRODUCIBLE>::load);
    let step = Bundle::<V, REPRODUCIBLE>::COUNT;
    let count = span.len().min(SPAN_SAMPLES) / step * step;
    let depth = &operator.depth[span.start..][..count];
    let slowness = &operator.slowness[span.start..][..count];
    let cosine = &operator.cosine[span.start..][..count];
    let (last, width_max) = (operator.bank.last() as f32, operator.bank.width_max());
    let stride = operator.bank.stride() as u32;
    let bias = ROUNDER.to_bits().wrapping_add(127 * stride);
    let [[source_u, source_v], [receiver_u, receiver_v]] = pair.parts;
    let part = if AREA { source_u.abs().max(source_v.abs()) } else { source_u.abs() };

    for at in 0..count / step {
        let at = at * step;
        let (depth, slowness) = (load(&depth[at..]), load(&slowness[at..]));
        let s0 = splat(pair.squares[0]).mul_add(slowness, depth);
        let z0 = s0.double_rsqrt();
        let (time, z, slope) = if PRESTACK {
            let s1 = splat(pair.squares[1]).mul_add(slowness, depth);
            let z1 = s1.double_rsqrt();
            let time = s0.mul_add(z0, s1.mul_add(z1, splat(pair.shift)));
            let along = splat(source_u).mul_add(z0, splat(receiver_u).mul(z1)).each(f32::abs);
            let across = splat(source_v).mul_add(z0, splat(receiver_v).mul(z1)).each(f32::abs);
            (time, z0.add(z1), if AREA { along.max(across) } else { along })
        } else {
            (s0.mul_add(z0, splat(pair.shift)), z0, splat(part).mul(z0))
        };
        // These are intermediate values, which the next loop turns into the fields' final ones.
        time.store(&mut lookups.fraction[at..]);
        slope.mul(slowness).store(&mut lookups.blend[at..]);
        z.mul(load(&cosine[at..])).store(&mut lookups.weight[at..]);
    }

    for at in 0..count / step {
        let at = at * step;
        let (c, taper) = (load(&lookups.weight[at..]), splat(pair.taper));
        let weight = match (AREA, REPRODUCIBLE) {
            (true, _) => c.mul(taper).mul(c),
            (false, false) => c.mul(taper).mul(c.each(f32::sqrt)),
            // OpenCL does not promise a correctly rounded root.
            (false, true) => c.mul(splat(0.5 * pair.taper)).mul(c.mul(c.double_rsqrt())),
        };
        weight.store(&mut lookups.weight[at..]);

        let time = load(&lookups.fraction[at..]).max(splat(0.0)).min(splat(last));
        let rounded = time.add(splat(ROUNDER));
        time.sub(rounded.sub(splat(ROUNDER))).add(splat(0.5)).store(&mut lookups.fraction[at..]);

        // The exponent of the triangle's half-width is the row, and its mantissa the blend.
        let width = load(&lookups.blend[at..]).max(splat(1.0)).min(splat(width_max));
        let mantissa = width.each(|x| f32::from_bits(x.to_bits() & 0x7f_ffff | 1.0_f32.to_bits()));
        mantissa.sub(splat(1.0)).store(&mut lookups.blend[at..]);
        let (mut widths, mut times) = ([0.0; BUNDLED * LANES_MAX], [0.0; BUNDLED * LANES_MAX]);
        width.store(&mut widths);
        rounded.store(&mut times);
        for lane in 0..step {
            let index =
                ((widths[lane].to_bits() >> 23) * stride).wrapping_add(times[lane].to_bits());
            lookups.index[at + lane] = index.wrapping_sub(bias);
        }
    }
}

/// Adds to `sums`, which are those of the span.
#[inline(always)]
pub fn fetch<V: Lanes, const REPRODUCIBLE: bool>(
    permuter: Option<Permuter<V>>,
    bank: &[f32],
    stride: usize,
    lookups: &mut Lookups,
    sums: &mut [f32],
) {
    // With a stride that cannot overflow, the compiler needs only one check for each window.
    let (count, stride) = (sums.len().min(SPAN_SAMPLES), stride as u32 as usize);
    for at in 0..count / V::COUNT {
        let at = at * V::COUNT;
        let indices = &lookups.index[at..][..V::COUNT];
        // From one sample of a column to the next, the time moves by one sample at most, and the
        // row of the bank seldom changes.
        let first = indices[0].min(indices[V::COUNT - 1]);
        let [a, b, c, d] = if let Some(permuter) = permuter
            && let Some(lanes) = permuter.lanes(indices, first)
        {
            let rows = &bank[first as usize..][..stride + V::COUNT + 1];
            [
                permuter.pick(rows, &lanes),
                permuter.pick(&rows[1..], &lanes),
                permuter.pick(&rows[stride..], &lanes),
                permuter.pick(&rows[stride + 1..], &lanes),
            ]
        } else {
            gather(bank, stride, indices)
        };
        let fraction = V::load(&lookups.fraction[at..]);
        mul_add::<V, REPRODUCIBLE>(fraction, b.sub(a), a).store(&mut lookups.narrow[at..]);
        mul_add::<V, REPRODUCIBLE>(fraction, d.sub(c), c).store(&mut lookups.wide[at..]);
    }

    let (load, step) = (Bundle::<V, REPRODUCIBLE>::load, Bundle::<V, REPRODUCIBLE>::COUNT);
    for at in 0..count / step {
        let at = at * step;
        let (narrow, wide) = (load(&lookups.narrow[at..]), load(&lookups.wide[at..]));
        let value = load(&lookups.blend[at..]).mul_add(wide.sub(narrow), narrow);
        load(&lookups.weight[at..]).mul_add(value, load(&sums[at..])).store(&mut sums[at..]);
    }
}

/// The values at each index and after it, in its row and in the next.
#[inline(always)]
fn gather<V: Lanes>(bank: &[f32], stride: usize, indices: &[u32]) -> [V; 4] {
    let mut values = [[0.0; LANES_MAX]; 4];
    for lane in 0..V::COUNT {
        let both = &bank[indices[lane] as usize..][..stride + 2];
        (values[0][lane], values[1][lane]) = (both[0], both[1]);
        (values[2][lane], values[3][lane]) = (both[stride], both[stride + 1]);
    }
    [V::load(&values[0]), V::load(&values[1]), V::load(&values[2]), V::load(&values[3])]
}
