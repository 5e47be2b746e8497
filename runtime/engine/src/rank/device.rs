//! One device: an agent from the core, joined to its worker, its local output and its checkpoints.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::memory_guard::Remedy;
use hetrun_core::timeline::Activity;
use hetrun_core::{
    Action, Agent, Compute, DeviceId, Error, Fault, ItemCosts, Layout, Partition, Supervision,
    Unfinished, WorkerState, cannot,
};
use hetrun_device::DeviceSpec;
use serde_json::json;

use super::keeper::{Keeper, LastReturn};
use super::memory::{MemoryMonitor, Moment};
use super::workers::{WorkerStart, Workers};
use crate::checkpoint::saver::{SaveLocation, Saver};
use crate::job::options::RunOptions;
use crate::job::round::RoundHeader;
use crate::job::watch::Watchlist;
use crate::os::clock::unix_time_s;
use crate::os::proc::{self, ResidentBytes};
use crate::os::shared_memory::SharedStatus;
use crate::protocol::{Comm, DeviceTotals, Failure, FailureEvidence, Up};
use crate::records::events::{Emitter, Health};
use crate::records::trace::recorder::Recorder;
use crate::worker::death::Death;
use crate::worker::handle::Handle;
use crate::worker::local_output::LocalOutput;
use crate::worker::orders::{Order, Reply};
use crate::worker::process::Process;
use crate::worker::serve;

/// A first guess at how fast a GPU's sums reach the host.
const DOWNLOAD_BYTES_PER_S: f64 = 2e9;

/// A driver takes less than this to free a GPU. A job waits for that, so that the next program finds the
/// GPU free, unless the GPU has computed for a shorter time: the CPU alone would then have been quicker.
const GPU_RELEASE_S: f64 = 1.0;

/// What all devices of a rank share.
pub(super) struct RankContext<'a> {
    pub(super) layout: Layout,
    /// The current round, and its state.
    pub(super) round: Option<(RoundHeader, File)>,
    pub(super) workers: Workers<'a>,
    pub(super) options: &'a RunOptions,
    pub(super) events: Emitter,
}

pub(super) struct LocalDevice {
    pub(super) id: DeviceId,
    pub(super) agent: Agent,
    pub(super) worker: Option<Box<dyn Handle>>,
    /// A child that has begun to open the device, and is to be its first worker.
    pub(super) early_child: Option<Process>,
    /// Whether the worker has been told of the current round.
    knows_round: bool,
    /// Whether its current order is a hand-over, which the agent follows with a commit.
    is_handing_over: bool,
    /// The unit in its current order, if it is probing that.
    probed_unit: Option<u64>,
    spec: DeviceSpec,
    incarnation: u32,
    health: Health,
    /// A library call has none, since most of the memory in use is the caller's.
    memory: Option<MemoryMonitor>,
    status: SharedStatus,
    status_file: File,
    /// Dropped before the local output, whose memory it may be reading.
    saver: Option<Saver>,
    pub(super) output: LocalOutput,
    pub(super) keeper: Keeper,
    /// The pairs in the worker's current order; none before its first.
    order_pairs: Option<u64>,
    /// When the device was first given work.
    first_order_s: Option<f64>,
    /// Whether the worker was found stopped at the last look, without progress since then.
    suspended_at_pairs: Option<u64>,
    /// Since when the worker's time is lost if it fails.
    at_risk_since_s: Option<f64>,
    totals: DeviceTotals,
    pub(super) recorder: Option<Recorder>,
}

/// The work in `units`, and what tells them from others in a trace.
fn pairs_and_range(units: Range<u64>, layout: &Layout) -> (u64, [u64; 2]) {
    let span = layout.span(units);
    (span.pairs(), serve::range_of(&span, layout))
}

impl LocalDevice {
    pub(super) fn new(
        id: DeviceId,
        mut spec: DeviceSpec,
        now_s: f64,
        context: &RankContext<'_>,
    ) -> Result<Self, Error> {
        let no_memory = cannot("create shared memory");
        let output = LocalOutput::new(context.layout)?;
        let status_file = context.workers.status(id).map_err(&no_memory)?;
        let status = SharedStatus::map(&status_file).map_err(no_memory)?;
        let download_s =
            (context.layout.shape.outputs * size_of::<f64>()) as f64 / DOWNLOAD_BYTES_PER_S;
        let hand_over_s = 1e-4 + spec.gpu.as_ref().map_or(0.0, |_| download_s);
        let has_uneven_items = context.layout.shape.costs != ItemCosts::Even && spec.gpu.is_none();
        let joins_when_ready = spec.joins_when_ready;
        let usual =
            Supervision { has_uneven_items, joins_when_ready, ..context.options.supervision() };
        let supervision = match (&context.workers, usual) {
            // A thread that hangs cannot be ended.
            (Workers::Threads(_), usual) => {
                Supervision { stall_timeout_s: Some(f64::MAX), ..usual }
            }
            (_, usual) => usual,
        };
        let memory = match &context.workers {
            Workers::Processes { neighbours, guest: None, .. } => {
                MemoryMonitor::new(context.options.memory_limit, neighbours)
            }
            _ => None,
        };
        // A worker sees what is free, but neither the others that are starting nor a stated limit.
        spec.memory_budget_bytes = memory.as_ref().and_then(MemoryMonitor::share_bytes);
        Ok(Self {
            id,
            agent: Agent::new(now_s, hand_over_s, supervision),
            worker: None,
            early_child: None,
            knows_round: false,
            is_handing_over: false,
            probed_unit: None,
            spec,
            incarnation: 0,
            health: Health::default(),
            memory,
            status,
            status_file,
            saver: None,
            output,
            keeper: Keeper::default(),
            order_pairs: None,
            first_order_s: None,
            suspended_at_pairs: None,
            at_risk_since_s: None,
            totals: DeviceTotals::default(),
            recorder: Recorder::new(id, context.options),
        })
    }

    pub(super) fn spec(&self) -> &DeviceSpec {
        &self.spec
    }

    /// Goes on with the cores of `spec`, in a new worker. The old one first hands over what it has.
    pub(super) fn change_cores(&mut self, now_s: f64, spec: DeviceSpec) {
        self.spec = DeviceSpec { memory_budget_bytes: self.spec.memory_budget_bytes, ..spec };
        self.agent.renew_worker(now_s, false);
    }

    fn trace(&mut self, note: impl FnOnce(&mut Recorder)) {
        self.recorder.as_mut().map(note);
    }

    pub(super) fn begin_round(&mut self, context: &RankContext<'_>) -> Result<(), Error> {
        self.totals.share += self.output.committed().share();
        self.saver.iter_mut().for_each(Saver::forget_round);
        self.knows_round = false;
        self.output.restart(context.layout)
    }

    /// Tells the agent how its worker is doing. If one of the `watched` files has changed, the agent
    /// hears nothing, since the worker's sums or its death may have come from the change.
    pub(super) fn observe(
        &mut self,
        now_s: f64,
        context: &RankContext<'_>,
        watched: &mut Watchlist,
        comm: &mut Comm,
    ) -> Result<(), Error> {
        if self.keeper.order.is_none() && std::mem::take(&mut self.keeper.awaits_renewal) {
            self.agent.renew_worker(now_s, false);
        }
        let Some(worker) = &mut self.worker else {
            return Ok(());
        };
        let (pid, news) = (worker.pid(), worker.poll());
        if !matches!(news, Ok(None)) && (std::mem::take(&mut self.is_handing_over) || news.is_err())
        {
            watched.check()?;
        }
        match news {
            // The agent's orders have been cut short, so it must not hear that they are done.
            Ok(Some(reply)) if self.keeper.last_return != LastReturn::Unasked => {
                if let Reply::Store(round) = reply {
                    self.keeper.last_return = LastReturn::Over;
                    let place = self.output.store_address();
                    round.into_iter().for_each(|it| comm.send_up(Up::Returned(it, place.clone())));
                }
            }
            Ok(Some(reply)) => {
                let (unfinished, journal) = match reply {
                    Reply::Worked(unfinished, journal) => (unfinished, journal),
                    Reply::Receipt { receipt, has_store, journal } => {
                        self.keeper.receipt = Some((receipt, has_store));
                        (Unfinished::default(), journal)
                    }
                    _ => (Unfinished::default(), Vec::new()),
                };
                let finished = self.agent.finished_by(&unfinished);
                self.trace(|recorder| {
                    let work = |units: &Range<u64>| pairs_and_range(units.clone(), &context.layout);
                    recorder.end(journal, &finished.iter().map(work).collect::<Vec<_>>())
                });
                let Range { start, end } = unfinished.returned;
                self.memory.iter_mut().for_each(|it| it.guard.handle_return(end - start));
                let moment = match unfinished.under_way.is_empty() {
                    true => Moment::Idle(self.agent.next_units()),
                    false => Moment::Busy(0.0),
                };
                // This comes first, since the agent gives the next order at once.
                self.guard_memory(now_s, pid, moment, comm);
                self.agent.handle_worker_idle(now_s, self.incarnation, &unfinished);
            }
            Ok(None) if self.agent.wake_at_s().is_some_and(|at_s| at_s <= now_s) => {
                let pairs = self.status.progress.pairs_done.load(Relaxed);
                let now_suspended = (proc::state_of(pid) == Some('T')).then_some(pairs);
                let earlier = std::mem::replace(&mut self.suspended_at_pairs, now_suspended);
                let part = pairs as f64 / self.order_pairs.unwrap_or(1) as f64;
                self.agent.handle_progress(
                    now_s,
                    part,
                    earlier.is_some() && earlier == now_suspended,
                );
                self.guard_memory(now_s, pid, Moment::Busy(part), comm);
            }
            Ok(None) => {}
            Err(death) => {
                if death.is_kill_for_memory() {
                    self.guard_memory(now_s, pid, Moment::Killed, comm);
                }
                self.handle_death(now_s, death, context, comm);
            }
        }
        Ok(())
    }

    /// Looks at the memory if it is time, and does this device's part of any remedy.
    fn guard_memory(&mut self, now_s: f64, pid: u32, moment: Moment, comm: &mut Comm) {
        let is_settled = self.keeper.awaits_renewal && matches!(moment, Moment::Idle(_));
        let Some(memory) = self.memory.as_mut().filter(|_| !is_settled) else {
            return;
        };
        if self.spec.gpu.is_none() && self.status.has_layers.load(Relaxed) {
            memory.guard.handle_layers();
        }
        let alarms = memory.look(now_s, pid, moment);
        self.agent.limit_orders(memory.guard.most_units(), memory.guard.needs_rest());
        for alarm in alarms {
            if let Remedy::Offload(bytes) = alarm.remedy {
                self.spec.memory_budget_bytes = Some(bytes);
            }
            match (alarm.remedy, moment) {
                (Remedy::Shrink(_), _) | (_, Moment::Killed) => {}
                (Remedy::AskForMore(shortage), _) if !shortage.is_of_workers() => {}
                (_, Moment::Idle(_)) if self.keeper.order.is_some() => {
                    self.keeper.awaits_renewal = true
                }
                (_, Moment::Idle(_)) => self.agent.renew_worker(now_s, false),
                (_, Moment::Busy(_)) => self.agent.renew_worker(now_s, true),
            }
            comm.send_up(Up::Memory(self.id, alarm));
        }
    }

    fn handle_death(
        &mut self,
        now_s: f64,
        Death { cause, fault }: Death,
        context: &RankContext<'_>,
        comm: &mut Comm,
    ) {
        let pid = self.worker.take().map(|worker| worker.pid());
        self.trace(Recorder::fail);
        let fault =
            if self.status.was_signalled.swap(false, Relaxed) { Fault::Outside } else { fault };
        if fault != Fault::Unfit {
            // The wait for the next worker is added when that gets its first order.
            self.totals.lost_s +=
                now_s - self.at_risk_since_s.replace(now_s).unwrap_or(now_s) + 1e-9;
        }
        context.events.emit(
            comm,
            "worker_failed",
            json!({"pid": pid, "device": self.id, "cause": cause}),
        );
        let item = self.status.progress.probed_item.load(Relaxed) as usize;
        let evidence =
            FailureEvidence { fault, probed: self.probed_unit.take().map(|unit| (unit, item)) };
        comm.send_up(Up::WorkerFailed(
            self.id,
            Failure { time: unix_time_s(), pid, cause },
            evidence,
        ));
        self.agent.handle_worker_failed(now_s, self.incarnation, fault);
    }

    /// Does what the agent wants. Tells whether that was anything.
    pub(super) fn carry_out_actions(
        &mut self,
        now_s: f64,
        context: &RankContext<'_>,
        comm: &mut Comm,
    ) -> bool {
        let mut has_acted = false;
        while self.keeper.last_return == LastReturn::Unasked
            && let Some(action) = self.agent.poll_action()
        {
            has_acted = true;
            match action {
                Action::Send(message) => comm.send_up(Up::Agent(self.id, message)),
                Action::Start(incarnation) => self.start_worker(now_s, incarnation, context, comm),
                Action::Compute(order) => self.compute(now_s, order, context, comm),
                Action::HandOver => {
                    self.trace(|recorder| recorder.begin(Activity::HandOver, 0, [0; 2]));
                    self.is_handing_over = true;
                    self.order(&Order::HandOver);
                }
                Action::Commit(units) => {
                    self.trace(Recorder::commit);
                    match context.workers.store().and(context.round.as_ref()) {
                        Some((round, _)) => {
                            self.keeper.commit(self.id, round.number, units, &mut self.output, comm)
                        }
                        None => self.output.commit(units),
                    }
                    self.at_risk_since_s = None;
                }
                Action::EndEarly => {
                    self.status.progress.is_ending.store(true, Relaxed);
                    self.status.progress.wake();
                }
                Action::Warn { units, silent_s } => {
                    comm.send_up(Up::SlowUnits(self.id, units, silent_s))
                }
                Action::Cancel => {
                    self.trace(Recorder::recall);
                    self.status.progress.is_cancelled.store(true, Relaxed);
                    self.status.progress.wake();
                    context.events.emit(comm, "chunk_recalled", json!({"device": self.id}));
                }
                Action::Kill { silent_s } => self.kill_stalled(silent_s),
                Action::Enter(state) => self.health.enter(state, self.id, &context.events, comm),
            }
        }
        has_acted
    }

    fn compute(&mut self, now_s: f64, order: Compute, context: &RankContext<'_>, comm: &mut Comm) {
        self.tell_round(context);
        self.first_order_s.get_or_insert(now_s);
        let (layout, units) = (&context.layout, order.units.clone());
        let (pairs, range) = pairs_and_range(units.clone(), layout);
        self.trace(|recorder| recorder.begin(Activity::Chunk, pairs, range));
        let earlier_pairs = layout.span(0..order.under_way_units).pairs();
        if self.order_pairs.replace(pairs.saturating_add(earlier_pairs)).is_none() {
            self.totals.lost_s += now_s - self.at_risk_since_s.unwrap_or(now_s);
            context.events.emit(comm, "worker_computing", json!({"device": self.id}));
        }
        if !units.is_empty() {
            self.memory.iter_mut().for_each(|it| it.guard.handle_order(units.end - units.start));
            self.totals.chunks += layout.chunks(units.clone()).len() as u64;
        }
        let is_by_output = layout.partition == Partition::Output;
        // Trials narrow a crash down to one unit. If that is a tile, its items are left.
        let is_probing = order.is_suspect && is_by_output && units.end - units.start == 1;
        self.probed_unit = is_probing.then_some(units.start);
        // Fixed chunks of the output partition cut across all of its units.
        let is_whole = order.is_trial || (is_by_output && layout.chunk_items.is_some());
        let progress = &self.status.progress;
        progress.pairs_done.store(0, Relaxed);
        progress.is_cancelled.store(false, Relaxed);
        progress.is_ending.store(false, Relaxed);
        progress.may_end_early.store(!is_whole, Relaxed);
        progress.is_probing.store(is_probing, Relaxed);
        let slots = order.is_first.then(|| self.output.begin_partial());
        if order.is_first && (order.under_way_units == 0 || self.at_risk_since_s.is_none()) {
            self.at_risk_since_s = Some(now_s);
        }
        self.order(&Order::Compute(order, slots));
    }

    fn order(&self, order: &Order) {
        self.worker.iter().for_each(|worker| worker.order(order, &[]));
    }

    fn tell_round(&mut self, context: &RankContext<'_>) {
        if let (false, Some(worker), Some((_, state))) =
            (self.knows_round, &self.worker, &context.round)
        {
            worker.order(
                &Order::Round(context.layout, self.keeper.order),
                &[state.as_fd(), self.output.file().as_fd()],
            );
            self.knows_round = true;
        }
    }

    /// As the job stops: has a GPU that is ahead of the master's store drop its round, and return its own.
    pub(super) fn ask_for_store(&mut self, context: &RankContext<'_>) {
        let is_ahead = self.keeper.order.is_some_and(|keep| keep.follows_on);
        if let (true, Some(_), Some((round, _))) = (is_ahead, self.order_pairs, &context.round) {
            self.status.progress.is_cancelled.store(true, Relaxed);
            self.tell_round(context);
            self.order(&Order::ReturnStore(round.number));
            self.keeper.last_return = LastReturn::Awaited;
        }
    }

    /// Whether a job that stops has nothing more to wait for here.
    pub(super) fn has_stopped(&self) -> bool {
        match self.keeper.last_return {
            LastReturn::Unasked => self.agent.owns_nothing(),
            LastReturn::Awaited => self.worker.is_none(),
            LastReturn::Over => true,
        }
    }

    fn start_worker(
        &mut self,
        now_s: f64,
        incarnation: u32,
        context: &RankContext<'_>,
        comm: &mut Comm,
    ) {
        self.trace(Recorder::start_worker);
        self.keeper.awaits_renewal = false;
        // A worker that has not failed is still there. It must be gone before the next one starts.
        drop(self.take_worker());
        self.memory.iter_mut().for_each(|memory| memory.guard.handle_start(now_s));
        let restarts = incarnation - self.agent.renewals();
        (self.incarnation, self.totals.restarts) = (incarnation, restarts);
        (self.order_pairs, self.suspended_at_pairs) = (None, None);
        let (status, child) = (&self.status_file, self.early_child.take());
        let start = WorkerStart { id: self.id, spec: &self.spec, incarnation, status, child };
        match context.workers.start(start, context.options) {
            Ok(worker) => {
                let (pid, kind) = (worker.pid(), self.spec.kind());
                let fields =
                    json!({"pid": pid, "device": self.id, "kind": kind, "restarts": restarts});
                context.events.emit(comm, "worker_started", fields);
                (self.worker, self.knows_round) = (Some(worker), false);
                self.tell_round(context);
            }
            Err(error) => self.handle_death(
                now_s,
                Death::reported(Error::failure(format!("it cannot be started: {error}"))),
                context,
                comm,
            ),
        }
    }

    fn take_worker(&mut self) -> Option<Box<dyn Handle>> {
        let worker = self.worker.take()?;
        let peak_bytes = ResidentBytes::of(worker.pid()).peak;
        self.totals.peak_memory_bytes = self.totals.peak_memory_bytes.max(peak_bytes);
        Some(worker)
    }

    fn kill_stalled(&mut self, silent_s: f64) {
        let (why, fault) = match self.suspended_at_pairs {
            Some(_) => ("stalled, stopped by a signal", Fault::Outside),
            None => ("stalled", Fault::Own),
        };
        let cause = format!("{why}: no progress for {silent_s:.1} s");
        self.worker.iter_mut().for_each(|w| w.kill_because(Death { cause: cause.clone(), fault }));
    }

    pub(super) fn save_to(&mut self, place: &SaveLocation, now_s: f64) {
        self.saver = Some(Saver::new(place.clone(), self.id, now_s));
    }

    /// Reports a save that has ended, and begins the next if it is due or `is_last`. Tells
    /// whether one is in flight.
    pub(super) fn poll_checkpoint(
        &mut self,
        now_s: f64,
        is_last: bool,
        context: &RankContext<'_>,
        comm: &mut Comm,
    ) -> bool {
        let (Some(saver), Some((header, _))) = (&mut self.saver, &context.round) else {
            return false;
        };
        if let Some(outcome) = saver.poll(&mut self.output) {
            self.recorder.iter_mut().for_each(|recorder| recorder.end_save(outcome.as_ref().ok()));
            if let Ok(saved) = &outcome {
                let fields = json!({"device": self.id, "round": header.number, "share": saved.share, "bytes": saved.bytes, "duration_s": saved.duration_s});
                context.events.emit(comm, "checkpoint_saved", fields);
            }
            comm.send_up(Up::Saved(self.id, header.number, outcome.map(|saved| saved.share)));
        }
        let is_saving = saver.save_if_due(
            now_s,
            context.options.checkpoint_interval_s(),
            is_last,
            header,
            &mut self.output,
        );
        self.trace(|recorder| recorder.watch_save(is_saving));
        is_saving
    }

    /// Kills the worker, and returns it. Dropping it waits for its end, unless its GPU has hardly helped.
    pub(super) fn end_worker(
        &mut self,
        now_s: f64,
        state: WorkerState,
        context: &RankContext<'_>,
        comm: &mut Comm,
    ) -> Option<Box<dyn Handle>> {
        self.totals.discarded_s.get_or_insert(self.agent.discarded_s(now_s));
        let mut worker = self.take_worker()?;
        let has_helped = self.first_order_s.is_some_and(|at_s| now_s - at_s >= GPU_RELEASE_S);
        worker.set_awaited(has_helped || !self.spec.joins_when_ready);
        self.trace(Recorder::lose_work);
        // A thread cannot be killed, but it can be asked to hurry.
        self.status.progress.is_cancelled.store(true, Relaxed);
        self.status.progress.wake();
        worker.kill();
        // One that never answered its recall had no part in the job's success.
        let state =
            if self.health.state == WorkerState::Unhealthy { WorkerState::Stopped } else { state };
        self.health.enter(state, self.id, &context.events, comm);
        Some(worker)
    }

    /// Abandons any save in flight. The worker must be gone.
    pub(super) fn close(&mut self) -> (DeviceId, DeviceTotals) {
        let idle_thread_s = 1e-9 * self.status.progress.idle_thread_ns.load(Relaxed) as f64;
        self.totals.idle_s = idle_thread_s / self.spec.threads as f64;
        self.saver = None;
        // The master may have yet to read a store that has been returned there.
        if self.keeper.order.is_none() {
            self.output.free_spare_slots();
        }
        let share = self.totals.share + self.output.committed().share();
        let complete = self.output.address_if_complete();
        self.totals.offload = self.status.progress.offload.read();
        self.totals.gpu = self.status.progress.gpu.read();
        (self.id, DeviceTotals { share, complete, state: self.health.state, ..self.totals })
    }
}
