//! Reads the memory of a node and of one device's worker, for the core's guard.

use std::path::Path;

use hetrun_core::memory_guard::{Guard, Reading};
use hetrun_device::memory::{MemoryLimits, MemoryUsage};

use crate::job::options::MemoryLimit;
use crate::os::proc::{self, ResidentBytes, memory_file_bytes};
use crate::protocol::{Alarm, Neighbours};

/// What the worker is doing at a look.
#[derive(Clone, Copy)]
pub(super) enum Moment {
    /// It has answered, and so many units are waiting for it.
    Idle(u64),
    /// It is starting, or has done this part of its order.
    Busy(f64),
    /// The kernel has killed it for memory.
    Killed,
}

pub(super) struct MemoryMonitor {
    pub(super) guard: Guard,
    limits: MemoryLimits,
    /// The limit of a batch system that may count processes' memory itself, without a cgroup.
    job_limit_bytes: Option<u64>,
    neighbours: Neighbours,
    /// The worker at the last look between orders, and its peak then.
    rested: (u32, u64),
    /// Whether the last look was during an order.
    was_busy: bool,
}

impl MemoryMonitor {
    /// None if the user wants none.
    pub(super) fn new(limit: MemoryLimit, neighbours: &Neighbours) -> Option<Self> {
        (!matches!(limit, MemoryLimit::Off)).then(|| Self {
            guard: Guard::new(neighbours.devices).expecting(neighbours.result_bytes),
            limits: MemoryLimits::find(Path::new("/")),
            job_limit_bytes: limit.stated_bytes(),
            neighbours: neighbours.clone(),
            rested: (0, 0),
            was_busy: false,
        })
    }

    /// What a worker may take, as things are on the node.
    pub(super) fn share_bytes(&self) -> Option<u64> {
        Some(self.guard.share_bytes(&self.read_node()?.1))
    }

    /// Looks at the worker with this `pid`, if it is time.
    pub(super) fn look(&mut self, now_s: f64, pid: u32, moment: Moment) -> Vec<Alarm> {
        // Without a look before its first chunk, nothing would show what that chunk takes. And a look
        // during an order must not put off the one after it, which sizes the next.
        let is_new = matches!(moment, Moment::Idle(_)) && (self.rested.0 != pid || self.was_busy);
        let is_due = self.guard.is_due(now_s) || is_new || matches!(moment, Moment::Killed);
        let Some((usage, node)) = is_due.then(|| self.read_node()).flatten() else {
            return Vec::new();
        };
        self.was_busy = matches!(moment, Moment::Busy(_));
        let own = ResidentBytes::of(pid);
        let mut reading = Reading { worker_bytes: own.private as f64, ..node };
        let remedy = match moment {
            Moment::Idle(next_units) => {
                let (earlier_pid, peak) = std::mem::replace(&mut self.rested, (pid, own.peak));
                if earlier_pid == pid && own.peak > peak {
                    reading.freed_bytes = own.freed() as f64;
                }
                self.guard.between_orders(now_s, &reading, next_units)
            }
            Moment::Busy(part) => self.guard.during_order(&reading, part),
            Moment::Killed => self.guard.after_kill(&reading),
        };
        let outlook = self.guard.outlook(now_s, &reading, self.neighbours.stopping_s);
        let alarm = |remedy| Alarm { remedy, reading, is_machine: usage.is_machine };
        remedy.into_iter().chain(outlook).map(alarm).collect()
    }

    /// The tightest limit, and a reading against it that is of no one worker.
    fn read_node(&self) -> Option<(MemoryUsage, Reading)> {
        let workers_of =
            |rank: &u32| proc::children(*rank).into_iter().flatten().map(ResidentBytes::of);
        let ranks = &self.neighbours.ranks;
        let workers: Vec<ResidentBytes> = ranks.iter().flat_map(workers_of).collect();
        let workers_bytes: u64 = workers.iter().map(|own| own.private + own.shared).sum();
        let job = self.job_limit_bytes.map(|limit_bytes| {
            let all: Vec<_> = ranks.iter().copied().map(ResidentBytes::of).chain(workers).collect();
            let private: u64 = all.iter().map(|own| own.private).sum();
            let mut shared: u64 = all.iter().map(|own| own.shared).sum();
            // Many map one input or model. It takes longer to count that once, as a plan does.
            if shared > limit_bytes / 100 {
                let files = memory_file_bytes(ranks);
                let beyond: u64 = all.iter().map(|own| own.shared.saturating_sub(files)).sum();
                shared = shared.min(files + beyond);
            }
            MemoryUsage { limit_bytes, used_bytes: private + shared, is_machine: false }
        });
        let tightest = self.limits.tightest().into_iter().chain(job);
        let usage = tightest.min_by_key(MemoryUsage::headroom_bytes)?;
        let [limit_bytes, used_bytes, workers_bytes] =
            [usage.limit_bytes, usage.used_bytes, workers_bytes].map(|bytes| bytes as f64);
        Some((usage, Reading { limit_bytes, used_bytes, workers_bytes, ..Reading::default() }))
    }
}
