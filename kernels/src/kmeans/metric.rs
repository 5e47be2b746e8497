//! What "nearest" means, to the bit. `gpu/round.h` does the same operations in the same order.

/// The squared distance. Four running sums let it be vectorised without changing its bits.
#[inline(always)]
pub fn distance(row: &[f64], centre: &[f64]) -> f64 {
    let (fours, centre) = (row.as_chunks::<4>().0, &centre[..row.len()]);
    let centre_fours = centre.as_chunks::<4>().0;
    let square = |difference: f64| difference * difference;
    let mut sums = [0.0; 4];
    for index in 0..fours.len() {
        for lane in 0..4 {
            sums[lane] += square(fours[index][lane] - centre_fours[index][lane]);
        }
    }
    let mut sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    for column in 4 * fours.len()..row.len() {
        sum += square(row[column] - centre[column]);
    }
    sum
}

/// The nearest of `centres`, and of equally near ones the first. None for a row with a NaN.
#[inline(always)]
pub fn nearest(row: &[f64], centres: &[f64]) -> Option<usize> {
    let (mut least, mut label) = (f64::INFINITY, None);
    for (index, centre) in centres.chunks_exact(row.len()).enumerate() {
        let distance = distance(row, centre);
        if distance < least {
            (least, label) = (distance, Some(index));
        }
    }
    label
}

/// The number at `index` in the sequence of SplitMix64 from `seed`. The GPU kernel makes the same
/// numbers, and a library's generator may change its sequence from one release to the next.
#[inline(always)]
pub fn random(seed: u64, index: usize) -> u64 {
    mix(seed.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// Scrambles bits, as the last step of SplitMix64 does.
#[inline(always)]
pub fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
