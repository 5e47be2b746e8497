//! Where a round's sums are in the job's output, and how they are made exact.
//!
//! In a reproducible job every term is split into *digits*: whole numbers, small enough that
//! their sums over all rows are exact in any order. The first digit of a coordinate is scaled to
//! its column's reach, and the second keeps what an outlier would push out of the first.

use serde::{Deserialize, Serialize};

use super::metric::mix;

/// No sum of whole numbers exceeds two to this power. As the job's bound, it makes the runtime's
/// own quantum 1, so that the runtime rounds nothing.
pub const SUM_BITS: u32 = 50;
/// Squared distances span twice the exponents that coordinates do, and cost little.
pub const INERTIA_DIGITS: usize = 8;
/// A label has room in so many bits, and an f32 holds it exactly.
pub const LABEL_BITS: u32 = 24;

/// The output has each cluster's coordinates, then the sizes, the checksum and the inertia. In a
/// round of seeding the [sampler](super::sampler)'s table follows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sums {
    pub clusters: usize,
    pub width: usize,
    pub is_exact: bool,
    /// The bits of one row's whole numbers.
    pub digit_bits: u32,
}

impl Sums {
    pub fn new(rows: usize, clusters: usize, width: usize, is_exact: bool) -> Self {
        let digit_bits = SUM_BITS - rows.next_power_of_two().ilog2();
        Self { clusters, width, is_exact, digit_bits }
    }

    /// The outputs of one cluster: the first digit of each coordinate, then the second.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.width * if self.is_exact { 2 } else { 1 }
    }

    #[inline(always)]
    pub fn sizes_at(&self) -> usize {
        self.clusters * self.stride()
    }

    pub fn checksum_at(&self) -> usize {
        self.sizes_at() + self.clusters
    }

    pub fn inertia_at(&self) -> usize {
        self.checksum_at() + 1
    }

    pub fn outputs(&self) -> usize {
        self.inertia_at() + INERTIA_DIGITS
    }

    /// What a row adds to the checksum, which tells whether any label has changed.
    #[inline(always)]
    pub fn tag(&self, row: usize, label: usize) -> u64 {
        mix((row as u64) << LABEL_BITS | label as u64) >> (64 - self.digit_bits)
    }

    #[inline(always)]
    pub fn base(&self) -> f64 {
        (1_u64 << self.digit_bits) as f64
    }

    /// The power of two that makes a first digit of any value up to `reach`.
    pub fn factor(&self, reach: f64) -> f64 {
        if self.is_exact { self.base() / power_above(reach) } else { 1.0 }
    }

    /// What an exact sum rounds each coordinate to a multiple of, in a column of this `reach`.
    pub fn quantum(&self, reach: f64) -> f64 {
        power_above(reach) / self.base() / self.base()
    }

    /// The value of summed digits, of terms that were multiplied by `factor`.
    pub fn value(&self, digits: impl DoubleEndedIterator<Item = f64>, factor: f64) -> f64 {
        digits.rfold(0.0, |lower, digit| digit + lower / self.base()) / factor
    }
}

/// The first digit of `value`, and the rest as a value for the next.
#[inline(always)]
pub fn split(value: f64, base: f64) -> (f64, f64) {
    // An f64 this large has no fractional bits, so adding it rounds to the nearest, ties to even.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    let digit = (value + SHIFT) - SHIFT;
    (digit, (value - digit) * base)
}

/// The least power of two above `value`, but not so small that dividing by it could overflow.
pub fn power_above(value: f64) -> f64 {
    2.0 * f64::from_bits(value.max(1e-250).to_bits() & 0x7ff << 52)
}
