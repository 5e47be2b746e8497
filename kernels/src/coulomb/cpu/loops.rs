//! The inner loops. Each holds a vector of sums for every row of a band, and walks the atoms.
//!
//! A term is one Newton step from an estimate `e` of `1/√s`: `(3e - s·e³) / 2`. With the sum
//! fused into it, that is three operations on the core's multipliers, and they set the limit.
//! But where an atom is almost equally far from two neighbouring rows, both can start from one
//! estimate. They then share `e³` too, and a term needs only two such operations.

use super::tables::{AtomSet, SHARED_ERROR_MAX, Tables};
use crate::coulomb::system::{BLOCK_ATOMS, CUBIC, CUBIC_LEAD, ROWS, SEED_MAGIC};
use crate::simd::Lanes;

/// Spreads the error of a shared estimate evenly around zero, to ±2.5e-6.
const CENTRING: f32 = 1.0 + 0.75 * SHARED_ERROR_MAX * SHARED_ERROR_MAX;

/// Runs `$body` for each atom of a set, in order. A closure would not be compiled for the
/// instruction set, and an iterator over all 128 bits at once is too slow for these loops.
macro_rules! for_each_member {
    ($atom:ident in $set:expr, $body:block) => {
        let set: AtomSet = $set;
        for (first, mut bits) in [(0, set as u64), (64, (set >> 64) as u64)] {
            while bits != 0 {
                let $atom = first + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                $body
            }
        }
    };
}

/// `Σ 1/√s` over the run, for one vector of each row.
#[inline(always)]
pub fn sum_quickly<V: Lanes>(tables: &Tables, vector: usize) -> [V; ROWS] {
    let (along, sharing) = (tables.along::<V>(vector), tables.sharing::<V>(vector));
    let mut sums = [V::splat(0.0); ROWS];
    // Sixteen registers hold the sums and the operands of only half the rows.
    if V::REGISTERS >= 32 {
        sum_rows::<V, 4>(tables, along, sharing, 0, &mut sums);
    } else {
        sum_rows::<V, 2>(tables, along, sharing, 0, &mut sums);
        sum_rows::<V, 2>(tables, along, sharing, 2, &mut sums);
    }
    scale(sums, 0.5)
}

/// Sets `TWOS` twos of rows, from `first_two` on, to `Σ 2/√s` over the run.
#[inline(always)]
fn sum_rows<V: Lanes, const TWOS: usize>(
    tables: &Tables,
    along: &[f32],
    sharing: AtomSet,
    first_two: usize,
    sums: &mut [V; ROWS],
) {
    sum_shared::<V, TWOS>(tables, along, sharing, first_two, sums);
    let rows = 2 * first_two..2 * (first_two + TWOS);
    for_each_member!(atom in tables.atoms & !sharing & !tables.touching, {
        let along = V::load(&along[atom * V::COUNT..]);
        for row in rows.clone() {
            sums[row] = add_newton_step(sums[row], along.add(V::splat(tables.across[row][atom])));
        }
    });
    for_each_member!(atom in tables.touching, {
        let (along, floor) = (V::load(&along[atom * V::COUNT..]), V::splat(tables.floor[atom]));
        for row in rows.clone() {
            let s = along.add(V::splat(tables.across[row][atom])).max(floor);
            sums[row] = add_newton_step(sums[row], s);
        }
    });
}

/// Adds `2/√s`.
#[inline(always)]
fn add_newton_step<V: Lanes>(sum: V, s: V) -> V {
    let estimate = s.rsqrt_estimate();
    estimate.mul_add(s.mul(estimate).neg_mul_add(estimate, V::splat(3.0)), sum)
}

/// As [`sum_rows`] over `atoms`, with one estimate for each two rows. Their `s` is a mean plus or
/// minus an excess, so their Newton steps add up to `3Σe - Σ mean·e³ ∓ Σ excess·e³`.
#[inline(always)]
fn sum_shared<V: Lanes, const TWOS: usize>(
    tables: &Tables,
    along: &[f32],
    atoms: AtomSet,
    first_two: usize,
    sums: &mut [V; ROWS],
) {
    let mut totals = [[V::splat(0.0); 3]; TWOS];
    for_each_member!(atom in atoms, {
        let along = V::load(&along[atom * V::COUNT..]);
        for (two, [estimates, means, excesses]) in (first_two..).zip(&mut totals) {
            let mean = along.add(V::splat(tables.mean[two][atom]));
            let estimate = mean.rsqrt_estimate();
            let cube = estimate.mul(estimate).mul(estimate);
            *estimates = estimates.add(estimate);
            *means = mean.mul_add(cube, *means);
            *excesses = V::splat(tables.excess[two][atom]).mul_add(cube, *excesses);
        }
    });
    for (two, [estimates, means, excesses]) in (first_two..).zip(totals) {
        // The means come to about one `Σe`, which this centres as well.
        let common = estimates.mul(V::splat(2.0 * CENTRING + 1.0)).sub(means);
        (sums[2 * two], sums[2 * two + 1]) = (common.add(excesses), common.sub(excesses));
    }
}

/// `Σ 1/√s` over the run, by the same operations in the same order as `kernel.c`.
#[inline(always)]
pub fn sum_reproducibly<V: Lanes>(tables: &Tables, vector: usize) -> [V; ROWS] {
    // The maximum changes nothing unless an atom touches the band, so it may be left out.
    let sums = match tables.touching {
        0 => sum_cubics::<V, false>(tables, tables.along::<V>(vector)),
        _ => sum_cubics::<V, true>(tables, tables.along::<V>(vector)),
    };
    scale(sums, CUBIC_LEAD)
}

#[inline(always)]
fn sum_cubics<V: Lanes, const TOUCHING: bool>(tables: &Tables, along: &[f32]) -> [V; ROWS] {
    let mut sums = [V::splat(0.0); ROWS];
    for atom in 0..(tables.atoms.trailing_ones() as usize).min(BLOCK_ATOMS) {
        let along = V::load(&along[atom * V::COUNT..]);
        for (sum, across) in sums.iter_mut().zip(&tables.across) {
            let s = along.add(V::splat(across[atom]));
            let s = if TOUCHING { s.max(V::splat(tables.floor[atom])) } else { s };
            let seed = s.rsqrt_seed(SEED_MAGIC);
            let v = s.mul(seed).fused_mul_add(seed, V::splat(CUBIC[0]));
            let cubic = v.fused_mul_add(v, V::splat(CUBIC[1])).fused_mul_add(v, V::splat(CUBIC[2]));
            *sum = seed.fused_mul_add(cubic, *sum);
        }
    }
    sums
}

#[inline(always)]
fn scale<V: Lanes>(mut sums: [V; ROWS], factor: f32) -> [V; ROWS] {
    for sum in &mut sums {
        *sum = sum.mul(V::splat(factor));
    }
    sums
}
