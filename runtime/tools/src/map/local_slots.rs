//! The slots of one rank, and the tasks that wait for them.

use std::time::{Duration, Instant};

use hetrun_core::{Error, cannot};
use hetrun_engine::comm::backoff::SLEEP_MAX;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::{proc, signals};
use hetrun_engine::protocol::{Comm, Down, Up};
use hetrun_engine::records::events::Emitter;
use hetrun_engine::worker::handle::{Handle, wait_for_any};
use hetrun_engine::worker::logs::Logs;
use hetrun_engine::worker::orders::{Order, Reply};
use hetrun_engine::worker::process::{Process, WorkerSpec};
use serde_json::json;

use super::backlog::Backlog;
use super::messages::{
    LEASE_S, MasterMessage, Notice, RankMessage, RunnerOrder, RunnerReply, Slot, Task, TaskEnd,
    Verdict,
};
use super::strays::Strays;
use super::{command, sleep};
use crate::programs::{GRACE, ORPHAN_GRACE, STOP_WAIT, unpack};

const RENEW_INTERVAL: Duration = Duration::from_millis(500);

struct LocalSlot {
    slot: Slot,
    runner: Option<Process>,
    /// The row that it runs, and since when.
    task: Option<(u32, Instant)>,
    /// Whether the runner has something to say.
    is_ready: bool,
    /// Whether the runner has yet to answer a renewal.
    is_renewing: bool,
    /// Why its runner has died in a task, and when. The task may still have processes.
    loss: Option<(String, Instant)>,
}

pub(super) struct LocalSlots<'a> {
    options: &'a RunOptions,
    events: Emitter,
    slots: Vec<LocalSlot>,
    strays: Strays,
    backlog: Backlog<Task, TaskEnd>,
    /// When the rank asked for the lease that it has, and for the next.
    leased: Option<Instant>,
    asked: Option<Instant>,
    is_stopping: bool,
    /// Whether the master waits to hear that no task runs.
    owes_clear: bool,
}

impl<'a> LocalSlots<'a> {
    pub(super) fn new(options: &'a RunOptions) -> Self {
        Self {
            options,
            events: Emitter::new(options),
            slots: Vec::new(),
            strays: Strays::default(),
            backlog: Backlog::new(),
            leased: None,
            asked: None,
            is_stopping: false,
            owes_clear: false,
        }
    }

    /// Handles all that has happened.
    pub(super) fn step(&mut self, comm: &mut Comm) -> Result<(), Error> {
        if let Some(name) = signals::take() {
            comm.send_up(Up::Signalled(name.into()));
            self.stop(Notice { patience_s: 0.0, grace_s: GRACE.as_secs_f64() });
        }
        self.observe();
        while let Some(packet) = comm.take_down() {
            let Down::Tool(message) = packet else { unreachable!("{packet:?} came under map") };
            self.handle(unpack(&message), comm)?;
        }
        self.start_tasks(comm)?;
        self.renew_lease(comm);
        self.report(comm);
        Ok(())
    }

    /// How long the rank may sleep.
    pub(super) fn patience(&self) -> Duration {
        let has_free_slot = self.slots.iter().any(|slot| slot.task.is_none());
        sleep::for_rank(
            has_free_slot.then(|| self.asked.unwrap_or(self.backlog.reported).elapsed()),
        )
    }

    /// Sleeps until a runner has news, or for `timeout`.
    pub(super) fn sleep(&mut self, comm: &Comm, timeout: Duration) {
        let runners = self.slots.iter().flat_map(|slot| &slot.runner);
        let ready = sleep::until_news(comm, runners, timeout);
        let watched = self.slots.iter_mut().filter(|slot| slot.runner.is_some());
        watched.zip(ready).for_each(|(slot, is_ready)| slot.is_ready = is_ready);
    }

    fn handle(&mut self, message: MasterMessage, comm: &mut Comm) -> Result<(), Error> {
        match message {
            MasterMessage::Assign { slots, program } => {
                if !slots.is_empty() {
                    program.as_deref().map(command::check_program).transpose()?;
                    Logs::check(self.options).map_err(|cause| cause.at(proc::host()))?;
                    self.strays = Strays::adopt().map_err(cannot("watch over child processes"))?;
                }
                self.slots = slots.into_iter().map(LocalSlot::new).collect();
                comm.send_up(RankMessage::Ready.packet());
            }
            MasterMessage::Grant(tasks) => self.backlog.handle_grant(tasks),
            MasterMessage::Renewed => {
                self.leased = self.asked.take();
                let lease_s = self.lease_s();
                self.slots.iter_mut().for_each(|slot| slot.renew(lease_s));
            }
            MasterMessage::Stop(notice) => {
                self.owes_clear = true;
                self.stop(notice);
            }
        }
        Ok(())
    }

    fn stop(&mut self, notice: Notice) {
        self.is_stopping = true;
        for runner in self.busy_runners() {
            runner.wake();
            runner.send(&RunnerOrder::Stop(notice), &[]);
        }
    }

    fn busy_runners(&self) -> impl Iterator<Item = &Process> {
        self.slots.iter().filter(|slot| slot.task.is_some()).flat_map(|slot| &slot.runner)
    }

    /// Takes in the ends of tasks.
    fn observe(&mut self) {
        let has_loss = self.slots.iter().any(|slot| slot.loss.is_some());
        let are_strays_gone = has_loss && self.sweep();
        for slot in &mut self.slots {
            // A node that is being killed loses its runners just before its rank.
            let loss = slot.loss.take_if(|(_, at)| are_strays_gone && at.elapsed() > STOP_WAIT);
            let end = match loss.zip(slot.task) {
                Some(((cause, at), (_, started))) => Some(TaskEnd {
                    seconds: (at - started).as_secs_f64(),
                    verdict: Verdict::Lost(cause),
                }),
                None => slot.listen(),
            };
            if let Some(end) = end
                && let Some((row, _)) = slot.task.take()
            {
                self.backlog.handle_end(row, slot.slot.device, end);
            }
        }
    }

    fn sweep(&self) -> bool {
        let runners = self.slots.iter().flat_map(|slot| &slot.runner);
        self.strays.sweep(&runners.map(Handle::pid).collect::<Vec<_>>())
    }

    /// The seconds that are left of the lease.
    fn lease_s(&self) -> f64 {
        self.leased.map_or(0.0, |asked| LEASE_S - asked.elapsed().as_secs_f64())
    }

    fn renew_lease(&mut self, comm: &mut Comm) {
        let has_work = !self.backlog.waiting.is_empty() || self.busy_runners().next().is_some();
        let is_due = self.leased.is_none_or(|asked| asked.elapsed() > RENEW_INTERVAL);
        if has_work && is_due && self.asked.is_none() {
            self.asked = Some(Instant::now());
            comm.send_up(RankMessage::Renew.packet());
        }
    }

    fn start_tasks(&mut self, comm: &mut Comm) -> Result<(), Error> {
        let lease_s = self.lease_s();
        let may_start = !self.is_stopping && lease_s > LEASE_S / 3.0;
        for slot in self.slots.iter_mut().filter(|slot| may_start && slot.task.is_none()) {
            let Some((task, _)) = self.backlog.waiting.pop_front() else { break };
            let runner = match slot.runner.take() {
                Some(runner) => runner,
                None => slot.start_runner(&self.events, comm)?,
            };
            slot.task = Some((task.row, Instant::now()));
            slot.runner.insert(runner).send(&RunnerOrder::Run { task, lease_s }, &[]);
        }
        // Tasks that only wait for the lease stay, or a slow master would see them come and go.
        if self.is_stopping {
            self.backlog.return_all(|task| task.row);
        } else if self.slots.iter().all(|slot| slot.task.is_some()) {
            self.backlog.return_stale(|task| task.row);
        }
        Ok(())
    }

    fn report(&mut self, comm: &mut Comm) {
        if let Some(progress) = self.backlog.poll_report() {
            comm.send_up(RankMessage::Progress(progress).packet());
        }
        if self.owes_clear && self.slots.iter().all(|slot| slot.task.is_none()) {
            self.owes_clear = false;
            comm.send_up(RankMessage::Clear.packet());
        }
    }
}

impl LocalSlot {
    fn new(slot: Slot) -> Self {
        Self { slot, runner: None, task: None, is_ready: false, is_renewing: false, loss: None }
    }

    fn start_runner(&mut self, events: &Emitter, comm: &mut Comm) -> Result<Process, Error> {
        let runner =
            Process::spawn(WorkerSpec::default()).map_err(cannot("start a child process"))?;
        runner.order(&Order::Tool, &[]);
        runner.send(&self.slot, &[]);
        let Slot { device, kind, .. } = &self.slot;
        events.emit(
            comm,
            "runner_started",
            json!({"pid": runner.pid(), "device": device, "kind": kind}),
        );
        self.is_renewing = false;
        Ok(runner)
    }

    fn renew(&mut self, lease_s: f64) {
        let Some(runner) = self.runner.as_ref().filter(|_| self.task.is_some()) else { return };
        match std::mem::replace(&mut self.is_renewing, true) {
            true => runner.wake(),
            false => runner.send(&RunnerOrder::Renew { lease_s }, &[]),
        }
    }

    /// The end of its task, if the runner has reported that.
    fn listen(&mut self) -> Option<TaskEnd> {
        let runner = self.runner.as_mut().filter(|_| std::mem::take(&mut self.is_ready))?;
        match runner.poll() {
            Ok(Some(Reply::Tool(reply))) => match unpack(&reply) {
                RunnerReply::Ended(end) => return Some(end),
                RunnerReply::Renewed => self.is_renewing = false,
            },
            Ok(_) => {}
            Err(death) => {
                self.runner = None;
                self.loss = self.task.map(|_| (death.cause, Instant::now()));
            }
        }
        None
    }
}

impl Drop for LocalSlots<'_> {
    /// Dropping a runner kills it, so it must have ended its task first.
    fn drop(&mut self) {
        self.stop(Notice { patience_s: 0.0, grace_s: ORPHAN_GRACE.as_secs_f64() });
        let deadline = Instant::now() + GRACE;
        let left = || deadline.saturating_duration_since(Instant::now());
        for slot in self.slots.iter_mut().filter(|slot| slot.task.is_some()) {
            while slot.runner.as_ref().is_some_and(|it| wait_for_any([it.socket()], left())) {
                slot.is_ready = true;
                if slot.listen().is_some() {
                    break;
                }
            }
        }
        // A rank with no slot has adopted nothing.
        if !std::mem::take(&mut self.slots).is_empty() {
            while !self.sweep() && !left().is_zero() {
                std::thread::sleep(SLEEP_MAX);
            }
        }
    }
}
