//! The master while the devices compute: joins the core's state machine to the ranks and the user.

use std::time::Instant;

use hetrun_core::{DeviceId, Layout, Master, Partition, Readiness, UnitSet, Verdict};
use serde_json::json;

use super::cluster::Cluster;
use super::ending::{Deadline, Outcome, Stop, into_error};
use crate::Error;
use crate::checkpoint::Checkpoint;
use crate::comm::Comm;
use crate::comm::packet::{Down, Failure, Totals, Up};
use crate::crew::Crew;
use crate::error::Halt;
use crate::local_output::LocalOutput;
use crate::view::console::Console;
use crate::view::events::EventLog;

/// After this many, failed workers and failed saves go to the event log only.
const WARNINGS_MAX: usize = 20;

/// What the master has heard about one device, beyond its work.
#[derive(Clone, Default)]
pub(super) struct Record {
    pub(super) failures: Vec<Failure>,
    pub(super) totals: Totals,
    saved: f64,
    is_save_failing: bool,
    is_retired: bool,
}

pub(super) struct Lead<'a> {
    pub(super) comm: &'a mut Comm,
    pub(super) cluster: &'a Cluster,
    pub(super) layout: Layout,
    pub(super) master: Master,
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) log: EventLog,
    pub(super) console: Console,
    pub(super) records: Vec<Record>,
    /// This rank's local outputs, once its crew has been dismissed.
    pub(super) own: Vec<LocalOutput>,
    /// When the first grant went out.
    pub(super) started: Instant,
    /// Whether each rank has sent its totals.
    pub(super) has_reported: Vec<bool>,
    pub(super) signal: Option<String>,
    pub(super) warnings: usize,
}

impl Lead<'_> {
    /// Waits until every worker is up, so that a job that is taken over idles for no start-up.
    pub(super) fn await_workers(&mut self, crew: &mut Crew<'_>) -> Result<(), Halt> {
        while !self.master.has_all_started() && self.signal.is_none() {
            self.turn(crew)?;
        }
        Ok(())
    }

    /// Runs the round until it is done, or must stop, or cannot be done.
    pub(super) fn run_round(&mut self, crew: &mut Crew<'_>, deadline: &Deadline) -> Outcome {
        let mut inherited = UnitSet::new();
        if let Some(checkpoint) = &mut self.checkpoint {
            checkpoint.warnings.drain(..).for_each(|warning| self.console.warn(&warning));
            let (generation, share) = (checkpoint.generation(), checkpoint.inherited_share);
            if share > 0.0 {
                self.console
                    .note(&format!("continuing from a checkpoint with {:.1}% done", 100.0 * share));
            }
            self.log.record(
                "generation_started",
                json!({"generation": generation, "resumed_share": share}),
            );
            self.comm.send_to_all(|| Down::SaveTo(checkpoint.destination()));
            inherited = checkpoint.inherited.clone();
        }
        self.started = Instant::now();
        self.master.start_round(0.0, 1, &inherited);
        let mut done = 0.0_f64;
        loop {
            // Lost work is made up for before the user sees any more progress.
            done = done.max(self.master.done());
            self.log.progress(self.now_s(), done);
            self.console.progress(self.now_s(), done);
            if self.master.is_round_done() {
                return Ok(None);
            }
            if let Some(stop) =
                self.signal.take().map(Stop::Signal).or(deadline.check(self.checkpoint.as_ref())?)
            {
                return Ok(Some(stop));
            }
            if let Some(verdict) = self.master.verdict() {
                return Err(self.explain(verdict));
            }
            while let Some((device, message)) = self.master.poll_message() {
                self.comm
                    .send_down(self.cluster.devices[device].rank, Down::Agent(device, message));
            }
            self.turn(crew).map_err(into_error)?;
        }
    }

    /// Sends every rank its last order, and waits for the totals of those that can answer.
    pub(super) fn dismiss(
        &mut self,
        crew: &mut Crew<'_>,
        order: impl Fn() -> Down,
    ) -> Result<(), Halt> {
        self.comm.send_to_all(order);
        let is_awaited = |lead: &Self, rank: usize| {
            !lead.has_reported[rank] && !lead.comm.lost().contains(&rank)
        };
        while (0..self.comm.size()).any(|rank| is_awaited(self, rank))
            && !self.comm.has_failed_rank()
        {
            self.turn(crew)?;
        }
        Ok(())
    }

    fn now_s(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// Lets this rank's own devices work, sleeps, and takes in what the ranks have sent.
    fn turn(&mut self, crew: &mut Crew<'_>) -> Result<(), Halt> {
        self.own.extend(crew.step(self.comm).into_iter().flatten());
        self.comm.pump()?;
        crew.sleep(self.comm);
        let outcome = self.comm.pump();
        while let Some((rank, packet)) = self.comm.take_up() {
            match packet {
                Up::Agent(device, message) => {
                    self.note_retirement(device, message.readiness);
                    self.master.handle_message(self.now_s(), device, message);
                }
                Up::WorkerFailed(device, failure) => {
                    self.warn(&format!(
                        "the worker of {} failed: {}",
                        self.name(device),
                        failure.cause
                    ));
                    self.records[device].failures.push(failure);
                }
                Up::Saved(device, outcome) => self.note_save(device, outcome),
                Up::Signalled(name) => self.signal = Some(name),
                Up::Event(line) => self.log.append(&line),
                Up::Totals(totals) => {
                    self.has_reported[rank] = true;
                    totals
                        .into_iter()
                        .for_each(|(device, totals)| self.records[device].totals = totals);
                }
                other => unreachable!("{other:?} came while the devices were computing"),
            }
        }
        outcome
    }

    fn warn(&mut self, text: &str) {
        self.warnings += 1;
        match self.warnings {
            ..=WARNINGS_MAX => self.console.warn(text),
            count if count == WARNINGS_MAX + 1 => {
                self.console.warn("further failures are not shown; see --events")
            }
            _ => {}
        }
    }

    fn name(&self, device: DeviceId) -> String {
        let placed = &self.cluster.devices[device];
        format!(
            "device {} on rank {} ({})",
            placed.spec.label(),
            placed.rank,
            self.cluster.host_name(placed)
        )
    }

    fn note_retirement(&mut self, device: DeviceId, readiness: Readiness) {
        if readiness == Readiness::Retired
            && !std::mem::replace(&mut self.records[device].is_retired, true)
        {
            self.warn(&format!("{} is out of restarts, and is retired", self.name(device)));
            let placed = &self.cluster.devices[device];
            self.log.record_for(
                placed.rank,
                self.cluster.host_name(placed),
                "device_retired",
                json!({"device": device}),
            );
        }
    }

    fn note_save(&mut self, device: DeviceId, outcome: Result<f64, String>) {
        let was_failing =
            std::mem::replace(&mut self.records[device].is_save_failing, outcome.is_err());
        match outcome {
            Ok(share) => {
                self.records[device].saved = share;
                let saved = self.records.iter().map(|record| record.saved).sum();
                self.checkpoint.iter_mut().for_each(|checkpoint| checkpoint.set_newly_saved(saved));
            }
            Err(cause) => {
                if !was_failing {
                    self.warn(&format!(
                        "{} keeps its last good checkpoint: {cause}",
                        self.name(device)
                    ));
                }
                self.log.record("checkpoint_failed", json!({"device": device, "cause": cause}));
            }
        }
    }

    fn explain(&self, verdict: &Verdict) -> Error {
        let all = self
            .records
            .iter()
            .enumerate()
            .flat_map(|(id, r)| r.failures.iter().map(move |f| (id, f)));
        Error::failure(match verdict {
            Verdict::NoDeviceLeft(last) => {
                let first = all.min_by(|a, b| a.1.time.total_cmp(&b.1.time));
                let (device, cause) =
                    first.map_or((*last, "unknown"), |(id, failure)| (id, &failure.cause));
                format!(
                    "every device is out of restarts; the first to fail was {}: {cause}",
                    self.name(device)
                )
            }
            Verdict::Poison { unit, failed_on } => {
                let range = self.layout.range_of(*unit..unit + 1);
                let noun =
                    if self.layout.partition == Partition::Output { "output" } else { "item" };
                let culprit = match range.len() {
                    1 => format!("{noun} {} (counted from 0) kills", range.start),
                    _ => format!(
                        "{noun}s {} to {} (counted from 0) kill",
                        range.start,
                        range.end - 1
                    ),
                };
                let device = failed_on.last().copied().unwrap_or(0);
                let cause = self.records[device]
                    .failures
                    .last()
                    .map_or("unknown", |failure| &failure.cause);
                let doubt =
                    if self.master.done() > 0.0 { "" } else { " (no other has succeeded yet)" };
                format!(
                    "{culprit} every worker{doubt}; the last was that of {}: {cause}",
                    self.name(device)
                )
            }
        })
    }
}
