//! Checkpoints: the master holds a generation of the folder, and each rank saves its own devices.
//!
//! The core's `recovery` says why that needs no barrier.

pub mod folder;
#[cfg(test)]
mod fuzz;
pub mod generation;
pub mod identity;
pub mod json;
pub mod lease;
pub mod mailbox;
pub mod names;
pub mod probe;
pub mod program_folder;
pub mod results;
mod root;
pub mod saver;
pub mod state_file;
pub mod status;
pub mod sum_file;

pub use self::root::{create, examine, match_saved_size, peek, remove};
