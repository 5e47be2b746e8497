//! The end of an app's job: its last save, its result lines, and all that records it.

use std::time::{Duration, Instant};

use super::coordinator::Coordinator;
use super::ending::{self, Deadline, End, Ending, Outcome, Stop, deliver, state_of};
use super::profile::Moments;
use crate::cluster::hello::Hello;
use crate::job::options::RunOptions;
use crate::job::output_file::OutputFile;
use crate::os::cancel::CancelToken;
use crate::os::halt::{Halt, into_error};
use crate::os::stdio;
use crate::records::history::profile::{Profile, Subject};
use crate::records::history::session::History;
use crate::records::metrics::Metrics;
use crate::records::perfetto;
use crate::records::report::{self, DeviceReport, Report};

/// A job that is ending waits no longer for its ranks' clocks.
const CLOCKS_S: f64 = 1.0;

/// What the master holds from the job's start for its end.
pub(super) struct Closing<'a> {
    pub(super) options: &'a RunOptions,
    pub(super) hellos: &'a [Hello],
    pub(super) started: Instant,
    /// [`Self::close`] takes these.
    pub(super) records: Option<Records>,
    /// In a library call: what cuts the app's code short, since the process must not exit.
    pub(super) guest: Option<CancelToken>,
    pub(super) cancelled_by: Option<Stop>,
}

pub(super) struct Records {
    pub(super) report: Report,
    pub(super) report_file: Option<OutputFile>,
    pub(super) trace_file: Option<OutputFile>,
    pub(super) subject: Subject,
    pub(super) history: Option<History>,
}

impl Closing<'_> {
    /// Returns how the ranks are to exit.
    pub(super) fn close(
        &mut self,
        coordinator: &mut Coordinator<'_, '_>,
        deadline: &Deadline,
        end: Result<End, hetrun_core::Error>,
    ) -> Result<(), Halt> {
        let Self { options, hellos, started, .. } = *self;
        let Records { mut report, report_file, trace_file, subject, history } =
            self.records.take().expect("a job ends once");
        let mut compute_s = None;
        let outcome = end.map(|end| match end {
            End::Stopped(stop) => Some(stop),
            End::Done(result, took_s) => {
                (report.result, compute_s) = (result, Some(took_s));
                None
            }
        });
        let dismissed = coordinator.dismiss(&outcome);
        let mut outcome = outcome.and_then(|stop| dismissed.map(|()| stop).map_err(into_error));
        let took_s = compute_s.unwrap_or(coordinator.started.elapsed().as_secs_f64());
        fill_report(&mut report, coordinator, &outcome, options, took_s);
        report.peak_memory_bytes = coordinator.footprints.peak_bytes(|rank| &hellos[rank].host);
        let reduced = compute_s.map(|took_s| coordinator.started + Duration::from_secs_f64(took_s));
        let mut profile =
            Profile::measure(subject, coordinator, Moments { started, reduced }, &outcome);
        profile.peak_memory_bytes = Some(report.peak_memory_bytes);
        report.wall_s = started.elapsed().as_secs_f64();
        // After a signal, the launcher may kill this rank soon, and the status is yet to be written.
        let patience_s = outcome.iter().flatten().map(Stop::patience_s).fold(CLOCKS_S, f64::min);
        // A library call can leave no rank behind.
        let is_guest = self.guest.is_some();
        let patience = if is_guest { Duration::MAX } else { Duration::from_secs_f64(patience_s) };
        coordinator.local.trace(|recorder| recorder.send(coordinator.comm));
        let timeline = coordinator
            .timeline
            .take()
            .map(|it| it.finish(coordinator.comm, &coordinator.cluster, patience));
        report.timeline =
            timeline.as_ref().map(|it| it.for_report(coordinator.cluster.devices.len()));
        let report = std::sync::Arc::new(report);

        if outcome == Ok(None) && !is_guest {
            coordinator.console.note(&report.table());
            let lines = report.result_lines();
            outcome = deliver(coordinator.comm, deadline, move || stdio::print(&lines));
        }
        let is_handed_over = outcome == Ok(Some(Stop::HandOver));
        if let Some(file) = report_file.filter(|_| !is_handed_over) {
            let report = report.clone();
            let written =
                deliver(coordinator.comm, deadline, move || report::write(&*report, &file));
            match written {
                // The caller's result is in memory only, and must not be lost for its report.
                Err(error) if is_guest => coordinator.console.warn(&error.to_string()),
                _ => outcome = outcome.and_then(|stop| written.map(|later| stop.or(later))),
            }
        }
        coordinator.console.erase_bar();
        let exit = if is_guest {
            coordinator.record_call(&report.app, &outcome);
            outcome
                .and_then(|stop| stop.map_or(Ok(()), |stop| Err(stop.to_error())))
                .map_err(Halt::from)
        } else {
            let (checkpoint, log) = (coordinator.checkpoint.take(), &mut *coordinator.log);
            let (wall_s, metrics) = (report.wall_s, &report.metrics);
            Ending { checkpoint, log, hellos, deadline, wall_s, metrics }
                .record(coordinator.comm, outcome)
        };
        if let Some(Err(warning)) = history.map(|history| history.record(profile)) {
            coordinator.console.warn(&warning.to_string());
        }
        // This is last, since it may take a second, and after a signal `mpirun` leaves little more.
        let Some((file, timeline)) = trace_file.zip(timeline).filter(|_| !is_handed_over) else {
            return exit;
        };
        match deliver(coordinator.comm, deadline, move || {
            perfetto::write(&timeline, &report, &file)
        }) {
            Ok(None) => {}
            Ok(Some(stop)) => {
                coordinator.console.warn(&format!("the trace was cut short by {}", stop.cause()));
            }
            Err(error) if exit.is_ok() && !is_guest => return Err(error.into()),
            Err(error) => coordinator.console.warn(&error.to_string()),
        }
        exit
    }
}

pub(super) fn fill_report(
    report: &mut Report,
    coordinator: &Coordinator<'_, '_>,
    outcome: &Outcome,
    options: &RunOptions,
    compute_s: f64,
) {
    let rounds = coordinator.round.header.number;
    let devices = coordinator.records.iter().enumerate().map(|(id, record)| {
        DeviceReport::new(
            &coordinator.cluster,
            id,
            &record.totals,
            rounds,
            coordinator.busy_s(id),
            coordinator.failures.of(id),
        )
    });
    report.set_devices(devices.collect(), rounds, compute_s);
    (report.state, report.cause) = (state_of(outcome), ending::status_of(outcome).cause);
    report.resumed_share = coordinator.resumed_rounds / f64::from(rounds);
    let restarts: Vec<u32> =
        coordinator.records.iter().map(|record| record.totals.restarts).collect();
    let lost_s = coordinator.records.iter().map(|record| record.totals.lost_s).sum();
    report.metrics = Metrics::new(report.state, &restarts, options.max_restarts, lost_s);
}
