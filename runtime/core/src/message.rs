//! What the master and the agents say to each other.
//!
//! Messages between two parties arrive in order. Each names its round, and one from an earlier
//! round is dropped.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::UnitSet;

/// From the master to one device's agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// The agent now owns these units.
    Grant {
        /// The round that the units belong to.
        round: u32,
        /// The units, never empty.
        units: Range<u64>,
    },
    /// No grant will follow in this round: finish, and commit everything.
    Drain {
        /// The round that is ending.
        round: u32,
    },
}

/// From one device's agent to the master.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToMaster {
    /// The round that the agent is in.
    pub round: u32,
    /// How the device is doing.
    pub status: Status,
    /// Units added to the local output since the last message.
    pub committed: UnitSet,
    /// Whether the agent wants a grant. The master answers every request exactly once.
    pub request: bool,
}

/// A device's progress in the current round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Recent units per second, once some work has been timed.
    pub rate: Option<f64>,
    /// Units computed, the finished part of the current chunk included.
    pub computed: f64,
    /// Time that the worker has spent computing and handing over.
    pub busy_s: f64,
}
