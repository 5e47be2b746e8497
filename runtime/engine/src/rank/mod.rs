//! What every rank does, the master included: it runs its own devices and takes part in the reduce.

pub mod device;
pub mod devices;
pub mod gpu_start;
pub mod input;
mod keeper;
pub mod library_options;
pub mod memory;
pub mod mirror;
pub mod pool;
pub mod reduce;
pub mod room;
pub mod session;
pub mod steps;
pub mod workers;
