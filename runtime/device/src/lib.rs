//! A node's devices: finding them, dividing them among ranks, and computing on them.
//!
//! Nothing here speaks MPI. An error holds a message for the user, and a kind that tells the caller
//! whether to try again.
//!
//! This crate is internal to hetrun and may change in any release, except for the items that the
//! `hetrun` crate exports.

mod allowance;
mod cache;
mod cpu;
mod gpu;
pub mod journal;
mod kernel;
pub mod limits;
pub mod memory;
mod offload;
mod partial;
mod placement;
mod progress;
mod request;
mod sysfs;
mod tile;
mod topology;

pub use allowance::{Allowance, Source, ThreadLimit};
pub use cache::cached;
pub use cpu::{CpuDevice, CpuSchedule, add_on_this_thread};
pub use gpu::identity::{Api, Gpu};
pub use gpu::inventory::{Inventory, Scope};
pub use gpu::visibility::{VISIBLE_DEVICES, gpu_access, repeated_gpu_list};
pub use gpu::{Arithmetic, Launch, compile_for_cuda, open_gpu};
use hetrun_core::{Chunk, Error, Layout};
pub use kernel::{GpuKernel, Kernel};
pub use offload::{
    Argument, Blueprint, Format, LayerDevice, LayerGuard, Matrix, Model, OffloadCounters,
    OffloadSettings, OffloadStats, Pass, Saved, SlowTier, Tensor, Weights, layered, scratch_file,
};
pub use partial::{OnDisk, Partial};
pub use placement::{DeviceSpec, Node, Placement, place};
pub use progress::Progress;
pub use request::{Entry, Request};
pub use tile::Tile;
pub use topology::{Cpu, Topology, bind_thread, cpu_name, skip_io_devices};

/// Something that adds chunks to a partial. It may serve one kernel after another.
///
/// `tests/crates/gpu-check/src/conformance` holds every device to the same behaviour.
pub trait Device: Send {
    /// Gets ready for a round of `kernel`, and forgets whatever it has kept to itself.
    fn begin(&mut self, kernel: &dyn Kernel, layout: Layout) -> Result<(), Error>;

    /// Adds `chunk` to `partial`, or to a sum of its own that it keeps until the hand-over.
    /// `kernel` is the one that the round began with.
    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error>;

    /// Whether [`Self::add`] takes several chunks as one, and keeps to their fixed size itself.
    fn cuts_chunks(&self) -> bool {
        false
    }

    /// Adds to `partial` whatever the device has kept to itself.
    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error>;

    /// Forgets whatever the device has kept to itself.
    fn discard(&mut self);

    /// Frees the copies of the output that the device keeps in the host's memory for its next chunk.
    fn free_host_sums(&mut self) {}

    /// Calls `work` on each of the device's host threads, with its index and their number.
    fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        work(0, 1);
    }
}
