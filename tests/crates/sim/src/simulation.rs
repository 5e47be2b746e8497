//! The event loop that stands in for MPI, the workers, the launcher and the clock.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hetrun_core::{
    Action, Agent, DeviceId, FatalFailure, Fault, Master, Schedule, Supervision, ToAgent, ToMaster,
    Unfinished, UnitSet, count_units, recovery,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::disk::{Disk, File, Sum};
use crate::worker::Worker;
use crate::{Injection, Scenario};

/// A round that takes more events than this for each device does not end.
const EVENTS_PER_DEVICE_MAX: usize = 2_000_000;
/// The master and each rank exchange heartbeats so often. Here every device has a rank.
const BEAT_INTERVAL_S: f64 = 2.0;

/// What happened in one round.
#[derive(Clone, Debug, Default)]
pub struct Round {
    /// From the first grant until the master knew that all was committed.
    pub time_s: f64,
    /// The work done, over the work that all devices could have done in that time.
    pub efficiency: f64,
    /// The units that each device committed.
    pub units: Vec<u64>,
    /// The chunks that each device computed.
    pub chunks: Vec<u64>,
    /// The partials that each device handed over.
    pub partials: Vec<u64>,
    /// The workers that each device lost.
    pub failures: Vec<u64>,
    /// The messages that the master took or sent, and the heartbeats if they cost anything.
    pub messages: u64,
    /// The units that GPUs uploaded.
    pub uploads: u64,
    /// The orders that were recalled, and whose work was thrown away.
    pub recalls: u64,
    /// The units that the user was told are slow.
    pub warnings: Vec<Range<u64>>,
    /// The units that restarts took from the disk.
    pub inherited: u64,
    /// The saves that landed after their generation had been replaced.
    pub late_writes: u64,
    /// The replies that came from a dead worker, or from an earlier round.
    pub late_replies: u64,
    /// The times that the job ran out of devices, and was started again as a user would.
    pub give_ups: u64,
    /// The unit that the job failed on, if it did.
    pub poison: Option<u64>,
}

impl Scenario {
    /// Runs the job, and returns what happened in each round.
    pub fn run(&self) -> Vec<Round> {
        let mut simulation = Simulation::new(self);
        let mut rounds: Vec<Round> = Vec::new();
        while rounds.len() < self.rounds && rounds.iter().all(|round| round.poison.is_none()) {
            rounds.push(simulation.run_round());
        }
        rounds
    }
}

enum Event {
    ReachesMaster(Box<ToMaster>),
    /// The master has got round to a message.
    IsRead(Box<ToMaster>),
    Beats,
    ReachesAgent(ToAgent),
    /// The worker's order ends.
    OrderEnds,
    /// A dead incarnation's last reply.
    LateReply(u32),
    Wake,
    /// A background write is durable. It replaces an earlier file, which is deleted next.
    Saved {
        generation: u64,
        file: Box<File>,
        replaces: Option<u64>,
    },
    Deleted {
        generation: u64,
        name: u64,
    },
    Strikes(Injection),
}

/// Events come in order of time, then of creation. Times are never negative, so their bits sort.
type EventKey = (u64, u64);

/// A device rank: the real agent beside a simulated worker.
struct Rank<'a> {
    agent: Agent,
    worker: Worker<'a>,
    /// The round in which the worker got its latest order.
    order_round: u32,
    output: Sum,
    /// Its latest file, and when it may begin the next.
    saved: Option<u64>,
    next_save_s: f64,
    /// The events of its agent's timer and of its worker's order.
    timers: [Option<EventKey>; 2],
    /// When the latest message in each direction arrives: MPI keeps messages in order.
    upward_s: f64,
    downward_s: f64,
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    rng: SmallRng,
    now_s: f64,
    events: BTreeMap<EventKey, (DeviceId, Event)>,
    events_made: u64,
    master: Master,
    /// When the master will be through the messages that it has.
    master_free_s: f64,
    ranks: Vec<Rank<'a>>,
    disk: Disk,
    generation: u64,
    round: u32,
    inherited: Vec<File>,
    /// This round's files that a restart must find: durable in time, and not replaced.
    durable: Vec<File>,
    record: Round,
}

impl<'a> Simulation<'a> {
    fn new(scenario: &'a Scenario) -> Self {
        let mut simulation = Self {
            scenario,
            rng: SmallRng::seed_from_u64(scenario.seed),
            now_s: 0.0,
            events: BTreeMap::new(),
            events_made: 0,
            master: Master::new(Schedule::Dynamic, 1, scenario.work()),
            master_free_s: 0.0,
            ranks: Vec::new(),
            disk: Disk::default(),
            generation: 0,
            round: 0,
            inherited: Vec::new(),
            durable: Vec::new(),
            record: Round::default(),
        };
        for (time_s, injection) in &scenario.faults.injections {
            simulation.post(*time_s, 0, Event::Strikes(*injection));
        }
        if scenario.message_s > 0.0 {
            simulation.post(BEAT_INTERVAL_S, 0, Event::Beats);
        }
        simulation
    }

    fn run_round(&mut self) -> Round {
        let Scenario { devices, units, .. } = self.scenario;
        let zeros = || vec![0; devices.len()];
        let (chunks, partials, failures) = (zeros(), zeros(), zeros());
        self.record = Round { units: zeros(), chunks, partials, failures, ..Round::default() };
        let started_s = self.now_s;
        self.round += 1;
        self.durable.clear();
        self.inherited.clear();
        self.ranks.iter_mut().for_each(|rank| rank.output = Sum::default());
        match self.round {
            1 => self.launch(devices.len()),
            round => self.master.start_round(started_s, round, &UnitSet::new()),
        }
        let mut events_left = EVENTS_PER_DEVICE_MAX * devices.len();
        while !self.master.is_round_done() && self.record.poison.is_none() {
            self.send_to_agents();
            self.heed_verdict();
            let (key, (device, event)) = self.events.pop_first().expect("the job hangs");
            events_left = events_left.checked_sub(1).expect("the job does not end");
            self.now_s = f64::from_bits(key.0);
            self.handle(device, event);
        }
        if self.record.poison.is_none() {
            self.check_sum();
        }
        let capacity: f64 = devices.iter().map(|d| d.units_in(started_s..self.now_s)).sum();
        let record = std::mem::take(&mut self.record);
        Round { time_s: self.now_s - started_s, efficiency: *units as f64 / capacity, ..record }
    }

    /// The reduce: every unit must be among the terms exactly once.
    fn check_sum(&self) {
        assert!(self.inherited.iter().all(|file| file.round == self.round));
        let sums = self.inherited.iter().map(|file| &*file.sum);
        let sums = sums.chain(self.ranks.iter().map(|rank| &rank.output));
        let mut terms: Vec<_> = sums.flat_map(|sum| sum.terms.iter().cloned()).collect();
        terms.sort_unstable_by_key(|units| units.start);
        let mut end = 0;
        for units in terms {
            assert!(units.start >= end, "units {units:?} are in the sum twice");
            assert_eq!(units.start, end, "units are missing");
            end = units.end;
        }
        assert_eq!(end, self.scenario.units, "units are missing");
    }

    fn heed_verdict(&mut self) {
        match self.master.fatal_failure() {
            None => {}
            Some(FatalFailure::Poison { unit, .. })
                if Some(*unit) == self.scenario.faults.poison.or(self.scenario.hanging_unit) =>
            {
                self.record.poison = Some(*unit);
                self.post(self.now_s, 0, Event::Wake);
            }
            Some(fatal_failure) => {
                // An innocent unit can be blamed only if chance struck it again and again.
                let strikes = self.scenario.faults.injections.iter().filter(|m| m.0 <= self.now_s);
                let is_fair =
                    matches!(fatal_failure, FatalFailure::NoDeviceLeft(_)) || strikes.count() >= 2;
                assert!(is_fair, "{fatal_failure:?} is unfounded");
                self.record.give_ups += 1;
                assert!(
                    self.record.give_ups < 1000,
                    "{fatal_failure:?} again in {:?}",
                    self.scenario
                );
                self.crash(0, false, self.scenario.devices.len());
                self.post(self.now_s, 0, Event::Wake);
            }
        }
    }

    /// Starts a generation on the first `count` devices.
    fn launch(&mut self, count: usize) {
        let Scenario { schedule, devices, supervision, .. } = self.scenario;
        self.generation = self.disk.claim();
        let (files, units) = recovery::inherit(&mut self.disk, self.generation, self.round);
        for file in self.durable.iter().filter(|file| !self.disk.is_rotten(file.name)) {
            let is_lost = file.sum.claimed.iter().any(|own| units.gaps(own).next().is_some());
            assert!(!is_lost, "the saved units {:?} were not inherited", file.sum.claimed);
        }
        assert_eq!(self.disk.generation_count(), 1, "old generations were not pruned");
        self.record.inherited += count_units(&units);
        (self.durable, self.inherited) = (files.clone(), files);

        let schedule = match schedule {
            Schedule::Static { weights } => Schedule::Static { weights: weights[..count].into() },
            other => other.clone(),
        };
        self.master = Master::new(schedule, count, self.scenario.work());
        self.scenario.history.get(..count).inspect(|known| self.master.warm_start(known));
        let is_queued = |id: &DeviceId| devices[*id].queue_threads.is_some();
        (0..count).filter(is_queued).for_each(|id| self.master.expect_uneven_items(id));
        // The first device is like a CPU, which begins at once.
        let joins = |id: &DeviceId| supervision.joins_when_ready && *id > 0;
        (0..count).filter(joins).for_each(|id| self.master.expect_joining(id));
        let is_gpu = |id: &DeviceId| devices[*id].upload_rate.is_some();
        (0..count).filter(is_gpu).for_each(|id| self.master.expect_resident_items(id));
        self.master.start_round(self.now_s, self.round, &units);
        let rules = |id| Supervision {
            has_uneven_items: is_queued(&id),
            joins_when_ready: joins(&id),
            ..*supervision
        };
        let rank = |id: DeviceId| Rank {
            agent: Agent::new(self.now_s, devices[id].hand_over_s, rules(id)),
            worker: Worker::start(self.now_s, 0, self.scenario, id),
            order_round: self.round,
            output: Sum::default(),
            saved: None,
            next_save_s: self.now_s,
            timers: [None; 2],
            upward_s: 0.0,
            downward_s: 0.0,
        };
        self.ranks = (0..count).map(rank).collect();
        (0..count).for_each(|device| self.carry_out_actions(device));
    }

    fn crash(&mut self, failed_restarts: u32, has_late_writers: bool, count: usize) {
        self.events.retain(|_, (_, event)| match event {
            Event::Strikes(_) | Event::Beats => true,
            Event::Saved { .. } | Event::Deleted { .. } => has_late_writers,
            _ => false,
        });
        for _ in 0..failed_restarts {
            let generation = self.disk.claim();
            self.disk.changes_left = Some(self.rng.random_range(0..12));
            recovery::inherit(&mut self.disk, generation, self.round);
            self.disk.changes_left = None;
            self.let_late_writers_on();
        }
        self.launch(count);
    }

    /// Lets some of the old generation's writes land between two starts.
    fn let_late_writers_on(&mut self) {
        let is_write = |event: &Event| matches!(event, Event::Saved { .. } | Event::Deleted { .. });
        let writes = self.events.iter().filter(|(_, (_, event))| is_write(event));
        let keys: Vec<EventKey> = writes.map(|(key, _)| *key).collect();
        self.generation = 0;
        for key in keys {
            if self.rng.random()
                && let Some((device, event)) = self.events.remove(&key)
            {
                self.handle(device, event);
            }
        }
    }

    fn post(&mut self, at_s: f64, device: DeviceId, event: Event) -> EventKey {
        self.events_made += 1;
        let key = (at_s.max(self.now_s).to_bits(), self.events_made);
        self.events.insert(key, (device, event));
        key
    }

    fn arrival_s(&mut self, after_s: f64) -> f64 {
        after_s.max(self.now_s + self.rng.random_range(0.0..=self.scenario.delay_max_s))
    }

    /// Gives the master so many more messages, and returns how long it will be busy.
    fn occupy_master(&mut self, messages: usize) -> f64 {
        self.record.messages += messages as u64;
        self.master_free_s =
            self.master_free_s.max(self.now_s) + messages as f64 * self.scenario.message_s;
        self.master_free_s - self.now_s
    }

    fn send_to_agents(&mut self) {
        while let Some((device, message)) = self.master.poll_message() {
            let arrival_s = self.occupy_master(1) + self.arrival_s(0.0);
            self.ranks[device].downward_s = self.ranks[device].downward_s.max(arrival_s);
            self.post(self.ranks[device].downward_s, device, Event::ReachesAgent(message));
        }
    }

    fn handle(&mut self, device: DeviceId, event: Event) {
        let now_s = self.now_s;
        match event {
            Event::ReachesMaster(message) => {
                let wait_s = self.occupy_master(1);
                if wait_s == 0.0 {
                    return self.handle(device, Event::IsRead(message));
                }
                self.post(self.master_free_s, device, Event::IsRead(message));
                return;
            }
            Event::IsRead(message) => return self.master.handle_message(now_s, device, *message),
            Event::Beats => {
                self.occupy_master(2 * self.ranks.len());
                self.post(now_s + BEAT_INTERVAL_S, 0, Event::Beats);
                return;
            }
            Event::Strikes(injection) => return self.strike(injection),
            Event::Saved { generation, file, replaces } => {
                return self.land(generation, *file, replaces);
            }
            Event::Deleted { generation, name } => return self.disk.delete(generation, name),
            Event::ReachesAgent(message) => self.ranks[device].agent.handle_message(now_s, message),
            Event::LateReply(incarnation) => {
                self.record.late_replies += 1;
                self.ranks[device].agent.handle_worker_idle(
                    now_s,
                    incarnation,
                    &Unfinished::default(),
                );
            }
            Event::OrderEnds => {
                let rank = &mut self.ranks[device];
                self.record.late_replies += u64::from(rank.order_round < self.round);
                match rank.worker.ends.take().expect("an order was under way").1 {
                    Some(fault) => self.kill(device, fault),
                    None => {
                        let unfinished = rank.worker.reply(now_s);
                        rank.agent.handle_worker_idle(now_s, rank.worker.incarnation, &unfinished)
                    }
                }
            }
            Event::Wake => {
                let Rank { agent, worker, .. } = &mut self.ranks[device];
                let (part, is_suspended) = worker.progress(now_s);
                agent.handle_progress(now_s, part, is_suspended);
            }
        }
        self.carry_out_actions(device);
    }

    fn strike(&mut self, injection: Injection) {
        let count = self.ranks.len();
        match injection {
            Injection::WorkerDies(device, fault) => {
                let (device, arrival_s) = (device % count, self.arrival_s(0.0));
                self.post(
                    arrival_s,
                    device,
                    Event::LateReply(self.ranks[device].worker.incarnation),
                );
                self.kill(device, fault);
                self.carry_out_actions(device);
            }
            Injection::WorkerFreezes(device, time_s) => {
                self.ranks[device % count].worker.freeze(self.now_s, time_s);
                self.carry_out_actions(device % count);
            }
            Injection::WorkerIsRenewed(device, most_units, at_once) => {
                let agent = &mut self.ranks[device % count].agent;
                agent.limit_orders(Some(most_units), false);
                agent.renew_worker(self.now_s, at_once);
                self.carry_out_actions(device % count);
            }
            Injection::JobCrashes { failed_restarts, has_late_writers } => {
                let count = self.rng.random_range(1..=self.scenario.devices.len());
                self.crash(failed_restarts, has_late_writers, count);
            }
            Injection::FileRots => self.disk.rot(self.rng.random_range(0..1000)),
        }
    }

    fn kill(&mut self, device: DeviceId, fault: Fault) {
        let Rank { agent, worker, .. } = &mut self.ranks[device];
        worker.ends = None;
        self.record.failures[device] += 1;
        agent.handle_worker_failed(self.now_s, worker.incarnation, fault);
    }

    fn carry_out_actions(&mut self, device: DeviceId) {
        let now_s = self.now_s;
        while let Some(action) = self.ranks[device].agent.poll_action() {
            let rank = &mut self.ranks[device];
            match action {
                Action::Send(message) => {
                    self.ranks[device].upward_s = self.arrival_s(self.ranks[device].upward_s);
                    self.post(
                        self.ranks[device].upward_s,
                        device,
                        Event::ReachesMaster(message.into()),
                    );
                }
                Action::Start(incarnation) => {
                    rank.worker = Worker::start(now_s, incarnation, self.scenario, device)
                }
                Action::Compute(order) => {
                    rank.worker.compute(now_s, order);
                    rank.order_round = self.round;
                    self.record.uploads += std::mem::take(&mut rank.worker.uploads);
                    self.record.chunks[device] += 1;
                }
                Action::HandOver => rank.worker.hand_over(now_s),
                Action::Commit(units) => {
                    rank.output.terms.append(&mut rank.worker.partial);
                    self.record.units[device] += count_units(&units);
                    self.record.partials[device] += 1;
                    rank.output.claimed.extend(units);
                    self.save(device);
                }
                Action::EndEarly => rank.worker.end_early(now_s, false),
                Action::Warn { units, .. } => self.record.warnings.push(units),
                Action::Cancel => {
                    rank.worker.end_early(now_s, true);
                    self.record.recalls += 1;
                }
                Action::Kill { .. } => self.kill(device, Fault::Own),
                Action::Enter(_) => {}
            }
        }
        let Rank { agent, worker, .. } = &self.ranks[device];
        let timers = [
            worker.ends.map(|end| (end.0, Event::OrderEnds)),
            agent.wake_at_s().map(|at_s| (at_s, Event::Wake)),
        ];
        for (index, timer) in timers.into_iter().enumerate() {
            let old = self.ranks[device].timers[index];
            let wanted = timer.as_ref().map(|timer| timer.0).filter(|at_s| *at_s > now_s);
            // Most events leave one of the two as it is.
            if old.is_none_or(|key| wanted.map(f64::to_bits) != Some(key.0)) {
                old.map(|key| self.events.remove(&key));
                self.ranks[device].timers[index] =
                    timer.map(|(at_s, event)| self.post(at_s, device, event));
            }
        }
    }

    /// Takes a snapshot and starts to write it, unless the last is too recent or still in flight.
    fn save(&mut self, device: DeviceId) {
        let rank = &mut self.ranks[device];
        let Some(interval_s) =
            self.scenario.checkpoint_s.filter(|_| self.now_s >= rank.next_save_s)
        else {
            return;
        };
        let write_s = self.rng.random_range(0.0..2.0 * interval_s);
        let file =
            File { name: self.events_made, round: self.round, sum: Rc::new(rank.output.clone()) };
        let replaces = rank.saved.replace(file.name);
        rank.next_save_s = self.now_s + interval_s.max(write_s);
        self.post(
            self.now_s + write_s,
            device,
            Event::Saved { generation: self.generation, file: file.into(), replaces },
        );
    }

    fn land(&mut self, generation: u64, file: File, replaces: Option<u64>) {
        let is_late = generation != self.generation;
        self.record.late_writes += u64::from(is_late);
        if !self.disk.write(generation, file.clone()) {
            return;
        }
        if let Some(name) = replaces {
            self.durable.retain(|earlier| earlier.name != name);
            let delay_s = self.rng.random_range(0.0..0.05);
            self.post(self.now_s + delay_s, 0, Event::Deleted { generation, name });
        }
        if !is_late && file.round == self.round {
            self.durable.push(file);
        }
    }
}

impl Drop for Simulation<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulation failed at {} s with seed {}", self.now_s, self.scenario.seed);
        }
    }
}
