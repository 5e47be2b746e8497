//! `status.json`: how the job in a checkpoint folder stands, whatever `mpirun` returned.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::json::{self, VERSION};
use crate::job::attempt::Attempt;
use crate::os::clock;

pub(super) const NAME: &str = "status.json";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Running,
    Stopped,
    Failed,
    Done,
}

/// What stopped a job, for programs. [`JobStatus::cause`] says it in words.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopKind {
    Signal,
    Walltime,
    StopFile,
    Memory,
    /// `hetrun launch` has paused the job, or replaced it.
    Launch,
    /// A user's program has exited with 75 of its own accord.
    Program,
    /// One that a later release knows.
    #[serde(other)]
    Other,
}

/// `docs/checkpoints.md` explains each field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobStatus {
    pub(crate) version: u32,
    pub state: State,
    pub generation: u64,
    pub(crate) time: f64,
    pub saved: f64,
    /// At the end of an `exec` whose workers save through hetrun, the step that is on disk, or 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved_step: Option<u64>,
    pub cause: Option<String>,
    /// None unless it is stopped, and in the files of earlier releases.
    pub stopped_by: Option<StopKind>,
    /// What one node should have, if the job stopped for want of memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs_memory_bytes: Option<u64>,
    /// The saved round from which a job has gone on and diverged. It outlasts later starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) diverged_from: Option<u32>,
    /// Whether it stopped for another job that `hetrun launch` had made ready.
    pub handed_over: bool,
    pub master_host: String,
    /// The hosts of the ranks that went silent.
    pub lost_hosts: Vec<String>,
    /// The start by `hetrun launch` that wrote this.
    pub attempt: Option<String>,
    /// The restarts of the launch, and under `exec` those of the group as well.
    pub restarts: u32,
}

impl JobStatus {
    pub fn read(root: &Path) -> Option<Self> {
        let status: Self =
            serde_json::from_slice(&json::read_small(&root.join(NAME)).ok()?).ok()?;
        (status.version > 0 && !status.master_host.is_empty()).then_some(status)
    }

    /// Whether a job has diverged since this `round`, the latest in the checkpoint, was saved.
    pub(super) fn has_diverged_from(&self, round: u32) -> bool {
        // The files of earlier releases say so only in words.
        let says_so = self.cause.as_ref().is_some_and(|cause| cause.contains("NaN or infinite"));
        self.diverged_from.map_or(says_so, |from| from == round)
    }

    /// Whether a job that this launch started wrote it.
    pub fn is_from_launch(&self, launch_id: &str) -> bool {
        self.attempt.as_ref().is_some_and(|id| id.starts_with(launch_id))
    }

    pub fn write(&mut self, root: &Path) -> io::Result<()> {
        (self.version, self.time) = (VERSION, clock::unix_time_s());
        json::write_json(&root.join(NAME), self)
    }
}

impl Attempt {
    /// The restart count with which this job begins, given the status that it finds.
    pub(crate) fn restarts_after(&self, earlier: Option<JobStatus>) -> u32 {
        let is_own = |status: &JobStatus| status.is_from_launch(self.launch_id());
        let was_planned = |status: &JobStatus| self.takes_over || status.state == State::Stopped;
        let carried = earlier
            .filter(is_own)
            .map(|status| status.restarts.saturating_add(u32::from(!was_planned(&status))));
        carried.unwrap_or(0).max(self.restarts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_of_an_earlier_or_a_later_release_opens() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        let earlier = JobStatus::read(&fixtures.join("checkpoint-v1/saved")).unwrap();
        assert_eq!((earlier.state, earlier.stopped_by), (State::Stopped, None));
        let later: JobStatus = serde_json::from_str(r#"{"stopped_by": "an eclipse"}"#).unwrap();
        assert_eq!(later.stopped_by, Some(StopKind::Other));
    }
}
