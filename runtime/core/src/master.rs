//! The master: grants units to agents and records their commits.

use std::collections::VecDeque;

use crate::ledger::Ledger;
use crate::schedule::Scheduler;
use crate::{DeviceId, Schedule, Status, ToAgent, ToMaster};

/// The master's state machine.
///
/// Call [`Self::start_round`], then [`Self::handle_message`] for each message until
/// [`Self::is_round_done`]. After each call, send what [`Self::poll_message`] gives.
#[derive(Debug)]
pub struct Master {
    round: u32,
    devices: usize,
    units: u64,
    computed: f64,
    ledger: Ledger,
    scheduler: Scheduler,
    outbox: VecDeque<(DeviceId, ToAgent)>,
}

impl Master {
    /// For rounds of `units` on `devices`, of which `grain_units` make a worthwhile chunk.
    pub fn new(schedule: Schedule, devices: usize, units: u64, grain_units: u64) -> Self {
        assert!(devices > 0, "a job needs a device");
        Self {
            round: 0,
            devices,
            units,
            computed: 0.0,
            ledger: Ledger::new(0),
            scheduler: Scheduler::new(schedule, devices, units, grain_units),
            outbox: VecDeque::new(),
        }
    }

    /// Starts the next round, and gives every device its first answer unasked.
    pub fn start_round(&mut self, now_s: f64) {
        assert!(self.is_round_done(), "round {} is not finished", self.round);
        self.round += 1;
        self.computed = 0.0;
        self.ledger = Ledger::new(self.units);
        self.scheduler.start_round(now_s);
        (0..self.devices).for_each(|device| self.answer(now_s, device));
    }

    /// Takes in a message from the agent of `device`.
    pub fn handle_message(&mut self, now_s: f64, device: DeviceId, message: ToMaster) {
        if message.round != self.round {
            return;
        }
        for units in message.committed {
            self.ledger.commit(device, units);
        }
        self.computed += message.status.computed - self.status(device).computed;
        self.scheduler.observe(now_s, device, message.status, self.ledger.pending_units());
        if message.request {
            self.answer(now_s, device);
        }
    }

    fn answer(&mut self, now_s: f64, device: DeviceId) {
        let round = self.round;
        let wanted = self.scheduler.next_units(now_s, device, self.ledger.pending_units());
        let (count, message) = match self.ledger.grant(device, wanted) {
            Some(units) => (units.end - units.start, ToAgent::Grant { round, units }),
            None => (0, ToAgent::Drain { round }),
        };
        self.scheduler.record_grant(now_s, device, count);
        self.outbox.push_back((device, message));
    }

    /// The next message to send, and the device whose agent it is for.
    pub fn poll_message(&mut self) -> Option<(DeviceId, ToAgent)> {
        self.outbox.pop_front()
    }

    /// Whether every unit of the round is in some local output.
    pub fn is_round_done(&self) -> bool {
        self.ledger.is_complete()
    }

    /// The part of the round that has been computed, from 0 to 1.
    pub fn done(&self) -> f64 {
        if self.is_round_done() { 1.0 } else { (self.computed / self.units as f64).clamp(0.0, 1.0) }
    }

    /// The latest status of `device` in this round.
    pub fn status(&self, device: DeviceId) -> Status {
        self.scheduler.status(device)
    }
}
