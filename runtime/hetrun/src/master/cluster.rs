//! The job's nodes and devices, put together from every rank's survey.

use std::collections::{HashMap, HashSet};

use hetrun_core::DeviceId;
use hetrun_device::{DeviceSpec, Node, Request, Scope, place};

use crate::comm::Comm;
use crate::comm::packet::{Down, Hello, Up};
use crate::error::Halt;
use crate::survey::Survey;
use crate::{Error, rank};

/// One node, and the ranks on it.
pub(crate) struct Host {
    pub(crate) node: Node,
    pub(crate) ranks: Vec<usize>,
}

/// A device, and where it is.
pub(crate) struct Placed {
    pub(crate) rank: usize,
    /// An index into [`Cluster::hosts`].
    pub(crate) host: usize,
    pub(crate) spec: DeviceSpec,
}

/// All that the job runs on. The master's host comes first.
pub(crate) struct Cluster {
    pub(crate) hosts: Vec<Host>,
    /// In the order of [`DeviceId`].
    pub(crate) devices: Vec<Placed>,
    pub(crate) warnings: Vec<String>,
}

/// Has every rank look at its node, and does so itself.
pub(crate) fn start_survey(
    comm: &mut Comm,
    hellos: &[Hello],
    scope: Option<Scope>,
) -> Result<(), Halt> {
    // Ranks of one host see the same GPUs, unless each was given its own.
    let mut views = HashSet::new();
    for (rank, hello) in hellos.iter().enumerate() {
        let with_gpus = views.insert((&hello.host, &hello.visible_devices));
        comm.send_down(rank, Down::Survey(scope.filter(|_| with_gpus)));
    }
    rank::answer_survey(comm)
}

/// Waits for the surveys, and joins those of each host.
pub(crate) fn collect_hosts(comm: &mut Comm, hellos: &[Hello]) -> Result<Vec<Host>, Halt> {
    let surveys =
        comm.gather(|up| if let Up::Survey(survey) = up { Some(survey) } else { None })?;
    let mut hosts: Vec<Host> = Vec::new();
    let mut indices = HashMap::new();
    for (rank, (hello, survey)) in hellos.iter().zip(surveys).enumerate() {
        let Survey { cpu_name, cpus, thread_limit, memory_bytes, inventory } = survey;
        let index = *indices.entry(&hello.host).or_insert(hosts.len());
        if let Some(Host { node, ranks }) = hosts.get_mut(index) {
            node.cpus.extend(cpus);
            node.cpus.sort();
            node.cpus.dedup_by_key(|cpu| cpu.index);
            node.inventory.merge(inventory);
            ranks.push(rank);
        } else {
            let host = hello.host.clone();
            let node = Node { host, cpu_name, cpus, thread_limit, memory_bytes, inventory };
            hosts.push(Host { node, ranks: vec![rank] });
        }
    }
    Ok(hosts)
}

impl Host {
    /// The ranks that may run devices: the master does so only where it is alone.
    pub(crate) fn device_ranks(&self) -> &[usize] {
        match &self.ranks[..] {
            [0, others @ ..] if !others.is_empty() => others,
            all => all,
        }
    }

    /// The threads that the job may run here.
    pub(crate) fn threads(&self) -> usize {
        let limit = self.node.thread_limit.as_ref().map_or(usize::MAX, |limit| limit.threads);
        self.node.cpus.len().min(limit)
    }
}

impl Cluster {
    /// Chooses each host's devices, and deals them out to its ranks.
    pub(crate) fn place(hosts: Vec<Host>, request: &Request) -> Result<Self, Error> {
        let (mut devices, mut warnings) = (Vec::new(), Vec::new());
        for (index, host) in hosts.iter().enumerate() {
            let ranks = host.device_ranks();
            let placement = place(&host.node, request, ranks.len()).map_err(Error::input)?;
            let dealt = placement.devices.into_iter().zip(ranks.iter().cycle());
            devices.extend(dealt.map(|(spec, &rank)| Placed { rank, host: index, spec }));
            warnings.extend(placement.warnings);
        }
        Ok(Self { hosts, devices, warnings })
    }

    pub(crate) fn host_name(&self, device: &Placed) -> &str {
        &self.hosts[device.host].node.host
    }

    /// The devices of each of `ranks` ranks.
    pub(super) fn by_rank(&self, ranks: usize) -> Vec<Vec<(DeviceId, DeviceSpec)>> {
        let mut all = vec![Vec::new(); ranks];
        for (id, device) in self.devices.iter().enumerate() {
            all[device.rank].push((id, device.spec.clone()));
        }
        all
    }
}
