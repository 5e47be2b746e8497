//! Finds nearly every row's nearest centre in f32, and knows which rows it cannot be sure of.
//!
//! A centre c is nearest to the row x if |c|² − 2 x·c is least. In f32, in any order and fused
//! or not, that is off by at most ε (2|c|² + |x|²), where ε is about the width times 2⁻²⁴. So a
//! centre's *score* starts from (1 − 2ε)|c|², and then its true value lies between
//!
//! ```text
//! score − ε|x|²   and   score + ε|x|² + 4ε|c|².
//! ```
//!
//! If the best score leads another by more than 2ε|x|² + 4ε|c|², with the best centre's c, f64
//! would rank the two alike. The other rows are decided in f64. The labels are therefore those of
//! [`nearest`](super::metric::nearest) on every device, and one far centre slows no other's rows.

use super::state::State;
use super::sums::power_above;

/// No scaled coordinate exceeds this, so that nothing overflows and little underflows.
const EXTENT: f64 = (1 << 30) as f64;
/// More than all that underflow can lose.
const UNDERFLOW: f64 = 1e-20;

/// A round's centres in f32, in groups that a kernel scores together.
pub struct Screen {
    /// The power of two that rows, less the origin, are multiplied by.
    pub scale: f64,
    /// −2c, by group, then column, then centre. The last group is filled up with zeros.
    pub weights: Vec<f32>,
    /// What each score starts from. It is infinite for the filling.
    pub starts: Vec<f32>,
    /// Each centre's part of the lead that it needs.
    pub margins: Vec<f32>,
    /// The row's part is this times |x|².
    pub row_margin: f32,
}

/// The [`Screen::scale`] of a round.
pub fn scale(state: &State) -> f64 {
    EXTENT / power_above(state.extent())
}

/// Whether rows of f32 can be centred and scaled in f32: the differences and `scale` must fit it.
#[inline(always)]
pub fn suits_f32(scale: f64) -> bool {
    (1e-25..1e25).contains(&scale)
}

impl Screen {
    pub fn new(state: &State, group: usize) -> Self {
        let (width, padded) = (state.sums.width, state.sums.clusters.next_multiple_of(group));
        // The slack covers the roundings to f32, those of the test itself, and terms in ε².
        let error = 1.25 * (width + 8) as f64 * f64::from(f32::EPSILON) / 2.0;
        let scale = scale(state);
        let mut screen = Self {
            scale,
            weights: vec![0.0; padded * width],
            starts: vec![f32::INFINITY; padded],
            margins: vec![0.0; padded],
            row_margin: (2.0 * error) as f32,
        };
        for (label, centre) in state.centres.chunks(width).enumerate() {
            let weights = &mut screen.weights[label / group * group * width + label % group..];
            let mut square = 0.0;
            for (weight, value) in weights.iter_mut().step_by(group).zip(centre) {
                *weight = (-2.0 * scale * value) as f32;
                square += (scale * value) * (scale * value);
            }
            screen.starts[label] = ((1.0 - 2.0 * error) * square) as f32;
            screen.margins[label] = (4.0 * error * square + UNDERFLOW) as f32;
        }
        screen
    }
}
