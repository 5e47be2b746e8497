//! The apps built into the `hetrun` command. They use nothing but its public interface.

mod arguments;
mod coulomb;
mod encode;
mod ep;
mod gpt2;
mod kernel;
mod kirchhoff;
mod kmeans;
mod npy;
mod simd;
mod table;
mod text;

use std::ops::Range;

pub use coulomb::Coulomb;
pub use ep::Ep;
pub use gpt2::Gpt2;
pub use kernel::UserKernel;
pub use kirchhoff::Kirchhoff;
pub use kmeans::Kmeans;

/// `range` in consecutive pieces of `most` each, but for the last.
fn cut(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}
