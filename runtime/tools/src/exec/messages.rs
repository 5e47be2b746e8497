//! What the master, the ranks and their subreapers say to each other under `exec`.

use std::ffi::OsString;
use std::time::Duration;

use hetrun_core::WorkerState;
use hetrun_device::OffloadStats;
use hetrun_engine::os::codec::encode;
use hetrun_engine::protocol::{Down, Failure, Up};
use hetrun_engine::worker::logs::Logs;
use hetrun_engine::worker::orders::Reply;
use serde::{Deserialize, Serialize};

use super::state::messages as state;
use crate::programs::unpack;

/// One copy of the program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkerAssignment {
    /// Its global rank.
    pub(crate) worker: usize,
    /// The prefix of its lines under `--tee`.
    pub(crate) name: String,
    pub(crate) cpus: Vec<u32>,
    pub(crate) threads: usize,
    /// How many workers its node has.
    pub(crate) node_workers: usize,
    /// The variables that every attempt has.
    pub(crate) variables: Vec<(String, String)>,
}

/// Where an attempt's workers find each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub(crate) address: String,
    pub(crate) port: u16,
}

/// From the master to a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum MasterMessage {
    TellRole,
    Assign {
        assignments: Vec<WorkerAssignment>,
        is_one_node: bool,
    },
    /// End the programs within this time, and answer with [`RankMessage::Clear`].
    Clear(Duration),
    Start {
        attempt: u32,
        endpoint: Endpoint,
    },
    /// For the holder of this worker's state.
    State(usize, state::Order),
}

/// From a rank to the master.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RankMessage {
    Role(String),
    /// A program has ended unasked.
    Ended {
        attempt: u32,
        worker: usize,
        failure: Option<Failure>,
    },
    /// No program runs here. The rank of worker 0 adds a fresh endpoint.
    Clear {
        endpoint: Option<Endpoint>,
        states: Vec<(usize, WorkerState)>,
    },
    /// What offload has done in the start of this worker that is over.
    Offload(usize, OffloadStats),
    /// From the holder of this worker's state.
    State(usize, state::Report),
}

/// From a worker to its rank.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WorkerMessage {
    /// Its totals so far. This is not answered.
    Offload(OffloadStats),
    State(state::Request),
}

/// One start of a program.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ProgramStart {
    pub(super) words: Vec<OsString>,
    pub(super) variables: Vec<(String, String)>,
    pub(super) cpus: Vec<u32>,
    pub(super) threads: usize,
    pub(super) logs: Option<Logs>,
}

/// From a rank to a subreaper.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ProgramOrder {
    /// Start a user's program. This is answered twice: at its start and at its end.
    Run(Box<ProgramStart>),
    /// End that program, if it still runs, and kill it after this long. This is not answered.
    End(Duration),
}

/// From a subreaper to its rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ProgramState {
    /// The program runs, with this process ID.
    Running(u32),
    /// It could not be started, for this reason.
    Unstartable(String),
    /// It has ended, and so has all that it started. Unless it succeeded, this is why.
    Ended(Option<String>),
}

impl MasterMessage {
    pub(crate) fn packet(&self) -> Down {
        Down::Tool(encode(self))
    }
}

impl RankMessage {
    pub(crate) fn packet(&self) -> Up {
        Up::Tool(encode(self))
    }
}

impl ProgramState {
    pub(crate) fn reply(&self) -> Reply {
        Reply::Tool(encode(self))
    }

    /// The state in what a subreaper has answered, if it has.
    pub(crate) fn of(reply: Option<Reply>) -> Option<Self> {
        if let Some(Reply::Tool(bytes)) = reply { Some(unpack(&bytes)) } else { None }
    }
}
