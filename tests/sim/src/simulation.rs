//! The event loop that stands in for MPI, the workers and the clock.

use std::collections::BTreeMap;
use std::ops::Range;

use hetrun_core::{Action, Agent, DeviceId, Master, ToAgent, ToMaster, UnitSet, count_units};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::Scenario;

/// A round that takes more events than this for each device does not end.
const EVENTS_PER_DEVICE_MAX: usize = 1_000_000;

/// What happened in one round.
#[derive(Clone, Debug)]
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
}

enum Event {
    ReachesMaster(ToMaster),
    ReachesAgent(ToAgent),
    WorkerIdle,
    Wake,
}

/// Events come in order of time, then of creation. Times are never negative, so their bits sort.
type EventKey = (u64, u64);

/// A device rank: the real agent beside a simulated worker.
struct Rank {
    agent: Agent,
    /// When the worker's current chunk starts to advance, and its size.
    computing: Option<(f64, f64)>,
    /// What the worker has summed since its last hand-over, kept apart from the agent's belief.
    partial: Vec<Range<u64>>,
    wake: Option<EventKey>,
    /// When the latest message in each direction arrives: MPI keeps messages in order.
    upward_s: f64,
    downward_s: f64,
}

pub(crate) struct Simulation<'a> {
    scenario: &'a Scenario,
    rng: SmallRng,
    now_s: f64,
    events: BTreeMap<EventKey, (DeviceId, Event)>,
    events_made: u64,
    master: Master,
    ranks: Vec<Rank>,
    /// The union of all local outputs in this round.
    summed: UnitSet,
}

impl<'a> Simulation<'a> {
    pub(crate) fn new(scenario: &'a Scenario) -> Self {
        let Scenario { schedule, devices, units, grain_units, .. } = scenario;
        let rank = |device: &crate::Device| Rank {
            agent: Agent::new(device.hand_over_s),
            computing: None,
            partial: Vec::new(),
            wake: None,
            upward_s: 0.0,
            downward_s: 0.0,
        };
        let mut simulation = Self {
            scenario,
            rng: SmallRng::seed_from_u64(scenario.seed),
            now_s: 0.0,
            events: BTreeMap::new(),
            events_made: 0,
            master: Master::new(schedule.clone(), devices.len(), *units, *grain_units),
            ranks: devices.iter().map(rank).collect(),
            summed: UnitSet::new(),
        };
        for (id, device) in devices.iter().enumerate() {
            simulation.post(device.start_s, id, Event::WorkerIdle);
        }
        simulation
    }

    pub(crate) fn run_round(&mut self) -> Round {
        let Scenario { devices, units, .. } = self.scenario;
        let zeros = vec![0; devices.len()];
        let mut round = Round {
            time_s: 0.0,
            efficiency: 0.0,
            units: zeros.clone(),
            chunks: zeros.clone(),
            partials: zeros,
        };
        let started_s = self.now_s;
        self.summed.clear();
        self.master.start_round(started_s);
        let mut events_left = EVENTS_PER_DEVICE_MAX * devices.len();
        while !self.master.is_round_done() {
            self.send_to_agents();
            let (key, (device, event)) = self.events.pop_first().expect("the job hangs");
            events_left = events_left.checked_sub(1).expect("the job does not end");
            self.now_s = f64::from_bits(key.0);
            self.handle(device, event);
            self.carry_out_actions(device, &mut round);
        }
        assert_eq!(self.summed.gaps(&(0..*units)).next(), None, "units are missing from the sum");
        let capacity: f64 = devices.iter().map(|d| d.units_in(started_s..self.now_s)).sum();
        Round { time_s: self.now_s - started_s, efficiency: *units as f64 / capacity, ..round }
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

    fn send_to_agents(&mut self) {
        while let Some((device, message)) = self.master.poll_message() {
            self.ranks[device].downward_s = self.arrival_s(self.ranks[device].downward_s);
            self.post(self.ranks[device].downward_s, device, Event::ReachesAgent(message));
        }
    }

    fn handle(&mut self, device: DeviceId, event: Event) {
        let (rank, model) = (&mut self.ranks[device], &self.scenario.devices[device]);
        match event {
            Event::ReachesMaster(message) => {
                self.master.handle_message(self.now_s, device, message)
            }
            Event::ReachesAgent(message) => rank.agent.handle_message(self.now_s, message),
            Event::WorkerIdle => {
                rank.computing = None;
                rank.agent.handle_worker_idle(self.now_s);
            }
            Event::Wake => {
                let visible = rank.computing.filter(|_| model.shows_progress);
                let part = |(from_s, units)| model.units_in(from_s..self.now_s) / units;
                rank.agent.handle_progress(self.now_s, visible.map_or(0.0, part));
            }
        }
    }

    fn carry_out_actions(&mut self, device: DeviceId, round: &mut Round) {
        let model = &self.scenario.devices[device];
        while let Some(action) = self.ranks[device].agent.poll_action() {
            match action {
                Action::Send(message) => {
                    self.ranks[device].upward_s = self.arrival_s(self.ranks[device].upward_s);
                    self.post(self.ranks[device].upward_s, device, Event::ReachesMaster(message));
                }
                Action::Compute(units) => {
                    let work = (self.now_s + model.chunk_s, (units.end - units.start) as f64);
                    let earlier = self.ranks[device].computing.replace(work);
                    assert!(earlier.is_none(), "the worker got two orders at once");
                    self.ranks[device].partial.push(units);
                    self.post(model.finish_s(work.0, work.1), device, Event::WorkerIdle);
                    round.chunks[device] += 1;
                }
                Action::HandOver => {
                    self.post(self.now_s + model.hand_over_s, device, Event::WorkerIdle);
                }
                Action::Commit(units) => {
                    self.commit(device, &units);
                    round.units[device] += count_units(&units);
                    round.partials[device] += 1;
                }
            }
        }
        if let Some(key) = self.ranks[device].wake.take() {
            self.events.remove(&key);
        }
        let wake_at_s = self.ranks[device].agent.wake_at_s();
        self.ranks[device].wake = wake_at_s.map(|at_s| self.post(at_s, device, Event::Wake));
    }

    fn commit(&mut self, device: DeviceId, claimed: &UnitSet) {
        let partial = std::mem::take(&mut self.ranks[device].partial);
        assert_eq!(&partial.iter().cloned().collect::<UnitSet>(), claimed);
        for units in partial {
            assert!(!self.summed.overlaps(&units), "units {units:?} are in the sum twice");
            self.summed.insert(units);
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
