//! A plan as `hetrun pbs` uses it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use hetrun_core::perf_model::{Offer, Size};
use hetrun_core::{Error, Partition, cannot};
use rustix::process::{self, Signal};
use serde::{Deserialize, Serialize};

use super::PlanOptions;

/// What the user has fixed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wishes {
    pub(crate) deadline_s: Option<f64>,
    pub(crate) nodes: Option<usize>,
    pub(crate) ncpus: Option<usize>,
    pub(crate) ngpus: Option<usize>,
}

/// What to ask a batch system for. All but `nodes` and `walltime_s` is for each node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) nodes: usize,
    pub(crate) ncpus: usize,
    pub(crate) ngpus: usize,
    /// With the margin, in whole multiples of 64 MiB.
    pub(crate) memory_bytes: u64,
    /// With the margin, in whole minutes.
    pub(crate) walltime_s: u64,
    /// What the user should be told, such as that the job is far outside the history.
    #[serde(skip)]
    pub(crate) notes: Vec<String>,
}

impl Proposal {
    pub(super) fn new(chosen: &Offer, size: &Size, wishes: &PlanOptions) -> Self {
        // The next job of a chain also holds the sums that it inherits. An iterative one has that
        // copy anyway. The margin covers the rounding.
        let inherits = size.is_saved && size.rounds <= 1.0 && size.partition != Partition::Output;
        let inherited_bytes = if inherits { (8.0 * size.outputs) as u64 >> 26 << 26 } else { 0 };
        Self {
            nodes: chosen.allocation.nodes,
            ncpus: wishes.ncpus.unwrap_or(chosen.allocation.cores()),
            ngpus: wishes.ngpus.unwrap_or(chosen.allocation.gpus),
            memory_bytes: (chosen.memory_bytes() as u64).saturating_add(inherited_bytes),
            walltime_s: chosen.walltime_s() as u64,
            notes: Vec::new(),
        }
    }
}

/// Plans `command`, which is an app with its arguments and run options, or tells why it cannot.
/// The error [`Error::is_input`] if the job's arguments or input are bad.
///
/// This runs `hetrun plan`, whose workers must be started with its own arguments.
pub(crate) fn propose(command: &[OsString], wishes: Wishes) -> Result<Proposal, Error> {
    #[derive(Deserialize)]
    struct Answer {
        proposal: Option<Proposal>,
        notes: Vec<String>,
    }
    let counts = [("nodes", wishes.nodes), ("ncpus", wishes.ncpus), ("ngpus", wishes.ngpus)];
    let mut plan = Command::new(std::env::current_exe().map_err(cannot("find this program"))?);
    // SAFETY: the closure makes one system call, which is safe between a fork and an exec.
    unsafe { plan.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let output = plan
        .args(["plan", "--json"])
        .args(wishes.deadline_s.map(|deadline_s| format!("--deadline={deadline_s}")))
        .args(counts.iter().filter_map(|(name, count)| Some(format!("--{name}={}", (*count)?))))
        .arg("--")
        .args(command)
        .stdin(Stdio::null())
        .output()
        .map_err(cannot("run hetrun plan"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let answer = serde_json::from_slice::<Answer>(&output.stdout);
    match answer.ok().filter(|_| output.status.success()) {
        Some(Answer { proposal: Some(proposal), .. }) => {
            let warnings = stderr.lines().filter_map(|line| line.strip_prefix("hetrun: warning: "));
            Ok(Proposal { notes: warnings.map(String::from).collect(), ..proposal })
        }
        Some(Answer { proposal: None, notes }) => Err(Error::failure(notes.join("; "))),
        None => {
            let cause =
                stderr.split_once("error: ").map_or(&*stderr, |(_, cause)| cause).trim_end();
            let is_input = output.status.code() == Some(2);
            Err(if is_input { Error::input(cause) } else { Error::failure(cause) })
        }
    }
}
