//! The report and the trace of a library's sum. Each sum replaces those of the one before.

use std::time::{Duration, Instant};

use hetrun_core::{Error, Layout};

use super::closing::fill_report;
use super::coordinator::Coordinator;
use super::ending::Outcome;
use super::setup::check_paths;
use crate::cluster::hello::Hello;
use crate::job::options::RunOptions;
use crate::records::perfetto;
use crate::records::report::{self, Report};

/// Writes what the options ask for about the sum `name`, which `started` then and has ended.
pub(super) fn write(
    coordinator: &mut Coordinator<'_, '_>,
    options: &RunOptions,
    (name, layout): (&str, &Layout),
    started: Instant,
    outcome: &Outcome,
) -> Result<(), Error> {
    let Some(timeline) = coordinator.timeline.take() else { return Ok(()) };
    let mut report = Report::new(name, "", layout, coordinator.master.schedule(), &Hello::own());
    let compute_s = coordinator.started.elapsed().as_secs_f64();
    fill_report(&mut report, coordinator, outcome, options, compute_s);
    report.wall_s = started.elapsed().as_secs_f64();
    coordinator.local.trace(|recorder| recorder.send(coordinator.comm));
    let timeline = timeline.finish(coordinator.comm, &coordinator.cluster, Duration::MAX);
    report.timeline = Some(timeline.for_report(coordinator.cluster.devices.len()));
    let [report_file, trace_file] = check_paths(options, &[])?;
    report_file.map_or(Ok(()), |file| report::write(&report, &file))?;
    trace_file.map_or(Ok(()), |file| perfetto::write(&timeline, &report, &file))
}
