//! The summary of a job: the file of `--report`, and the closing table.

use std::io::Write;

use hetrun_core::{DeviceId, Error, Layout, Partition, Schedule, WorkerState};
use serde::Serialize;
use serde_json::Value;

use super::metrics::Metrics;
use super::trace::stored::StoredTimeline;
use crate::checkpoint::status::State;
use crate::cluster::batch::environment::batch_job_id;
use crate::cluster::hello::Hello;
use crate::cluster::placement::Cluster;
use crate::job::output_file::OutputFile;
use crate::os::format;
use crate::protocol::{DeviceTotals, Failure};

/// Raise this when a field changes its meaning or goes. New fields need no new version.
pub const VERSION: u32 = 1;

/// `docs/monitoring.md` explains each field.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    version: u32,
    pub(crate) app: String,
    pub(crate) state: State,
    pub(crate) cause: Option<String>,
    items: usize,
    outputs: usize,
    rounds: u32,
    pub(crate) resumed_share: f64,
    pub(crate) wall_s: f64,
    compute_s: f64,
    efficiency: f64,
    pub(crate) peak_memory_bytes: u64,
    pub(crate) devices: Vec<DeviceReport>,
    pub(crate) result: Value,
    pub(crate) metrics: Metrics,
    schedule: &'static str,
    pub(crate) partition: &'static str,
    reproducible: bool,
    command: Vec<String>,
    hetrun_version: String,
    input_fingerprint: String,
    batch_job_id: Option<String>,
    pub(crate) timeline: Option<StoredTimeline>,
}

#[derive(Debug, Serialize)]
pub(crate) struct DeviceReport {
    pub(crate) rank: usize,
    pub(crate) host: String,
    kind: &'static str,
    pub(crate) label: String,
    name: String,
    threads: usize,
    share: f64,
    chunks: u64,
    busy_s: f64,
    idle_threads_s: f64,
    discarded_s: f64,
    restarts: u32,
    peak_memory_bytes: u64,
    #[serde(flatten)]
    gpu: Option<hetrun_device::GpuStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    offload: Option<hetrun_device::OffloadStats>,
    state: WorkerState,
    pub(crate) failures: Vec<Failure>,
}

impl DeviceReport {
    pub(crate) fn new(
        cluster: &Cluster,
        id: DeviceId,
        totals: &DeviceTotals,
        rounds: u32,
        busy_s: f64,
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
            share: totals.share / f64::from(rounds),
            chunks: totals.chunks,
            busy_s,
            // One thread at least was at work.
            idle_threads_s: totals.idle_s.min(busy_s * (1.0 - 1.0 / device.spec.threads as f64)),
            discarded_s: totals.discarded_s.unwrap_or(0.0),
            restarts: totals.restarts,
            peak_memory_bytes: totals.peak_memory_bytes,
            gpu: device.spec.gpu.as_ref().map(|_| totals.gpu),
            offload: totals.offload,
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
        app: &str,
        input_fingerprint: &str,
        layout: &Layout,
        schedule: &Schedule,
        master: &Hello,
    ) -> Self {
        Self {
            version: VERSION,
            app: app.into(),
            items: layout.shape.items,
            outputs: layout.shape.outputs,
            schedule: schedule_name(schedule),
            partition: match layout.partition {
                Partition::Both => "both",
                Partition::Input => "input",
                Partition::Output => "output",
            },
            reproducible: layout.reproducible,
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            hetrun_version: master.version.clone(),
            input_fingerprint: input_fingerprint.into(),
            batch_job_id: batch_job_id(),
            ..Self::default()
        }
    }

    pub(crate) fn set_devices(&mut self, devices: Vec<DeviceReport>, rounds: u32, compute_s: f64) {
        let parts = devices.iter().map(|it| (it.share, it.busy_s - it.idle_threads_s));
        self.efficiency = efficiency(parts, compute_s);
        (self.devices, self.rounds, self.compute_s) = (devices, rounds, compute_s);
    }

    /// Each device's share, and the totals.
    pub(crate) fn table(&self) -> String {
        let pairs = self.items as f64 * self.outputs as f64 * f64::from(self.rounds);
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

pub(crate) fn schedule_name(schedule: &Schedule) -> &'static str {
    match schedule {
        Schedule::Dynamic => "dynamic",
        Schedule::Static { .. } => "static",
        Schedule::Learned => "learned",
    }
}

/// The rate of the whole over the sum of the rates that the devices had while busy, from each one's
/// share and busy time.
pub fn efficiency(parts: impl Iterator<Item = (f64, f64)>, duration_s: f64) -> f64 {
    let add =
        |(shares, rates), (share, busy_s): (f64, f64)| (shares + share, rates + share / busy_s);
    let (shares, rates) = parts.filter(|part| part.1 > 0.0).fold((0.0, 0.0), add);
    if rates > 0.0 { shares / duration_s / rates } else { 0.0 }
}

pub fn write(report: &impl Serialize, file: &OutputFile) -> Result<(), Error> {
    file.write(|file| {
        let mut fields = serde_json::to_value(report)?;
        // Laid out like the rest, it would take a line for each of thousands of numbers.
        let timeline = fields.as_object_mut().and_then(|fields| fields.shift_remove("timeline"));
        let mut text = serde_json::to_string_pretty(&fields)?;
        if let (Some(timeline), Some(open)) = (timeline, text.strip_suffix("\n}")) {
            text = format!("{open},\n  \"timeline\": {timeline}\n}}");
        }
        file.write_all((text + "\n").as_bytes())
    })
}
