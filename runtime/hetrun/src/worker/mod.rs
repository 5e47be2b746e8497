//! The worker: a child process that does the risky work, so that its rank survives it.
//!
//! A rank starts the same program again with the same arguments. That child runs [`child`], and
//! the rank drives it through a [`Process`]. A short-lived child of the same kind asks the GPU
//! drivers what they have, so that no rank ever loads them.

mod channel;
pub(crate) mod child;
mod process;

use std::ops::Range;

use hetrun_core::Layout;
use hetrun_device::{DeviceSpec, Inventory, Scope};
use serde::{Deserialize, Serialize};

pub(crate) use self::process::{Process, wait_for_any};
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
    /// Add these units to the partial.
    Compute { units: Range<u64>, slots: Slots },
    /// Complete the partial in its target slot.
    HandOver,
}

/// From a child to its rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Inventory(Inventory),
    Done,
    /// The child's last words.
    Failed(String),
}
