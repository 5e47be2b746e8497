//! The job's nodes and devices, put together from every rank's survey.

use std::collections::HashMap;

use hetrun_core::{DeviceId, Error};
use hetrun_device::{DeviceEntry, DeviceRequest, DeviceSpec, Node, VISIBLE_DEVICES, place};

use super::batch::allocation::GpuFile;
use super::batch::environment::batch_job_id;
use super::hello::Hello;
use super::remarks::Remarks;
use super::survey::Survey;
use super::views::{self, View, VisibleGpus, has_forwarded_list};

/// One node, and the ranks on it.
#[derive(Clone)]
pub struct Host {
    pub node: Node,
    pub ranks: Vec<usize>,
    /// What its ranks see of its GPUs.
    pub(super) visible: Vec<VisibleGpus>,
    /// Whether its drivers have yet to list them all.
    pub(crate) awaits_gpus: bool,
    /// Whether the ranks are those of a library call.
    is_library_call: bool,
    /// Why its GPUs may not be the ones that it was granted.
    pub(super) doubt: Option<String>,
}

/// A device, and where it is.
#[derive(Clone)]
pub struct Placed {
    /// Its place in the list of devices before any was left out.
    pub(crate) index: usize,
    pub rank: usize,
    /// An index into [`Cluster::hosts`].
    pub host: usize,
    pub spec: DeviceSpec,
}

/// All that the job runs on. The master's host comes first.
#[derive(Clone)]
pub struct Cluster {
    pub hosts: Vec<Host>,
    /// In the order of [`DeviceId`].
    pub devices: Vec<Placed>,
    pub warnings: Vec<String>,
    /// Why much of a node is idle, where that is no fault.
    pub notes: Vec<String>,
    /// All those warnings and notes, so that GPUs which come late repeat none.
    pub(super) remarks: Remarks,
    /// In a library call, the memory that the user or Slurm allows on each node.
    pub(crate) memory_limit_bytes: Option<u64>,
}

/// Joins the surveys of each host's ranks.
pub(crate) fn join_surveys(hellos: &[Hello], views: Vec<View>, surveys: Vec<Survey>) -> Vec<Host> {
    join_surveys_of(hellos, views.into_iter().zip(surveys).enumerate())
}

/// The same for some of the ranks, in their order.
pub(crate) fn join_surveys_of(
    hellos: &[Hello],
    ranks: impl Iterator<Item = (usize, (View, Survey))>,
) -> Vec<Host> {
    let mut hosts: Vec<Host> = Vec::new();
    let (mut indices, gpu_file) = (HashMap::new(), GpuFile::read());
    for (rank, (view, survey)) in ranks {
        let Survey { cpu_name, cpus, allowance, memory_bytes, mut inventory, awaits_gpus } = survey;
        let (hello, mut doubt) = (&hellos[rank], None);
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
        let own_gpus = VisibleGpus { view, ranks: vec![rank], gpus: inventory.gpus.clone() };
        if let Some(Host { node, ranks, visible, awaits_gpus: any_awaits, .. }) =
            hosts.get_mut(index)
        {
            *any_awaits |= awaits_gpus;
            node.cpus.extend(cpus);
            node.cpus.sort();
            node.cpus.dedup_by_key(|cpu| cpu.index);
            node.inventory.merge(inventory);
            ranks.push(rank);
            match visible.iter_mut().find(|known| known.view == own_gpus.view) {
                Some(known) => known.ranks.push(rank),
                None => visible.push(own_gpus),
            }
        } else {
            let host = hello.host.clone();
            let node = Node { host, cpu_name, cpus, allowance, memory_bytes, inventory };
            let (ranks, visible) = (vec![rank], vec![own_gpus]);
            hosts.push(Host { node, ranks, visible, awaits_gpus, is_library_call: false, doubt });
        }
    }
    hosts
}

impl Host {
    /// The ranks that share out the devices. The master of an app is one only where it is alone.
    pub(super) fn device_ranks(&self) -> &[usize] {
        match &self.ranks[..] {
            [0, others @ ..] if !others.is_empty() && !self.is_library_call => others,
            all => all,
        }
    }

    /// Its ranks are those of a library call, in which rank 0 computes like any other.
    pub(crate) fn prepare_for_library(&mut self, hellos: &[Hello]) {
        self.is_library_call = true;
        // A library call cannot look again with another list, as a rank's children do.
        let mut lists = self.visible.iter().flat_map(|it| &it.view.visible_devices);
        if lists.any(|list| self.node.inventory.entries_to_try_alone(list).is_some()) {
            self.doubt.get_or_insert(format!(
                "the driver on {} shows a process only one of the MIG instances in {VISIBLE_DEVICES}; \
                 start a rank for each instance, and list only that one for it",
                self.node.host
            ));
        }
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

    /// The threads that the job may run here.
    pub fn threads(&self) -> usize {
        let limit = self.node.allowance.thread_limit().map_or(usize::MAX, |limit| limit.threads);
        self.node.cpus.len().min(limit)
    }
}

impl Cluster {
    /// Chooses each host's devices, and deals them out to its ranks. A host that awaits its GPUs
    /// gets its CPU.
    pub fn place(mut hosts: Vec<Host>, request: &DeviceRequest) -> Result<Self, Error> {
        let [mut warnings, mut notes, mut remarks] = <[Remarks; 3]>::default();
        let (mut devices, cpu) = (Vec::new(), &DeviceRequest::List(vec![DeviceEntry::Cpu(None)]));
        hosts.iter_mut().for_each(|host| host.node.allowance.yield_to(request));
        for (index, host) in hosts.iter().enumerate() {
            let ranks = host.device_ranks();
            let placement =
                place(&host.node, if host.awaits_gpus { cpu } else { request }, ranks.len())?;
            for (rank, spec) in views::deal(placement.devices, ranks, &host.visible) {
                devices.push(Placed { index: devices.len(), rank, host: index, spec });
            }
            let mut add = |list: &mut Remarks, text: String| {
                list.add(&host.node.host, text.clone());
                remarks.add(&host.node.host, text);
            };
            let own_warnings = placement.warnings.into_iter().chain(host.doubt.clone());
            own_warnings.for_each(|text| add(&mut warnings, text));
            placement.notes.into_iter().for_each(|text| add(&mut notes, text));
        }
        Ok(Self {
            hosts,
            devices,
            warnings: warnings.lines(),
            notes: notes.lines(),
            remarks,
            memory_limit_bytes: None,
        })
    }

    /// Leaves out all devices but those of one kind, the commonest GPU if there is any, and names it.
    pub fn keep_one_kind(&mut self) -> String {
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

    /// Lets no round wait for a GPU's start, if a CPU can do the work meanwhile.
    pub(crate) fn let_gpus_join_when_ready(&mut self) {
        let has_cpu = self.devices.iter().any(|device| device.spec.gpu.is_none());
        for Placed { spec, .. } in &mut self.devices {
            spec.joins_when_ready = has_cpu && spec.gpu.is_some();
        }
    }

    pub fn host_name(&self, device: &Placed) -> &str {
        &self.hosts[device.host].node.host
    }

    /// The devices of each of `ranks` ranks.
    pub fn by_rank(&self, ranks: usize) -> Vec<Vec<(DeviceId, DeviceSpec)>> {
        let mut all = vec![Vec::new(); ranks];
        for (id, device) in self.devices.iter().enumerate() {
            all[device.rank].push((id, device.spec.clone()));
        }
        all
    }
}
