//! Directed rounding, without touching the host's rounding mode: round to nearest, find exactly
//! on which side the true value lies, and step to the neighbour if that is the wrong side.

use std::cmp::Ordering;

use super::syntax::Modifiers;

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    ToZero,
    Down,
    Up,
}

impl Rounding {
    /// `suffix` is `i` for rounding to an integer.
    pub fn take(modifiers: &mut Modifiers, suffix: &str) -> Option<Self> {
        let modes =
            [("rn", Self::Nearest), ("rz", Self::ToZero), ("rm", Self::Down), ("rp", Self::Up)];
        modes
            .into_iter()
            .find(|(name, _)| modifiers.take(&format!("{name}{suffix}")))
            .map(|it| it.1)
    }

    #[inline]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::ToZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Corrects `nearest`, a float of that many bits, given how the true value compares with it.
    #[inline]
    pub fn correct(self, nearest: f64, bits: u32, truth: Ordering) -> f64 {
        let lowers = self == Self::Down || self == Self::ToZero && nearest > 0.0;
        let raises = self == Self::Up || self == Self::ToZero && nearest < 0.0;
        match (truth, bits) {
            (Ordering::Less, 32) if lowers => (nearest as f32).next_down().into(),
            (Ordering::Less, _) if lowers => nearest.next_down(),
            (Ordering::Greater, 32) if raises => (nearest as f32).next_up().into(),
            (Ordering::Greater, _) if raises => nearest.next_up(),
            _ => nearest,
        }
    }
}

/// How `a * b + c` compares with `d`, exactly. Only `d` may be infinite.
pub fn compare(a: f64, b: f64, c: f64, d: f64) -> Ordering {
    if d.is_infinite() {
        return 0_f64.total_cmp(&d);
    }
    // An integer and a power of two.
    let split = |value: f64| {
        let exponent = (value.to_bits() >> 52 & 0x7ff) as i32;
        let digits = i128::from(value.to_bits() % (1 << 52) + (u64::from(exponent > 0) << 52));
        (if value < 0.0 { -digits } else { digits }, exponent.max(1) - 1075)
    };
    let (a, b) = (split(a), split(b));
    let mut terms = [(a.0 * b.0, a.1 + b.1), split(c), split(-d)];
    terms.sort_by_key(|term| term.1);
    // Add from the smallest power up. The digits that fall off are never negative.
    let (mut total, mut power, mut has_rest) = (0_i128, terms[0].1, false);
    for (digits, next_power) in terms {
        let shift = (next_power - power).min(120);
        has_rest |= total >> shift << shift != total;
        (total, power) = ((total >> shift) + digits, next_power);
    }
    total.cmp(&0).then(has_rest.cmp(&false))
}
