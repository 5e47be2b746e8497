//! What a job asks the batch system for: the user's figures, and the plan's for those left out.

use std::ffi::OsString;

use hetrun_core::Error;
use hetrun_device::Request as Devices;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::{format, stdio};

use super::chain::RESUBMITS_DEFAULT;
use super::command::PbsOptions;
use super::header;
use super::site::Settings;
use crate::plan::proposal::{self, Proposal, Wishes};

/// Where nothing is known. A job that needs more is resubmitted.
const WALLTIME_DEFAULT_S: f64 = 3600.0;

pub(super) struct Request {
    pub(super) nodes: usize,
    /// These three are for each node.
    pub(super) ncpus: usize,
    pub(super) ngpus: usize,
    pub(super) memory_bytes: Option<u64>,
    pub(super) walltime_s: f64,
}

/// A job's command, from the app's name on, with its run options.
pub(super) struct Job<'a> {
    pub(super) app: &'a str,
    pub(super) words: &'a [OsString],
    pub(super) options: &'a RunOptions,
}

impl Request {
    pub(super) fn new(own: &PbsOptions, settings: &Settings, job: &Job<'_>) -> Result<Self, Error> {
        let (devices, walltime_s) = (&job.options.devices, own.walltime.or(job.options.walltime));
        let least_gpus = devices.gpus_needed();
        if let Some(ngpus) = settings.ngpus.filter(|ngpus| *ngpus < least_gpus) {
            let needed = format::count(least_gpus, "GPU");
            return Err(Error::input(format!("--devices needs {needed}, but --ngpus is {ngpus}")));
        }
        let has_the_rest = own.nodes.is_some() && settings.ncpus.is_some() && walltime_s.is_some();
        let wishes = Wishes {
            deadline_s: own.deadline,
            nodes: own.nodes,
            ncpus: settings.ncpus,
            ngpus: settings.ngpus,
        };
        if own.deadline.is_some() && (job.app == "exec" || has_the_rest && own.mem.is_some()) {
            return Err(Error::input(
                "--deadline has no effect without a plan, which is not made for exec, nor where --nodes, --ncpus, --mem and --walltime are all given",
            ));
        }
        let proposal = if has_the_rest && own.mem.is_some() {
            None
        } else if job.app == "exec" {
            stdio::warning("a program under exec cannot be planned");
            None
        } else {
            match proposal::propose(job.words, wishes) {
                Ok(proposal) => Some(proposal),
                // The script may be meant for another machine, where the input is.
                Err(error) if error.is_input() && own.submit => return Err(error),
                Err(error) => {
                    stdio::warning(&format!("the job cannot be planned: {error}"));
                    None
                }
            }
        };
        let planned = |pick: fn(&Proposal) -> usize| proposal.as_ref().map(pick);
        let planned_s = proposal.as_ref().map(|proposal| proposal.walltime_s as f64);
        let cores_here = || std::thread::available_parallelism().map_or(1, usize::from);
        let longest_s = settings.max_walltime.unwrap_or(f64::MAX);
        let request = Self {
            nodes: own.nodes.or(planned(|plan| plan.nodes)).unwrap_or(1),
            ncpus: settings.ncpus.or(planned(|plan| plan.ncpus)).unwrap_or_else(cores_here),
            ngpus: settings.ngpus.or(planned(|plan| plan.ngpus)).unwrap_or(0).max(least_gpus),
            memory_bytes: own.mem.or(proposal.as_ref().map(|plan| plan.memory_bytes)),
            walltime_s: walltime_s
                .unwrap_or(planned_s.unwrap_or(WALLTIME_DEFAULT_S).min(longest_s)),
        };
        proposal.iter().for_each(|proposal| request.compare(proposal, settings));
        if !(job.options.quiet || has_the_rest && own.mem.is_some()) {
            let source = if proposal.is_some() { "by the plan" } else { "by default" };
            stdio::notice(&format!("asking for {request}, {source} where you gave no figure"));
        }
        Ok(request)
    }

    /// Warns of what the plan has against this request.
    fn compare(&self, proposal: &Proposal, settings: &Settings) {
        proposal.notes.iter().for_each(|note| stdio::warning(note));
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
    pub(super) fn ranks(&self, devices: &Devices) -> usize {
        match devices {
            Devices::Auto => 1 + self.ngpus,
            Devices::Gpu => self.ngpus,
            Devices::List(entries) => entries.len(),
        }
    }
}

impl std::fmt::Display for Request {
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
