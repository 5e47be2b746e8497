//! The master: grants units to agents, records their commits, and takes back what they lose.

mod bisection;
mod device;
mod homes;
mod joining;
mod recall;
mod reserved;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rangemap::RangeMap;

use self::bisection::Bisection;
use self::device::DeviceState;
use self::homes::{Homes, Pace};
use self::recall::Donors;
use crate::ledger::Ledger;
use crate::pacing::interval_scale;
use crate::schedule::Scheduler;
use crate::{
    DeviceId, Directive, Fault, Grant, PriorRate, Readiness, Schedule, Status, ToAgent, ToMaster,
    UnitSet, Work, count_units,
};

/// After a worker has run out of memory, its device's chunks are this many times smaller.
const MEMORY_SHRINK: u64 = 4;
/// The cause may have passed, so the cap doubles after this many commits, times four for each kill.
const MEMORY_CALM_COMMITS: u64 = 8;
/// A device takes about this much of a chunk that has failed on another.
const SUSPECT_PIECE_S: f64 = 0.05;
/// A recall is weighed against this many of the idle devices at most.
const IDLE_SAMPLE: usize = 64;

/// Why a job cannot be finished.
#[derive(Clone, Debug, PartialEq)]
pub enum FatalFailure {
    /// Every device is out of restarts. This one was the last.
    NoDeviceLeft(DeviceId),
    /// One unit kills every worker that it is given to.
    Poison {
        /// That unit.
        unit: u64,
        /// A device for each worker that it killed when it was tried alone.
        failed_on: Vec<DeviceId>,
    },
}

/// A round that only one device may compute, and whether that has lost any of its work.
#[derive(Clone, Copy, Debug)]
struct Reservation {
    device: DeviceId,
    is_lost: bool,
}

/// The master's state machine.
///
/// Call [`Self::start_round`], then [`Self::handle_message`] for each message until
/// [`Self::is_round_done`] or there is a [`Self::fatal_failure`]. After each call, send what
/// [`Self::poll_message`] gives. It needs no timer: a device that owns units keeps reporting.
#[derive(Debug)]
pub struct Master {
    round: u32,
    units: u64,
    computed: f64,
    ledger: Ledger,
    scheduler: Scheduler,
    states: Vec<DeviceState>,
    /// Devices whose latest answer was a drain, and which therefore will not ask again.
    drained: BTreeSet<DeviceId>,
    /// Those of them that are ready and own nothing.
    idle: BTreeSet<DeviceId>,
    donors: Donors,
    homes: Homes,
    bisection: Bisection,
    recalls: RangeMap<u64, u8>,
    fatal_failure: Option<FatalFailure>,
    /// Whether [`Self::add_device`] may yet be called.
    awaits_devices: bool,
    /// How many devices are [`Readiness::Joining`].
    joining: usize,
    reservation: Option<Reservation>,
    next_reservation: Option<Reservation>,
    outbox: VecDeque<(DeviceId, ToAgent)>,
}

impl Master {
    /// For rounds of `work` on so many `devices`.
    pub fn new(schedule: Schedule, devices: usize, work: Work) -> Self {
        assert!(devices > 0, "a job needs a device");
        Self {
            round: 0,
            units: work.units,
            computed: 0.0,
            ledger: Ledger::new(0, &UnitSet::new()),
            scheduler: Scheduler::new(schedule, devices, work),
            states: vec![DeviceState::default(); devices],
            drained: BTreeSet::new(),
            idle: BTreeSet::new(),
            donors: Donors::default(),
            homes: Homes::default(),
            bisection: Bisection::default(),
            recalls: RangeMap::new(),
            fatal_failure: None,
            awaits_devices: false,
            joining: 0,
            reservation: None,
            next_reservation: None,
            outbox: VecDeque::new(),
        }
    }

    /// Starts a later round, of which `inherited` is in a checkpoint already, and gives every
    /// device its first answer unasked. Rounds count from 1.
    pub fn start_round(&mut self, now_s: f64, round: u32, inherited: &UnitSet) {
        assert!(self.is_round_done() && round > self.round, "round {} is not over", self.round);
        self.round = round;
        self.computed = count_units(inherited) as f64;
        self.ledger = Ledger::new(self.units, inherited);
        self.recalls.clear();
        (self.donors, self.bisection) = Default::default();
        let is_ready = |device: DeviceId| self.states[device].readiness == Readiness::Ready;
        self.homes.end_round(self.units, |id| is_ready(id).then(|| self.scheduler.status(id)));
        self.scheduler.start_round(now_s, self.ledger.pending_units());
        self.reservation = self.next_reservation.take();
        if self.reservation.is_some() {
            self.scheduler.abandon_split();
        }
        let rate = |device| self.scheduler.rate(device).filter(|_| is_ready(device));
        let rates: Vec<_> = (0..self.states.len()).map(rate).collect();
        self.homes.start_round(now_s, self.ledger.pending_units(), &rates);
        self.drained.clear();
        for (device, state) in self.states.iter().enumerate() {
            if !state.readiness.takes_grants() {
                self.scheduler.withdraw(device);
            }
        }
        (0..self.states.len()).for_each(|device| self.answer(now_s, device));
        self.check_devices(0);
    }

    /// Takes in a message from the agent of `device`.
    pub fn handle_message(&mut self, now_s: f64, device: DeviceId, message: ToMaster) {
        let ToMaster { round, readiness, status, request, .. } = message;
        let before = self.set_readiness(device, readiness);
        // A worker that comes up changes nothing for the others, and all come up at once.
        let has_changed =
            before != readiness && (before, readiness) != (Readiness::Starting, Readiness::Ready);
        let was_idle = self.idle.contains(&device);
        let is_current = round == self.round && round > 0;
        let frees_work = !message.released.is_empty()
            || !message.returned.is_empty()
            || (is_current && status.is_overrun != self.status(device).is_overrun);
        self.watch_reservation(device, &message);
        if is_current {
            self.settle(device, &message);
            self.computed += status.computed - self.status(device).computed;
            self.scheduler.observe(now_s, device, status, self.ledger.pending_units());
            if let Some((units, fault)) = message.failure {
                for units in self.bisection.narrow_blame(units, fault) {
                    self.handle_failure(device, units, fault);
                }
            }
        }
        self.note_idleness(device);
        if has_changed && !matches!(readiness, Readiness::Ready | Readiness::Away) {
            self.homes.forget(device);
        }
        if has_changed && !readiness.takes_grants() {
            self.scheduler.withdraw(device);
            self.check_devices(device);
        }
        if self.fatal_failure.is_some() {
            return;
        }
        // Idle devices come first, since the one that failed has yet to start its next worker.
        let is_behind = |rate| self.homes.is_behind(now_s, device, rate, self.ledger.pending());
        if has_changed
            || frees_work
            || (!self.idle.is_empty() && status.rate.is_some_and(is_behind))
        {
            self.offer(now_s);
        }
        if is_current && request {
            self.answer(now_s, device);
        }
        if is_current && self.reservation.is_none() {
            self.recall_for_idle_devices(now_s, device, was_idle);
        }
    }

    /// The next message to send, and the device whose agent it is for.
    pub fn poll_message(&mut self) -> Option<(DeviceId, ToAgent)> {
        self.outbox.pop_front()
    }

    /// Whether every unit of the round is in some local output, or was inherited, unless the round is lost.
    pub fn is_round_done(&self) -> bool {
        self.ledger.is_complete() || self.is_round_lost()
    }

    /// Why the round will never be done, if that is so.
    pub fn fatal_failure(&self) -> Option<&FatalFailure> {
        self.fatal_failure.as_ref()
    }

    /// Whether every device's worker is up, or has been given up on.
    pub fn has_all_started(&self) -> bool {
        let is_starting = |readiness| matches!(readiness, Readiness::Starting | Readiness::Joining);
        !self.states.iter().any(|state| is_starting(state.readiness))
    }

    /// The part of the round that has been computed, from 0 to 1. It falls when work is lost.
    pub fn done(&self) -> f64 {
        if self.is_round_done() { 1.0 } else { (self.computed / self.units as f64).clamp(0.0, 1.0) }
    }

    /// Takes `rate` for that of `device`, in units a second, until it is measured.
    pub fn assume_rate(&mut self, device: DeviceId, rate: f64) {
        self.scheduler.assume_rate(device, rate);
    }

    /// Says that `device` takes so many `units` in a pass of a model.
    pub fn set_pass_units(&mut self, device: DeviceId, units: u64) {
        self.scheduler.set_pass_units(device, units);
    }

    /// Says that `device` runs a user's items on a CPU, so that its rate foretells little.
    pub fn expect_uneven_items(&mut self, device: DeviceId) {
        self.scheduler.expect_uneven_items(device);
    }

    /// Says that `device` is a GPU that keeps its items for later rounds. It is then given the same
    /// units again, as far as the balance allows.
    pub fn expect_resident_items(&mut self, device: DeviceId) {
        self.homes.add_gpu(device);
    }

    /// Says that `device` is a GPU that may hold some items from an earlier job like this one. It
    /// begins where it began then, and helps other GPUs as freely as a CPU does.
    pub fn expect_earlier_items(&mut self, device: DeviceId) {
        self.homes.add_gpu(device);
        self.homes.are_open = true;
    }

    /// Takes each device's units a second, and the units in its chunks, from an earlier job.
    /// Measurement overrides both. Call it before the first round.
    pub fn warm_start(&mut self, known: &[Option<PriorRate>]) {
        self.scheduler.warm_start(known);
    }

    /// How the work is divided.
    pub fn schedule(&self) -> &Schedule {
        self.scheduler.schedule()
    }

    /// The latest status of `device` in this round.
    pub fn status(&self, device: DeviceId) -> Status {
        self.scheduler.status(device)
    }

    fn send(&mut self, device: DeviceId, directive: Directive) {
        let interval_scale = interval_scale(self.states.len());
        self.outbox.push_back((device, ToAgent { round: self.round, directive, interval_scale }));
    }

    /// Call it whenever the device's readiness, its units or its being drained has changed.
    fn note_idleness(&mut self, device: DeviceId) {
        let DeviceState { owned, readiness, .. } = self.states[device];
        if owned == 0 && readiness == Readiness::Ready && self.drained.contains(&device) {
            self.idle.insert(device);
        } else {
            self.idle.remove(&device);
        }
    }

    fn settle(&mut self, device: DeviceId, message: &ToMaster) {
        let ToMaster { committed, released, returned, .. } = message;
        returned.iter().for_each(|units| self.bisection.keep_unbegun(units));
        let state = &mut self.states[device];
        for units in committed.iter() {
            self.ledger.commit(device, units.clone());
            self.bisection.clear(units);
            state.has_committed = true;
        }
        if let Some(most) = state.most_units.as_mut().filter(|_| !committed.is_empty()) {
            state.commits_under_cap += 1;
            if state.commits_under_cap >= MEMORY_CALM_COMMITS << (2 * state.memory_kills.min(20)) {
                (*most, state.commits_under_cap) = (most.saturating_mul(2), 0);
            }
        }
        for units in released.iter() {
            self.ledger.release(device, units.clone());
            if state.readiness == Readiness::Away {
                self.recalls.insert(units.clone(), state.recalls.saturating_add(1));
            }
        }
        for units in returned.iter() {
            self.ledger.release(device, units.clone());
        }
        let given_up = count_units(released) + count_units(returned);
        self.scheduler.record_release(device, given_up, !released.is_empty());
        state.owned -= count_units(committed) + given_up;
        if state.owned == 0 {
            state.recalls = 0;
        }
    }

    fn handle_failure(&mut self, device: DeviceId, units: Range<u64>, fault: Fault) {
        let count = units.end - units.start;
        match fault {
            Fault::Outside | Fault::Unfit => {}
            Fault::Memory if count > 1 => {
                self.bisection.clear(&units);
                let state = &mut self.states[device];
                state.most_units = Some((count / MEMORY_SHRINK).max(1));
                (state.memory_kills, state.commits_under_cap) = (state.memory_kills + 1, 0);
            }
            Fault::Own | Fault::Memory => {
                self.scheduler.abandon_split();
                let unit = units.start;
                let confirmed = self.bisection.record_failure(units, device, &self.states);
                self.fatal_failure = self
                    .fatal_failure
                    .take()
                    .or(confirmed.map(|failed_on| FatalFailure::Poison { unit, failed_on }));
            }
        }
    }

    fn check_devices(&mut self, latest: DeviceId) {
        let are_all_retired = self.states.iter().all(|s| s.readiness == Readiness::Retired);
        if !self.is_round_done() && are_all_retired && !self.awaits_devices {
            self.fatal_failure.get_or_insert(FatalFailure::NoDeviceLeft(latest));
        }
    }

    /// Grants pending units to the devices that were told there were none.
    fn offer(&mut self, now_s: f64) {
        if self.ledger.pending_units() == 0 {
            return;
        }
        let has_room = |id: &DeviceId| {
            self.states[*id].readiness.takes_grants() && !self.status(*id).is_overrun
        };
        let takers: Vec<DeviceId> = self.drained.iter().copied().filter(has_room).collect();
        // All are counted in first, so that the first does not take what all could share.
        takers.iter().for_each(|device| self.scheduler.rejoin(now_s, *device));
        for (served, &device) in takers.iter().enumerate() {
            // Uneven items that come back are costly ones, whatever the takers' rates promise.
            let equal_part = self.ledger.pending_units().div_ceil((takers.len() - served) as u64);
            let is_uneven = self.scheduler.has_uneven_items(device);
            self.try_grant(now_s, device, if is_uneven { equal_part } else { u64::MAX });
        }
    }

    fn answer(&mut self, now_s: f64, device: DeviceId) {
        if self.states[device].readiness.takes_grants() {
            self.scheduler.rejoin(now_s, device);
            if self.try_grant(now_s, device, u64::MAX) {
                return;
            }
        }
        self.drained.insert(device);
        self.note_idleness(device);
        self.send(device, Directive::Drain);
    }

    fn try_grant(&mut self, now_s: f64, device: DeviceId, most: u64) -> bool {
        if let Some(reservation) = self.reservation {
            return self.grant_reserved(now_s, device, reservation);
        }
        let suspect = self.bisection.next_for(device, self.ledger.pending(), &self.states);
        let piece_s = SUSPECT_PIECE_S * interval_scale(self.states.len());
        let piece = self.scheduler.rate(device).map_or(u64::MAX, |rate| (rate * piece_s) as u64);
        // The threads wait for each other after a piece, so costly items need many in each.
        let piece = match suspect.as_ref().filter(|_| self.scheduler.has_uneven_items(device)) {
            Some(suspect) => piece.max(suspect.count() / (2 * self.states.len() as u64)),
            None => piece,
        };
        let grant =
            suspect.map(|suspect| self.bisection.cut(suspect, device, piece)).or_else(|| {
                let held = self.bisection.held();
                let free = self.ledger.pending_outside(&held);
                let rate = self.scheduler.rate(device).filter(|_| !self.scheduler.is_split());
                let rest =
                    rate.map_or(0, |it| self.homes.short_rest(device, it, self.ledger.pending()));
                let wanted = self.scheduler.next_units(now_s, device, free).max(rest).min(most);
                let most = wanted.min(self.states[device].most_units.unwrap_or(u64::MAX));
                let units = match self.homes.is_empty() || !held.is_empty() || most == 0 {
                    true => self.ledger.first_pending(most, &held),
                    false => self.choose_by_homes(now_s, device, most),
                };
                Some(Grant { units: units?, is_trial: false, is_suspect: false })
            });
        if let Some(Grant { units, .. }) = &grant {
            self.homes.record_grant(device, units);
            let recalls = self.recalls.overlapping(units).map(|(_, times)| *times);
            self.states[device].recalls = recalls.fold(self.states[device].recalls, u8::max);
        }
        self.hand_out(now_s, device, grant)
    }

    /// Records `grant` and sends it to `device`. Tells whether there was one.
    fn hand_out(&mut self, now_s: f64, device: DeviceId, grant: Option<Grant>) -> bool {
        let count = grant.as_ref().map_or(0, Grant::count);
        self.scheduler.record_grant(now_s, device, count);
        let Some(grant) = grant else {
            return false;
        };
        self.ledger.grant(device, grant.units.clone());
        self.states[device].owned += count;
        self.drained.remove(&device);
        self.note_idleness(device);
        self.send(device, Directive::Grant(grant));
        true
    }

    /// A device is turned away only for a GPU that will ask again, so some device does the rest.
    fn choose_by_homes(&mut self, now_s: f64, device: DeviceId, most: u64) -> Option<Range<u64>> {
        let Self { states, scheduler, drained, .. } = self;
        let pace = |id: DeviceId| Pace {
            rate: scheduler.rate(id),
            is_working: states[id].readiness.takes_grants()
                && !scheduler.status(id).is_overrun
                && !drained.contains(&id),
        };
        self.homes.settle(self.units, pace);
        self.homes.choose(now_s, (device, most, !scheduler.is_split()), self.ledger.pending(), pace)
    }

    /// Acts on the latest report of `device`, before which it `was_idle` or not.
    fn recall_for_idle_devices(&mut self, now_s: f64, device: DeviceId, was_idle: bool) {
        let (state, status) = (&self.states[device], self.status(device));
        let (is_split, scale) = (self.scheduler.is_split(), interval_scale(self.states.len()));
        let has_work = state.owned > 0 && state.readiness.takes_grants();
        if has_work && self.scheduler.has_uneven_items(device) && !is_split {
            self.donors.observe(now_s, device, status, scale);
        } else {
            self.donors.remove(device);
        }
        let idle = self.idle.iter().take(IDLE_SAMPLE);
        let recalled = if has_work {
            let rates: Vec<_> = idle.map(|id| self.scheduler.rate(*id)).collect();
            let can_share = !rates.is_empty() && self.donors.remove(device);
            (can_share || recall::is_worthwhile(state, status, &rates, is_split, scale))
                .then_some(device)
        } else {
            // A donor's next report may be 0.1 s away.
            self.donors.best(now_s).filter(|_| !was_idle && self.idle.contains(&device))
        };
        if let Some(recalled) = recalled {
            self.donors.remove(recalled);
            self.send(recalled, Directive::Recall);
        }
    }
}
