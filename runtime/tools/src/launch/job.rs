//! One start of `mpirun`, and what has become of it.

use std::path::Path;

use hetrun_core::STOPPED;
use hetrun_engine::checkpoint::lease;
use hetrun_engine::checkpoint::names::newest_generation;
use hetrun_engine::checkpoint::status::{JobStatus, State, StopKind};
use hetrun_engine::os::descendants;
use hetrun_engine::os::signals::SIGNALS;
use rustix::process::Signal;

use super::mpirun::RankLayout;
use super::process_group::ProcessGroup;

/// How long an `mpirun` may linger after its job has recorded its end.
pub(super) const LINGER_S: f64 = 10.0;
/// How long a job may outlive a launcher that was signalled.
const SAVE_GRACE_S: f64 = 5.0;

/// How a job has ended.
pub(super) enum JobEnd {
    /// For good, and the user has been told why. The launch exits with this.
    Final(u8),
    /// Through a fault that a new start may cure.
    Lost(String),
}

/// The times after which a job counts as lost.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    pub(super) start_s: f64,
    pub(super) heartbeat_s: f64,
}

pub(super) struct LaunchedJob {
    pub(super) id: String,
    pub(super) layout: RankLayout,
    pub(super) mpirun: ProcessGroup,
    /// The newest generation when it was started.
    generation_before: Option<u64>,
    /// When it was started, by the wall clock of the deadline.
    pub(super) launched_s: f64,
    /// Whether it has claimed the checkpoint folder.
    pub(super) has_started: bool,
    heartbeat: Option<(u64, Vec<u8>)>,
    /// When it was started, or when its heartbeat last changed.
    pub(super) alive_s: f64,
    ended_s: Option<f64>,
}

impl LaunchedJob {
    pub(super) fn new(
        id: String,
        layout: RankLayout,
        mpirun: ProcessGroup,
        root: &Path,
        launched_s: f64,
        now_s: f64,
    ) -> Self {
        let generation_before = newest_generation(root);
        Self {
            id,
            layout,
            mpirun,
            generation_before,
            launched_s,
            has_started: false,
            heartbeat: None,
            alive_s: now_s,
            ended_s: None,
        }
    }

    /// The folder's status, if this job wrote it.
    pub(super) fn status(&self, root: &Path) -> Option<JobStatus> {
        JobStatus::read(root).filter(|status| status.attempt.as_ref() == Some(&self.id))
    }

    /// How it has ended, if it has. Only for the job that holds the folder, or is the next to.
    pub(super) fn poll(&mut self, root: &Path, timeouts: Timeouts, now_s: f64) -> Option<JobEnd> {
        // The status is read second, so that it is final if the launcher has ended.
        let (code, status) = (self.mpirun.poll(), self.status(root));
        if !self.has_started && (status.is_some() || self.has_claimed(root)) {
            (self.has_started, self.alive_s) = (true, now_s);
        }
        if self.has_started {
            let heartbeat = lease::heartbeat(root);
            // On a full disk, or without the folder, only the other ranks can notice a silent master.
            if heartbeat.is_none() || heartbeat != self.heartbeat {
                (self.heartbeat, self.alive_s) = (heartbeat, now_s);
            }
        }
        let status = status.unwrap_or_default();
        let cause = status.cause.unwrap_or_default();
        let end = match status.state {
            State::Failed if !status.lost_hosts.is_empty() => return Some(JobEnd::Lost(cause)),
            // The launch was not signalled itself, so a node is going down or was taken away.
            State::Stopped if status.stopped_by == Some(StopKind::Signal) || status.handed_over => {
                JobEnd::Lost(format!("the job was stopped by {cause}"))
            }
            State::Stopped => JobEnd::Final(STOPPED),
            State::Failed => JobEnd::Final(code.filter(|code| *code == 2).map_or(1, |_| 2)),
            State::Done => JobEnd::Final(0),
            State::Running => return self.poll_unfinished(root, code, timeouts, now_s),
        };
        let lingered_s = now_s - *self.ended_s.get_or_insert(now_s);
        if lingered_s > 1.0 {
            // A launcher that has been stopped still holds the job's last output.
            descendants::signal_descendants(&[Signal::CONT]);
        }
        (code.is_some() || lingered_s > LINGER_S).then_some(end)
    }

    /// Whether the job has claimed the folder, or may have done so before its file system went.
    fn has_claimed(&mut self, root: &Path) -> bool {
        let newest = newest_generation(root);
        // A folder that has been emptied counts from 1 again.
        self.generation_before = self.generation_before.min(newest);
        newest > self.generation_before || root.parent().is_some_and(|above| !above.exists())
    }

    fn poll_unfinished(
        &mut self,
        root: &Path,
        code: Option<i32>,
        timeouts: Timeouts,
        now_s: f64,
    ) -> Option<JobEnd> {
        let silent_s = now_s - self.alive_s;
        let is_replaced = |job: &Self| {
            JobStatus::read(root).is_some_and(|status| {
                Some(status.generation) > job.generation_before
                    && status.attempt.as_ref() != Some(&job.id)
            })
        };
        let cause = match code {
            Some(0) if self.mpirun.may_hide_loss && lease::is_held(root) => {
                "mpirun ended before the job did".into()
            }
            // It could not write its status. But a job that was replaced exits with 0 as well.
            Some(code @ (0 | 75)) if self.has_started && !is_replaced(self) => {
                return Some(JobEnd::Final(code as u8));
            }
            // The walltime came while it was reading its input.
            Some(75) if !self.has_started => return Some(JobEnd::Final(STOPPED)),
            // A site's wrapper script dies of such a signal at once, while the ranks are still saving.
            Some(code)
                if SIGNALS.contains(&(code - 128))
                    && lease::is_held(root)
                    && now_s < *self.ended_s.get_or_insert(now_s) + SAVE_GRACE_S =>
            {
                return None;
            }
            // Some launchers also exit with 2 when a rank dies of SIGINT.
            Some(2) if !self.has_started => return Some(JobEnd::Final(2)),
            Some(code) => format!("mpirun exited with {code}"),
            None if self.has_started && silent_s > timeouts.heartbeat_s => {
                format!("the master has been silent for {silent_s:.0} s")
            }
            None if silent_s > timeouts.start_s => {
                format!("the job has not started in {silent_s:.0} s")
            }
            None => return None,
        };
        Some(JobEnd::Lost(cause))
    }
}
