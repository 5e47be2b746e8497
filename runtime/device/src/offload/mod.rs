//! Models made of layers, which pass through a window on the device if they do not fit.
//!
//! The core's `offload` decides what is where. An `Executor` makes the copies and computes.

mod accumulator;
pub(crate) mod blueprint;
mod course;
mod cpu;
pub(crate) mod device;
mod executor;
pub(crate) mod files;
mod gpu;
pub(crate) mod gradient;
pub(crate) mod keeping;
pub(crate) mod manager;
pub(crate) mod model;
pub(crate) mod pass;
mod resident;
pub(crate) mod room;
mod tables;
pub(crate) mod tensor;
