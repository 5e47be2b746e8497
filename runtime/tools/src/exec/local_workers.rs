//! The programs of one rank.

use std::time::Duration;

use hetrun_core::{Error, WorkerState, cannot};
use hetrun_device::OffloadStats;
use hetrun_engine::comm::backoff::SLEEP_MAX;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::clock::{Clock, unix_time_s};
use hetrun_engine::os::{proc, signals, stdio};
use hetrun_engine::protocol::{Comm, Down, Failure, Up};
use hetrun_engine::records::events::{Emitter, Health};
use hetrun_engine::worker::handle::{Handle, wait_for_any};
use hetrun_engine::worker::logs::Logs;
use hetrun_engine::worker::orders::Order;
use hetrun_engine::worker::process::{Process, WorkerSpec};
use serde_json::json;

use super::messages::{
    Endpoint, MasterMessage, ProgramOrder, ProgramStart, ProgramState, RankMessage,
    WorkerAssignment, WorkerMessage,
};
use super::state::holder::Holder;
use super::worker_socket::WorkerSocket;
use super::{ExecOptions, endpoint};
use crate::programs::{GRACE, KILL_TIMEOUT_S, unpack};

/// Without `--stall-timeout`, a program may be stopped by a signal for this long.
const SUSPENDED_S: f64 = 10.0;
/// With 1, PyTorch ends a worker whose NCCL collective fails or times out, so the group restarts.
const NCCL_ERROR_HANDLING: &str = "TORCH_NCCL_ASYNC_ERROR_HANDLING";

struct Slot<'a> {
    assignment: WorkerAssignment,
    /// Kept from one attempt to the next, which saves a restart the time to load it.
    subreaper: Option<Process>,
    /// Whether a program has been ordered, and has not ended.
    is_busy: bool,
    pid: Option<u32>,
    health: Health,
    awake_s: f64,
    socket: Option<WorkerSocket>,
    holder: Holder<'a>,
    offload: Option<OffloadStats>,
}

impl Slot<'_> {
    /// Answers the program, and passes on what concerns the master.
    fn serve(&mut self, comm: &mut Comm) {
        for (caller, message) in self.socket.iter_mut().flat_map(WorkerSocket::receive) {
            match message {
                WorkerMessage::Offload(stats) => self.offload = Some(stats),
                WorkerMessage::State(request) => self.holder.handle_request(caller, request),
            }
        }
        for report in self.holder.take_reports() {
            comm.send_up(RankMessage::State(self.assignment.worker, report).packet());
        }
    }
}

pub(super) struct LocalWorkers<'a> {
    exec: &'a ExecOptions,
    options: &'a RunOptions,
    events: Emitter,
    slots: Vec<Slot<'a>>,
    /// On the rank of worker 0.
    address: Option<String>,
    attempt: u32,
    /// While the master waits to hear that no program runs, the time by which it is told so anyway.
    clear_by_s: Option<f64>,
    clock: Clock,
    looked_s: f64,
    commanded_s: f64,
}

impl<'a> LocalWorkers<'a> {
    pub(super) fn new(exec: &'a ExecOptions, options: &'a RunOptions) -> Self {
        Self {
            exec,
            options,
            events: Emitter::new(options),
            slots: Vec::new(),
            address: None,
            attempt: 0,
            clear_by_s: None,
            clock: Clock::start(),
            looked_s: 0.0,
            commanded_s: 0.0,
        }
    }

    /// Handles all that has happened.
    pub(super) fn step(&mut self, comm: &mut Comm) -> Result<(), Error> {
        let now_s = self.clock.now_s();
        signals::take().into_iter().for_each(|name| comm.send_up(Up::Signalled(name.into())));
        let is_look = now_s >= self.looked_s + self.options.supervision().monitor_interval_s;
        self.looked_s = if is_look { now_s } else { self.looked_s };
        for index in 0..self.slots.len() {
            self.slots[index].serve(comm);
            self.observe(index, comm)?;
            if is_look {
                self.look_for_stall(index, now_s, comm);
            }
        }
        while let Some(packet) = comm.take_down() {
            let Down::Tool(command) = packet else { unreachable!("{packet:?} came under exec") };
            self.commanded_s = now_s;
            self.handle_command(unpack(&command), now_s, comm)?;
        }
        if self.clear_by_s.is_some_and(|deadline_s| now_s > deadline_s) {
            self.abandon_programs();
        }
        if self.clear_by_s.is_some() && self.slots.iter().all(|slot| !slot.is_busy) {
            self.clear_by_s = None;
            for slot in &mut self.slots {
                slot.serve(comm);
                slot.socket = None;
                if let Some(stats) = slot.offload.take() {
                    comm.send_up(RankMessage::Offload(slot.assignment.worker, stats).packet());
                }
            }
            let endpoint = self.address.as_deref().map(endpoint::fresh).transpose()?;
            let states =
                self.slots.iter().map(|slot| (slot.assignment.worker, slot.health.state)).collect();
            comm.send_up(RankMessage::Clear { endpoint, states }.packet());
        }
        Ok(())
    }

    pub(super) fn sleep(&mut self, comm: &Comm) {
        // A restart is a quick exchange of packets, and the rest of the time there are none.
        let quiet = Duration::from_secs_f64(self.clock.now_s() - self.commanded_s);
        let timeout = if comm.has_packets() {
            Duration::ZERO
        } else {
            (quiet / 16).clamp(SLEEP_MAX / 8, SLEEP_MAX)
        };
        let subreapers = self.slots.iter().flat_map(|slot| &slot.subreaper).map(Handle::socket);
        let programs = self.slots.iter().flat_map(|slot| &slot.socket);
        wait_for_any(subreapers.chain(programs.flat_map(WorkerSocket::descriptors)), timeout);
    }

    fn handle_command(
        &mut self,
        command: MasterMessage,
        now_s: f64,
        comm: &mut Comm,
    ) -> Result<(), Error> {
        match command {
            MasterMessage::TellRole => {
                comm.send_up(RankMessage::Role(self.exec.role.clone()).packet())
            }
            MasterMessage::Assign { assignments, is_one_node } => {
                let is_first = assignments.iter().any(|assignment| assignment.worker == 0);
                self.address = is_first.then(|| endpoint::address(is_one_node));
                let slot = |assignment: WorkerAssignment| Slot {
                    holder: Holder::new(self.options, assignment.node_workers),
                    socket: None,
                    offload: None,
                    assignment,
                    subreaper: None,
                    is_busy: false,
                    pid: None,
                    health: Health::default(),
                    awake_s: now_s,
                };
                self.slots = assignments.into_iter().map(slot).collect();
            }
            MasterMessage::Clear(grace) => {
                self.clear_by_s = Some(now_s + grace.as_secs_f64() + KILL_TIMEOUT_S);
                self.end_programs(grace);
            }
            MasterMessage::State(worker, order) => {
                if let Some(slot) = self.slots.iter_mut().find(|it| it.assignment.worker == worker)
                {
                    slot.holder.handle_order(order);
                    slot.serve(comm);
                }
            }
            MasterMessage::Start { attempt, endpoint } => {
                self.attempt = attempt;
                for index in 0..self.slots.len() {
                    self.start(index, &endpoint, now_s, comm)?;
                }
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        index: usize,
        endpoint: &Endpoint,
        now_s: f64,
        comm: &mut Comm,
    ) -> Result<(), Error> {
        let slot = &mut self.slots[index];
        let WorkerAssignment { worker, name, cpus, threads, mut variables, .. } =
            slot.assignment.clone();
        let logs = Logs::new(self.options, self.attempt, worker, &name);
        let error_file =
            logs.as_ref().map(|logs| logs.folder().join("error.json").display().to_string());
        let socket = WorkerSocket::open().map_err(cannot("open a socket for a worker"))?;
        let own = [
            ("HETRUN_AGENT", slot.socket.insert(socket).name.clone()),
            ("MASTER_ADDR", endpoint.address.clone()),
            ("MASTER_PORT", endpoint.port.to_string()),
            ("TORCHELASTIC_RESTART_COUNT", self.attempt.to_string()),
            (NCCL_ERROR_HANDLING, std::env::var(NCCL_ERROR_HANDLING).unwrap_or("1".into())),
        ];
        let own = own.into_iter().chain(error_file.map(|path| ("TORCHELASTIC_ERROR_FILE", path)));
        variables.extend(own.map(|(name, value)| (name.into(), value)));
        let subreaper = match slot.subreaper.take() {
            Some(subreaper) => subreaper,
            None => {
                let child = Process::spawn(WorkerSpec::default())
                    .map_err(cannot("start a child process"))?;
                child.order(&Order::Tool, &[]);
                child
            }
        };
        let program =
            ProgramStart { words: self.exec.program.clone(), variables, cpus, threads, logs };
        slot.subreaper.insert(subreaper).send(&ProgramOrder::Run(Box::new(program)), &[]);
        (slot.is_busy, slot.pid, slot.awake_s) = (true, None, now_s);
        slot.health.enter(WorkerState::Init, worker, &self.events, comm);
        Ok(())
    }

    fn observe(&mut self, index: usize, comm: &mut Comm) -> Result<(), Error> {
        let slot = &mut self.slots[index];
        let cause = match slot
            .subreaper
            .as_mut()
            .map_or(Ok(None), Process::poll)
            .map(ProgramState::of)
        {
            Ok(Some(ProgramState::Running(pid))) => {
                slot.pid = Some(pid);
                let fields = json!({"pid": pid, "device": slot.assignment.worker, "kind": "exec", "restarts": self.attempt});
                self.events.emit(comm, "worker_started", fields);
                slot.health.enter(WorkerState::Healthy, slot.assignment.worker, &self.events, comm);
                return Ok(());
            }
            Ok(Some(ProgramState::Unstartable(cause))) => {
                slot.is_busy = false;
                let (program, host) = (self.exec.program[0].display(), proc::host());
                return Err(Error::input(format!("cannot start {program} on {host}: {cause}")));
            }
            Ok(Some(ProgramState::Ended(cause))) => cause,
            Ok(_) => return Ok(()),
            Err(death) => {
                slot.subreaper = None;
                Some(format!("its parent process was {}", death.cause))
            }
        };
        if std::mem::take(&mut slot.is_busy) {
            match slot.health.state {
                WorkerState::Failed => {}
                _ if slot.holder.has_stopped() => {
                    let (attempt, worker) = (self.attempt, slot.assignment.worker);
                    slot.health.enter(WorkerState::Stopped, worker, &self.events, comm);
                    comm.send_up(RankMessage::Ended { attempt, worker, failure: None }.packet());
                }
                _ if self.clear_by_s.is_some() => slot.health.enter(
                    WorkerState::Stopped,
                    slot.assignment.worker,
                    &self.events,
                    comm,
                ),
                _ => self.report_end(index, cause, comm),
            }
        }
        Ok(())
    }

    /// A program shows no progress that could be watched, so only a stopped one counts as stalled.
    fn look_for_stall(&mut self, index: usize, now_s: f64, comm: &mut Comm) {
        let slot = &mut self.slots[index];
        // A subreaper that is stopped could neither report its program's end nor bring it about.
        slot.subreaper.iter().filter(|_| slot.is_busy).for_each(Process::wake);
        let is_healthy = slot.is_busy && slot.health.state == WorkerState::Healthy;
        if !(is_healthy && slot.pid.is_some_and(|pid| proc::state_of(pid) == Some('T'))) {
            slot.awake_s = now_s;
        } else if now_s - slot.awake_s > self.options.stall_timeout.unwrap_or(SUSPENDED_S) {
            let cause = format!("stalled, stopped by a signal for {:.1} s", now_s - slot.awake_s);
            slot.health.enter(WorkerState::Unhealthy, slot.assignment.worker, &self.events, comm);
            self.report_end(index, Some(cause), comm);
        }
    }

    fn report_end(&mut self, index: usize, cause: Option<String>, comm: &mut Comm) {
        let Slot { assignment: WorkerAssignment { worker, .. }, pid, health, .. } =
            &mut self.slots[index];
        let state = if cause.is_some() { WorkerState::Failed } else { WorkerState::Succeeded };
        health.enter(state, *worker, &self.events, comm);
        let failure = cause.map(|cause| {
            self.events.emit(
                comm,
                "worker_failed",
                json!({"pid": pid, "device": worker, "cause": cause}),
            );
            Failure { time: unix_time_s(), pid: *pid, cause }
        });
        comm.send_up(
            RankMessage::Ended { attempt: self.attempt, worker: *worker, failure }.packet(),
        );
    }

    /// Goes on without the programs that the kernel cannot end, as in a driver that hangs.
    fn abandon_programs(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| slot.is_busy) {
            stdio::warning(&format!(
                "worker {} on {} has not ended {KILL_TIMEOUT_S} s after SIGKILL, and is left behind",
                slot.assignment.worker,
                proc::host()
            ));
            (slot.subreaper, slot.is_busy) = (None, false);
        }
    }

    fn end_programs(&self, grace: Duration) {
        let busy = self.slots.iter().filter(|slot| slot.is_busy);
        busy.flat_map(|slot| &slot.subreaper)
            .for_each(|subreaper| subreaper.send(&ProgramOrder::End(grace), &[]));
    }
}

impl Drop for LocalWorkers<'_> {
    /// Dropping a subreaper kills it, so it must have finished its work first.
    fn drop(&mut self) {
        self.end_programs(GRACE);
        for subreaper in
            self.slots.iter_mut().filter(|slot| slot.is_busy).flat_map(|slot| &mut slot.subreaper)
        {
            while wait_for_any([subreaper.socket()], 2 * GRACE)
                && matches!(
                    subreaper.poll().map(ProgramState::of),
                    Ok(Some(ProgramState::Running(_)))
                )
            {}
        }
    }
}
