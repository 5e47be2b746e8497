//! Random draws.

use std::ops::Range;

use rand::Rng;
use rand::rngs::SmallRng;

/// A value whose logarithm is uniform, so that each order of magnitude is as likely.
pub(crate) fn log_uniform(rng: &mut SmallRng, range: Range<f64>) -> f64 {
    rng.random_range(range.start.ln()..range.end.ln()).exp()
}
