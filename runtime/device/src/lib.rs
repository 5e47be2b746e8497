//! A node's devices: finding them, dividing them among ranks, and computing on them.
//!
//! Nothing here speaks MPI. An error holds a message for the user, and a kind that tells the caller
//! whether to try again.
//!
//! ```text
//! workload ─► sum ─► offload ─► gpu ─► host
//!               placement ──────┘
//! ```
//!
//! This crate is internal to hetrun and may change in any release, except for the items that the
//! `hetrun` crate exports.

mod cache;
mod gpu;
mod gpu_stats;
mod host;
pub mod journal;
mod offload;
mod offload_stats;
mod partial;
mod placement;
mod pool;
mod progress;
mod sum;
mod workload;

pub use cache::cached;
pub use gpu::arithmetic::Arithmetic;
pub use gpu::cuda::nvrtc::compile_for_cuda;
pub use gpu::identity::{Api, Gpu};
pub use gpu::inventory::{DriverScope, Inventory};
pub use gpu::launch::Launch;
pub use gpu::meter;
pub use gpu::precision::{PRECISION_VARIABLES, Precision};
pub use gpu::visibility::{VISIBLE_DEVICES, gpu_access, repeated_gpu_list};
pub use gpu_stats::{GpuCounters, GpuStats};
pub use host::topology::{Cpu, Topology, bind_task, bind_thread, cpu_name, skip_io_devices};
pub use host::{mappings, memory};
pub use offload::blueprint::{Blueprint, Format, Saved, Weights};
pub use offload::device::LayerDevice;
pub use offload::files::{SlowTier, scratch_file};
pub use offload::gradient::{NORM_PIECE_VALUES, sum_of_squares};
pub use offload::keeping::{Handed, Keep, Receipt, Returns, Summary};
pub use offload::manager::OffloadSettings;
pub use offload::model::{Model, Optimiser};
pub use offload::pass::{LayerGuard, Pass};
pub use offload::room::Room;
pub use offload::tensor::{Argument, Matrix, Tensor};
pub use offload_stats::{OffloadCounters, OffloadStats};
pub use partial::{OnDisk, Partial};
pub use placement::allowance::Allowance;
pub use placement::limits::{LimitSource, ThreadLimit};
pub use placement::node::Node;
pub use placement::request::{DeviceEntry, DeviceRequest};
pub use placement::{DeviceSpec, Placement, place};
pub use pool::start_pool;
pub use progress::Progress;
pub use rayon::ThreadPool;
pub use sum::cpu::pieces::CpuSchedule;
pub use sum::cpu::queue::Queue;
pub use sum::cpu::{CpuDevice, add_on_this_thread};
pub use sum::device::Device;
pub use sum::kernel::{Contents, GpuKernel, Identity, Kernel};
pub use sum::layered::layered;
pub use sum::pipeline::{GpuAllowance, open_gpu};
pub use sum::tile::Tile;
pub use workload::Workload;
