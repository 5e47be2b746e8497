//! The nodes and devices that a job has, as its ranks and its batch system report them.

pub mod batch;
pub mod gpu_search;
pub mod hello;
pub mod host_file;
pub mod late_gpus;
pub mod placement;
pub mod remarks;
pub mod survey;
pub mod views;
