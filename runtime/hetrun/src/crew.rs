//! The devices of one rank: each an agent from the core, joined to its worker and local output.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hetrun_core::{Action, Agent, DeviceId, Layout};
use hetrun_device::DeviceSpec;
use serde_json::json;

use crate::comm::packet::{Assignment, Down, Totals, Up};
use crate::comm::{Comm, SLEEP_MAX};
use crate::error::cannot;
use crate::local_output::LocalOutput;
use crate::shared::SharedGauges;
use crate::view::events::Emitter;
use crate::worker::{Order, Process, wait_for_any};
use crate::{Error, survey};

/// How long a rank sleeps while it expects nothing from the master.
const SLEEP_BUSY: Duration = Duration::from_millis(50);
/// How long it sleeps at first while it does.
const SLEEP_MIN: Duration = Duration::from_micros(200);
/// A first guess at how fast a GPU's sums reach the host.
const DOWNLOAD_BYTES_PER_S: f64 = 2e9;

/// One device.
struct Station {
    id: DeviceId,
    spec: DeviceSpec,
    agent: Agent,
    worker: Process,
    gauges: SharedGauges,
    output: LocalOutput,
    /// The pairs in the worker's current order.
    order_pairs: u64,
    chunks: u64,
}

/// All devices of this rank. It may have none.
pub(crate) struct Crew {
    layout: Layout,
    stations: Vec<Station>,
    started: Instant,
    /// When an agent last sent or heard something.
    active: Instant,
}

impl Crew {
    /// Starts the workers.
    pub(crate) fn start(
        comm: &mut Comm,
        assignment: Assignment,
        input: &File,
        events: &Emitter,
    ) -> Result<Self, Error> {
        let Assignment { layout, devices, .. } = assignment;
        let mut stations = Vec::new();
        for (id, spec) in devices {
            let station = Station::start(id, spec, layout, input)
                .map_err(|error| error.at(format!("rank {} on {}", comm.rank(), survey::host())))?;
            let kind = station.spec.kind();
            let fields = json!({"pid": station.worker.pid(), "device": id, "kind": kind});
            events.emit(comm, "worker_started", fields);
            stations.push(station);
        }
        Ok(Self { layout, stations, started: Instant::now(), active: Instant::now() })
    }

    /// Handles all that has happened. Tells whether the master has dismissed the crew.
    pub(crate) fn step(&mut self, comm: &mut Comm, events: &Emitter) -> Result<bool, Error> {
        let now_s = self.started.elapsed().as_secs_f64();
        for station in &mut self.stations {
            if let Err(cause) = station.observe(now_s) {
                let fields =
                    json!({"pid": station.worker.pid(), "device": station.id, "cause": cause});
                events.emit(comm, "worker_failed", fields);
                let (rank, host, device) = (comm.rank(), survey::host(), station.spec.label());
                return Err(Error::failure(format!(
                    "the worker of device {device} failed on rank {rank} ({host}): {cause}"
                )));
            }
        }
        while let Some(packet) = comm.take_down() {
            match packet {
                Down::Agent(id, message) => {
                    let station = self.stations.iter_mut().find(|station| station.id == id);
                    let station = station.expect("the master knows where each device is");
                    station.agent.handle_message(now_s, message);
                }
                Down::Dismiss => return Ok(true),
                other => unreachable!("{other:?} came while the devices were computing"),
            }
        }
        for station in &mut self.stations {
            while let Some(action) = station.agent.poll_action() {
                station.carry_out(action, &self.layout, comm);
                self.active = Instant::now();
            }
        }
        Ok(false)
    }

    /// Sleeps until a worker replies, an agent wants waking, or it is time to look for packets.
    pub(crate) fn sleep(&self, comm: &Comm) {
        let agents = || self.stations.iter().map(|station| &station.agent);
        let for_packets = if comm.has_packets() {
            Duration::ZERO
        } else if comm.size() == 1 {
            SLEEP_BUSY
        } else if comm.is_master() {
            SLEEP_MAX
        } else if agents().any(Agent::expects_message) {
            (self.active.elapsed() / 4).clamp(SLEEP_MIN, SLEEP_MAX)
        } else {
            SLEEP_BUSY
        };
        let now_s = self.started.elapsed().as_secs_f64();
        let until = |at_s: f64| Duration::from_secs_f64((at_s - now_s).clamp(0.0, 1.0));
        let timeout = agents().filter_map(Agent::wake_at_s).map(until).fold(for_packets, Ord::min);
        wait_for_any(self.stations.iter().map(|station| &station.worker), timeout);
    }

    /// Ends the workers, and returns what each device has done.
    pub(crate) fn dismiss(self) -> (Vec<LocalOutput>, Vec<(DeviceId, Totals)>) {
        let totals = |station: &Station| {
            let peak_memory_bytes = station.worker.peak_memory_bytes();
            station.worker.kill();
            let (share, chunks) = (station.output.share(), station.chunks);
            let complete = station.output.address_if_complete();
            (station.id, Totals { share, chunks, peak_memory_bytes, complete })
        };
        let totals = self.stations.iter().map(totals).collect();
        let outputs: Vec<_> = self.stations.into_iter().map(|station| station.output).collect();
        outputs.iter().for_each(LocalOutput::free_spare_slots);
        (outputs, totals)
    }
}

impl Station {
    fn start(id: DeviceId, spec: DeviceSpec, layout: Layout, input: &File) -> Result<Self, Error> {
        let no_memory = cannot("create shared memory");
        let output = LocalOutput::new(layout).map_err(&no_memory)?;
        let (gauges, gauges_file) = SharedGauges::create().map_err(no_memory)?;
        let visible_devices = spec.gpu.as_ref().and_then(|gpu| gpu.visible_devices.as_deref());
        let worker = Process::spawn(visible_devices).map_err(cannot("start a worker"))?;
        let files = [input.as_fd(), output.file().as_fd(), gauges_file.as_fd()];
        worker.order(&Order::Start { spec: Box::new(spec.clone()), layout }, &files);
        let download_s = (layout.shape.outputs * size_of::<f64>()) as f64 / DOWNLOAD_BYTES_PER_S;
        let agent = Agent::new(1e-4 + spec.gpu.as_ref().map_or(0.0, |_| download_s));
        Ok(Self { id, spec, agent, worker, gauges, output, order_pairs: 0, chunks: 0 })
    }

    /// Tells the agent how its worker is doing. Fails with the cause if that has died.
    fn observe(&mut self, now_s: f64) -> Result<(), String> {
        if self.worker.poll()?.is_some() {
            self.agent.handle_worker_idle(now_s);
        } else if self.agent.wake_at_s().is_some_and(|at_s| at_s <= now_s) {
            let pairs_done = self.gauges.pairs_done.load(Ordering::Relaxed);
            self.agent.handle_progress(now_s, pairs_done as f64 / self.order_pairs as f64);
        }
        Ok(())
    }

    fn carry_out(&mut self, action: Action, layout: &Layout, comm: &mut Comm) {
        match action {
            Action::Send(message) => comm.send_up(Up::Agent(self.id, message)),
            Action::Compute(units) => {
                self.order_pairs = layout.span(units.clone()).pairs();
                self.chunks += layout.chunks(units.clone()).len() as u64;
                self.gauges.pairs_done.store(0, Ordering::Relaxed);
                self.worker.order(&Order::Compute { units, slots: self.output.slots() }, &[]);
            }
            Action::HandOver => self.worker.order(&Order::HandOver, &[]),
            Action::Commit(units) => self.output.commit(units),
        }
    }
}
