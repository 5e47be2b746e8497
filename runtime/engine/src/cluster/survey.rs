//! What one rank finds out about its node.

use hetrun_core::Error;
use hetrun_device::{Allowance, Cpu, Inventory, Topology, bind_thread, memory};
use serde::{Deserialize, Serialize};

use crate::comm::launcher;
use crate::os::proc::host;

/// One rank's view of its node. The master joins the views of a node's ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub(crate) cpu_name: String,
    pub(crate) cpus: Vec<Cpu>,
    pub(crate) allowance: Allowance,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) inventory: Inventory,
    /// Whether the drivers have yet to list the GPUs, so that another survey will follow.
    pub(crate) awaits_gpus: bool,
}

impl Survey {
    /// Of this node, of which the job may use `cpus`.
    pub(crate) fn new(cpus: Vec<Cpu>, inventory: Inventory) -> Result<Self, Error> {
        if cpus.is_empty() {
            return Err(Error::failure("hwloc finds no CPU that this process may use"));
        }
        Ok(Self {
            cpu_name: hetrun_device::cpu_name(),
            cpus,
            allowance: Allowance::find(&host()),
            memory_bytes: memory::available_memory_bytes(),
            inventory,
            awaits_gpus: false,
        })
    }

    /// Without GPUs. Widens this rank's binding to the job's CPUs.
    pub(crate) fn of_this_node() -> Result<Self, Error> {
        let cpus = job_cpus(&Topology::load()?);
        bind_thread(&cpus.iter().map(|cpu| cpu.index).collect::<Vec<_>>());
        Self::new(cpus, Inventory::default())
    }

    /// The same with what a search has `found`, if it is over.
    pub(crate) fn with_gpus(&self, found: Option<&Inventory>) -> Self {
        let inventory = found.cloned().unwrap_or_default();
        Self { inventory, awaits_gpus: found.is_none(), ..self.clone() }
    }
}

/// The CPUs that the whole job has on this node, even if the launcher has bound this rank to fewer.
pub(crate) fn job_cpus(topology: &Topology) -> Vec<Cpu> {
    let launchers = launcher::binder().map(|pid| topology.cpus_of(pid));
    launchers
        .filter(|cpus| !cpus.is_empty())
        .unwrap_or_else(|| topology.cpus_of(std::process::id()))
}
