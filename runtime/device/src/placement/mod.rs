//! Turns `--devices` into one node's devices, each with its threads and CPUs.

pub(crate) mod allowance;
mod cpus;
mod idle;
pub(crate) mod limits;
pub(crate) mod node;
pub(crate) mod request;
#[cfg(test)]
mod tests;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use self::node::Node;
use self::request::{DeviceEntry, DeviceRequest};
use crate::gpu::identity::{Api, Gpu};
use crate::gpu::inventory::Inventory;

/// So many threads pack items faster than any bus takes them.
const PACKING_THREADS_MAX: usize = 8;
/// More threads than this add nothing to the speed of the host's memory.
const HELPERS_MAX: usize = 32;

/// One device of the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceSpec {
    /// The GPU, unless this is a CPU device.
    pub gpu: Option<Gpu>,
    /// The hardware's name.
    pub name: String,
    /// The threads of a CPU device; 1 for a GPU, whose worker only feeds it.
    pub threads: usize,
    /// The threads that pack a GPU's items.
    pub packing_threads: usize,
    /// The CPUs on which its worker may run.
    pub cpus: Vec<u32>,
    /// For a GPU that runs a model: the threads that copy its weights and add up its gradients, and
    /// their CPUs. They work in short bursts, so they share those with any CPU device.
    pub helpers: Option<(usize, Vec<u32>)>,
    /// Whether each thread has one of those CPUs to itself.
    pub pinned: bool,
    /// A model offloads as much as it can to stay under this.
    pub memory_budget_bytes: Option<u64>,
    /// Whether it gets work only once its worker is up, so that no round waits for its start.
    pub joins_when_ready: bool,
}

impl DeviceSpec {
    /// `cpu`, `cuda` or `opencl`.
    pub fn kind(&self) -> &'static str {
        self.gpu.as_ref().map_or("cpu", |gpu| gpu.api.name())
    }

    /// The device as `--devices` would name it.
    pub fn label(&self) -> String {
        self.gpu.as_ref().map_or(format!("cpu:{}", self.threads), Gpu::to_string)
    }
}

/// A node's devices.
#[derive(Clone, Debug)]
pub struct Placement {
    /// In the order of the request.
    pub devices: Vec<DeviceSpec>,
    /// Where the user gets something other than they might expect.
    pub warnings: Vec<String>,
    /// Why much of the node is idle, where the user may well have meant that.
    pub notes: Vec<String>,
}

enum ChosenDevice<'a> {
    Cpu(Option<usize>),
    Gpu(&'a Gpu),
}

/// The devices of `node`, with its CPU devices split so that each of `ranks` has one if it can.
pub fn place(node: &Node, request: &DeviceRequest, ranks: usize) -> Result<Placement, Error> {
    let mut warnings = Vec::new();
    let choices = choose(node, request, &mut warnings)?;
    let (mut gpus, mut asked) = (Vec::new(), Vec::new());
    for choice in &choices {
        match choice {
            ChosenDevice::Gpu(gpu) => gpus.push(*gpu),
            ChosenDevice::Cpu(threads) => asked.push(*threads),
        }
    }
    let wants_gpus = warnings.is_empty() && !matches!(request, DeviceRequest::List(_));
    let idle_gpus = wants_gpus.then(|| idle::gpus(node, gpus.len())).flatten();
    let mut notes = Vec::new();
    for idle in idle::cores(node, request).into_iter().chain(idle_gpus) {
        if idle.is_surprise { &mut warnings } else { &mut notes }.push(idle.text);
    }

    // A limit below the number of CPUs means that other jobs run on them too.
    let limit = node.allowance.thread_limit().filter(|limit| limit.threads < node.cpus.len());
    let needed: usize = asked.iter().map(|threads| threads.unwrap_or(1)).sum();
    let budget = limit.map_or(node.cpus.len(), |limit| limit.threads);
    let (feeders, pool) = match cpus::set_feeders_aside(&node.cpus, &gpus) {
        Some((feeders, pool)) if needed > 0 && pool.len() >= needed => (feeders, pool),
        _ => (Vec::new(), node.cpus.clone()),
    };
    let feeding = if budget >= needed + feeders.len() { feeders.len() } else { 0 };
    let budget = pool.len().min(budget - feeding);

    let mut threads = count_threads(&asked, budget);
    if let Some(limit) = limit.filter(|_| needed > budget) {
        warnings.push(format!("{} on {} allows {budget} threads", limit.source, node.host));
        threads = count_threads(&vec![None; asked.len()], budget);
    } else if needed > budget {
        warnings.push(format!("{needed} threads share {budget} CPUs on {}", node.host));
    }
    let may_oversubscribe = node.allowance.thread_limit().is_none_or(|l| l.threads >= ranks);
    let can_split = |entry: usize, parts| {
        parts < threads[entry] || (asked[entry].is_none() && may_oversubscribe)
    };
    let parts = split_threads(&threads, ranks.saturating_sub(choices.len()), can_split);
    let is_flexible = limit.is_none() && asked.iter().all(Option::is_none);
    let mut shares = cpus::divide(&pool, &parts.concat(), is_flexible).into_iter();

    let (mut parts, mut feeders) = (parts.iter(), feeders.into_iter());
    let mut devices = Vec::new();
    for choice in choices {
        match choice {
            ChosenDevice::Cpu(_) => {
                let own = shares.by_ref().take(parts.next().map_or(0, Vec::len));
                devices.extend(own.map(|share| DeviceSpec {
                    gpu: None,
                    name: node.cpu_name.clone(),
                    threads: share.threads,
                    packing_threads: 0,
                    pinned: share.is_exclusive && share.threads == share.cpus.len(),
                    memory_budget_bytes: None,
                    joins_when_ready: false,
                    helpers: None,
                    cpus: share.cpus,
                }));
            }
            ChosenDevice::Gpu(gpu) => {
                let feeder = feeders.next().filter(|_| limit.is_none());
                let spare = if asked.is_empty() { budget / gpus.len() } else { 1 };
                let near = cpus::near(&node.cpus, gpu);
                let cpus = feeder.clone().unwrap_or_else(|| near.clone());
                let packing_threads = feeder.map_or(spare, |own| own.len()).min(cpus.len());
                let allowed = limit.map_or(node.cpus.len(), |limit| limit.threads) / gpus.len();
                let helpers = Some((allowed.min(near.len()).clamp(1, HELPERS_MAX), near));
                devices.push(DeviceSpec {
                    helpers,
                    gpu: Some(gpu.clone()),
                    name: gpu.name.clone(),
                    threads: 1,
                    packing_threads: packing_threads.clamp(1, PACKING_THREADS_MAX),
                    pinned: false,
                    memory_budget_bytes: None,
                    joins_when_ready: false,
                    cpus,
                });
            }
        }
    }
    Ok(Placement { devices, warnings, notes })
}

fn choose<'a>(
    node: &'a Node,
    request: &DeviceRequest,
    warnings: &mut Vec<String>,
) -> Result<Vec<ChosenDevice<'a>>, Error> {
    let Node { inventory, host, .. } = node;
    let usable = inventory.gpus.iter().filter(|gpu| inventory.reason_to_skip(gpu).is_none());
    let usable: Vec<ChosenDevice<'a>> = usable.map(ChosenDevice::Gpu).collect();
    match request {
        DeviceRequest::List(entries) => {
            entries.iter().map(|entry| choose_entry(node, *entry)).collect()
        }
        DeviceRequest::Gpu if usable.is_empty() => {
            Err(Error::input(format!("{host} has no usable GPU ({})", explain(inventory, None))))
        }
        DeviceRequest::Gpu | DeviceRequest::Auto => {
            let failure = inventory.failure.iter();
            warnings.extend(failure.map(|why| format!("listing the GPUs of {host} failed: {why}")));
            let shortfall = inventory.shortfall.iter().filter(|_| usable.is_empty());
            warnings.extend(shortfall.map(|why| format!("{host} runs without a GPU: {why}")));
            for alike in inventory.gpus.chunk_by(|a, b| a.problem == b.problem) {
                let Some(cause) = &alike[0].problem else { continue };
                let names = alike.iter().map(Gpu::to_string).collect::<Vec<_>>().join(", ");
                let verb = if alike.len() == 1 { "is" } else { "are" };
                warnings.push(format!("{names} on {host} {verb} unusable: {cause}"));
            }
            let cpu = (*request == DeviceRequest::Auto).then_some(ChosenDevice::Cpu(None));
            Ok(cpu.into_iter().chain(usable).collect())
        }
    }
}

fn choose_entry(node: &Node, entry: DeviceEntry) -> Result<ChosenDevice<'_>, Error> {
    let (api, index) = match entry {
        DeviceEntry::Cpu(threads) => return Ok(ChosenDevice::Cpu(threads)),
        DeviceEntry::Gpu(api, index) => (api, index),
    };
    let Node { inventory, host, .. } = node;
    match inventory.gpus.iter().find(|gpu| gpu.api == api && gpu.index == index) {
        Some(gpu) => match &gpu.problem {
            Some(problem) => Err(Error::input(format!("{gpu} on {host} is unusable: {problem}"))),
            None => Ok(ChosenDevice::Gpu(gpu)),
        },
        None => {
            let found = explain(inventory, Some(api));
            Err(Error::input(format!("{host} has no device {}:{index} ({found})", api.name())))
        }
    }
}

/// What the node has, or why it has nothing, for one API or for all.
fn explain(inventory: &Inventory, only: Option<Api>) -> String {
    let matters = |api: Api| only.is_none_or(|only| only == api);
    let present = inventory.gpus.iter().filter(|gpu| matters(gpu.api)).map(|gpu| {
        let reason = inventory.reason_to_skip(gpu).filter(|_| only.is_none());
        reason.map_or(format!("{gpu} is {}", gpu.name), |reason| format!("{gpu}: {reason}"))
    });
    let absent = inventory.absences.iter().filter(|(api, _)| matters(*api));
    let absent = absent.map(|(api, cause)| format!("{}: {cause}", api.name()));
    present.chain(absent).collect::<Vec<_>>().join("; ")
}

/// `total` in `parts` that differ by one at most, and are never zero.
fn even_parts(total: usize, parts: usize) -> impl Iterator<Item = usize> {
    (0..parts).map(move |part| ((total + parts - 1 - part) / parts).max(1))
}

/// Each entry's threads. Those that name no count share what the others leave of `budget`.
fn count_threads(asked: &[Option<usize>], budget: usize) -> Vec<usize> {
    let left = budget.saturating_sub(asked.iter().flatten().sum());
    let mut open = even_parts(left, asked.iter().filter(|threads| threads.is_none()).count());
    asked.iter().filter_map(|threads| threads.or_else(|| open.next())).collect()
}

/// Cuts the entries into `extra` more devices, each time where the devices are largest.
fn split_threads(
    threads: &[usize],
    extra: usize,
    can_split: impl Fn(usize, usize) -> bool,
) -> Vec<Vec<usize>> {
    let mut parts = vec![1; threads.len()];
    for _ in 0..extra {
        let candidates = (0..threads.len()).rev().filter(|entry| can_split(*entry, parts[*entry]));
        let Some(entry) = candidates.max_by_key(|entry| threads[*entry] / parts[*entry]) else {
            break;
        };
        parts[entry] += 1;
    }
    threads.iter().zip(parts).map(|(total, parts)| even_parts(*total, parts).collect()).collect()
}
