//! The master while the devices compute: joins the core's state machine to the ranks and the user.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hetrun_core::memory_guard::Remedy;
use hetrun_core::timeline::Activity;
use hetrun_core::{DeviceId, Error, ItemCosts, Layout, Master, Readiness, Schedule, UnitSet};
use serde_json::json;

use super::ending::{Deadline, Outcome, Stop};
use super::failures::Failures;
use super::keeping::Keeping;
use super::memory::{Alarms, Response};
use super::pace::{Pacer, RoundState};
use super::plan::{self, SAVE_BYTES_PER_S};
use super::survey::Surveys;
use crate::checkpoint::generation::{Checkpoint, JobWork, part_of_job};
use crate::cluster::placement::Cluster;
use crate::job::options::RunOptions;
use crate::job::parts::Parts;
use crate::job::round::Round;
use crate::os::clock::Clock;
use crate::os::halt::{Halt, into_error};
use crate::protocol::{Alarm, Comm, DeviceTotals, Down, Up};
use crate::rank::devices::LocalDevices;
use crate::rank::reduce::{self, StoredResult};
use crate::rank::steps;
use crate::records::console::Console;
use crate::records::events::EventLog;
use crate::records::trace::recorder::Recorder;
use crate::records::trace::timeline::Timeline;
use crate::worker::footprint::Footprints;
use crate::worker::local_output::Address;

/// A job that takes over waits no longer than this for its workers: one on a GPU that admits a
/// single process cannot start before the old job has let go.
const TAKE_OVER_PATIENCE: Duration = Duration::from_secs(5);

/// The devices save before a last reduce if their sums would take this many seconds to save.
const LONG_REDUCE_S: f64 = 1.0;

/// What the master has heard about one device, beyond its work.
#[derive(Clone, Default)]
pub(crate) struct DeviceRecord {
    pub(crate) totals: DeviceTotals,
    /// In the rounds before the current one.
    earlier_busy_s: f64,
    earlier_units: f64,
    /// The rounds' worth of its work that was done again, and their time, after a GPU lost the store.
    pub(super) repeated_share: f64,
    pub(super) repeated_s: f64,
    saved: f64,
    /// Its local output in the current round, in a job with a store.
    committed: Option<Address>,
    is_save_failing: bool,
    is_retired: bool,
}

/// What a [`Coordinator`] works with.
pub struct Setup<'a, 'b> {
    pub comm: &'a mut Comm,
    pub local: &'a mut LocalDevices<'b>,
    pub cluster: &'a Cluster,
    pub schedule: Schedule,
    pub options: &'a RunOptions,
    pub log: &'a mut EventLog,
    pub console: &'a mut Console,
}

pub(crate) struct Coordinator<'a, 'b> {
    pub(crate) comm: &'a mut Comm,
    pub(crate) local: &'a mut LocalDevices<'b>,
    pub(crate) cluster: Cow<'a, Cluster>,
    /// While some hosts have yet to list their GPUs.
    pub(super) surveys: Option<Surveys>,
    options: &'a RunOptions,
    pub(crate) master: Master,
    pub(crate) round: Arc<Round>,
    pub(super) keeping: Keeping,
    /// How many rounds are expected.
    rounds: u32,
    pub(crate) checkpoint: Option<Checkpoint>,
    /// The rounds that were done before this run began.
    pub(super) resumed_rounds: f64,
    pub(crate) log: &'a mut EventLog,
    pub(crate) console: &'a mut Console,
    pub(crate) records: Vec<DeviceRecord>,
    pub(super) failures: Failures,
    pub(super) alarms: Alarms,
    pub(super) pacer: Pacer,
    /// When the first grant went out.
    pub(super) started: Instant,
    /// Whether each rank has sent its totals.
    has_reported: Vec<bool>,
    /// When the first worker was up.
    first_up: Option<Instant>,
    pub(super) footprints: Footprints,
    pub(super) timeline: Option<Timeline>,
    signal: Option<String>,
    /// Why no more work can be done: a change to an input file, or a rank that failed between rounds.
    fault: Option<Error>,
    /// How long a last save may take.
    pub(super) saving_s: f64,
    /// The sum of what the records have `saved`.
    saved: f64,
    done: f64,
}

impl<'a, 'b> Coordinator<'a, 'b> {
    pub(crate) fn new(setup: Setup<'a, 'b>, work: JobWork<'_>) -> Self {
        let Setup { comm, local, cluster, schedule, options, log, console } = setup;
        let devices = cluster.devices.len();
        let master = Master::new(schedule, devices, work.layout.work());
        let mut own = Self {
            has_reported: vec![false; comm.size()],
            comm,
            local,
            cluster: Cow::Borrowed(cluster),
            surveys: None,
            options,
            master,
            round: Arc::clone(work.first_round),
            keeping: Keeping::new(work.first_round, options),
            rounds: work.rounds,
            checkpoint: None,
            resumed_rounds: 0.0,
            log,
            console,
            records: vec![DeviceRecord::default(); devices],
            failures: Failures::default(),
            alarms: Alarms::default(),
            pacer: Pacer::default(),
            started: Instant::now(),
            first_up: None,
            footprints: Footprints::default(),
            timeline: None,
            signal: None,
            fault: None,
            saving_s: match work.store {
                Some(store) => store.size.bytes() as f64 / SAVE_BYTES_PER_S,
                None => plan::saving_s(&work.layout, cluster),
            },
            saved: 0.0,
            done: 0.0,
        };
        (0..devices).for_each(|device| own.introduce(device, &work.layout));
        own
    }

    /// Tells the state machine what sort of device this is, before its first grant.
    pub(super) fn introduce(&mut self, device: DeviceId, layout: &Layout) {
        self.failures.name_device(&self.cluster, device);
        let spec = &self.cluster.devices[device].spec;
        if spec.joins_when_ready {
            self.master.expect_joining(device);
        }
        if spec.gpu.is_some() {
            self.master.set_pass_units(device, layout.gpu_pass_units());
            // A model that is trained gets new items in each round.
            if self.local.store().is_none() && !self.round.header.is_last {
                self.master.expect_resident_items(device);
            }
        } else if layout.shape.costs != ItemCosts::Even {
            self.master.expect_uneven_items(device);
        }
    }

    /// Waits until every worker is up, so that a job that is taken over idles for no start-up.
    pub(super) fn await_workers(&mut self) -> Result<(), Halt> {
        let started = Instant::now();
        while !self.master.has_all_started()
            && self.signal.is_none()
            && started.elapsed() < TAKE_OVER_PATIENCE
        {
            self.turn()?;
        }
        Ok(())
    }

    /// Goes on from where the checkpoint is, and has the ranks save there.
    pub(crate) fn adopt(&mut self, mut checkpoint: Checkpoint) -> Result<(), Halt> {
        checkpoint.warnings.drain(..).for_each(|warning| self.console.warn(&warning));
        if let Some(round) =
            checkpoint.round.clone().filter(|round| round.header != self.round.header)
        {
            self.round = round;
            self.announce_round()?;
        }
        let (number, share) = (self.round.header.number, checkpoint.inherited_share);
        self.resumed_rounds = f64::from(number - 1) + share;
        if self.resumed_rounds > 0.0 {
            let round = if self.round.header.is_last && number == 1 {
                String::new()
            } else {
                format!(" of round {number}")
            };
            self.console.note(&format!(
                "continuing from a checkpoint with {:.1}%{round} done",
                100.0 * share
            ));
        }
        let fields = json!({"generation": checkpoint.generation(), "resumed_share": checkpoint.saved(), "round": number});
        self.log.record("generation_started", fields);
        // A gradient is twice the size of its model, and worth less than one step.
        if self.local.store().is_none() {
            self.comm.send_to_all(|| Down::SaveTo(checkpoint.save_location()));
        }
        self.checkpoint = Some(checkpoint);
        self.started = Instant::now();
        Ok(())
    }

    /// Goes on to the round after the one that has just been collected.
    pub(super) fn begin_next(&mut self, round: Round) -> Result<(), Halt> {
        let round = Arc::new(round.after(&self.round));
        // A checkpoint's round is that of the master's store.
        if !self.keeping.follows_on() {
            self.checkpoint.iter_mut().for_each(|checkpoint| checkpoint.begin_round(&round));
        }
        self.begin(round)
    }

    pub(super) fn begin(&mut self, round: Arc<Round>) -> Result<(), Halt> {
        self.round = round;
        self.records.iter_mut().for_each(|record| (record.saved, record.committed) = (0.0, None));
        self.saved = 0.0;
        self.fault.clone().map_or(Ok(()), Err)?;
        self.announce_round()
    }

    /// Gives every rank the current round. The workers start with the first.
    pub(super) fn announce_round(&mut self) -> Result<(), Halt> {
        self.keeping.begin(&self.round);
        let (header, keeper) = (&self.round.header, self.keeping.order);
        (1..self.comm.size())
            .for_each(|rank| self.comm.send_down(rank, Down::Round(header.clone(), keeper)));
        steps::begin_round(self.comm, self.local, header.clone(), keeper, Some(&self.round.state))
    }

    /// Runs the round until it is done, or must stop, or cannot be done.
    pub(crate) fn run_round(&mut self, deadline: &Deadline) -> Outcome {
        self.run_round_until(deadline, |_| false)
    }

    /// Also pauses as soon as it `is_enough`.
    pub(super) fn run_round_until(
        &mut self,
        deadline: &Deadline,
        is_enough: impl Fn(&Self) -> bool,
    ) -> Outcome {
        let inherited = self
            .checkpoint
            .as_ref()
            .map_or(UnitSet::new(), |checkpoint| checkpoint.inherited.clone());
        for (device, record) in self.records.iter_mut().enumerate() {
            record.earlier_busy_s += self.master.status(device).busy_s;
            record.earlier_units += self.master.status(device).computed;
        }
        let number = self.round.header.number;
        self.keeping.order.iter().for_each(|(device, _)| self.master.reserve_for(*device));
        self.master.start_round(self.now_s(), number + self.keeping.repeated_rounds, &inherited);
        loop {
            self.show_progress(part_of_job(number, self.master.done(), self.rounds));
            self.local.note_progress(self.master.done());
            if let Some(fault) = &self.fault {
                return Err(fault.clone());
            }
            if self.master.is_round_done() {
                return Ok(None);
            }
            let asked = self.signal.take().map(Stop::Signal).or(self.alarms.stop.take());
            if let Some(stop) = asked.or(deadline.check(self.checkpoint.as_ref())?) {
                return Ok(Some(stop));
            }
            if let Some(verdict) = self.master.fatal_failure() {
                return Err(self.failures.explain(
                    verdict,
                    &self.local.layout(),
                    self.master.done() > 0.0,
                ));
            }
            if is_enough(self) {
                return Ok(Some(Stop::Pause));
            }
            while let Some((device, message)) = self.master.poll_message() {
                self.comm
                    .send_down(self.cluster.devices[device].rank, Down::Agent(device, message));
            }
            self.poll_state_save(self.save_interval_s());
            self.notice_removal();
            if self.options.attempt.as_ref().is_some_and(|attempt| attempt.is_paced) {
                self.publish_pace();
            }
            self.turn().map_err(into_error)?;
        }
    }

    /// Notes for the timeline that the master goes on to `activity`.
    pub(super) fn enter(&mut self, activity: Activity) {
        self.timeline.iter_mut().for_each(|it| it.enter(activity, self.round.header.number));
        match activity {
            Activity::Reduce => self.local.trace(Recorder::begin_reduce),
            Activity::Step => self.local.trace(Recorder::end_reduce),
            _ => {}
        }
    }

    /// Lost work is made up for before the user sees any more progress.
    pub(super) fn show_progress(&mut self, done: f64) {
        if self.done < 1.0 {
            self.done = self.done.max(done);
            self.log.progress(self.now_s(), self.done);
            self.console.progress(self.now_s(), self.done);
        }
    }

    /// Tells whether the checkpoint folder has been removed since the last call.
    pub(super) fn notice_removal(&mut self) -> bool {
        let Some(warning) = self.checkpoint.as_mut().and_then(Checkpoint::notice_removal) else {
            return false;
        };
        self.console.warn(&warning);
        self.records.iter_mut().for_each(|record| record.saved = 0.0);
        self.saved = 0.0;
        true
    }

    /// Notes an `error` that ends the job unless its result is complete.
    pub(super) fn defer(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    pub(super) fn save_interval_s(&self) -> f64 {
        self.options.checkpoint_interval_s()
    }

    /// A last save that takes longer than this is given up.
    pub(super) fn save_timeout_s(&self) -> f64 {
        self.options.heartbeat_timeout.max(30.0) + 10.0 * self.saving_s
    }

    /// Ends the workers, after a last save unless the job's `outcome` is that it is done. Waits for
    /// the totals of the ranks that can answer.
    pub(crate) fn dismiss(&mut self, outcome: &Outcome) -> Result<(), Halt> {
        let order = || match outcome {
            Ok(None) => Down::Dismiss,
            Ok(Some(stop)) => Down::Stop(stop.patience_s()),
            Err(_) => Down::Stop(0.0),
        };
        self.end_work(order, *outcome != Ok(None))
    }

    /// Ends the workers of a job whose last round is computed. The reduce frees their sums as it
    /// goes, so they are saved first if that is cheaper than computing them again, or time is short.
    pub(super) fn dismiss_before_reduce(&mut self, deadline: &Deadline) -> Result<(), Halt> {
        let unsaved_s = self.now_s().min(self.save_interval_s());
        // The estimate of the save is cautious: most disks are several times faster.
        let is_worth_it = self.saving_s >= LONG_REDUCE_S && unsaved_s > self.saving_s / 4.0;
        let is_late = deadline.left_s() < 3.0 * self.saving_s + LONG_REDUCE_S;
        if self.checkpoint.is_some() && self.local.store().is_none() && (is_worth_it || is_late) {
            self.end_work(|| Down::SaveAndDismiss, true)
        } else {
            self.end_work(|| Down::Dismiss, false)
        }
    }

    pub(super) fn end_work(
        &mut self,
        order: impl Fn() -> Down,
        is_saved: bool,
    ) -> Result<(), Halt> {
        self.notice_removal();
        self.stop_awaiting_gpus();
        for rank in (0..self.comm.size()).filter(|rank| !self.has_reported[*rank]) {
            self.comm.send_down(rank, order());
        }
        let (mut outcome, mut clock) = (Ok(()), Clock::start());
        loop {
            let is_awaited = |rank: &usize| !self.has_reported[*rank] && !self.comm.is_gone(*rank);
            let awaited = (0..self.comm.size()).find(is_awaited);
            let is_saving_state = is_saved && self.poll_state_save(0.0);
            let Some(rank) = awaited.or(is_saving_state.then_some(0)) else { return outcome };
            // A library call can leave no rank behind.
            if self.comm.has_heartbeats() && clock.now_s() > self.save_timeout_s() {
                self.has_reported.fill(true);
                let timeout_s = self.save_timeout_s();
                self.console.warn(&format!(
                    "rank {rank} has not ended its last save in {timeout_s:.0} s, so its save before that counts"
                ));
                return outcome;
            }
            // After a loss, the other ranks still save.
            outcome = outcome.and(self.turn());
        }
    }

    /// Takes the `outcome` of the master's own save of the whole round.
    pub(super) fn note_result_save(&mut self, outcome: Result<(), Error>) {
        if outcome.is_ok() {
            self.checkpoint.iter_mut().for_each(Checkpoint::set_all_saved);
        }
        self.log_save(outcome.map(|()| json!({"round": self.round.header.number, "share": 1.0})));
    }

    fn log_save(&mut self, outcome: Result<serde_json::Value, Error>) {
        match outcome {
            Ok(fields) => self.log.record("checkpoint_saved", fields),
            Err(cause) => {
                let text = format!("the job keeps its last good checkpoint: {cause}");
                self.failures.warn(self.console, &text);
                self.log.record("checkpoint_failed", json!({"cause": cause.to_string()}));
            }
        }
    }

    /// Joins the inherited sums and all local outputs. `may_borrow` allows a result that lies in
    /// another rank's memory.
    pub(crate) fn collect(&mut self, may_borrow: bool) -> Result<StoredResult, Halt> {
        let inherited =
            match self.checkpoint.as_mut().filter(|checkpoint| checkpoint.inherited_share > 0.0) {
                Some(checkpoint) => {
                    self.comm.keep_alive_during(|| checkpoint.take_sums(), |_| Ok(()))??
                }
                None => None,
            };
        let complete = self.records.iter().find_map(|record| record.totals.complete.as_ref());
        reduce::collect(self.comm, self.local, complete.filter(|_| may_borrow), inherited)
    }

    /// The same in a job with a store.
    pub(super) fn collect_parts(&mut self) -> Result<Parts, Halt> {
        let committed: Vec<_> = self.records.iter().flat_map(|record| &record.committed).collect();
        reduce::collect_parts(self.comm, self.local, &committed)
    }

    /// Waits for a write of the round's state that is in flight.
    pub(super) fn await_state(&mut self) -> Result<(), Halt> {
        while self.poll_state_save(f64::MAX) {
            self.turn()?;
        }
        Ok(())
    }

    /// The time for which `device` has computed in this run.
    pub(crate) fn busy_s(&self, device: DeviceId) -> f64 {
        self.records[device].earlier_busy_s + self.master.status(device).busy_s
    }

    /// The rounds' worth of work that `device` has computed in that time.
    pub(crate) fn computed_rounds(&self, device: DeviceId) -> f64 {
        let units = self.records[device].earlier_units + self.master.status(device).computed;
        units / self.local.layout().units() as f64
    }

    /// When the first worker could begin to compute.
    pub(crate) fn first_ready(&self) -> Option<Instant> {
        self.first_up.map(|up| up.max(self.started))
    }

    pub(crate) fn is_retired(&self, device: DeviceId) -> bool {
        self.records[device].is_retired
    }

    pub(super) fn now_s(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// How long the job will take yet, at the pace of this run.
    fn left_s(&self) -> f64 {
        let own = self.done - self.resumed_rounds / f64::from(self.rounds);
        self.now_s() * (1.0 - self.done) / own.max(1e-9)
    }

    /// Tells whether a write of the round's state is in flight.
    pub(super) fn poll_state_save(&mut self, interval_s: f64) -> bool {
        let Some(checkpoint) = &mut self.checkpoint else {
            return false;
        };
        let outcome = checkpoint.poll_state_save(interval_s);
        let (has_ended, is_saving) = (outcome.is_some(), checkpoint.is_saving_state());
        self.timeline.iter_mut().for_each(|timeline| timeline.watch_save(has_ended, is_saving));
        if let Some(outcome) = outcome {
            self.log_save(outcome.map(|round| json!({"round": round})));
        }
        is_saving
    }

    /// Lets this rank's own devices work, sleeps, and takes in what the ranks have sent.
    fn turn(&mut self) -> Result<(), Halt> {
        let packet = self.local.step(self.comm);
        assert!(packet.is_none(), "the master sent itself {packet:?}");
        self.comm.pump()?;
        self.local.sleep(self.comm);
        let outcome = self.comm.pump();
        while let Some((rank, packet)) = self.comm.take_up() {
            match packet {
                Up::Agent(device, message) => {
                    self.note_readiness(device, message.readiness);
                    self.master.handle_message(self.now_s(), device, message);
                }
                Up::WorkerFailed(device, failure, evidence) => {
                    self.failures.record(self.console, device, failure, evidence)
                }
                Up::SlowUnits(device, units, time_s) => self.failures.note_slow(
                    self.console,
                    device,
                    &self.local.layout(),
                    units,
                    time_s,
                ),
                Up::Saved(device, round, outcome) => self.note_save(device, round, outcome),
                Up::Memory(device, alarm) => {
                    if !matches!(alarm.remedy, Remedy::Shrink(_)) {
                        self.keeping.recall(device);
                    }
                    self.handle_alarm(device, alarm)
                }
                Up::Committed(device, address) => self.records[device].committed = Some(address),
                Up::Receipt(device, receipt) => self.keeping.note_receipt(device, receipt),
                Up::Returned(round, place) => self.keeping.note_return(round, place),
                Up::Signalled(name) => self.signal = Some(name),
                Up::CannotGoOn(cause) => self.defer(cause),
                Up::Survey(survey) => self.note_survey(rank, survey),
                Up::Trace(device, spans) => {
                    self.timeline.iter_mut().for_each(|it| it.add(device, &spans))
                }
                Up::Event(line) => self.log.append(&line),
                Up::Footprint(footprint) => self.footprints.note(rank, footprint),
                Up::Totals(totals) => {
                    self.has_reported[rank] = true;
                    for (device, totals) in totals {
                        let record = &mut self.records[device];
                        record.totals = totals;
                        record.totals.share =
                            (record.totals.share - record.repeated_share).max(0.0);
                        record.totals.lost_s = record.totals.lost_s.max(record.repeated_s);
                    }
                }
                other => unreachable!("{other:?} came while the devices were computing"),
            }
        }
        outcome
    }

    fn handle_alarm(&mut self, device: DeviceId, alarm: Alarm) {
        let (left_s, has_checkpoint) = (self.left_s(), self.checkpoint.is_some());
        let Some(Response { fields, warning }) =
            self.alarms.respond(device, alarm, left_s, has_checkpoint)
        else {
            return;
        };
        let placed = &self.cluster.devices[device];
        self.log.record_for(placed.rank, self.cluster.host_name(placed), "memory_low", fields);
        warning
            .inspect(|text| self.console.warn(&format!("{} {text}", self.failures.name(device))));
    }

    fn publish_pace(&mut self) {
        let job = RoundState {
            cluster: &self.cluster,
            master: &self.master,
            layout: self.local.layout(),
            round: self.round.header.number,
            rounds: self.rounds,
            is_retired: &|device| self.records[device].is_retired,
        };
        let now_s = self.now_s();
        if let Some((checkpoint, pace)) = self.checkpoint.as_ref().zip(self.pacer.poll(now_s, &job))
        {
            checkpoint.set_pace(pace);
        }
    }

    fn note_readiness(&mut self, device: DeviceId, readiness: Readiness) {
        let is_first_up = readiness == Readiness::Ready && self.first_up.is_none();
        self.first_up = self.first_up.or(is_first_up.then(Instant::now));
        let is_retiring = readiness == Readiness::Retired
            && !std::mem::replace(&mut self.records[device].is_retired, true);
        if is_retiring {
            if !self.failures.is_unfit(device) {
                let text =
                    format!("{} is out of restarts, and is retired", self.failures.name(device));
                self.failures.warn(self.console, &text);
            }
            let placed = &self.cluster.devices[device];
            self.log.record_for(
                placed.rank,
                self.cluster.host_name(placed),
                "device_retired",
                json!({"device": device}),
            );
        }
        if is_first_up || (is_retiring && self.first_up.is_some()) {
            self.failures.show_unfit(self.console);
        }
    }

    fn note_save(&mut self, device: DeviceId, round: u32, outcome: Result<f64, Error>) {
        let was_failing =
            std::mem::replace(&mut self.records[device].is_save_failing, outcome.is_err());
        match outcome {
            Ok(_) if round != self.round.header.number => {}
            Ok(share) => {
                self.saved += share - std::mem::replace(&mut self.records[device].saved, share);
                let saved = self.saved;
                self.checkpoint.iter_mut().for_each(|checkpoint| checkpoint.set_newly_saved(saved));
            }
            Err(cause) => {
                if !was_failing {
                    let text = format!(
                        "{} keeps its last good checkpoint: {cause}",
                        self.failures.name(device)
                    );
                    self.failures.warn(self.console, &text);
                }
                self.log.record(
                    "checkpoint_failed",
                    json!({"device": device, "cause": cause.to_string()}),
                );
            }
        }
    }
}
