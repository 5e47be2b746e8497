//! What a job asks the batch system for: the user's figures, and the plan's for those left out.

use hetrun_device::DeviceRequest;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::{format, stdio};

use super::PbsOptions;
use super::site::SiteSettings;
use crate::batch::chain::RESUBMITS_DEFAULT;
use crate::batch::header;
use crate::plan::Proposal;

/// Where nothing is known. A job that needs more is resubmitted.
const WALLTIME_DEFAULT_S: f64 = 3600.0;

pub(super) struct Resources {
    pub(super) nodes: usize,
    /// These three are for each node.
    pub(super) ncpus: usize,
    pub(super) ngpus: usize,
    pub(super) memory_bytes: Option<u64>,
    pub(super) walltime_s: f64,
    /// The user's choice, if there is one.
    pub(super) ranks_per_node: Option<usize>,
}

impl Resources {
    pub(super) fn new(
        own: &PbsOptions,
        settings: &SiteSettings,
        options: &RunOptions,
        proposal: Option<&Proposal>,
    ) -> Self {
        let (least_gpus, walltime_s) =
            (options.devices.gpus_needed(), own.walltime.or(options.walltime));
        let planned = |pick: fn(&Proposal) -> usize| proposal.map(pick);
        let planned_s = proposal.map(|proposal| proposal.walltime_s as f64);
        let cores_here = || std::thread::available_parallelism().map_or(1, usize::from);
        let longest_s = settings.max_walltime.unwrap_or(f64::MAX);
        Self {
            ranks_per_node: own.ranks_per_node.map(usize::from),
            nodes: own.nodes.or(planned(|plan| plan.nodes)).unwrap_or(1),
            ncpus: settings.ncpus.or(planned(|plan| plan.ncpus)).unwrap_or_else(cores_here),
            ngpus: settings.ngpus.or(planned(|plan| plan.ngpus)).unwrap_or(0).max(least_gpus),
            memory_bytes: own.mem.or(proposal.map(|plan| plan.memory_bytes)),
            walltime_s: walltime_s
                .unwrap_or(planned_s.unwrap_or(WALLTIME_DEFAULT_S).min(longest_s)),
        }
    }

    /// Warns where the plan asks for more than this.
    pub(super) fn compare(&self, proposal: &Proposal, settings: &SiteSettings) {
        if self.memory_bytes.is_some_and(|bytes| bytes < proposal.memory_bytes) {
            let size = header::size(proposal.memory_bytes);
            stdio::warning(&format!("the plan would ask for more memory: {size}"));
        }
        // Plans come in whole minutes.
        let jobs = (proposal.walltime_s as f64 / self.walltime_s).ceil();
        let resubmits = settings.max_resubmits.unwrap_or(RESUBMITS_DEFAULT);
        if jobs > f64::from(resubmits) + 1.0 && proposal.walltime_s > 60 {
            stdio::warning(&format!(
                "the job may need {jobs} walltimes, but --max-resubmits is {resubmits}"
            ));
        }
    }

    /// The best number of ranks on a node, without the master: one for each device.
    pub(super) fn ranks(&self, devices: &DeviceRequest) -> usize {
        match devices {
            DeviceRequest::Auto => 1 + self.ngpus,
            DeviceRequest::Gpu => self.ngpus,
            DeviceRequest::List(entries) => entries.len(),
        }
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let gpus = (self.ngpus > 0).then(|| format::count(self.ngpus, "GPU"));
        let parts =
            [Some(format::count(self.ncpus, "core")), gpus, self.memory_bytes.map(header::size)];
        let each = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        write!(
            f,
            "{} ({each}) for {}",
            format::count(self.nodes, "node"),
            header::time(self.walltime_s)
        )
    }
}
