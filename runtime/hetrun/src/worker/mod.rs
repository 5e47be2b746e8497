//! The worker: a child process that does the risky work, so that its rank survives it.
//!
//! A rank starts the same program again with the same arguments. That child runs [`child`], and
//! the rank drives it through a [`Process`]. A short-lived child of the same kind asks the GPU
//! drivers what they have, so that no rank ever loads them.

pub(crate) mod channel;
pub(crate) mod child;
pub(crate) mod death;
pub(crate) mod family;
pub(crate) mod logs;
mod process;
mod sums;

use std::ops::Range;

use hetrun_core::Layout;
use hetrun_device::{DeviceSpec, Inventory, Scope};
use serde::{Deserialize, Serialize};

pub(crate) use self::process::{Process, WorkerSpec, wait_for_any};
use crate::exec::Program;
use crate::local_output::Slots;

/// Set in a child, to the process ID of its rank.
const PARENT_VARIABLE: &str = "HETRUN_WORKER_OF";

/// From a rank to its child, which answers each with one [`Reply`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// List the GPUs, and exit.
    Probe(Scope),
    /// Open the device. The input, the sums and the gauges come with this, as files.
    Start { spec: Box<DeviceSpec>, layout: Layout },
    /// Add these units to the partial. With `slots`, drop that first and begin a new one there.
    Compute { units: Range<u64>, slots: Option<Slots> },
    /// Complete the partial in its target slot.
    HandOver,
    /// Start a user's program, as its keeper. This is answered twice: at its start and its end.
    Run(Box<Program>),
    /// End that program, if it still runs, and kill it after this long. This is not answered.
    EndProgram(std::time::Duration),
}

/// From a child to its rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Inventory(Inventory),
    Done,
    /// The program runs, with this process ID.
    Running(u32),
    /// It could not be started, for this reason.
    Unstartable(String),
    /// It has ended, and so has all that it started. Unless it succeeded, this is why.
    Ended(Option<String>),
    /// The child's last words.
    Failed(String),
}
