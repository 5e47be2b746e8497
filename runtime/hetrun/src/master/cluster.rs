//! The job's nodes and devices, put together from every rank's survey.

use std::collections::{HashMap, HashSet};

use hetrun_core::DeviceId;
use hetrun_device::{DeviceSpec, Node, Request, Scope, VISIBLE_DEVICES, place};

use crate::batch::allocation::{GpuFile, Grants};
use crate::comm::Comm;
use crate::comm::packet::{Down, Hello, Search, Up};
use crate::error::Halt;
use crate::survey::Survey;
use crate::view::report::batch_job_id;
use crate::{Error, rank};

/// One node, and the ranks on it.
#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) node: Node,
    pub(crate) ranks: Vec<usize>,
    /// In a library call, each rank's `CUDA_VISIBLE_DEVICES`, which its threads cannot change.
    guests: Option<Vec<Option<String>>>,
    /// Why its GPUs may not be the ones that it was granted.
    doubt: Option<String>,
}

/// A device, and where it is.
#[derive(Clone)]
pub(crate) struct Placed {
    /// Its place in the list of devices before any was left out.
    pub(crate) index: usize,
    pub(crate) rank: usize,
    /// An index into [`Cluster::hosts`].
    pub(crate) host: usize,
    pub(crate) spec: DeviceSpec,
}

/// All that the job runs on. The master's host comes first.
#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) hosts: Vec<Host>,
    /// In the order of [`DeviceId`].
    pub(crate) devices: Vec<Placed>,
    pub(crate) warnings: Vec<String>,
}

/// Whether the launcher has copied the first node's list of GPUs to this rank on another node.
fn has_forwarded_list(hellos: &[Hello], hello: &Hello) -> bool {
    hello.host != hellos[0].host
        && hello.visible_devices.is_some()
        && hello.visible_devices == hellos[0].launchers_visible_devices
}

/// How each rank is to look for GPUs. Ranks of one host see the same, unless each was given its own.
pub(crate) fn searches(hellos: &[Hello], scope: Option<Scope>) -> Vec<Option<Search>> {
    let (mut views, gpu_file) = (HashSet::new(), GpuFile::read());
    let search = |hello: &Hello| {
        let (own, in_file) = (hello.visible_devices.clone(), gpu_file.list(&hello.host));
        let visible_devices = match has_forwarded_list(hellos, hello) {
            true => hello.launchers_visible_devices.clone().or(in_file).or(own),
            false => own.or(in_file),
        };
        let is_first = views.insert((hello.host.clone(), visible_devices.clone()));
        Some(Search { scope: scope.filter(|_| is_first)?, visible_devices })
    };
    hellos.iter().map(search).collect()
}

/// Has every rank look at its node, and does so itself.
pub(crate) fn start_survey(
    comm: &mut Comm,
    hellos: &[Hello],
    scope: Option<Scope>,
) -> Result<(), Halt> {
    for (rank, search) in searches(hellos, scope).into_iter().enumerate() {
        comm.send_down(rank, Down::Survey(search));
    }
    rank::answer_survey(comm)
}

/// Waits for the surveys.
pub(crate) fn collect_hosts(comm: &mut Comm, hellos: &[Hello]) -> Result<Vec<Host>, Halt> {
    let surveys =
        comm.gather(|up| if let Up::Survey(survey) = up { Some(survey) } else { None })?;
    let mut hosts = join_surveys(hellos, surveys);
    if batch_job_id().is_some() {
        let grants = comm.attend(Grants::find, |_| Ok(()))?;
        hosts.iter_mut().for_each(|host| grants.confine(&mut host.node));
    }
    Ok(hosts)
}

/// Joins the surveys of each host's ranks.
pub(crate) fn join_surveys(hellos: &[Hello], surveys: Vec<Survey>) -> Vec<Host> {
    let mut hosts: Vec<Host> = Vec::new();
    let (mut indices, gpu_file) = (HashMap::new(), GpuFile::read());
    for (rank, (hello, survey)) in hellos.iter().zip(surveys).enumerate() {
        let Survey { cpu_name, cpus, thread_limit, memory_bytes, mut inventory } = survey;
        let mut doubt = None;
        let is_told =
            hello.launchers_visible_devices.is_some() || gpu_file.list(&hello.host).is_some();
        if has_forwarded_list(hellos, hello) && !is_told {
            let origin = format!(
                "mpirun copied {VISIBLE_DEVICES} from {}, and nothing says which GPUs {} was granted; \
                 start mpirun through the batch system and not ssh, or set it for each rank",
                hellos[0].host, hello.host
            );
            let is_in_batch_job = batch_job_id().is_some();
            doubt = (is_in_batch_job && inventory.gpus.iter().any(|gpu| !gpu.is_cpu))
                .then(|| origin.clone());
            inventory.explain_shortfall(&origin);
        }
        let index = *indices.entry(&hello.host).or_insert(hosts.len());
        if let Some(Host { node, ranks, .. }) = hosts.get_mut(index) {
            node.cpus.extend(cpus);
            node.cpus.sort();
            node.cpus.dedup_by_key(|cpu| cpu.index);
            node.inventory.merge(inventory);
            ranks.push(rank);
        } else {
            let host = hello.host.clone();
            let node = Node { host, cpu_name, cpus, thread_limit, memory_bytes, inventory };
            hosts.push(Host { node, ranks: vec![rank], guests: None, doubt });
        }
    }
    hosts
}

impl Host {
    /// The ranks that may run devices: the master of an app does so only where it is alone.
    pub(crate) fn device_ranks(&self) -> &[usize] {
        match &self.ranks[..] {
            [0, others @ ..] if !others.is_empty() && self.guests.is_none() => others,
            all => all,
        }
    }

    /// Its ranks are those of a library call, in which rank 0 computes like any other.
    pub(crate) fn adopt_guests(&mut self, hellos: &[Hello]) {
        self.guests =
            Some(self.ranks.iter().map(|rank| hellos[*rank].visible_devices.clone()).collect());
        let first = &hellos[self.ranks[0]];
        if has_forwarded_list(hellos, first)
            && first
                .launchers_visible_devices
                .as_ref()
                .is_some_and(|own| Some(own) != first.visible_devices.as_ref())
        {
            let problem = format!(
                "mpirun copied {VISIBLE_DEVICES} from {}, and this host was granted other GPUs; keep mpirun from passing it on",
                hellos[0].host
            );
            self.node
                .inventory
                .gpus
                .iter_mut()
                .filter(|gpu| !gpu.is_cpu)
                .for_each(|gpu| gpu.problem = Some(problem.clone()));
        }
    }

    /// Ranks take devices in turn, but a guest only a GPU that it can see.
    fn rank_for(&self, spec: &DeviceSpec, turn: usize) -> usize {
        let ranks = self.device_ranks();
        let sees = |place: &usize| {
            self.guests
                .as_ref()
                .zip(spec.gpu.as_ref())
                .is_none_or(|(lists, gpu)| lists[*place] == gpu.visible_devices)
        };
        ranks[(turn..turn + ranks.len()).map(|place| place % ranks.len()).find(sees).unwrap_or(0)]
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
            for (turn, spec) in placement.devices.into_iter().enumerate() {
                let rank = host.rank_for(&spec, turn);
                devices.push(Placed { index: devices.len(), rank, host: index, spec });
            }
            warnings.extend(placement.warnings.into_iter().chain(host.doubt.clone()));
        }
        Ok(Self { hosts, devices, warnings })
    }

    /// Leaves out all devices but those of one kind, the commonest GPU if there is any, and names it.
    pub(crate) fn keep_one_kind(&mut self) -> String {
        let kind = |device: &Placed| match &device.spec.gpu {
            Some(gpu) => format!("{} ({})", gpu.api.name(), gpu.name),
            None => "cpu".into(),
        };
        let merit = |device: &&Placed| {
            let is_gpu = device.spec.gpu.as_ref().is_some_and(|gpu| !gpu.is_cpu);
            (
                is_gpu,
                self.devices.iter().filter(|other| other.spec.name == device.spec.name).count(),
            )
        };
        let chosen = self.devices.iter().rev().max_by_key(merit).map(kind).unwrap_or_default();
        if self.devices.extract_if(.., |device| kind(device) != chosen).count() > 0 {
            self.warnings.push(format!(
                "this kernel gives other bits on other devices, so --reproducible keeps to {chosen}"
            ));
        }
        chosen
    }

    pub(crate) fn host_name(&self, device: &Placed) -> &str {
        &self.hosts[device.host].node.host
    }

    /// The devices of each of `ranks` ranks.
    pub(crate) fn by_rank(&self, ranks: usize) -> Vec<Vec<(DeviceId, DeviceSpec)>> {
        let mut all = vec![Vec::new(); ranks];
        for (id, device) in self.devices.iter().enumerate() {
            all[device.rank].push((id, device.spec.clone()));
        }
        all
    }
}
