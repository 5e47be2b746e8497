//! What lasts from one call to the next, and what the two ways of computing a sum see of one call.

use std::time::Instant;

use hetrun_compiler::Program;
use hetrun_core::{Error, Layout, Schedule};
use hetrun_engine::checkpoint::probe::{ProbeSubject, Probed};
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::job::description::Job;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::rounds::beyond_bound;
use hetrun_engine::protocol::Comm;
use hetrun_engine::rank::pool::DevicePool;
use hetrun_engine::records::events::EventLog;
use hetrun_engine::worker::part::Timed;
use hetrun_engine::worker::program::WorkerProgram;
use hetrun_engine::worker::source_kernel::SourceKernel;

use super::settings::Settings;

/// Further warnings are dropped.
const WARNINGS_MAX: usize = 100;

/// The ranks and their devices.
#[doc(hidden)]
pub struct CallContext {
    pub comm: Comm,
    pub options: RunOptions,
    pub pool: DevicePool,
    pub log: EventLog,
    pub opened: Instant,
    pub warnings: Vec<String>,
}

impl CallContext {
    /// Keeps those `warnings` that are new.
    pub fn warn(&mut self, warnings: Vec<String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) && self.warnings.len() < WARNINGS_MAX {
                self.warnings.push(warning);
            }
        }
    }
}

/// What is known about one kind of sum.
#[derive(Clone, Debug, Default)]
pub(crate) struct Speed {
    /// Each device's items a second. All ranks have the same figures, and so choose alike.
    pub(crate) rates: Vec<f64>,
    /// The time that a callback takes for one pair on one of this rank's threads.
    pub(crate) pair_s: Option<f64>,
}

/// Takes the parts of a result in order, as they are stored, each with the number of its first value.
pub(crate) type Deliver<'a> = &'a mut dyn FnMut(usize, &[f64]);

/// What computes a sum's terms.
#[derive(Clone, Copy)]
pub(crate) enum Computation<'a> {
    /// The caller's own code, on threads.
    Callback { kernel: Timed<'a>, probed: &'a dyn Probed },
    /// A program of the compiler, in worker processes.
    Source { program: &'a Program, kernel: SourceKernel<'a>, worker: &'a WorkerProgram },
}

pub(crate) struct Call<'a> {
    /// Its place among the process's calls with the same step.
    pub(crate) number: u64,
    pub(crate) settings: &'a Settings<'a>,
    /// The items of all ranks.
    pub(crate) input: &'a [u8],
    pub(crate) computation: Computation<'a>,
    /// The devices that can take part.
    pub(crate) cluster: &'a Cluster,
    pub(crate) job: &'a Job,
    pub(crate) layout: Layout,
    pub(crate) schedule: Schedule,
}

impl<'a> Call<'a> {
    /// None for a source, whose text and rows say all about its terms.
    pub(crate) fn probe_subject(&self) -> Option<ProbeSubject<'a>> {
        let Computation::Callback { probed, .. } = self.computation else { return None };
        let cpus = self.cluster.devices.iter().filter(|device| device.spec.gpu.is_none());
        Some(ProbeSubject {
            kernel: probed,
            items: self.layout.shape.items,
            outputs: self.settings.outputs,
            is_tiled: !self.job.is_whole,
            reduction: self.settings.fold.reduction,
            cpu_threads: cpus.map(|device| device.spec.threads).sum(),
        })
    }

    /// Refuses a reproducible result, as it is `stored`, that has left its bound.
    pub(crate) fn check_bound(&self, stored: &[f64]) -> Result<(), Error> {
        let mut outputs = stored.iter().take(self.layout.shape.outputs);
        let invalid =
            self.layout.rounding().and_then(|fixed| outputs.position(|sum| !fixed.holds(*sum)));
        invalid.map_or(Ok(()), |output| Err(beyond_bound(&self.layout, output)))
    }
}
