//! A worker process that lasts from one library call to the next, as its rank sees it.
//!
//! Between calls the worker lies in its device's [`WorkerSlot`]. A call takes it on [`WorkerLease`], and
//! gives it back unless it may hang. A worker that is still starting goes back too, since a GPU would
//! otherwise never get ready beside a CPU that finishes each sum first.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use hetrun_core::Fault;
use hetrun_device::DeviceSpec;

use super::death::Death;
use super::handle::{Handle, wait_for_any};
use super::logs::Logs;
use super::orders::{Order, Reply};
use super::part::Part;
use super::process::{Process, WorkerSpec};
use super::program::WorkerProgram;
use super::source_kernel::{KernelInfo, SourceKernel};
use super::sources::PARENT_VARIABLE;
use crate::job::options::RunOptions;
use crate::os::shared_buffer::SharedBuffer;
use crate::os::shared_memory::SharedStatus;

#[derive(Clone, Copy, PartialEq)]
enum WorkerActivity {
    Idle,
    /// It has yet to answer a round, for which it may have to open its device and compile.
    Starting,
    Computing,
}

struct Lasting {
    process: Process,
    state: Cell<WorkerActivity>,
    loaded: Option<KernelInfo>,
    /// Where it puts its parts of short sums.
    result: Option<SharedBuffer>,
    /// A death that no agent has been told of.
    death: Option<Death>,
}

impl Lasting {
    /// Whether it can take an order. One that an earlier call has left starting may be up by now.
    fn is_idle(&mut self) -> bool {
        if self.state.get() == WorkerActivity::Starting && self.death.is_none() {
            match self.process.poll() {
                Ok(reply) => reply.iter().for_each(|_| self.state.set(WorkerActivity::Idle)),
                Err(death) => self.death = Some(death),
            }
        }
        self.state.get() == WorkerActivity::Idle && self.death.is_none()
    }
}

/// An order with its files.
type HeldOrder = (Order, Vec<OwnedFd>);

type SharedSlot = Arc<Mutex<Option<Lasting>>>;

fn lock(place: &SharedSlot) -> MutexGuard<'_, Option<Lasting>> {
    place.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One device's worker, if it has one.
pub struct WorkerSlot {
    place: SharedSlot,
    options: RunOptions,
    /// The device's number, and how many workers it has had. They name a worker's logs.
    device: usize,
    starts: AtomicU32,
    /// The file of the status that the device's workers show, one after another.
    pub(crate) status: File,
}

impl WorkerSlot {
    pub(crate) fn new(options: &RunOptions, device: usize) -> io::Result<Self> {
        Ok(Self {
            place: SharedSlot::default(),
            options: options.clone(),
            device,
            starts: 0.into(),
            status: SharedStatus::create()?.1,
        })
    }

    /// Ends the worker, and waits until it has let go of its device.
    pub(crate) fn end_worker(&self) {
        lock(&self.place).take();
    }

    /// Ends a worker that is still getting ready for a kernel whose data is about to be freed.
    pub fn end_late_worker(&self) {
        lock(&self.place).take_if(|worker| !worker.is_idle());
    }

    /// The worker for an agent, with `kernel` loaded. If the slot is empty, `program` is started.
    pub(crate) fn lease(
        &self,
        program: &WorkerProgram,
        spec: &DeviceSpec,
        kernel: SourceKernel<'_>,
    ) -> io::Result<WorkerLease> {
        let kept = lock(&self.place).take();
        let worker = kept.map_or_else(|| self.start(program, spec), Ok)?;
        Ok(WorkerLease::new(&self.place, worker, kernel))
    }

    fn start(&self, program: &WorkerProgram, spec: &DeviceSpec) -> io::Result<Lasting> {
        let mut command = Command::new(program.path());
        command.arg0("hetrun-worker");
        let visible_devices = spec.gpu.as_ref().and_then(|gpu| gpu.visible_devices.as_deref());
        let attempt = self.starts.fetch_add(1, Ordering::Relaxed);
        let logs =
            Logs::new(&self.options, attempt, self.device, &format!("device{}", self.device));
        let process =
            Process::spawn_as(command, PARENT_VARIABLE, WorkerSpec { visible_devices, logs })?;
        process.order(
            &Order::StartLasting(Box::new(spec.clone()), self.options.for_sums()),
            &[self.status.as_fd()],
        );
        Ok(Lasting {
            process,
            state: WorkerActivity::Idle.into(),
            loaded: None,
            result: None,
            death: None,
        })
    }

    /// Has the worker begin its `part` of a short sum. None unless it is there and idle.
    pub fn begin_part(&self, kernel: SourceKernel<'_>, part: Part) -> Option<PartInFlight> {
        let mut worker = lock(&self.place).take_if(Lasting::is_idle)?;
        let bytes = part.layout.shape.values() * size_of::<f64>();
        let mut kept = worker.result.take();
        kept.take_if(|buffer| !buffer.try_resize(bytes));
        let lease = WorkerLease::new(&self.place, worker, kernel);
        let result = kept.or_else(|| SharedBuffer::new(bytes).ok())?;
        lease.order(&Order::Part(Box::new(part), result.info()), &[result.as_fd()]);
        Some(PartInFlight { lease, result })
    }
}

/// A worker while a call uses it. Dropping this gives it back, or ends it.
pub struct WorkerLease {
    place: SharedSlot,
    /// Only the drop takes it.
    worker: Option<Lasting>,
    /// While the worker still starts for an earlier call: the orders that wait for its answer.
    /// Sending them at once could fill the socket of one that is slow, and block the rank.
    waiting: RefCell<Option<Vec<HeldOrder>>>,
    has_had_round: Cell<bool>,
    is_lost: Cell<bool>,
}

impl WorkerLease {
    fn new(place: &SharedSlot, mut worker: Lasting, kernel: SourceKernel<'_>) -> Self {
        let is_late = worker.state.get() == WorkerActivity::Starting;
        // A late worker may never be sent this kernel.
        let earlier = std::mem::replace(&mut worker.loaded, (!is_late).then(|| kernel.info()));
        let lease = Self {
            place: Arc::clone(place),
            worker: Some(worker),
            waiting: is_late.then(Vec::new).into(),
            has_had_round: false.into(),
            is_lost: false.into(),
        };
        if is_late || earlier != Some(kernel.info()) {
            lease.order(&Order::Load(kernel.info()), &kernel.files());
        }
        lease
    }

    fn worker(&self) -> &Lasting {
        self.worker.as_ref().expect("only the drop takes it")
    }

    fn worker_mut(&mut self) -> &mut Lasting {
        self.worker.as_mut().expect("only the drop takes it")
    }

    fn lose(&self) {
        self.is_lost.set(true);
        self.worker().process.kill();
    }
}

impl Handle for WorkerLease {
    fn pid(&self) -> u32 {
        self.worker().process.pid()
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.worker().process.socket()
    }

    fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) {
        if let Some(waiting) = &mut *self.waiting.borrow_mut() {
            match files.iter().map(BorrowedFd::try_clone_to_owned).collect() {
                Ok(files) => waiting.push((order.clone(), files)),
                Err(_) => self.lose(),
            }
            return;
        }
        let Lasting { process, state, .. } = self.worker();
        match order {
            Order::Round(..) => {
                self.has_had_round.set(true);
                state.set(WorkerActivity::Starting);
            }
            Order::Compute(..) | Order::HandOver | Order::Part(..) => {
                state.set(WorkerActivity::Computing)
            }
            _ => {}
        }
        process.order(order, files);
    }

    fn poll(&mut self) -> Result<Option<Reply>, Death> {
        let worker = self.worker_mut();
        let news = worker.death.take().map_or_else(|| worker.process.poll(), Err);
        if matches!(news, Ok(None)) {
            return news;
        }
        let goes_on =
            matches!(&news, Ok(Some(Reply::Worked(left, _))) if !left.under_way.is_empty());
        worker.state.set(if goes_on { WorkerActivity::Computing } else { WorkerActivity::Idle });
        self.is_lost.set(self.is_lost.get() || news.is_err());
        let Some(waiting) = self.waiting.take() else { return news };
        // The news is of an earlier kernel, and says nothing about this one.
        news.map_err(|death| Death { fault: Fault::Outside, ..death })?;
        for (order, files) in waiting {
            self.order(&order, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        }
        Ok(None)
    }

    fn kill_because(&mut self, death: Death) {
        self.is_lost.set(true);
        self.worker_mut().process.kill_because(death);
    }

    /// Only a worker that is still computing is killed, since it may never finish.
    fn kill(&self) {
        if self.worker().state.get() == WorkerActivity::Computing {
            self.lose();
        }
    }
}

impl Drop for WorkerLease {
    fn drop(&mut self) {
        self.kill();
        if self.is_lost.get() {
            return;
        }
        if self.has_had_round.get() {
            self.worker().process.order(&Order::Rest, &[]);
        }
        *lock(&self.place) = self.worker.take();
    }
}

/// A part of a short sum that a worker is computing.
pub struct PartInFlight {
    lease: WorkerLease,
    result: SharedBuffer,
}

impl PartInFlight {
    /// Sleeps until one of `parts` may have news, or until the `deadline`.
    pub fn await_any<'a>(parts: impl Iterator<Item = &'a Self>, deadline: Instant) {
        let timeout = deadline.saturating_duration_since(Instant::now());
        wait_for_any(parts.map(|part| part.lease.socket()), timeout);
    }

    /// None while the worker computes, and then whether it has succeeded.
    pub fn poll(&mut self) -> Option<bool> {
        match self.lease.poll() {
            Ok(reply) => reply.map(|_| true),
            Err(death) => {
                // The sum is done again under a master, whose agent reports this and replaces the
                // worker. A device that cannot run the kernel will say so there itself.
                if death.fault != Fault::Unfit {
                    self.lease.worker_mut().death = Some(death);
                    self.lease.is_lost.set(false);
                }
                Some(false)
            }
        }
    }

    /// Gives `take` the result of a part that has succeeded, and gives the worker back.
    pub fn finish(mut self, take: impl FnOnce(&[f64])) {
        take(bytemuck::cast_slice(self.result.bytes()));
        self.lease.worker_mut().result = Some(self.result);
    }
}
