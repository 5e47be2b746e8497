//! What the master, the ranks and their workers say to each other under `hetrun.map`.

use hetrun_core::Error;
use hetrun_engine::os::codec::encode;
use hetrun_engine::protocol::{Comm, Down, Up};
use serde::{Deserialize, Serialize};

use super::record::Kind;
use crate::map::backlog::Progress;

/// What has become of a task that was started.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TaskEnd {
    pub(super) seconds: f32,
    pub(super) fate: Fate,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Fate {
    /// Its rank has its record.
    Recorded(Kind),
    /// It has cost its worker's life, as this text says.
    Fatal(Kind, String),
    /// Its worker was killed from outside, as this text says.
    Lost(String),
    /// The call's end has ended it.
    CutOff,
}

/// From the master to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToRank {
    Grant(Vec<u32>),
    /// The call is over: end any tasks, and answer with [`ToMaster::Clear`].
    Stop,
}

/// From a rank to the master.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToMaster {
    Progress(Progress<TaskEnd>),
    /// The rank cannot go on, or its caller has interrupted it.
    Failed(Error),
    /// The rank's last message of this call.
    Clear,
}

/// From a rank to a worker, which first gets the files of its claims and its results.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToWorker {
    /// A batch, with its number. A call's first comes with the function and the arguments.
    Run(u32, Vec<u32>),
    /// The call is over.
    Forget,
    Exit,
}

impl ToRank {
    pub(super) fn send(&self, comm: &mut Comm, rank: usize) {
        comm.send_down(rank, Down::Tool(encode(self)));
    }
}

impl ToMaster {
    pub(super) fn send(&self, comm: &mut Comm) {
        comm.send_up(Up::Tool(encode(self)));
    }
}
