//! What one run leaves in the history. `docs/planning.md` explains each field.

use std::collections::BTreeMap;

use hetrun_core::perf_model::{Allocation, Processor, Sample, Size, Timing};
use hetrun_core::{Error, Layout, Partition};
use hetrun_device::DeviceSpec;
use serde::{Deserialize, Serialize};

use crate::checkpoint::status::State;
use crate::cluster::placement::Cluster;
use crate::job::description::Job;
use crate::job::options::RunOptions;

/// Raise this when a field changes its meaning or goes. A new field needs only a default.
pub(crate) const VERSION: u32 = 1;
/// No count, size or time is beyond this, so that no product of a few overflows.
const NUMBER_MAX: f64 = 1e19;
/// Nor are the nodes, or a node's cores, GPUs or ranks beyond this.
const COUNT_MAX: usize = 1 << 20;

/// What a job is, before it runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub app: String,
    pub variant: Vec<String>,
    pub parameters: BTreeMap<String, String>,
    /// The extensions of its files.
    pub formats: Vec<String>,
    pub items: u64,
    pub outputs: u64,
    pub rounds_max: u32,
    pub copied_bytes: u64,
    pub mapped_bytes: u64,
    /// Of the weights and the optimiser's state, in a job that trains a model.
    #[serde(default)]
    pub store_bytes: u64,
    #[serde(with = "StoredPartition")]
    pub partition: Partition,
    pub reproducible: bool,
    pub checkpointed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Partition", rename_all = "lowercase")]
enum StoredPartition {
    Both,
    Input,
    Output,
}

impl Subject {
    /// The `job` must still have its input.
    pub fn new(app: &str, job: &Job, layout: &Layout, options: &RunOptions) -> Self {
        let extensions = job.files.iter().filter_map(|file| file.extension());
        let mapped_bytes = job.input.mapped_bytes();
        let shortened = |(name, value): (&String, &String)| (name.clone(), shorten(value));
        // Offload changes the rate, and the memory many times over.
        let offload = options.offload.settings();
        let mut variant = job.variant.clone();
        variant.extend(offload.is_forced.then(|| "--enable-tensor-offload".into()));
        variant.extend(offload.budget_bytes.map(|bytes| format!("--device-memory {bytes}")));
        Self {
            app: app.into(),
            variant,
            parameters: job.parameters.iter().map(shortened).collect(),
            formats: extensions.map(|name| name.to_string_lossy().to_lowercase()).collect(),
            items: layout.shape.items as u64,
            outputs: layout.shape.outputs as u64,
            rounds_max: job.rounds,
            copied_bytes: job.input.memory_bytes() as u64,
            mapped_bytes,
            store_bytes: job.store.map_or(0, |size| size.bytes() as u64),
            partition: layout.partition,
            reproducible: layout.reproducible,
            checkpointed: options.checkpoint.is_some(),
        }
    }

    /// Whether a checkpoint would hold its sums, which takes a copy of them. A store is saved instead.
    pub fn saves_sums(&self) -> bool {
        self.store_bytes == 0
    }

    /// With so many `rounds`.
    pub fn size(&self, rounds: f64) -> Size {
        Size {
            rounds,
            copied_bytes: self.copied_bytes as f64,
            mapped_bytes: self.mapped_bytes as f64,
            partition: self.partition,
            is_saved: self.checkpointed && self.saves_sums(),
            ..Size::new(self.items as f64, self.outputs as f64)
        }
    }

    pub(crate) fn pairs(&self) -> f64 {
        self.items as f64 * self.outputs as f64
    }
}

/// Keeps a profile small, whatever the user typed.
pub(crate) fn shorten(text: &str) -> String {
    text.chars().take(1000).collect()
}

/// The master's node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstNode {
    pub cpu: String,
    /// All that the job could use there.
    pub cores: usize,
    pub(crate) ranks: usize,
    pub cpu_threads: usize,
    pub(crate) cpu_devices: usize,
    pub gpus: usize,
}

impl FirstNode {
    pub fn of(cluster: &Cluster) -> Self {
        let host = &cluster.hosts[0];
        let specs = || cluster.devices.iter().filter(|device| device.host == 0).map(|d| &d.spec);
        let cpus = || specs().filter(|spec| spec.gpu.is_none());
        Self {
            cpu: host.node.cpu_name.clone(),
            cores: host.threads(),
            ranks: host.ranks.len(),
            cpu_threads: cpus().map(|spec| spec.threads).sum(),
            cpu_devices: cpus().count(),
            gpus: specs().count() - cpus().count(),
        }
    }

    /// So many `nodes` like it.
    pub fn allocation(&self, nodes: usize) -> Allocation {
        let Self { ranks, cpu_threads, cpu_devices, gpus, .. } = *self;
        Allocation { nodes, cpu_threads, cpu_devices, gpus, ranks }
    }
}

/// Which device it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub(crate) host: String,
    /// Its place among the host's devices.
    pub(crate) place: usize,
    pub(crate) kind: String,
    pub name: String,
    pub(crate) threads: usize,
    /// False for OpenCL on the CPU too.
    pub is_gpu: bool,
}

impl Hardware {
    /// In the order of the devices.
    pub fn list(cluster: &Cluster) -> Vec<Self> {
        let one = |host: &str, place, spec: &DeviceSpec| Self {
            host: host.into(),
            place,
            kind: spec.kind().into(),
            name: spec.name.clone(),
            threads: spec.threads,
            is_gpu: spec.gpu.as_ref().is_some_and(|gpu| !gpu.is_cpu),
        };
        let mut counts = vec![0; cluster.hosts.len()];
        let places = cluster.devices.iter().map(|device| {
            counts[device.host] += 1;
            one(cluster.host_name(device), counts[device.host] - 1, &device.spec)
        });
        places.collect()
    }

    pub fn processor(&self) -> Processor {
        if self.kind == "cpu" { Processor::Cpu(self.threads) } else { Processor::Gpu }
    }

    pub fn is_same_model(&self, other: &Self) -> bool {
        self.kind == other.kind && self.name == other.name
    }
}

/// What one device did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceProfile {
    #[serde(flatten)]
    pub hardware: Hardware,
    /// Zero if it did no work.
    pub(crate) pairs_per_s: f64,
    pub(crate) busy_s: f64,
    pub(crate) chunks: u64,
}

impl DeviceProfile {
    pub fn is_timed(&self) -> bool {
        self.pairs_per_s >= 1.0 / NUMBER_MAX && self.busy_s > 0.0
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub version: u32,
    pub time: f64,
    pub state: State,
    pub cause: Option<String>,
    #[serde(flatten)]
    pub subject: Subject,
    pub schedule: String,
    /// The number of the last round.
    pub rounds: u32,
    /// The rounds' worth of work that this run did.
    pub computed_rounds: f64,
    pub wall_s: f64,
    pub start_s: Option<f64>,
    pub reduce_s: Option<f64>,
    pub finish_s: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    pub nodes: usize,
    pub first_node: FirstNode,
    pub devices: Vec<DeviceProfile>,
    pub command: Vec<String>,
    pub hetrun_version: String,
    pub batch_job_id: Option<String>,
}

impl Profile {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let parsed = serde_json::from_slice::<Self>(bytes);
        let version = || serde_json::from_slice::<Versioned>(bytes).ok().map(|it| it.version);
        match parsed.as_ref().map(|profile| profile.version).ok().or_else(version) {
            None | Some(VERSION) => {
                let profile =
                    parsed.map_err(|cause| Error::input(format!("it is damaged: {cause}")))?;
                match profile.implausible_field() {
                    Some(name) => {
                        Err(Error::input(format!("it is damaged: {name} is out of range")))
                    }
                    None => Ok(profile),
                }
            }
            Some(other) => Err(Error::input(format!(
                "it has version {other}, and this hetrun reads {VERSION}"
            ))),
        }
    }

    fn implausible_field(&self) -> Option<&'static str> {
        let (node, count) =
            (&self.first_node, |n: usize| if n > COUNT_MAX { -1.0 } else { n as f64 });
        let own = [
            ("time", self.time, 0.0),
            ("items", self.subject.items as f64, 1.0),
            ("outputs", self.subject.outputs as f64, 1.0),
            ("rounds", self.rounds.into(), 1.0),
            ("computed_rounds", self.computed_rounds, 0.0),
            ("wall_s", self.wall_s, 0.0),
            ("start_s", self.start_s.unwrap_or(0.0), 0.0),
            ("reduce_s", self.reduce_s.unwrap_or(0.0), 0.0),
            ("finish_s", self.finish_s.unwrap_or(0.0), 0.0),
            ("nodes", count(self.nodes), 1.0),
            ("cores", count(node.cores), 1.0),
            ("ranks", count(node.ranks), 1.0),
            ("cpu_threads", count(node.cpu_threads), 0.0),
            ("cpu_devices", count(node.cpu_devices), 0.0),
            ("gpus", count(node.gpus), 0.0),
        ];
        let of_devices = self.devices.iter().flat_map(|device| {
            [
                ("threads", count(device.hardware.threads), 1.0),
                ("pairs_per_s", device.pairs_per_s, 0.0),
                ("busy_s", device.busy_s, 0.0),
            ]
        });
        let mut all = own.into_iter().chain(of_devices);
        all.find(|(_, value, least)| !(*least..=NUMBER_MAX).contains(value)).map(|field| field.0)
    }

    /// All its devices together, while they were busy.
    pub fn pairs_per_s(&self) -> f64 {
        self.devices.iter().map(|device| device.pairs_per_s).sum()
    }

    /// For the model, with the devices that have a `device_weight`.
    pub fn sample(&self, weight: f64, device_weight: impl Fn(&Hardware) -> Option<f64>) -> Sample {
        let timing = |device: &DeviceProfile| {
            Some(Timing {
                processor: device.hardware.processor(),
                rounds: device.pairs_per_s * device.busy_s / self.subject.pairs(),
                busy_s: device.busy_s,
                weight: device_weight(&device.hardware)?,
            })
        };
        // Under the output partition, sums take memory only as they are computed.
        let is_cut_short = self.subject.partition == Partition::Output && self.state != State::Done;
        let untouched = if is_cut_short { (1.0 - self.computed_rounds).max(0.0) } else { 0.0 };
        let peak = self.peak_memory_bytes.filter(|_| self.state != State::Failed);
        Sample {
            size: self.subject.size(self.computed_rounds.max(1.0)),
            allocation: self.first_node.allocation(self.nodes),
            weight,
            timings: self.devices.iter().filter(|d| d.is_timed()).filter_map(timing).collect(),
            start_s: self.start_s,
            reduce_s: self.reduce_s,
            finish_s: self.finish_s,
            memory_bytes: peak.map(|b| b as f64 + untouched * 8.0 * self.subject.outputs as f64),
        }
    }
}
