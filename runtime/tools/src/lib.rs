//! The commands that surround a job: `launch`, `pbs`, `plan`, `exec`, `map`, `report` and the listings.
//!
//! This crate is internal to hetrun and may change in any release.

mod batch;
mod commands;
mod devices;
mod exec;
mod history;
mod job_command;
mod launch;
mod map;
mod page;
mod pbs;
mod plan;
mod programs;

pub use commands::{draw, launch, list_devices, list_history, pbs, planning, print};
pub use exec::{ExecOptions, exec, find_saved_state};
pub use hetrun_engine::session::main_with_tools;
pub use job_command::{JobCommand, ProgramOptions};
pub use launch::{LaunchOptions, monitor_rank};
pub use map::{MapOptions, calls, map};
pub use page::PageOptions;
pub use pbs::PbsOptions;
pub use plan::PlanOptions;
