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

pub use coulomb::Coulomb;
pub use ep::Ep;
pub use gpt2::Gpt2;
pub use kernel::UserKernel;
pub use kirchhoff::Kirchhoff;
pub use kmeans::Kmeans;
