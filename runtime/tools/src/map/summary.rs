//! What each device has done: the file of `--report`, and the closing table.

use hetrun_core::timeline::{Activity, Span, Tracks};
use hetrun_engine::cluster::batch::environment::batch_job_id;
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::master::ending::{Outcome, state_of};
use hetrun_engine::os::clock::unix_time_s;
use hetrun_engine::os::format;
use hetrun_engine::protocol::Failure;
use hetrun_engine::records::metrics::Metrics;
use hetrun_engine::records::report::VERSION;
use hetrun_engine::records::trace::stored::StoredTimeline;
use serde_json::{Value, json};

use super::occupancy::Occupancy;

/// The most failures that the report lists. The results have them all.
const FAILURES_MAX: usize = 100;

/// Its times are sums over its slots.
#[derive(Default)]
struct DeviceTotals {
    slots: usize,
    tasks: usize,
    failed: usize,
    busy_s: f64,
    discarded_s: f64,
    restarts: u32,
    failures: Vec<Failure>,
    occupancy: Occupancy,
}

pub(super) struct Summary<'a> {
    cluster: &'a Cluster,
    devices: Vec<DeviceTotals>,
    rows: usize,
    resumed_share: f64,
    listed_failures: usize,
    longest_s: f64,
    /// From the start of rank 0 to the first grant, and from then to the last task's end.
    pub(super) start_up_s: f64,
    pub(super) compute_s: f64,
}

impl<'a> Summary<'a> {
    /// For devices with so many `slots` each.
    pub(super) fn new(
        cluster: &'a Cluster,
        slots: &[usize],
        rows: usize,
        resumed_share: f64,
    ) -> Self {
        let totals = |&slots| DeviceTotals { slots, ..DeviceTotals::default() };
        Self {
            cluster,
            devices: slots.iter().map(totals).collect(),
            rows,
            resumed_share,
            listed_failures: 0,
            longest_s: 0.0,
            start_up_s: 0.0,
            compute_s: 0.0,
        }
    }

    /// A task of so many `seconds` has its result, `end_s` after the first grant.
    pub(super) fn add_task(&mut self, device: usize, seconds: f64, end_s: f64) {
        let totals = &mut self.devices[device];
        totals.tasks += 1;
        totals.busy_s += seconds;
        totals.occupancy.add((end_s - seconds).max(0.0), end_s);
        self.longest_s = self.longest_s.max(seconds);
    }

    pub(super) fn add_failure(&mut self, device: usize, cause: String) {
        let totals = &mut self.devices[device];
        totals.failed += 1;
        if self.listed_failures < FAILURES_MAX {
            self.listed_failures += 1;
            totals.failures.push(Failure { time: unix_time_s(), pid: None, cause });
        }
    }

    /// A task was cut off after so many `seconds`.
    pub(super) fn add_discarded(&mut self, device: usize, seconds: f64) {
        self.devices[device].discarded_s += seconds;
    }

    pub(super) fn add_restart(&mut self, device: usize) {
        self.devices[device].restarts += 1;
    }

    /// The part of the slots' time that went into tasks with a result.
    fn efficiency(&self) -> f64 {
        let slots: usize = self.devices.iter().map(|device| device.slots).sum();
        let busy_s: f64 = self.devices.iter().map(|device| device.busy_s).sum();
        if busy_s > 0.0 { (busy_s / slots as f64 / self.compute_s).min(1.0) } else { 0.0 }
    }

    pub(super) fn metrics(&self, outcome: &Outcome, max_restarts: u32) -> Metrics {
        let restarts: Vec<u32> = self.devices.iter().map(|device| device.restarts).collect();
        let lost_s = self.devices.iter().map(|device| device.mean(device.discarded_s)).sum();
        Metrics::new(state_of(outcome), &restarts, max_restarts, lost_s)
    }

    pub(super) fn table(&self, wall_s: f64) -> String {
        let rows = self.cluster.devices.iter().zip(&self.devices).map(|(device, totals)| {
            [
                device.rank.to_string(),
                self.cluster.host_name(device).into(),
                device.spec.label(),
                totals.slots.to_string(),
                totals.tasks.to_string(),
                totals.failed.to_string(),
                format!("{:.2} s", totals.mean(totals.busy_s)),
                device.spec.name.clone(),
            ]
        });
        let header = ["rank", "host", "device", "slots", "tasks", "failed", "busy", "name"];
        format!(
            "{}\ndone in {wall_s:.2} s, of which {:.2} s running tasks; efficiency {:.2}",
            format::table(header, rows),
            self.compute_s,
            self.efficiency()
        )
    }

    /// `counts` are the rows that have succeeded and that have failed, in this run or before.
    pub(super) fn report(
        &self,
        outcome: &Outcome,
        counts: [usize; 2],
        wall_s: f64,
        metrics: &Metrics,
    ) -> Value {
        let devices = self.cluster.devices.iter().zip(&self.devices).map(|(device, totals)| {
            json!({
                "rank": device.rank,
                "host": self.cluster.host_name(device),
                "kind": device.spec.kind(),
                "label": device.spec.label(),
                "name": device.spec.name,
                "threads": device.spec.threads,
                "slots": totals.slots,
                "share": totals.tasks as f64 / self.rows.max(1) as f64,
                "tasks": totals.tasks,
                "busy_s": totals.mean(totals.busy_s),
                "discarded_s": totals.mean(totals.discarded_s),
                "restarts": totals.restarts,
                "failures": totals.failures,
            })
        });
        let cause = match outcome {
            Ok(stop) => stop.as_ref().map(|stop| stop.cause().into()),
            Err(error) => Some(error.to_string()),
        };
        let command = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        json!({
            "version": VERSION,
            "app": "map",
            "state": state_of(outcome),
            "cause": cause,
            "items": self.rows,
            "resumed_share": self.resumed_share,
            "wall_s": wall_s,
            "compute_s": self.compute_s,
            "efficiency": self.efficiency(),
            "devices": devices.collect::<Vec<_>>(),
            "result": {"succeeded": counts[0], "failed": counts[1], "longest_s": self.longest_s},
            "metrics": metrics,
            "command": command.collect::<Vec<_>>(),
            "hetrun_version": env!("CARGO_PKG_VERSION"),
            "batch_job_id": batch_job_id(),
            "timeline": self.timeline(wall_s),
        })
    }

    fn timeline(&self, wall_s: f64) -> StoredTimeline {
        let (mut tracks, end_s) = (Tracks::new(usize::MAX), self.start_up_s + self.compute_s);
        tracks.push((None, Activity::StartUp), Span::new(0.0, self.start_up_s, 0.0));
        tracks.push((None, Activity::Round), Span::new(self.start_up_s, end_s, 0.0));
        tracks.push((None, Activity::Finish), Span::new(end_s, wall_s, 0.0));
        for (id, device) in self.devices.iter().enumerate() {
            let spans = device.occupancy.spans(device.slots, self.start_up_s, self.compute_s);
            tracks.extend(spans.into_iter().map(|span| ((Some(id), Activity::Chunk), span)));
        }
        StoredTimeline::new(&tracks, 0.0)
    }
}

impl DeviceTotals {
    /// A time for each of its slots.
    fn mean(&self, total_s: f64) -> f64 {
        total_s / self.slots.max(1) as f64
    }
}
