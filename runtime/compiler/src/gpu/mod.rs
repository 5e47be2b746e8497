//! The loops that a source runs in on a GPU, for each of the two dialects.

mod function;
pub mod rows;

pub use self::function::GpuFunction;
