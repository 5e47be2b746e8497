//! The master's use of the history: a warm start from past runs, and the profile of this one.

use std::time::Instant;

use hetrun_core::PriorRate;
use serde_json::json;

use super::coordinator::Coordinator;
use super::ending::{Outcome, state_of};
use crate::cluster::batch::environment::batch_job_id;
use crate::os::clock::unix_time_s;
use crate::records::history::likeness::assumptions;
use crate::records::history::profile::{
    DeviceProfile, FirstNode, Hardware, Profile, Subject, VERSION, shorten,
};
use crate::records::history::session::History;
use crate::records::report::schedule_name;

/// A profile keeps no more devices than this, evenly chosen, and no more words of the command.
const DEVICES_MAX: usize = 1024;
const WORDS_MAX: usize = 200;

/// The moments that divide a run into its phases.
#[derive(Clone, Copy)]
pub(crate) struct Moments {
    pub(crate) started: Instant,
    /// When the last reduce was over, if it came to that.
    pub(crate) reduced: Option<Instant>,
}

impl Profile {
    /// Of the run that `coordinator` has led, up to now. The caller adds the memory.
    pub(crate) fn measure(
        subject: Subject,
        coordinator: &Coordinator<'_, '_>,
        Moments { started, reduced }: Moments,
        outcome: &Outcome,
    ) -> Self {
        let mut devices = Vec::new();
        let (mut computed_rounds, mut rounds_per_s) = (0.0, 0.0);
        for (id, hardware) in Hardware::list(&coordinator.cluster).into_iter().enumerate() {
            let (rounds, busy_s) = (coordinator.computed_rounds(id), coordinator.busy_s(id));
            let rate = if busy_s > 0.0 { rounds / busy_s } else { 0.0 };
            (computed_rounds, rounds_per_s) = (computed_rounds + rounds, rounds_per_s + rate);
            let (pairs_per_s, chunks) =
                (rate * subject.pairs(), coordinator.records[id].totals.chunks);
            devices.push(DeviceProfile { hardware, pairs_per_s, busy_s, chunks });
        }
        let (ready, stride) = (coordinator.first_ready(), devices.len().div_ceil(DEVICES_MAX));
        let between = |from: Instant, to: Instant| to.duration_since(from).as_secs_f64();
        let waits = ready.zip(reduced).filter(|_| rounds_per_s > 0.0);
        let words = std::env::args_os().take(WORDS_MAX);
        Self {
            version: VERSION,
            time: unix_time_s(),
            state: state_of(outcome),
            cause: match outcome {
                Ok(stop) => stop.as_ref().map(|stop| stop.cause().into()),
                Err(error) => Some(shorten(&error.to_string())),
            },
            subject,
            schedule: schedule_name(coordinator.master.schedule()).into(),
            rounds: coordinator.round.header.number,
            computed_rounds,
            wall_s: started.elapsed().as_secs_f64(),
            start_s: ready.map(|ready| between(started, ready)),
            reduce_s: waits.map(|(a, b)| (between(a, b) - computed_rounds / rounds_per_s).max(0.0)),
            finish_s: reduced.filter(|_| *outcome == Ok(None)).map(|at| at.elapsed().as_secs_f64()),
            peak_memory_bytes: None,
            nodes: coordinator.cluster.hosts.len(),
            first_node: FirstNode::of(&coordinator.cluster),
            devices: devices.into_iter().step_by(stride).collect(),
            command: words.map(|word| shorten(&word.to_string_lossy())).collect(),
            hetrun_version: env!("CARGO_PKG_VERSION").into(),
            batch_job_id: batch_job_id(),
        }
    }
}

impl Coordinator<'_, '_> {
    /// Gives the master the rates and chunk sizes of past runs. Call it before the first round.
    pub(crate) fn warm_up(&mut self, history: &mut History, subject: &Subject) {
        let Some(found) = history.take_past() else { return };
        found.warnings.iter().for_each(|warning| self.console.warn(warning));
        let known = assumptions(subject, &Hardware::list(&self.cluster), &found.profiles);
        if known.iter().all(Option::is_none) {
            return;
        }
        let units_per_pair = self.local.layout().units() as f64 / subject.pairs();
        let in_units = known.iter().map(|known| {
            known.map(|k| PriorRate {
                rate: k.pairs_per_s * units_per_pair,
                chunk_units: (k.chunk_pairs * units_per_pair) as u64,
            })
        });
        self.master.warm_start(&in_units.collect::<Vec<_>>());
        let rates: Vec<_> = known.iter().map(|known| known.map(|k| k.pairs_per_s)).collect();
        self.log.record("warm_start", json!({"pairs_per_s": rates}));
    }
}
