//! What the master and the agents say to each other.
//!
//! Messages between two parties arrive in order, and never leave their generation, which is one
//! MPI job. Each names its round, and the work in one from an earlier round is dropped.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::UnitSet;

/// From the master to one device's agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToAgent {
    /// The round that the master is in.
    pub round: u32,
    /// What it wants.
    pub directive: Directive,
    /// The agent reports so many times less often, and asks so many times earlier.
    pub interval_scale: f64,
}

/// What the master wants of an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Directive {
    /// The agent now owns these units.
    Grant(Grant),
    /// There is nothing more for now: finish, commit everything, and do not ask again. A grant
    /// comes unasked if some other device gives work back.
    Drain,
    /// Give back the units that have not been begun, since an idle device would finish them sooner.
    /// If the worker is frozen, release all that is not committed.
    Recall,
}

/// Units for one order to a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// The units, never empty.
    pub units: Range<u64>,
    /// Whether they are known to kill workers, so that a failure costs the device no restart.
    pub is_trial: bool,
    /// Whether they, or a chunk that held them, have killed a worker.
    pub is_suspect: bool,
}

impl Grant {
    pub(crate) fn count(&self) -> u64 {
        self.units.end - self.units.start
    }
}

/// From one device's agent to the master.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToMaster {
    /// The round that the agent is in.
    pub round: u32,
    /// Whether the device can take work. This holds across rounds.
    pub readiness: Readiness,
    /// How the device is doing.
    pub status: Status,
    /// Units added to the local output since the last message.
    pub committed: UnitSet,
    /// Units that the agent owned, and has lost along with its worker or its partial.
    pub released: UnitSet,
    /// Units that the agent gives back before any work was done on them.
    pub returned: UnitSet,
    /// The units that the worker was computing when it failed, and how it failed.
    pub failure: Option<(UnitSet, Fault)>,
    /// Whether the agent wants a grant. The master answers every request.
    pub request: bool,
}

/// Whether a device can take work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Readiness {
    /// It takes grants, and will begin when its worker is up.
    #[default]
    Starting,
    /// It takes no grants until its worker is up, so that nothing waits for a slow start.
    Joining,
    /// Its worker is up.
    Ready,
    /// It was recalled, and its worker has not answered since.
    Away,
    /// It is out of restarts.
    Retired,
}

impl Readiness {
    pub(crate) fn takes_grants(self) -> bool {
        matches!(self, Self::Starting | Self::Ready)
    }
}

/// What a worker's failure says about the chunk that it was computing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Nothing: another process killed or stopped it.
    Outside,
    /// The chunk may be to blame: the worker crashed, exited, hung or met a GPU error.
    Own,
    /// The chunk may have been too large for the memory.
    Memory,
    /// Nothing: the device cannot run this job at all, so a new worker would fare no better.
    Unfit,
}

/// A device's progress in the current round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Recent units per second, once some work has been timed.
    pub rate: Option<f64>,
    /// Units computed and not lost, the finished part of the current chunk included.
    pub computed: f64,
    /// Time that the worker has spent computing and handing over.
    pub busy_s: f64,
    /// How long the rest of its units should take.
    pub left_s: f64,
    /// For how long the worker has been silent beyond the time that its order should have taken.
    pub overdue_s: f64,
    /// Whether the worker has run past its chunk's time, and all its threads are still busy. The
    /// device then takes no grants, and its rate says nothing about when it will.
    pub is_overrun: bool,
}
