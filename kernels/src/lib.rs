//! The apps built into the `hetrun` command. They use nothing but its public interface, and
//! `kernel` the compiler too.

mod arguments;
mod coulomb;
mod ep;
mod formats;
mod gpt2;
mod kernel;
mod kirchhoff;
#[doc(hidden)]
pub mod kmeans;
mod ranges;
mod simd;

pub use coulomb::Coulomb;
pub use ep::Ep;
pub use gpt2::Gpt2;
pub use kernel::UserKernel;
pub use kirchhoff::Kirchhoff;
pub use kmeans::Kmeans;
