//! The summary of a job: the file of `--report`, and the closing table.

use std::io::Write;

use hetrun_core::{DeviceId, Layout, Partition, Schedule, Status, WorkerState};
use serde::Serialize;
use serde_json::Value;

use super::format;
use super::metrics::Metrics;
use crate::checkpoint::{Identity, State};
use crate::comm::packet::{Failure, Hello, Totals};
use crate::master::cluster::Cluster;
use crate::{Error, OutputFile};

/// Raise this when a field changes its meaning or goes. New fields need no new version.
const VERSION: u32 = 1;

/// `docs/monitoring.md` explains each field.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    version: u32,
    app: &'static str,
    pub(crate) state: State,
    items: usize,
    outputs: usize,
    pub(crate) resumed_share: f64,
    pub(crate) wall_s: f64,
    compute_s: f64,
    efficiency: f64,
    devices: Vec<DeviceReport>,
    pub(crate) result: Value,
    pub(crate) metrics: Metrics,
    schedule: &'static str,
    partition: &'static str,
    reproducible: bool,
    command: Vec<String>,
    hetrun_version: String,
    input_fingerprint: String,
    batch_job_id: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct DeviceReport {
    rank: usize,
    host: String,
    kind: &'static str,
    #[serde(skip)]
    label: String,
    name: String,
    threads: usize,
    share: f64,
    chunks: u64,
    busy_s: f64,
    restarts: u32,
    peak_memory_bytes: u64,
    state: WorkerState,
    failures: Vec<Failure>,
}

impl DeviceReport {
    pub(crate) fn new(
        cluster: &Cluster,
        id: DeviceId,
        totals: &Totals,
        status: Status,
        failures: Vec<Failure>,
    ) -> Self {
        let device = &cluster.devices[id];
        Self {
            rank: device.rank,
            host: cluster.host_name(device).into(),
            kind: device.spec.kind(),
            label: device.spec.label(),
            name: device.spec.name.clone(),
            threads: device.spec.threads,
            share: totals.share,
            chunks: totals.chunks,
            busy_s: status.busy_s,
            restarts: totals.restarts,
            peak_memory_bytes: totals.peak_memory_bytes,
            state: totals.state,
            failures,
        }
    }

    /// The part of the job that the device does in a second while it is busy.
    fn rate(&self) -> f64 {
        if self.busy_s > 0.0 { self.share / self.busy_s } else { 0.0 }
    }
}

impl Report {
    /// All that is known before the work starts.
    pub(crate) fn new(
        app: &'static str,
        identity: &Identity,
        layout: &Layout,
        schedule: &Schedule,
        master: &Hello,
    ) -> Self {
        let job_ids = ["PBS_JOBID", "SLURM_JOB_ID", "LSB_JOBID", "JOB_ID"];
        Self {
            version: VERSION,
            app,
            items: layout.shape.items,
            outputs: layout.shape.outputs,
            schedule: match schedule {
                Schedule::Dynamic => "dynamic",
                Schedule::Static { .. } => "static",
                Schedule::Learned => "learned",
            },
            partition: match layout.partition {
                Partition::Both => "both",
                Partition::Input => "input",
                Partition::Output => "output",
            },
            reproducible: layout.reproducible,
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            hetrun_version: master.version.clone(),
            input_fingerprint: identity.input_fingerprint.clone(),
            batch_job_id: job_ids.iter().find_map(|name| std::env::var(name).ok()),
            ..Self::default()
        }
    }

    pub(crate) fn set_devices(&mut self, devices: Vec<DeviceReport>, compute_s: f64) {
        let rates: f64 = devices.iter().map(DeviceReport::rate).sum();
        let share: f64 = devices.iter().map(|device| device.share).sum();
        self.efficiency = if rates > 0.0 { share / compute_s / rates } else { 0.0 };
        (self.devices, self.compute_s) = (devices, compute_s);
    }

    /// Each device's share, and the totals.
    pub(crate) fn table(&self) -> String {
        let pairs = self.items as f64 * self.outputs as f64;
        let row = |device: &DeviceReport| {
            [
                device.rank.to_string(),
                device.host.clone(),
                device.label.clone(),
                format!("{:5.1}%", 100.0 * device.share),
                device.chunks.to_string(),
                format!("{:.2} s", device.busy_s),
                format::scaled(device.rate() * pairs),
                device.restarts.to_string()
                    + if device.state == WorkerState::Failed { ", retired" } else { "" },
                device.name.clone(),
            ]
        };
        let header =
            ["rank", "host", "device", "share", "chunks", "busy", "pairs/s", "restarts", "name"];
        format!(
            "{}\ndone in {:.2} s, of which {:.2} s computing; efficiency {:.2}",
            format::table(header, self.devices.iter().map(row)),
            self.wall_s,
            self.compute_s,
            self.efficiency
        )
    }

    /// The app's result as `name: value` lines.
    pub(crate) fn result_lines(&self) -> String {
        let fields = self.result.as_object().into_iter().flatten();
        fields.map(|(name, value)| format!("{name}: {value}\n")).collect()
    }
}

pub(crate) fn write(report: &impl Serialize, file: &OutputFile) -> Result<(), Error> {
    file.write(|file| file.write_all((serde_json::to_string_pretty(report)? + "\n").as_bytes()))
}
