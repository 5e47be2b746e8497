//! `hetrun launch --resubmit`: carries a job across allocations.
//!
//! Each job submits the next only after it has stopped on hetrun's own timer, for memory, or
//! because a user's program has exited with 75. From inside,
//! `qdel` and the batch system's walltime are the same SIGTERM, so any signal ends the chain.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use hetrun_core::{Error, STOPPED};
use hetrun_engine::checkpoint::names::{self, StateName};
use hetrun_engine::checkpoint::status::{JobStatus, State, StopKind};
use hetrun_engine::cluster::batch::environment::{self, variable};
use hetrun_engine::cluster::batch::{allocation, qstat, walltime};
use hetrun_engine::job::options::{MemoryLimit, RunOptions};
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::{files, signals, stdio};

use super::header::{self, Script};
use super::qsub::{self, Refusal};
use super::quote::for_bash;
use super::resubmission;
use crate::job_command::JobCommand;

pub(crate) const RESUBMITS_DEFAULT: u32 = 10;
/// The most of a job's walltime that is kept for `qsub`.
const SUBMIT_S: f64 = 60.0;
/// Where a script that `qsub` has refused is kept, in the checkpoint folder.
const REFUSED: &str = "next.pbs";

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ChainOptions {
    /// Submit this job script again after a stop for the walltime or for memory; in a job, give "$0"
    #[arg(long, value_name = "SCRIPT")]
    resubmit: Option<PathBuf>,

    /// The most jobs that may follow the first
    #[arg(long, value_name = "N", default_value_t = RESUBMITS_DEFAULT, requires = "resubmit")]
    max_resubmits: u32,
}

/// Run options for a job of a chain.
#[derive(Default)]
pub(crate) struct ChainLimits {
    pub(crate) words: Vec<OsString>,
    /// The `--walltime` among them.
    pub(crate) walltime_s: Option<f64>,
    /// The `--walltime-reserve` among them.
    pub(crate) reserve_s: Option<f64>,
}

/// This job's place in a chain.
pub(crate) struct Chain {
    /// With the options from the command line of `qsub`.
    script: Script,
    resubmits_max: u32,
    root: PathBuf,
    /// The checkpoint as this job found it.
    before: JobStatus,
    /// The newest state of the workers of `exec`, as this job found it.
    state_before: Option<StateName>,
    /// Whether the part that is saved shows the job's progress.
    shows_progress: bool,
    /// Whether the job takes `--memory-limit`.
    watches_memory: bool,
}

impl Chain {
    /// For a `job` that saves in `root`. None unless the user has asked for a chain.
    pub(crate) fn open(
        own: &ChainOptions,
        job: &JobCommand,
        root: &Path,
    ) -> Result<Option<Self>, Error> {
        let Some(path) = &own.resubmit else { return Ok(None) };
        let refuse = |cause| Error::input(format!("cannot resubmit {}: {cause}", path.display()));
        let bytes = files::read_small(path).map_err(|cause| refuse(cause.to_string()))?;
        if bytes.is_empty() || bytes.contains(&0) {
            return Err(refuse("it is not a job script".into()));
        }
        let indices = ["PBS_ARRAY_INDEX", "PBS_ARRAYID", "SLURM_ARRAY_TASK_ID"];
        if indices.into_iter().any(|name| variable(name).is_some()) {
            return Err(refuse(
                "each task of an array would submit the whole array; leave out --resubmit".into(),
            ));
        }
        let mut before = JobStatus::read(root).unwrap_or_default();
        let script = resubmission::as_submitted(&bytes);
        // A `map` that the user has submitted runs failed tasks again, which are among the saved.
        if before.state == State::Done || (job.is_map() && script.resubmissions() == 0) {
            before.saved = 0.0;
        }
        Ok(Some(Self {
            script,
            resubmits_max: own.max_resubmits,
            root: root.into(),
            before,
            state_before: names::written_states(root).pop(),
            shows_progress: job.is_app() || job.is_map(),
            watches_memory: job.is_app(),
        }))
    }

    /// Whether an earlier job has submitted this one.
    pub(crate) fn is_resubmitted(&self) -> bool {
        self.script.resubmissions() > 0
    }

    /// The run options that keep the job inside what it was granted, or else what its script asks for.
    pub(crate) fn limits(&self, options: &RunOptions) -> ChainLimits {
        let (mut words, mut walltime_s, mut reserve_s) = (Vec::new(), None, None);
        if options.walltime.is_none() {
            let (age_s, granted_s) = walltime::age_and_left_s();
            let by_script = self.script.walltime_s().map(|asked_s| asked_s - age_s);
            // Slurm rounds up to minutes. Any more was given on the command line of `qsub`.
            let rounding_s = granted_s.zip(by_script).map(|(granted_s, own_s)| granted_s - own_s);
            let rounding_s =
                rounding_s.filter(|s| environment::is_slurm() && (0.0..60.0).contains(s));
            let rounding_s = rounding_s.unwrap_or(0.0);
            match granted_s.or(by_script).map(|left_s| (left_s - rounding_s).clamp(0.1, 1e8)) {
                Some(left_s) => {
                    // A busy server takes its time over the next job.
                    let submit_s = (left_s / 50.0).min(SUBMIT_S);
                    (walltime_s, reserve_s) =
                        (Some(left_s - submit_s), Some(rounding_s + submit_s));
                    words.push(format!("--walltime={:.1}", left_s - submit_s));
                    words.push(format!("--walltime-reserve={:.3}", rounding_s + submit_s));
                }
                None => stdio::warning(
                    "no walltime is known, so the job will not be resubmitted in time; give --walltime",
                ),
            }
        }
        // PBS may count memory without a cgroup. Slurm tells each rank its limit.
        let is_open = matches!(options.memory_limit, MemoryLimit::Auto);
        if is_open && self.watches_memory && !environment::is_slurm() {
            let bytes = match qstat::this_job().filter(|job| job.has_resources()) {
                Some(job) => job.memory_bytes(memory_sharing_nodes().unwrap_or(1)),
                None => self.script.memory_bytes(memory_sharing_nodes()),
            };
            let bytes = bytes.filter(|bytes| *bytes > 0);
            words.extend(bytes.map(|bytes| format!("--memory-limit={bytes}")));
        }
        ChainLimits {
            words: words.into_iter().map(OsString::from).collect(),
            walltime_s,
            reserve_s,
        }
    }

    /// Submits the next job, if the launch's `outcome` calls for one and it has no `objection`.
    pub(crate) fn resubmit_after(&self, outcome: &Result<(), Halt>, objection: Option<Error>) {
        let _ = fs::remove_file(self.root.join(REFUSED));
        if !matches!(outcome, Err(Halt::Exit(STOPPED))) {
            return;
        }
        let is_signalled = |status: JobStatus| status.stopped_by == Some(StopKind::Signal);
        // The job has said what stopped it, and how to go on.
        if signals::has_come() && JobStatus::read(&self.root).is_none_or(is_signalled) {
            return;
        }
        let mut next = match self.next().and_then(|next| objection.map_or(Ok(next), Err)) {
            Ok(next) => next,
            Err(why) => return stdio::warning(&format!("the job is not resubmitted: {why}")),
        };
        // From the same folder, so that the script finds the same PBS_O_WORKDIR.
        let folder = ["SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"].into_iter().find_map(env::var_os);
        let folder = folder.map_or_else(|| env::current_dir().unwrap_or_default(), PathBuf::from);
        resubmission::advance(&mut next, &folder);
        let name = variable("PBS_JOBNAME").or(variable("SLURM_JOB_NAME")).unwrap_or_default();
        match qsub::submit(&next, &name, &folder) {
            // A `qdel` that came meanwhile was meant for the chain.
            Ok(id) if signals::has_come() && qsub::withdraw(&id) => {
                stdio::warning("the job is not resubmitted: it got a signal");
            }
            Ok(id) => stdio::notice(&format!(
                "resubmitted as {id} ({} of {} at most)",
                next.resubmissions(),
                self.resubmits_max
            )),
            Err(refusal) => stdio::error(&self.keep(&next, &folder, refusal)),
        }
    }

    /// Keeps a script that was refused in `folder`, and says how to go on.
    fn keep(&self, next: &Script, folder: &Path, Refusal { text, is_full }: Refusal) -> String {
        let kept = self.root.join(REFUSED);
        let is_kept = fs::write(&kept, next.bytes()).is_ok();
        let what = if is_kept { kept.display().to_string() } else { "the script again".into() };
        let mut lines = vec![
            text,
            format!("The checkpoint is kept. To go on, submit {what} from {}", folder.display()),
        ];
        if is_full {
            lines.push(
                "Your jobs are limited in number, and this one counts until it has ended. \
                 A routing queue, if the site has one, holds the next job until then."
                    .into(),
            );
        }
        // Only OpenPBS and PBS Pro can wait for a job.
        if is_full && is_kept && qstat::this_job().is_some_and(|job| job.grants().is_some()) {
            lines.push(format!(
                "Or run the rest of the chain from a login node:\n  \
                 cd {} && while mv {} hetrun-next.pbs; do qsub -W block=true hetrun-next.pbs; done",
                for_bash(folder),
                for_bash(&kept)
            ));
        }
        lines.join("\n")
    }

    /// The next job's script, or why there is to be none.
    fn next(&self) -> Result<Script, Error> {
        if signals::has_come() {
            return Err(Error::failure("it got a signal, as from qdel"));
        }
        if self.script.resubmissions() >= self.resubmits_max {
            return Err(Error::failure(format!("--max-resubmits is {}", self.resubmits_max)));
        }
        let status =
            JobStatus::read(&self.root).filter(|own| own.generation > self.before.generation);
        let status = status.ok_or_else(|| {
            Error::failure("it did not get as far as its work; ask for more walltime")
        })?;
        if !matches!(
            status.stopped_by,
            Some(StopKind::Walltime | StopKind::Memory | StopKind::Program)
        ) {
            return Err(Error::failure(format!(
                "it was stopped by {}",
                status.cause.as_deref().unwrap_or("request")
            )));
        }
        let (mut next, nodes) = (self.script.clone(), memory_sharing_nodes());
        let asked = self.script.memory_bytes(nodes);
        match status.needs_memory_bytes.filter(|bytes| Some(*bytes) > asked) {
            Some(bytes) => {
                stdio::notice(&format!(
                    "the next job asks for {} on each node",
                    header::size(bytes)
                ));
                next.raise_memory(bytes, nodes);
            }
            None if self.is_stuck(&status) => {
                let remedy =
                    if status.needs_memory_bytes.is_some() { "memory" } else { "walltime" };
                return Err(Error::failure(format!(
                    "it has saved no new work; ask for more {remedy}"
                )));
            }
            None => {}
        }
        Ok(next)
    }

    /// Whether the job that has ended with `status` is known to have saved nothing new. Programs
    /// that keep their own checkpoints never are.
    fn is_stuck(&self, status: &JobStatus) -> bool {
        if status.saved_step.is_some() {
            // The step is that of the slowest worker, which may have finished long ago.
            return names::written_states(&self.root).pop() <= self.state_before;
        }
        // New work lowers the part if an app takes more rounds than it has declared, or if files
        // were lost. Without any, the same part has only been added up in another order.
        self.shows_progress
            && (status.saved == 0.0 || (status.saved - self.before.saved).abs() < 1e-12)
    }
}

/// How many nodes share the memory that the script asks for. Slurm gives a `mem` to each.
fn memory_sharing_nodes() -> Option<u64> {
    allocation::node_count().filter(|_| !environment::is_slurm()).map(|nodes| nodes.max(1) as u64)
}
