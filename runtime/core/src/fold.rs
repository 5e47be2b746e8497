//! What becomes of an output's terms, and how a term is coded for the [`Join`] that does it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Join;

const SIGN: u64 = 1 << 63;

/// What becomes of an output's terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// They are added. Integers wrap around.
    #[default]
    Sum,
    /// The least is kept, or NaN if one is NaN. With no term, the type's greatest value.
    Min,
    /// The greatest is kept, or NaN if one is NaN. With no term, the type's least value.
    Max,
    /// So many of the least are kept, the least first. Only a sum from source has this and the following.
    Smallest(usize),
    /// So many of the greatest are kept, the greatest first.
    Largest(usize),
    /// The logarithm of the sum of their exponentials, which need not fit an `f64`.
    LogSumExp,
    /// The mean of `out[1..]`, weighted by `exp(out[0])`.
    Softmax,
}

impl Reduction {
    /// Whether a kernel's terms go straight into the result, one word for each output.
    #[doc(hidden)]
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Sum | Self::Min | Self::Max)
    }
}

/// Reads a name as `hetrun kernel --reduce` takes it, such as `sum` or `smallest:10`.
impl FromStr for Reduction {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, count) = text.split_once(':').map_or((text, None), |(name, k)| (name, Some(k)));
        match (name, count.map(str::parse)) {
            ("sum", None) => Ok(Self::Sum),
            ("min", None) => Ok(Self::Min),
            ("max", None) => Ok(Self::Max),
            ("smallest", Some(Ok(count))) => Ok(Self::Smallest(count)),
            ("largest", Some(Ok(count))) => Ok(Self::Largest(count)),
            ("logsumexp", None) => Ok(Self::LogSumExp),
            ("softmax", None) => Ok(Self::Softmax),
            _ => Err("expected sum, min, max, smallest:K, largest:K, logsumexp or softmax"),
        }
    }
}

/// What a term's 64 bits mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Number {
    /// An `f64`.
    #[default]
    Float,
    /// An `i64`.
    Signed,
    /// A `u64`.
    Unsigned,
    /// A word that the kernel has coded for this join itself. The app gets the result in that code.
    Stored(Join),
}

/// A reduction over one kind of number. The default is the sum of `f64`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fold {
    /// The reduction.
    pub reduction: Reduction,
    /// The kind of number.
    pub number: Number,
}

impl Fold {
    /// For a kernel that writes the words of this `join` itself.
    pub fn stored(join: Join) -> Self {
        Self { reduction: Reduction::Sum, number: Number::Stored(join) }
    }

    /// The operation that joins its stored values.
    #[inline(always)]
    pub fn join(self) -> Join {
        match (self.reduction, self.number) {
            (_, Number::Stored(join)) => join,
            (Reduction::Sum, Number::Float) => Join::AddFloats,
            (Reduction::Sum, _) => Join::AddBits,
            _ => Join::MaxBits,
        }
    }

    /// Whether the order of the terms cannot change the result.
    pub fn is_exact(self) -> bool {
        !matches!(self.join(), Join::AddFloats | Join::Shifted(_))
    }

    /// The stored value of a term with these bits. `prelude.h` does the same on a GPU.
    #[inline(always)]
    pub fn encode(self, bits: u64) -> f64 {
        let rank = match self.number {
            _ if self.reduction == Reduction::Sum => return f64::from_bits(bits),
            Number::Float if f64::from_bits(bits).is_nan() => return f64::from_bits(u64::MAX),
            Number::Float if bits >= SIGN => !bits,
            Number::Float | Number::Signed => bits ^ SIGN,
            Number::Unsigned | Number::Stored(_) => bits,
        };
        f64::from_bits(if self.reduction == Reduction::Min { !rank } else { rank })
    }

    /// The bits of the number that a stored value stands for.
    pub fn decode(self, stored: f64) -> u64 {
        let (rank, no_term) = match self.reduction {
            Reduction::Min => (!stored.to_bits(), f64::INFINITY),
            Reduction::Max => (stored.to_bits(), f64::NEG_INFINITY),
            _ => return stored.to_bits(),
        };
        match self.number {
            Number::Float if stored.to_bits() == 0 => no_term.to_bits(),
            Number::Float if rank < SIGN => !rank,
            Number::Float | Number::Signed => rank ^ SIGN,
            Number::Unsigned | Number::Stored(_) => rank,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reduce(reduction: Reduction, number: Number, terms: impl Iterator<Item = u64>) -> u64 {
        let fold = Fold { reduction, number };
        let mut sum = [0.0];
        terms.for_each(|bits| fold.join().apply(&mut sum, &[fold.encode(bits)]));
        fold.decode(sum[0])
    }

    proptest! {
        #[test]
        fn integers_fold_as_the_standard_library_does(terms in prop::collection::vec(any::<u64>(), 0..9)) {
            let (all, signed) = (|| terms.iter().copied(), || terms.iter().map(|t| *t as i64));
            let of = |reduction, number| reduce(reduction, number, all());
            prop_assert_eq!(of(Reduction::Sum, Number::Signed), all().fold(0, u64::wrapping_add));
            prop_assert_eq!(of(Reduction::Min, Number::Unsigned), all().fold(u64::MAX, u64::min));
            prop_assert_eq!(of(Reduction::Max, Number::Unsigned), all().fold(0, u64::max));
            prop_assert_eq!(of(Reduction::Min, Number::Signed) as i64, signed().fold(i64::MAX, i64::min));
            prop_assert_eq!(of(Reduction::Max, Number::Signed) as i64, signed().fold(i64::MIN, i64::max));
        }

        #[test]
        fn floats_keep_their_order_and_nan(terms in prop::collection::vec(prop::num::f64::ANY, 0..5)) {
            let of = |r| f64::from_bits(reduce(r, Number::Float, terms.iter().map(|t| t.to_bits())));
            if terms.iter().any(|term| term.is_nan()) {
                prop_assert!(of(Reduction::Min).is_nan() && of(Reduction::Max).is_nan());
            } else {
                prop_assert_eq!(of(Reduction::Min), terms.iter().fold(f64::INFINITY, |a, b| a.min(*b)));
                prop_assert_eq!(of(Reduction::Max), terms.iter().fold(f64::NEG_INFINITY, |a, b| a.max(*b)));
            }
        }
    }
}
