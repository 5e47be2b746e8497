//! The devices of one rank, from their start to their last save.

mod station;

use std::fs::File;
use std::time::{Duration, Instant};

use hetrun_core::{Agent, WorkerState};

use self::station::{Context, Station};
use crate::clock::Clock;
use crate::comm::packet::{Assignment, Down, Up};
use crate::comm::{Comm, SLEEP_MAX};
use crate::local_output::LocalOutput;
use crate::view::events::Emitter;
use crate::worker::wait_for_any;
use crate::{Error, RunOptions, signals, survey};

/// How long a rank sleeps while it expects nothing from the master.
const SLEEP_BUSY: Duration = Duration::from_millis(50);
/// How long it sleeps at first while it does.
const SLEEP_MIN: Duration = Duration::from_micros(200);
/// After a signal, a chunk may take this long to finish: `mpirun` may kill within a second.
pub(crate) const SIGNAL_PATIENCE_S: f64 = 0.3;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The workers have until this time to commit their last chunks.
    Stopping(f64),
    /// They are gone, and their local outputs are being saved.
    Saving,
    Over,
}

/// All devices of this rank. It may have none.
pub(crate) struct Crew<'a> {
    context: Context<'a>,
    stations: Vec<Station>,
    phase: Phase,
    clock: Clock,
    /// When an agent last did something.
    active: Instant,
}

impl<'a> Crew<'a> {
    /// The workers start with the first step.
    pub(crate) fn start(
        comm: &mut Comm,
        Assignment { layout, devices, .. }: Assignment,
        input: File,
        options: &'a RunOptions,
    ) -> Result<Self, Error> {
        let context = Context { layout, input, options, events: Emitter::new(options) };
        let stations = devices.into_iter().map(|(id, spec)| Station::new(id, spec, &context));
        let stations = stations.collect::<Result<_, Error>>();
        let stations =
            stations.map_err(|e| e.at(format!("rank {} ({})", comm.rank(), survey::host())))?;
        Ok(Self {
            context,
            stations,
            phase: Phase::Running,
            clock: Clock::start(),
            active: Instant::now(),
        })
    }

    /// Handles all that has happened. Once the crew's work is over, sends its totals and returns
    /// its local outputs, once.
    pub(crate) fn step(&mut self, comm: &mut Comm) -> Option<Vec<LocalOutput>> {
        let now_s = self.clock.now_s();
        for station in &mut self.stations {
            station.observe(now_s, &self.context, comm);
        }
        if let Some(name) = signals::take() {
            comm.send_up(Up::Signalled(name.into()));
            self.stop(now_s, SIGNAL_PATIENCE_S);
        }
        while let Some(packet) = comm.take_down() {
            match packet {
                _ if self.phase == Phase::Over => {}
                Down::Agent(id, message) => {
                    let station = self.stations.iter_mut().find(|station| station.id == id);
                    let station = station.expect("the master knows where each device is");
                    station.agent.handle_message(now_s, message);
                }
                Down::SaveTo(place) => {
                    self.stations.iter_mut().for_each(|s| s.save_to(&place, now_s))
                }
                Down::Stop(patience_s) => self.stop(now_s, patience_s),
                Down::Dismiss => return Some(self.dismiss(WorkerState::Succeeded, comm)),
                other => unreachable!("{other:?} came while the devices were computing"),
            }
        }
        if matches!(self.phase, Phase::Running | Phase::Stopping(_)) {
            for station in &mut self.stations {
                if station.carry_out_actions(now_s, &self.context, comm) {
                    self.active = Instant::now();
                }
            }
        }
        if let Phase::Stopping(deadline_s) = self.phase
            && (now_s >= deadline_s || self.agents().all(Agent::owns_nothing))
        {
            self.end_workers(WorkerState::Stopped, comm);
            self.phase = Phase::Saving;
        }
        let is_last = self.phase == Phase::Saving;
        let mut is_saving = false;
        for station in &mut self.stations {
            is_saving |= station.tend_checkpoint(now_s, is_last, &self.context, comm);
        }
        (is_last && !is_saving).then(|| self.dismiss(WorkerState::Stopped, comm))
    }

    /// Sleeps until a worker replies, an agent wants waking, or it is time to look for packets.
    pub(crate) fn sleep(&mut self, comm: &Comm) {
        let for_packets = if comm.has_packets() {
            Duration::ZERO
        } else if self.phase != Phase::Running {
            SLEEP_MAX / 4
        } else if comm.size() == 1 {
            SLEEP_BUSY
        } else if comm.is_master() {
            SLEEP_MAX
        } else if self.agents().any(Agent::expects_message) {
            let since = self.active.elapsed();
            // A device that has had nothing to do for long is unlikely to get anything.
            (since / 4).clamp(SLEEP_MIN, SLEEP_MAX).max(since / 50).min(SLEEP_BUSY)
        } else {
            SLEEP_BUSY
        };
        let now_s = self.clock.now_s();
        let until = |at_s: f64| Duration::from_secs_f64((at_s - now_s).clamp(0.0, 1.0));
        let wakes =
            self.stations.iter().filter(|s| s.worker.is_some()).map(|s| s.agent.wake_at_s());
        let timeout = wakes.flatten().map(until).fold(for_packets, Ord::min);
        wait_for_any(self.stations.iter().flat_map(|station| &station.worker), timeout);
    }

    fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.stations.iter().map(|station| &station.agent)
    }

    fn stop(&mut self, now_s: f64, patience_s: f64) {
        match self.phase {
            Phase::Running => {
                self.phase = Phase::Stopping(now_s + patience_s);
                self.stations.iter_mut().for_each(|station| station.agent.handle_stop(now_s));
            }
            Phase::Stopping(deadline_s) => {
                self.phase = Phase::Stopping(deadline_s.min(now_s + patience_s))
            }
            Phase::Saving | Phase::Over => {}
        }
    }

    fn end_workers(&mut self, state: WorkerState, comm: &mut Comm) {
        // All are killed before any is waited for.
        let ending = self.stations.iter_mut().map(|s| s.end_worker(state, &self.context, comm));
        drop(ending.collect::<Vec<_>>());
    }

    fn dismiss(&mut self, state: WorkerState, comm: &mut Comm) -> Vec<LocalOutput> {
        self.end_workers(state, comm);
        self.phase = Phase::Over;
        let (totals, outputs) = self.stations.drain(..).map(Station::close).unzip();
        comm.send_up(Up::Totals(totals));
        outputs
    }
}
