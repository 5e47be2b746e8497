//! A node's devices: finding them, dividing them among ranks, and computing on them.
//!
//! Nothing here speaks MPI. Errors are messages for the user.
//!
//! This crate is internal to hetrun and may change in any release, except for the items that the
//! `hetrun` crate exports.

mod cpu;
mod gpu;
mod kernel;
pub mod limits;
mod partial;
mod placement;
mod progress;
mod request;
mod topology;

pub use cpu::{CpuDevice, CpuSchedule};
pub use gpu::inventory::{Api, Gpu, Inventory, Scope, VISIBLE_DEVICES};
pub use gpu::{compile_for_cuda, open_gpu};
use hetrun_core::Chunk;
pub use kernel::{GpuKernel, Kernel, Launch, Tile};
pub use partial::Partial;
pub use placement::{DeviceSpec, Node, Placement, place};
pub use progress::Progress;
pub use request::Request;
pub use topology::{Cpu, Topology, cpu_name, skip_io_devices};

/// Something that adds chunks to a partial.
pub trait Device {
    /// Adds `chunk` to `partial`, or to a sum of its own that it keeps until the hand-over.
    fn add(
        &mut self,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), String>;

    /// Adds to `partial` whatever the device has kept to itself.
    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), String>;

    /// Forgets whatever the device has kept to itself.
    fn discard(&mut self);

    /// Calls `work` on each of the device's host threads, with its index and their number.
    fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        work(0, 1);
    }
}
