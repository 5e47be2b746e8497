//! Ranges of indices.

use std::ops::Range;

/// `range` in consecutive pieces of `most` each, but for the last.
pub fn cut(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}
