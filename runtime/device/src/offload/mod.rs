//! Models made of layers, which pass through a window on the device if they do not fit.
//!
//! The core's `offload` decides what is where. An `Executor` makes the copies and computes.

mod accumulator;
pub(crate) mod blueprint;
mod cpu;
pub(crate) mod device;
mod executor;
pub(crate) mod files;
mod gpu;
pub(crate) mod manager;
pub(crate) mod model;
pub(crate) mod pass;
pub(crate) mod room;
pub(crate) mod tensor;
