//! All that is known of a node before its devices are chosen.

use serde::{Deserialize, Serialize};

use super::allowance::Allowance;
use crate::gpu::inventory::Inventory;
use crate::host::topology::Cpu;

/// What the job may use on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    /// Its host name.
    pub host: String,
    /// The processor's model.
    pub cpu_name: String,
    /// The job's CPUs, in order.
    pub cpus: Vec<Cpu>,
    /// The caps on the job, and what the whole machine has.
    pub allowance: Allowance,
    /// Its free memory.
    pub memory_bytes: Option<u64>,
    /// Its GPUs.
    pub inventory: Inventory,
}
