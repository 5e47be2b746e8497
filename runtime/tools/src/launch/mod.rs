//! `hetrun launch`: starts `mpirun`, outlives it, and starts it again on the hosts that are left.
//!
//! It talks to its jobs only through their checkpoint folder. For a planned change it starts a
//! *successor* beside the running job. That gets ready, asks for the folder, and goes on from the
//! last save of the other.

mod host_list;
mod host_tracker;
mod job;
mod mpirun;
mod options;
mod pool;
mod process_group;
mod program;
mod supervisor;

pub(crate) use mpirun::check_mpirun;
pub use options::LaunchOptions;
pub use program::monitor_rank;
pub(crate) use supervisor::run;
