//! Reads the memory of a node and of one device's worker, for the core's guard.

use std::path::Path;
use std::{env, fs};

use hetrun_core::brain::memory::{Guard, Reading, Remedy};
use hetrun_device::memory::{Limits, Usage};
use serde::{Deserialize, Serialize};

use crate::footprint::{Resident, memory_file_bytes};
use crate::options::MemoryLimit;

/// What the job has on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Neighbours {
    /// The process IDs of its ranks.
    pub(crate) ranks: Vec<u32>,
    pub(crate) devices: usize,
    /// How long the whole job takes to save and stop.
    pub(crate) stopping_s: f64,
    /// The master's copy of the sums, which it may take there while the workers compute.
    pub(crate) result_bytes: f64,
}

/// What a guard has decided, and on what grounds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Alarm {
    pub(crate) remedy: Remedy,
    pub(crate) reading: Reading,
    /// Whether the limit is all the memory that the machine has.
    pub(crate) is_machine: bool,
}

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

pub(super) struct Watch {
    pub(super) guard: Guard,
    limits: Limits,
    /// The limit of a batch system that may count processes' memory itself, without a cgroup.
    job_limit_bytes: Option<u64>,
    neighbours: Neighbours,
    /// The worker at the last look between orders, and its peak then.
    rested: (u32, u64),
}

impl Watch {
    /// None if the user wants none.
    pub(super) fn new(limit: MemoryLimit, neighbours: &Neighbours) -> Option<Self> {
        (!matches!(limit, MemoryLimit::Off)).then(|| Self {
            guard: Guard::new(neighbours.devices).expecting(neighbours.result_bytes),
            limits: Limits::find(Path::new("/")),
            job_limit_bytes: limit.stated_bytes(),
            neighbours: neighbours.clone(),
            rested: (0, 0),
        })
    }

    /// What a worker may take, as things are on the node.
    pub(super) fn share_bytes(&self) -> Option<u64> {
        Some(self.guard.share_bytes(&self.read_node()?.1))
    }

    /// Looks at the worker with this `pid`, if it is time.
    pub(super) fn look(&mut self, now_s: f64, pid: u32, moment: Moment) -> Vec<Alarm> {
        let is_due = self.guard.is_due(now_s) || matches!(moment, Moment::Killed);
        let Some((usage, node)) = is_due.then(|| self.read_node()).flatten() else {
            return Vec::new();
        };
        let own = Resident::of(pid);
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
    fn read_node(&self) -> Option<(Usage, Reading)> {
        let workers_of = |rank: &u32| -> Vec<Resident> {
            let children = fs::read_to_string(format!("/proc/{rank}/task/{rank}/children"));
            let children = children.unwrap_or_default();
            children.split_whitespace().flat_map(str::parse).map(Resident::of).collect()
        };
        let ranks = &self.neighbours.ranks;
        let workers: Vec<Resident> = ranks.iter().flat_map(workers_of).collect();
        let workers_bytes: u64 = workers.iter().map(|own| own.private + own.shared).sum();
        let job = self.job_limit_bytes.map(|limit_bytes| {
            let all: Vec<_> = ranks.iter().copied().map(Resident::of).chain(workers).collect();
            let private: u64 = all.iter().map(|own| own.private).sum();
            let mut shared: u64 = all.iter().map(|own| own.shared).sum();
            // Many map one input or model. It takes longer to count that once, as a plan does.
            if shared > limit_bytes / 100 {
                let files = memory_file_bytes(ranks);
                let beyond: u64 = all.iter().map(|own| own.shared.saturating_sub(files)).sum();
                shared = shared.min(files + beyond);
            }
            Usage { limit_bytes, used_bytes: private + shared, is_machine: false }
        });
        let tightest = self.limits.tightest().into_iter().chain(job);
        let usage = tightest.min_by_key(Usage::headroom_bytes)?;
        let [limit_bytes, used_bytes, workers_bytes] =
            [usage.limit_bytes, usage.used_bytes, workers_bytes].map(|bytes| bytes as f64);
        Some((usage, Reading { limit_bytes, used_bytes, workers_bytes, ..Reading::default() }))
    }
}

impl MemoryLimit {
    /// What the user or Slurm allows the job on this node, whether or not a cgroup enforces it.
    pub(crate) fn stated_bytes(self) -> Option<u64> {
        match self {
            Self::Off => None,
            Self::Bytes(bytes) => Some(bytes),
            Self::Auto => slurm_limit_bytes(|name| env::var(name).ok()),
        }
    }
}

/// Slurm gives it in MiB, for the node or for each CPU. Zero is all that the node has.
fn slurm_limit_bytes(var: impl Fn(&str) -> Option<String>) -> Option<u64> {
    let number = |name| var(name)?.trim().parse::<u64>().ok();
    let by_cpu = || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(by_cpu).filter(|mib| *mib > 0)?.checked_mul(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_limit_is_for_the_node_or_for_each_cpu() {
        let limit = |variables: &[(&str, &str)]| {
            slurm_limit_bytes(|name| variables.iter().find(|v| v.0 == name).map(|v| v.1.into()))
        };
        assert_eq!(limit(&[("SLURM_MEM_PER_NODE", "2048")]), Some(2 << 30));
        assert_eq!(
            limit(&[("SLURM_MEM_PER_CPU", "512"), ("SLURM_CPUS_ON_NODE", "6")]),
            Some(3 << 30)
        );
        for value in ["0", "lots", "99999999999999999"] {
            assert_eq!(limit(&[("SLURM_MEM_PER_NODE", value)]), None);
        }
    }
}
