//! Numbers the workers so that `LOCAL_RANK` is each program's GPU, as programs for `torchrun` expect.

use hetrun_device::{Api, Gpu};
use hetrun_engine::cluster::hello::Hello;
use hetrun_engine::cluster::placement::{Cluster, Placed};

use crate::programs::cuda_name;

fn gpu_of(device: &Placed) -> Option<&Gpu> {
    device.spec.gpu.as_ref().filter(|gpu| !gpu.is_cpu)
}

/// Whether it is a whole CUDA card. The lists of those can be joined, unlike those of MIG instances.
fn is_card(gpu: &Gpu) -> bool {
    gpu.api == Api::Cuda && !gpu.visible_devices.as_ref().is_some_and(|list| list.contains("MIG-"))
}

/// The workers that see each other's GPUs, in the order of their local ranks: GPUs first.
///
/// Such a group is usually a node. Where ranks are shown different GPUs, a node has several, as if
/// a `torchrun` had been started for each.
pub(super) fn local_groups<'a>(cluster: &'a Cluster, hellos: &[Hello]) -> Vec<Vec<&'a Placed>> {
    let mut devices: Vec<&Placed> = cluster.devices.iter().collect();
    devices.sort_by_key(|it| {
        (it.host, it.spec.kind() != "cuda", gpu_of(it).is_none(), it.spec.gpu.is_none())
    });
    let may_join = |device: &Placed, other: &Placed| {
        let (Some(own), Some(others)) = (gpu_of(device), gpu_of(other)) else { return true };
        hellos[device.rank].gpu_access == hellos[other.rank].gpu_access
            && (own.visible_devices == others.visible_devices || (is_card(own) && is_card(others)))
    };
    let mut groups = Vec::new();
    for node in devices.chunk_by(|a, b| a.host == b.host) {
        let mut on_node: Vec<Vec<&Placed>> = Vec::new();
        for &device in node {
            match on_node.iter_mut().find(|group| may_join(device, group[0])) {
                Some(group) => group.push(device),
                None => on_node.push(vec![device]),
            }
        }
        groups.append(&mut on_node);
    }
    groups
}

/// The group's CUDA devices in the order of their local ranks, if it uses any.
pub(super) fn visible_gpus(group: &[&Placed]) -> Option<String> {
    let gpus = group.iter().flat_map(|device| &device.spec.gpu).filter(|gpu| gpu.api == Api::Cuda);
    gpus.map(cuda_name).reduce(|list, name| format!("{list},{name}"))
}
