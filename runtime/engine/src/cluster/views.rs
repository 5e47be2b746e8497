//! Which ranks of a node see the same GPUs, and which rank runs each device.
//!
//! A scheduler or a wrapper script may show each rank other GPUs. The first rank with each view
//! asks the drivers, and its answer holds for the others with that view.

use std::collections::{HashMap, HashSet};

use hetrun_device::{DeviceSpec, DriverScope, Gpu};

use super::batch::allocation::GpuFile;
use super::hello::{Hello, Search};

/// Ranks with equal views see the same GPUs under the same numbers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct View {
    host: String,
    gpu_access: u64,
    /// The value of `CUDA_VISIBLE_DEVICES` that the rank's GPUs are looked for with.
    pub(super) visible_devices: Option<String>,
}

/// Whether the launcher has copied the first node's list of GPUs to this rank on another node.
pub(super) fn has_forwarded_list(hellos: &[Hello], hello: &Hello) -> bool {
    hello.host != hellos[0].host
        && hello.visible_devices.is_some()
        && hello.visible_devices == hellos[0].launchers_visible_devices
}

impl View {
    /// That of the rank's own process, which is all that a library call has.
    pub(crate) fn own(hello: &Hello) -> Self {
        let Hello { host, gpu_access, visible_devices, .. } = hello;
        Self {
            host: host.clone(),
            gpu_access: *gpu_access,
            visible_devices: visible_devices.clone(),
        }
    }

    /// That of each rank's children, which get the list of GPUs that their host was granted.
    pub(crate) fn of_children(hellos: &[Hello]) -> Vec<Self> {
        let gpu_file = GpuFile::read();
        let view = |hello: &Hello| {
            let (own, in_file) = (hello.visible_devices.clone(), gpu_file.list(&hello.host));
            let visible_devices = match has_forwarded_list(hellos, hello) {
                true => hello.launchers_visible_devices.clone().or(in_file).or(own),
                false => own.or(in_file),
            };
            Self { visible_devices, ..Self::own(hello) }
        };
        hellos.iter().map(view).collect()
    }
}

/// How each rank is to look for GPUs, if at all.
pub(crate) fn searches(
    views: &[View],
    scope: Option<DriverScope>,
    needs_compiler: bool,
) -> Vec<Option<Search>> {
    let mut known = HashSet::new();
    let search = |view: &View| {
        let scope = scope.filter(|_| known.insert(view.clone()))?;
        Some(Search { scope, needs_compiler, visible_devices: view.visible_devices.clone() })
    };
    views.iter().map(search).collect()
}

/// The ranks with one view, and the GPUs that they see.
#[derive(Clone)]
pub(super) struct VisibleGpus {
    pub(super) view: View,
    pub(super) ranks: Vec<usize>,
    pub(super) gpus: Vec<Gpu>,
}

impl VisibleGpus {
    /// The node's `gpu` as these ranks must open it, if they can.
    fn find(&self, gpu: &Gpu) -> Option<Gpu> {
        let usable = self.gpus.iter().filter(|own| own.problem.is_none() && own.is_entry_of(gpu));
        let own = usable.min_by_key(|own| own.ordinal != gpu.ordinal)?;
        Some(Gpu { index: gpu.index, ..own.clone() })
    }
}

/// Gives each of a node's devices to one of `ranks`, as evenly as their `sightings` allow, and else in their
/// order. A GPU that none of those ranks sees goes to a rank that does, which is the master.
pub(super) fn deal(
    specs: Vec<DeviceSpec>,
    ranks: &[usize],
    visible: &[VisibleGpus],
) -> Vec<(usize, DeviceSpec)> {
    let candidates = |spec: &DeviceSpec| -> Vec<(usize, Option<Gpu>)> {
        let Some(gpu) = &spec.gpu else { return ranks.iter().map(|rank| (*rank, None)).collect() };
        let mut all = Vec::new();
        for (own_gpus, own) in visible.iter().filter_map(|it| Some((it, it.find(gpu)?))) {
            all.extend(own_gpus.ranks.iter().map(|rank| (*rank, Some(own.clone()))));
        }
        if all.iter().any(|(rank, _)| ranks.contains(rank)) {
            all.retain(|(rank, _)| ranks.contains(rank));
        }
        all
    };
    let mut choices: Vec<_> = specs.iter().map(candidates).enumerate().collect();
    // Devices that few ranks can run choose first.
    choices.sort_by_key(|(_, candidates)| candidates.len());
    let mut dealt: Vec<(usize, DeviceSpec)> = specs.into_iter().map(|spec| (0, spec)).collect();
    let mut loads = HashMap::new();
    for (place, candidates) in choices {
        let load = |(rank, _): &(usize, _)| {
            (loads.get(rank).copied().unwrap_or(0), ranks.iter().position(|own| own == rank))
        };
        let (rank, gpu) = candidates.into_iter().min_by_key(load).expect("a rank has found it");
        *loads.entry(rank).or_insert(0) += 1;
        (dealt[place].0, dealt[place].1.gpu) = (rank, gpu);
    }
    dealt
}
