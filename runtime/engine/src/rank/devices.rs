//! The devices of one rank, from their start to their last save.

use std::fs::File;
use std::time::{Duration, Instant};

use hetrun_core::{Agent, DeviceId, Error, Layout, WorkerState};
use hetrun_device::{DeviceSpec, Keep};

use super::device::{LocalDevice, RankContext};
use super::gpu_start::GpuStart;
use super::mirror::Mirror;
use super::workers::Workers;
use crate::checkpoint::saver::SaveLocation;
use crate::comm::backoff::SLEEP_MAX;
use crate::comm::launcher;
use crate::job::options::RunOptions;
use crate::job::round::RoundHeader;
use crate::job::watch::Watchlist;
use crate::os::clock::Clock;
use crate::os::{caller, signals};
use crate::protocol::{Comm, Down, Up};
use crate::records::events::Emitter;
use crate::records::trace::recorder::Recorder;
use crate::worker::footprint::Footprint;
use crate::worker::handle::{Handle, wait_for_any};
use crate::worker::local_output::LocalOutput;

/// How long a rank sleeps while it expects nothing from the master.
const SLEEP_BUSY: Duration = Duration::from_millis(50);
/// How long it sleeps at first while it does.
const SLEEP_MIN: Duration = Duration::from_micros(200);

/// A rank checks the input files this often, even if it hears nothing from a worker.
const INPUT_CHECK_S: f64 = 1.0;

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
pub struct LocalDevices<'a> {
    context: RankContext<'a>,
    devices: Vec<LocalDevice>,
    /// The killed workers of GPUs, which their drivers free while the result is joined and written.
    ending: Vec<Box<dyn Handle>>,
    /// While GPUs may yet join: the search for them, and where they are to save.
    late_gpus: Option<GpuStart>,
    save_location: Option<SaveLocation>,
    watched: Watchlist,
    checked_s: f64,
    phase: Phase,
    clock: Clock,
    /// When an agent last did something, or the master last called on all ranks.
    active: Instant,
    round_started: Instant,
    last_round: Option<Duration>,
    /// On the master, the part of this round that is done, and the length that this promises.
    done: f64,
    expected_round: Option<Duration>,
}

impl<'a> LocalDevices<'a> {
    /// The workers start with the first step of the first round.
    pub fn new(
        layout: Layout,
        devices: Vec<(DeviceId, DeviceSpec)>,
        workers: Workers<'a>,
        options: &'a RunOptions,
    ) -> Result<Self, Error> {
        let context =
            RankContext { layout, round: None, workers, options, events: Emitter::new(options) };
        let devices =
            devices.into_iter().map(|(id, spec)| LocalDevice::new(id, spec, 0.0, &context));
        let (devices, now) = (devices.collect::<Result<_, Error>>()?, Instant::now());
        let (phase, clock) = (Phase::Running, Clock::start());
        Ok(Self {
            context,
            devices,
            ending: Vec::new(),
            late_gpus: None,
            save_location: None,
            watched: Watchlist::default(),
            checked_s: 0.0,
            phase,
            clock,
            active: now,
            round_started: now,
            last_round: None,
            done: 0.0,
            expected_round: None,
        })
    }

    /// The devices commit nothing once one of the `watched` files has changed.
    pub(crate) fn watching(self, watched: Watchlist) -> Self {
        Self { watched, ..self }
    }

    /// Gives the devices the children that have begun to open their GPUs. If the rank `awaits_gpus`,
    /// it goes on looking for those.
    pub(super) fn starting_from(mut self, mut gpus: GpuStart, awaits_gpus: bool) -> Self {
        self.devices.iter_mut().for_each(|it| it.early_child = gpus.take_child(it.spec()));
        gpus.go_on_looking();
        Self { late_gpus: awaits_gpus.then_some(gpus), ..self }
    }

    /// Whether a worker of this rank may come to read the round's state.
    pub(super) fn needs_state(&self) -> bool {
        !self.devices.is_empty() || self.late_gpus.is_some()
    }

    /// Adds the GPUs among `specs` to the current round, and gives the CPU devices their new cores.
    fn join(&mut self, now_s: f64, specs: Vec<(DeviceId, DeviceSpec)>) -> Result<(), Error> {
        let mut gpus = self.late_gpus.take().unwrap_or_default();
        let round = self.context.round.as_ref().map_or(0, |(header, _)| header.number);
        for (id, spec) in specs {
            if let Some(known) = self.devices.iter_mut().find(|device| device.id == id) {
                known.change_cores(now_s, spec);
                continue;
            }
            let mut device = LocalDevice::new(id, spec, now_s, &self.context)?;
            device.early_child = gpus.take_child(device.spec());
            device.recorder.iter_mut().for_each(|recorder| recorder.begin_round(round));
            self.save_location.iter().for_each(|place| device.save_to(place, now_s));
            if self.phase != Phase::Running {
                device.agent.handle_stop(now_s);
            }
            self.devices.push(device);
        }
        Ok(())
    }

    pub(crate) fn check_input(&mut self) -> Result<(), Error> {
        self.watched.check()
    }

    /// Empties the local outputs. No agent may own anything.
    pub fn begin_round(&mut self, header: RoundHeader, state: File) -> Result<(), Error> {
        let took = std::mem::replace(&mut self.round_started, Instant::now()).elapsed();
        self.last_round = self.context.round.as_ref().map(|_| took);
        self.context.layout = header.layout(&self.context.layout);
        self.trace(|recorder| recorder.begin_round(header.number));
        self.context.round = Some((header, state));
        self.active = Instant::now();
        self.devices.iter_mut().try_for_each(|device| device.begin_round(&self.context))
    }

    /// Says which device, of any rank, keeps the job's store in the round that is about to begin.
    pub(crate) fn entrust(&mut self, keeper: Option<(DeviceId, Keep)>) {
        for device in &mut self.devices {
            device.keeper.order = keeper.filter(|(id, _)| *id == device.id).map(|(_, keep)| keep);
        }
    }

    /// Tells the master's own devices that this part of the round is `done`.
    pub(crate) fn note_progress(&mut self, done: f64) {
        if std::mem::replace(&mut self.done, done) != done {
            let length_s = self.round_started.elapsed().as_secs_f64() / done;
            self.expected_round = Duration::try_from_secs_f64(length_s).ok();
        }
    }

    /// The layout of the current round.
    pub(crate) fn layout(&self) -> Layout {
        self.context.layout
    }

    pub(crate) fn store(&self) -> Option<&Mirror> {
        self.context.workers.store()
    }

    pub(crate) fn local_outputs(&self) -> impl Iterator<Item = &LocalOutput> {
        self.devices.iter().map(|device| &device.output)
    }

    /// Tells each device's recorder something, if a timeline is wanted.
    pub(crate) fn trace(&mut self, note: impl FnMut(&mut Recorder)) {
        self.devices.iter_mut().flat_map(|device| &mut device.recorder).for_each(note);
    }

    /// Whether the workers are gone, and the totals have been sent.
    pub(crate) fn is_dismissed(&self) -> bool {
        self.phase == Phase::Over
    }

    /// Handles all that has happened, up to a packet that is for the whole rank, which it returns.
    pub(crate) fn step(&mut self, comm: &mut Comm) -> Option<Down> {
        if self.context.round.is_none() {
            return match comm.take_down()? {
                // This rank has abandoned the broadcast of the first round, and has nothing to save.
                Down::Stop(_) => {
                    self.dismiss(WorkerState::Stopped, comm);
                    None
                }
                Down::SaveTo(_) | Down::Agent(..) | Down::Join(_) => None,
                packet => Some(packet),
            };
        }
        let now_s = self.clock.now_s();
        if let Err(change) = self.observe(now_s, comm) {
            comm.send_up(Up::CannotGoOn(change));
            self.begin_last_save(WorkerState::Stopped, comm);
        }
        if let Some(name) = signals::take() {
            comm.send_up(Up::Signalled(name.into()));
            self.stop(now_s, launcher::signal_patience_s());
        }
        // After its totals this rank must send nothing, since the master would read it in the next call.
        if self.phase != Phase::Over && caller::take_interrupt() {
            comm.send_up(Up::Signalled(caller::INTERRUPT.into()));
            self.stop(now_s, caller::PATIENCE_S);
        }
        self.late_gpus.iter_mut().for_each(|gpus| gpus.poll(comm));
        while let Some(packet) = comm.take_down() {
            match packet {
                Down::Round(..) | Down::Reduce | Down::AskTime | Down::Leave => {
                    self.active = Instant::now();
                    return Some(packet);
                }
                _ if self.phase == Phase::Over => {}
                Down::Agent(id, message) => {
                    let device = self.devices.iter_mut().find(|device| device.id == id);
                    // Only a GPU that has failed to join is missing, and that has ended the job.
                    let Some(device) = device else { continue };
                    device.agent.handle_message(now_s, message);
                }
                Down::SaveTo(place) => {
                    self.devices.iter_mut().for_each(|s| s.save_to(&place, now_s));
                    self.save_location = Some(place);
                }
                Down::Join(specs) => {
                    if let Err(error) = self.join(now_s, specs) {
                        comm.send_up(Up::CannotGoOn(error.at(comm.place())));
                        self.begin_last_save(WorkerState::Stopped, comm);
                    }
                }
                Down::Stop(patience_s) => self.stop(now_s, patience_s),
                Down::Dismiss => self.dismiss(WorkerState::Succeeded, comm),
                Down::SaveAndDismiss => self.begin_last_save(WorkerState::Succeeded, comm),
                other => unreachable!("{other:?} came while the devices were computing"),
            }
        }
        if matches!(self.phase, Phase::Running | Phase::Stopping(_)) {
            for device in &mut self.devices {
                if device.carry_out_actions(now_s, &self.context, comm) {
                    self.active = Instant::now();
                }
            }
        }
        if let Phase::Stopping(deadline_s) = self.phase
            && (now_s >= deadline_s || self.devices.iter().all(LocalDevice::has_stopped))
        {
            self.begin_last_save(WorkerState::Stopped, comm);
        }
        let is_last = self.phase == Phase::Saving;
        let mut is_saving = false;
        for device in &mut self.devices {
            is_saving |= device.poll_checkpoint(now_s, is_last, &self.context, comm);
        }
        self.trace(|recorder| recorder.send_if_due(comm));
        if is_last && !is_saving {
            self.dismiss(WorkerState::Stopped, comm);
        }
        None
    }

    /// Tells the agents how their workers are doing. Fails if an input file has changed.
    fn observe(&mut self, now_s: f64, comm: &mut Comm) -> Result<(), Error> {
        if self.phase == Phase::Running && now_s >= self.checked_s + INPUT_CHECK_S {
            self.checked_s = now_s;
            self.watched.check()?;
        }
        let mut devices = self.devices.iter_mut();
        devices.try_for_each(|it| it.observe(now_s, &self.context, &mut self.watched, comm))
    }

    /// Sleeps until a worker replies, an agent wants waking, or it is time to look for packets.
    pub(crate) fn sleep(&mut self, comm: &Comm) {
        let for_packets = if comm.has_packets() {
            Duration::ZERO
        } else if matches!(self.phase, Phase::Stopping(_) | Phase::Saving) {
            SLEEP_MAX / 4
        } else if comm.size() == 1 {
            SLEEP_BUSY
        } else if comm.is_master() && !self.is_dismissed() {
            // A short round must not wait long for its master, nor a long one pay for its looks.
            let elapsed = self.round_started.elapsed();
            let usual = self.last_round.map_or(elapsed / 16, |last| last.max(elapsed) / 100);
            // Nor must the last grants and commits wait, since no other work hides that.
            let from_end = self.expected_round.map(|expected| expected.abs_diff(elapsed));
            from_end.map_or(usual, |from_end| usual.min(from_end / 16)).clamp(SLEEP_MIN, SLEEP_MAX)
        } else if self.devices.is_empty()
            || self.is_dismissed()
            || self.agents().any(Agent::expects_message)
        {
            let since = self.active.elapsed();
            let wanted = if self.is_dismissed() || self.agents().all(Agent::owns_nothing) {
                // The core is free, and the round's end is near.
                since / 16
            } else if self.agents().all(Agent::is_computing) {
                // Each look takes the core from a worker, whose reply ends the sleep anyway.
                SLEEP_MAX
            } else {
                since / 4
            };
            // A device that has had nothing to do for long is unlikely to get anything.
            wanted.clamp(SLEEP_MIN, SLEEP_MAX).max(since / 50).min(SLEEP_BUSY)
        } else {
            SLEEP_BUSY
        };
        let now_s = self.clock.now_s();
        let until = |at_s: f64| Duration::from_secs_f64((at_s - now_s).clamp(0.0, 1.0));
        let wakes = self.devices.iter().filter(|s| s.worker.is_some()).map(|s| s.agent.wake_at_s());
        let timeout = wakes.flatten().map(until).fold(for_packets, Ord::min);
        let workers = self.devices.iter().flat_map(|device| &device.worker).map(|w| w.socket());
        wait_for_any(workers.chain(self.late_gpus.iter().flat_map(GpuStart::sockets)), timeout);
    }

    fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.devices.iter().map(|device| &device.agent)
    }

    fn stop(&mut self, now_s: f64, patience_s: f64) {
        match self.phase {
            Phase::Running => {
                self.phase = Phase::Stopping(now_s + patience_s);
                self.devices.iter_mut().for_each(|device| device.agent.handle_stop(now_s));
                if patience_s > 0.0 && self.context.options.checkpoint.is_some() {
                    self.devices.iter_mut().for_each(|device| device.ask_for_store(&self.context));
                }
            }
            Phase::Stopping(deadline_s) => {
                self.phase = Phase::Stopping(deadline_s.min(now_s + patience_s))
            }
            Phase::Saving | Phase::Over => {}
        }
    }

    fn begin_last_save(&mut self, state: WorkerState, comm: &mut Comm) {
        self.end_workers(state, comm);
        self.phase = Phase::Saving;
    }

    fn end_workers(&mut self, state: WorkerState, comm: &mut Comm) {
        let is_app = matches!(self.context.workers, Workers::Processes { .. });
        if is_app {
            let pids = self.devices.iter().flat_map(|s| &s.worker).map(|worker| worker.pid());
            comm.send_up(Up::Footprint(Footprint::take(pids)));
        }
        self.late_gpus = None;
        // All are killed before any is waited for.
        let now_s = self.clock.now_s();
        let mut awaited = Vec::new();
        for device in &mut self.devices {
            let ending =
                if is_app && device.spec().gpu.is_some() { &mut self.ending } else { &mut awaited };
            ending.extend(device.end_worker(now_s, state, &self.context, comm));
        }
    }

    pub(super) fn dismiss(&mut self, state: WorkerState, comm: &mut Comm) {
        self.end_workers(state, comm);
        (self.phase, self.active) = (Phase::Over, Instant::now());
        self.trace(|recorder| recorder.send(comm));
        comm.send_up(Up::Totals(self.devices.iter_mut().map(LocalDevice::close).collect()));
    }
}
