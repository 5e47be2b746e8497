//! What the master tells the user about workers and saves that fail.

use std::ops::Range;
use std::sync::Arc;

use hetrun_core::{DeviceId, Error, FatalFailure, Fault, Layout, Partition};

use crate::cluster::placement::Cluster;
use crate::protocol::{Failure, FailureEvidence};
use crate::records::console::Console;

/// After this many, warnings go to the event log only.
const WARNINGS_MAX: usize = 20;

#[derive(Default)]
pub(crate) struct Failures {
    /// Of each device.
    names: Vec<String>,
    /// In the order in which they were heard of.
    all: Vec<(DeviceId, Failure, FailureEvidence)>,
    /// The causes of unfit devices that have been shown.
    shown: Vec<String>,
    warnings: usize,
    has_shown_slow: bool,
    /// As the job has them.
    pub(super) target_rows: Arc<[u32]>,
}

/// Names a `range` of items or outputs, and gives the verb for their killing a worker.
fn show(noun: &str, range: Range<usize>) -> (String, &'static str) {
    match range.len() {
        1 => (format!("{noun} {}", range.start), "kills"),
        _ => (format!("{noun}s {} to {}", range.start, range.end - 1), "kill"),
    }
}

/// As [`show`], for the outputs that some stored `words` belong to.
fn show_outputs(layout: &Layout, words: Range<usize>) -> (String, &'static str) {
    let width = layout.shape.output_words;
    show("output", words.start / width..words.end.div_ceil(width))
}

impl Failures {
    /// Learns what `device` is called. Call it again when that has changed.
    pub(super) fn name_device(&mut self, cluster: &Cluster, device: DeviceId) {
        let placed = &cluster.devices[device];
        let (label, host) = (placed.spec.label(), cluster.host_name(placed));
        self.names.resize(cluster.devices.len(), String::new());
        self.names[device] = format!("device {label} on rank {} ({host})", placed.rank);
    }

    /// As [`show`], in the user's terms.
    fn show_items(&self, items: Range<usize>) -> (String, &'static str) {
        match self.target_rows.get(items.clone()) {
            Some([row]) => (format!("target {row}"), "kills"),
            Some([row, others @ ..]) => {
                (format!("one of the {} targets around target {row}", others.len() + 1), "kills")
            }
            _ => show("item", items),
        }
    }

    pub(super) fn of(&self, device: DeviceId) -> Vec<Failure> {
        self.all.iter().filter(|entry| entry.0 == device).map(|entry| entry.1.clone()).collect()
    }

    fn unfit(&self) -> impl Iterator<Item = (DeviceId, &String)> {
        self.all
            .iter()
            .filter(|entry| entry.2.fault == Fault::Unfit)
            .map(|entry| (entry.0, &entry.1.cause))
    }

    pub(super) fn is_unfit(&self, device: DeviceId) -> bool {
        self.unfit().any(|(other, _)| other == device)
    }

    pub(super) fn name(&self, device: DeviceId) -> &str {
        &self.names[device]
    }

    pub(super) fn warn(&mut self, console: &mut Console, text: &str) {
        self.warnings += 1;
        match self.warnings {
            ..=WARNINGS_MAX => console.warn(text),
            count if count == WARNINGS_MAX + 1 => {
                console.warn("further failures are not shown; see --events")
            }
            _ => {}
        }
    }

    pub(super) fn record(
        &mut self,
        console: &mut Console,
        device: DeviceId,
        failure: Failure,
        evidence: FailureEvidence,
    ) {
        if evidence.fault != Fault::Unfit {
            self.warn(
                console,
                &format!("the worker of {} failed: {}", self.name(device), failure.cause),
            );
        }
        self.all.push((device, failure, evidence));
    }

    /// Warns of the job's first `units` that a device has been at for a long time.
    pub(super) fn note_slow(
        &mut self,
        console: &mut Console,
        device: DeviceId,
        layout: &Layout,
        units: Range<u64>,
        time_s: f64,
    ) {
        if std::mem::replace(&mut self.has_shown_slow, true) {
            return;
        }
        let (what, _) = match layout.partition {
            Partition::Output => show_outputs(layout, layout.range_of(units)),
            _ => self.show_items(layout.range_of(units)),
        };
        let device = self.name(device);
        console.warn(&format!(
            "{device} has spent {time_s:.0} s on {what}, and goes on. To end a worker that hangs, \
             give --stall-timeout with the most seconds that an item may take"
        ));
    }

    /// Shows each cause for which devices are left out, once. Call it only when some other device
    /// works: if none does, the cause is the job's error.
    pub(super) fn show_unfit(&mut self, console: &mut Console) {
        for (device, cause) in
            self.unfit().map(|(id, cause)| (id, cause.clone())).collect::<Vec<_>>()
        {
            if !self.shown.contains(&cause) {
                console.warn(&format!("{} is left out: {cause}", self.name(device)));
                self.shown.push(cause);
            }
        }
    }

    /// `has_progress` says whether any of the round has been computed.
    pub(super) fn explain(
        &self,
        fatal_failure: &FatalFailure,
        layout: &Layout,
        has_progress: bool,
    ) -> Error {
        let (unit, failed_on) = match fatal_failure {
            FatalFailure::Poison { unit, failed_on } => (*unit, failed_on),
            FatalFailure::NoDeviceLeft(last) => return self.explain_no_device(*last),
        };
        let span = layout.span(unit..unit + 1);
        let probed =
            self.all.iter().filter_map(|entry| entry.2.probed).find(|probed| probed.0 == unit);
        let (culprit, verb) = match (layout.partition, probed) {
            (Partition::Output, None) => show_outputs(layout, span.outputs),
            (Partition::Output, Some((_, item))) => {
                let (items, verb) =
                    self.show_items(item..span.items.end.min(item + layout.item_alignment()));
                (format!("at {}, {items}", show_outputs(layout, span.outputs).0), verb)
            }
            _ => self.show_items(span.items),
        };
        let device = failed_on.last().copied().unwrap_or(0);
        let cause = self.of(device).pop().map_or("unknown".into(), |failure| failure.cause);
        let doubt = if has_progress { "" } else { " (no other has succeeded yet)" };
        Error::failure(format!(
            "{culprit} (counted from 0) {verb} every worker{doubt}; the last was that of {}: {cause}",
            self.name(device)
        ))
    }

    fn explain_no_device(&self, last: DeviceId) -> Error {
        let failed = self.all.iter().filter(|entry| entry.2.fault != Fault::Unfit);
        match (failed.min_by(|a, b| a.1.time.total_cmp(&b.1.time)), self.unfit().min()) {
            (None, Some((device, cause))) => {
                Error::input(format!("{} cannot run this job: {cause}", self.name(device)))
            }
            (first, _) => {
                let (device, cause) =
                    first.map_or((last, "unknown"), |entry| (entry.0, &entry.1.cause));
                Error::failure(format!(
                    "every device is out of restarts; the first to fail was {}: {cause}",
                    self.name(device)
                ))
            }
        }
    }
}
