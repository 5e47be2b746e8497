//! How two parts of a stored result are joined.
//!
//! A result is stored in `f64` words. Unless the job is a sum of floating-point numbers, a word may
//! only carry 64 bits. Under every join, zero bits change nothing, so fresh memory is an empty result.

use serde::{Deserialize, Serialize};

/// An operation on stored values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Join {
    /// Adds them as `f64`.
    AddFloats,
    /// Adds their bits as `u64`.
    AddBits,
    /// Keeps the greater, by their bits as `u64`.
    MaxBits,
    /// Keeps the greatest so many pairs of `u64`, in falling order. A record is those pairs.
    Best(usize),
    /// Adds records of so many words: a shift, and sums that count `exp(shift)` times. The first sum
    /// is zero in an empty record, and in no other.
    Shifted(usize),
}

impl Join {
    /// The words in a record. A result may be cut only between records.
    pub fn width(self) -> usize {
        match self {
            Self::AddFloats | Self::AddBits | Self::MaxBits => 1,
            Self::Best(kept) => 2 * kept,
            Self::Shifted(width) => width,
        }
    }

    /// The most words in whole records that `words` hold, but one record at least.
    pub fn whole_records(self, words: usize) -> usize {
        (words / self.width()).max(1) * self.width()
    }

    /// Joins each record of `terms` to the record at its place in `sums`.
    #[inline(always)]
    pub fn apply(self, sums: &mut [f64], terms: &[f64]) {
        let words = sums.iter_mut().zip(terms);
        match self {
            Self::AddFloats => words.for_each(|(sum, term)| *sum += term),
            Self::AddBits => words.for_each(|(sum, term)| {
                *sum = f64::from_bits(sum.to_bits().wrapping_add(term.to_bits()));
            }),
            Self::MaxBits => words.for_each(|(sum, term)| {
                *sum = f64::from_bits(sum.to_bits().max(term.to_bits()));
            }),
            Self::Best(_) => self.for_each_record(sums, terms, keep_best),
            Self::Shifted(_) => self.for_each_record(sums, terms, add_shifted),
        }
    }

    fn for_each_record(self, sums: &mut [f64], terms: &[f64], join: fn(&mut [f64], &[f64])) {
        let records = sums.chunks_exact_mut(self.width()).zip(terms.chunks_exact(self.width()));
        records.for_each(|(own, other)| join(own, other));
    }
}

/// Counts what each list contributes, and then merges from the back, where that overwrites nothing.
fn keep_best(own: &mut [f64], other: &[f64]) {
    let pair = |list: &[f64], at: usize| [list[2 * at].to_bits(), list[2 * at + 1].to_bits()];
    let (mut kept, mut taken) = (own.len() / 2, 0);
    while kept > 0 && pair(other, taken) > pair(own, kept - 1) {
        (kept, taken) = (kept - 1, taken + 1);
    }
    while taken > 0 {
        let to = 2 * (kept + taken - 1);
        if kept > 0 && pair(own, kept - 1) < pair(other, taken - 1) {
            kept -= 1;
            own.copy_within(2 * kept..2 * kept + 2, to);
        } else {
            taken -= 1;
            own[to..to + 2].copy_from_slice(&other[2 * taken..2 * taken + 2]);
        }
    }
}

fn add_shifted(own: &mut [f64], other: &[f64]) {
    if own[1] == 0.0 {
        own.copy_from_slice(other);
    } else if other[1] != 0.0 {
        let shift = own[0].max(other[0]);
        // The comparison keeps an infinite shift from giving NaN.
        let [a, b] =
            [own[0], other[0]].map(|it| if it == shift { 1.0 } else { (it - shift).exp() });
        own[0] = shift;
        own[1..].iter_mut().zip(&other[1..]).for_each(|(sum, term)| *sum = *sum * a + term * b);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_best_of_two_lists_are_the_best_of_all(
            lists in prop::array::uniform2(prop::collection::vec([1..5_u64, 0..3_u64], 0..8)),
            kept in 1..7_usize,
        ) {
            let stored = |mut pairs: Vec<[u64; 2]>| {
                pairs.sort_by(|a, b| b.cmp(a));
                pairs.resize(kept, [0, 0]);
                pairs.concat()
            };
            let [mut own, other] = lists.clone().map(|list| bytemuck::pod_collect_to_vec(&stored(list)));
            Join::Best(kept).apply(&mut own, &other);
            prop_assert_eq!(bytemuck::cast_slice::<f64, u64>(&own), stored(lists.concat()));
        }

        #[test]
        fn shifted_sums_give_the_logarithm_of_the_plain_sum(
            terms in prop::collection::vec(-30.0..30.0_f64, 1..9),
            offset in prop::sample::select(&[0.0, 1e5, -1e5]),
        ) {
            let mut record = [0.0; 2];
            for term in &terms {
                Join::Shifted(2).apply(&mut record, &[term + offset, 1.0]);
                Join::Shifted(2).apply(&mut record, &[0.0; 2]);
            }
            let plain = terms.iter().map(|term| term.exp()).sum::<f64>().ln();
            prop_assert!((record[0] + record[1].ln() - offset - plain).abs() < 1e-9);
        }
    }

    #[test]
    fn an_infinite_shift_outweighs_others_and_nan_stays() {
        let mut records = [f64::INFINITY, 1.0, f64::INFINITY, 1.0, 0.0, f64::NAN];
        Join::Shifted(2).apply(&mut records, &[f64::INFINITY, 2.0, 5.0, 1.0, 1e9, 1.0]);
        assert_eq!(records[..4], [f64::INFINITY, 3.0, f64::INFINITY, 1.0]);
        assert!(records[5].is_nan());
    }
}
