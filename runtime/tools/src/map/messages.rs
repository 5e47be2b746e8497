//! What the master, the ranks and their runners say to each other under `map`.

use std::ffi::OsString;

use hetrun_engine::os::codec::encode;
use hetrun_engine::protocol::{Down, Up};
use hetrun_engine::worker::orders::Reply;
use serde::{Deserialize, Serialize};

use super::backlog::Progress;

/// A rank's tasks may run for this long after it has sent a [`RankMessage::Renew`] that the master
/// has answered. Then their runners suspend them, so a late answer costs only time.
pub(super) const LEASE_S: f64 = 3.0;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Task {
    pub(super) row: u32,
    pub(super) words: Vec<OsString>,
}

/// A place for one task at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Slot {
    /// Its device's place in the job's list.
    pub(super) device: usize,
    pub(super) kind: String,
    pub(super) cpus: Vec<u32>,
    pub(super) variables: Vec<(String, String)>,
}

/// How the running tasks are ended when the job stops.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Notice {
    /// Until SIGTERM.
    pub(super) patience_s: f64,
    /// From then until SIGKILL.
    pub(super) grace_s: f64,
}

/// What has become of a task that was started. All its processes have gone.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TaskEnd {
    pub(super) seconds: f64,
    pub(super) verdict: Verdict,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Verdict {
    Finished(Finished),
    /// The job's stop has ended it, so its status means nothing.
    CutOff,
    /// Its runner has died, for this reason.
    Lost(String),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Finished {
    /// As a shell would give it.
    pub(super) status: u8,
    pub(super) output: String,
    /// Unless it succeeded: how it ended, and the end of its stderr.
    pub(super) failure: Option<String>,
    /// What was not kept of its output or its work, and why.
    pub(super) omissions: Vec<String>,
}

/// From the master to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum MasterMessage {
    /// Look for the program, start the runners, and answer with [`RankMessage::Ready`].
    Assign {
        slots: Vec<Slot>,
        program: Option<OsString>,
    },
    Grant(Vec<Task>),
    Renewed,
    /// Start no more tasks, end the others, and answer with [`RankMessage::Clear`].
    Stop(Notice),
}

/// From a rank to the master.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RankMessage {
    Ready,
    Renew,
    Progress(Progress<TaskEnd>),
    /// No task runs here, and all ends have been reported.
    Clear,
}

/// From a rank to a runner, after its [`Slot`]. Leases are the seconds that are left.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RunnerOrder {
    /// Answered at the task's end.
    Run {
        task: Task,
        lease_s: f64,
    },
    /// Answered at once, so that orders cannot pile up before a runner that is held up.
    Renew {
        lease_s: f64,
    },
    Stop(Notice),
}

/// From a runner to its rank.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RunnerReply {
    Renewed,
    Ended(TaskEnd),
}

impl MasterMessage {
    pub(super) fn packet(&self) -> Down {
        Down::Tool(encode(self))
    }
}

impl RankMessage {
    pub(super) fn packet(&self) -> Up {
        Up::Tool(encode(self))
    }
}

impl RunnerReply {
    pub(super) fn reply(&self) -> Reply {
        Reply::Tool(encode(self))
    }
}
