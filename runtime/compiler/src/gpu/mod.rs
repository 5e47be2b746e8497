//! The loops that every source runs in on a GPU, with an adapter for each of the two dialects.

mod function;
mod loops;

pub use self::function::GpuFunction;
pub use self::loops::{ROW_LOOPS, launch};
