//! The allocations that a plan chooses from.

use hetrun_core::perf_model::{Allocation, Offer, Processor, Size};
use hetrun_device::{DeviceEntry, DeviceRequest};
use hetrun_engine::records::history::profile::{FirstNode, Hardware, Profile};

use super::PlanOptions;
use super::past_runs::PastRuns;

/// So many kinds of node are considered, those of the latest runs.
const KINDS_MAX: usize = 8;
/// No node has more GPUs.
const GPUS_MAX: usize = 64;

/// A node that jobs have been given, with the most of it that any got.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NodeKind {
    pub(super) cpu: String,
    cores: usize,
    /// Their model, and how many.
    gpus: Option<(String, usize)>,
}

/// The nodes that batch jobs of any app have run on. Without those, this node and those of any run.
pub(super) fn node_kinds(
    runs: &[Profile],
    this_node: &FirstNode,
    these_devices: &[Hardware],
    request: &DeviceRequest,
) -> Vec<NodeKind> {
    // OpenCL on the CPU stands for a GPU only if the user names it.
    let is_listed = matches!(request, DeviceRequest::List(_));
    let is_gpu =
        |device: &&Hardware| device.is_gpu || (is_listed && device.processor() == Processor::Gpu);
    let kind = |node: &FirstNode, gpu: Option<&Hardware>| NodeKind {
        cpu: node.cpu.clone(),
        cores: node.cores,
        gpus: gpu.map(|gpu| (gpu.name.clone(), node.gpus.min(GPUS_MAX))),
    };
    let of_run =
        |run: &Profile| kind(&run.first_node, run.devices.iter().map(|d| &d.hardware).find(is_gpu));
    let mut seen: Vec<_> =
        runs.iter().filter(|run| run.batch_job_id.is_some()).map(of_run).collect();
    if seen.is_empty() {
        seen.push(kind(this_node, these_devices.iter().find(is_gpu)));
        seen.extend(runs.iter().map(of_run));
    }
    let mut kinds: Vec<NodeKind> = Vec::new();
    for next in seen {
        let model = |kind: &NodeKind| (kind.cpu.clone(), kind.gpus.clone().map(|gpus| gpus.0));
        match kinds.iter_mut().find(|known| model(known) == model(&next)) {
            Some(known) => {
                (known.cores, known.gpus) =
                    (known.cores.max(next.cores), known.gpus.take().max(next.gpus))
            }
            None => kinds.push(next),
        }
    }
    kinds.truncate(KINDS_MAX);
    kinds
}

/// The powers of two below `most`, and `most`.
fn steps(most: usize) -> impl Iterator<Item = usize> {
    (0..usize::BITS).map(|bit| 1 << bit).take_while(move |step| *step < most).chain([most])
}

/// Parts of one node of this `kind`, and any number of whole ones, as far as the user has left it open.
fn allocations(
    kind: &NodeKind,
    constraints: &PlanOptions,
    request: &DeviceRequest,
) -> Vec<Allocation> {
    let entries = if let DeviceRequest::List(entries) = request { &entries[..] } else { &[] };
    let cpus = entries
        .iter()
        .filter_map(|entry| if let DeviceEntry::Cpu(n) = entry { Some(*n) } else { None });
    let (cpu_entries, listed_threads) = (cpus.clone().count(), cpus.sum::<Option<usize>>());
    let own_gpus = kind.gpus.as_ref().map_or(0, |gpus| gpus.1);
    let (fixed_threads, gpu_counts): (_, Vec<usize>) = match (request, constraints.ngpus) {
        (DeviceRequest::List(_), _) => (listed_threads, vec![entries.len() - cpu_entries]),
        (DeviceRequest::Auto, None) => (None, [0].into_iter().chain(steps(own_gpus)).collect()),
        (DeviceRequest::Gpu, None) => (Some(0), steps(own_gpus).collect()),
        (DeviceRequest::Auto, Some(gpus)) => (None, vec![gpus]),
        (DeviceRequest::Gpu, Some(gpus)) => (Some(0), vec![gpus]),
    };
    let mut all = Vec::new();
    for &gpus in &gpu_counts {
        let widths =
            constraints.ncpus.map_or_else(|| steps(kind.cores).collect(), |cores| vec![cores]);
        let is_widest = |cores: usize| Some(&cores) == widths.last();
        for &cores in &widths {
            let threads = fixed_threads.unwrap_or(cores.saturating_sub(gpus));
            let mut node = Allocation::new(1, threads, gpus);
            node.cpu_devices = node.cpu_devices.max(cpu_entries.min(threads));
            let is_whole = (is_widest(cores) || threads == 0)
                && (gpus == 0 || Some(&gpus) == gpu_counts.last());
            let counts = match constraints.nodes {
                Some(nodes) => nodes..=if is_whole || nodes == 1 { nodes } else { 0 },
                None => 1..=if is_whole { constraints.max_nodes } else { 1 },
            };
            all.extend(
                counts.map(|nodes| Allocation { nodes, ..node }).filter(|on| on.devices() > 0),
            );
        }
    }
    all
}

/// A request cannot name the kind of node, so where several could fill it, the slowest counts.
pub(super) fn offers(
    kinds: &[NodeKind],
    past_runs: &PastRuns,
    size_on: impl Fn(&Allocation) -> Size,
    constraints: &PlanOptions,
    request: &DeviceRequest,
) -> Vec<Offer> {
    let mut all = Vec::new();
    for kind in kinds {
        let model = past_runs.model(|device| match device.processor() {
            Processor::Cpu(_) => device.name == kind.cpu,
            Processor::Gpu => kind.gpus.as_ref().is_some_and(|gpus| gpus.0 == device.name),
        });
        let offer =
            |on| Some(Offer::new(on, model.predict(&size_on(&on), &on)?, constraints.gpu_cost));
        all.extend(allocations(kind, constraints, request).into_iter().filter_map(offer));
    }
    let shape =
        |offer: &Offer| (offer.allocation.nodes, offer.allocation.gpus, offer.allocation.cores());
    all.sort_by(|a, b| shape(a).cmp(&shape(b)).then(b.cost_core_s.total_cmp(&a.cost_core_s)));
    all.dedup_by_key(|offer| shape(offer));
    all
}

pub(super) fn why_none(constraints: &PlanOptions, request: &DeviceRequest) -> &'static str {
    match (request, constraints.ngpus) {
        (DeviceRequest::Gpu, Some(0)) => "--devices gpu needs a GPU",
        (_, Some(1..)) | (DeviceRequest::Gpu | DeviceRequest::List(_), _) => {
            "this job has not been timed on those devices; run it on them once"
        }
        _ => "this job has not been timed on a CPU",
    }
}

/// The offers worth a line, slowest first: the `choice`, and those on 1, 2, 4... nodes that are a
/// twentieth faster than all that cost less.
pub(super) fn shortlist(all: &[Offer], choice: Option<Offer>) -> Vec<Offer> {
    let time_s = |offer: &Offer| offer.prediction.wall_s.value;
    let is_round = |offer: &&Offer| {
        let nodes = offer.allocation.nodes;
        nodes.is_power_of_two() || all.last().is_some_and(|last| last.allocation.nodes == nodes)
    };
    let mut shown: Vec<Offer> = all.iter().filter(is_round).copied().collect();
    shown.sort_by(|a, b| a.cost_core_s.total_cmp(&b.cost_core_s));
    let mut best_s = f64::INFINITY;
    shown.retain(|offer| {
        let is_faster = time_s(offer) < 0.95 * best_s;
        best_s = if is_faster { time_s(offer) } else { best_s };
        is_faster && Some(*offer) != choice
    });
    shown.extend(choice);
    shown.sort_by(|a, b| time_s(b).total_cmp(&time_s(a)));
    shown
}
