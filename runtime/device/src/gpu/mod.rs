//! Finds GPUs and drives them. All that differs between CUDA and OpenCL is behind the table in `driver`.

pub(crate) mod arithmetic;
pub(crate) mod cuda;
pub(crate) mod driver;
mod early;
pub(crate) mod identity;
pub(crate) mod inventory;
pub(crate) mod launch;
pub mod meter;
pub(crate) mod metered;
pub(crate) mod modules;
pub(crate) mod opencl;
pub(crate) mod precision;
pub(crate) mod source;
pub(crate) mod staging;
mod stalls;
pub(crate) mod stopwatch;
pub(crate) mod visibility;
