//! What one rank finds out about its node.

use std::time::{Duration, Instant};

use hetrun_core::{Error, cannot};
use hetrun_device::{Allowance, Api, Cpu, Inventory, Topology, bind_thread, memory};
use serde::{Deserialize, Serialize};

use super::hello::Search;
use crate::comm::launcher;
use crate::os::halt::Halt;
use crate::os::proc::host;
use crate::worker::handle::{Handle, wait_for_any};
use crate::worker::orders::{Order, Reply};
use crate::worker::process::{Process, WorkerSpec};

/// A driver that has not listed its GPUs after this long is taken to hang.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);

/// Keeps up a rank's heartbeats during a wait, and fails once its job is over.
pub(crate) type Pump<'a> = &'a mut dyn FnMut() -> Result<(), Halt>;

/// One rank's view of its node. The master joins the views of a node's ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub(crate) cpu_name: String,
    pub(crate) cpus: Vec<Cpu>,
    pub(crate) allowance: Allowance,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) inventory: Inventory,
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
        })
    }
}

/// The CPUs that the whole job has on this node, even if the launcher has bound this rank to fewer.
pub(crate) fn job_cpus(topology: &Topology) -> Vec<Cpu> {
    let launchers = launcher::binder().map(|pid| topology.cpus_of(pid));
    launchers
        .filter(|cpus| !cpus.is_empty())
        .unwrap_or_else(|| topology.cpus_of(std::process::id()))
}

/// Looks at the node, and at its GPUs if there is a `search`. Widens this rank's binding to the job's CPUs.
pub(crate) fn take(pump: Pump<'_>, search: Option<Search>) -> Result<Survey, Halt> {
    let cpus = job_cpus(&Topology::load()?);
    bind_thread(&cpus.iter().map(|cpu| cpu.index).collect::<Vec<_>>());
    let inventory = search.map_or(Ok(Inventory::default()), |search| find_gpus(pump, &search))?;
    Ok(Survey::new(cpus, inventory)?)
}

fn find_gpus(pump: Pump<'_>, search: &Search) -> Result<Inventory, Halt> {
    let list = search.visible_devices.as_deref();
    let together = await_probe(pump, start_probe(search, list)?)?;
    let Some(entries) = list.and_then(|list| together.entries_to_try_alone(list)) else {
        return Ok(together);
    };
    let probes: Vec<_> =
        entries.into_iter().map(|entry| start_probe(search, Some(entry))).collect();
    let mut all = Inventory::default();
    for probe in probes {
        all.merge(await_probe(pump, probe?)?);
    }
    Ok(all)
}

/// Asks the drivers from a child, so that one that crashes or hangs costs only its GPUs.
fn start_probe(search: &Search, visible_devices: Option<&str>) -> Result<Process, Error> {
    let spec = WorkerSpec { visible_devices, logs: None };
    let child = Process::spawn(spec).map_err(cannot("start a child process"))?;
    child.order(&Order::Probe { scope: search.scope, needs_compiler: search.needs_compiler }, &[]);
    Ok(child)
}

fn await_probe(pump: Pump<'_>, mut child: Process) -> Result<Inventory, Halt> {
    let started = Instant::now();
    let cause = loop {
        wait_for_any([child.socket()], Duration::from_millis(50));
        pump()?;
        match child.poll() {
            Ok(Some(Reply::Inventory(inventory))) => return Ok(inventory),
            Ok(_) if started.elapsed() < PROBE_TIMEOUT => {}
            Ok(_) => break format!("no answer in {} s", PROBE_TIMEOUT.as_secs()),
            Err(death) => break death.cause,
        }
    };
    let mut inventory = Inventory { failure: Some(cause.clone()), ..Inventory::default() };
    for api in [Api::Cuda, Api::OpenCl] {
        inventory.lacks(api, format!("listing the GPUs failed: {cause}"));
    }
    Ok(inventory)
}
