//! Divides the job's devices into slots, each of which runs one task at a time.

use hetrun_core::Error;
use hetrun_device::{Api, VISIBLE_DEVICES};
use hetrun_engine::cluster::placement::{Cluster, Placed};
use hetrun_engine::os::format::count;

use super::messages::Slot;
use crate::programs::cuda_name;

pub(super) struct Slots {
    pub(super) by_rank: Vec<Vec<Slot>>,
    /// How many each device has.
    pub(super) by_device: Vec<usize>,
    pub(super) warnings: Vec<String>,
}

impl Slots {
    /// For tasks of so many `threads`, if the user has said so with this `option`.
    pub(super) fn new(
        cluster: &Cluster,
        ranks: usize,
        threads: Option<usize>,
        option: &str,
    ) -> Result<Self, Error> {
        let (mut by_rank, mut by_device) = (vec![Vec::new(); ranks], Vec::new());
        let (each, mut idle_threads, mut unconfined) = (threads.unwrap_or(1), 0, 0);
        for node in cluster.devices.chunk_by(|a, b| a.host == b.host) {
            let has_cuda = node.iter().any(|device| device.spec.kind() == "cuda");
            let in_opencl = node.iter().filter(|device| is_opencl_card(device)).count();
            unconfined += if in_opencl > 1 { in_opencl } else { 0 };
            for Placed { rank, spec, .. } in node {
                let mut variables = vec![("HETRUN_DEVICE".into(), spec.label())];
                variables.extend(threads.map(|it| ("OMP_NUM_THREADS".into(), it.to_string())));
                // The node's GPUs have tasks of their own, so the other tasks must keep off them.
                let own = spec.gpu.as_ref().filter(|gpu| gpu.api == Api::Cuda).map(cuda_name);
                variables
                    .extend(has_cuda.then(|| (VISIBLE_DEVICES.into(), own.unwrap_or_default())));
                let slots = if spec.gpu.is_some() { 1 } else { spec.threads / each };
                idle_threads += if spec.gpu.is_some() { 0 } else { spec.threads % each };
                let (device, kind, cpus) = (by_device.len(), spec.kind().into(), spec.cpus.clone());
                by_rank[*rank].extend(vec![Slot { device, kind, cpus, variables }; slots]);
                by_device.push(slots);
            }
        }
        if by_device.iter().all(|slots| *slots == 0) {
            let most = cluster.devices.iter().map(|device| device.spec.threads).max().unwrap_or(0);
            return Err(Error::input(format!(
                "{option} is {each}, but the largest device has {}; a node's cores are \
                 divided among its ranks, so start one rank on each node, or ask for more cores",
                count(most, "thread")
            )));
        }
        let mut warnings = Vec::new();
        warnings.extend((idle_threads > 0).then(|| {
            let idle = count(idle_threads, "thread");
            format!("{option} {each} leaves {idle} idle, as it does not divide each device's")
        }));
        warnings.extend((unconfined > 0).then(|| {
            format!(
                "the tasks of {unconfined} OpenCL devices see their node's other GPUs too; \
                 have each choose its own by HETRUN_DEVICE"
            )
        }));
        Ok(Self { by_rank, by_device, warnings })
    }

    /// How many each rank has.
    pub(super) fn counts(&self) -> Vec<usize> {
        self.by_rank.iter().map(Vec::len).collect()
    }
}

fn is_opencl_card(device: &Placed) -> bool {
    device.spec.gpu.as_ref().is_some_and(|gpu| gpu.api == Api::OpenCl && !gpu.is_cpu)
}
