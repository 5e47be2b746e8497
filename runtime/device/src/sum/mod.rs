//! Kernels, and the CPU and GPU devices that add up their terms.

pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod kernel;
pub(crate) mod layered;
pub(crate) mod pipeline;
mod slicer;
pub(crate) mod tile;
