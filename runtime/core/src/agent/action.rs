//! What an agent tells its driver to do, and what it hears back about a worker's order.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::supervisor::WorkerState;
use crate::{ToMaster, UnitSet};

/// What the agent wants its driver to do.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send this to the master.
    Send(ToMaster),
    /// End the worker if there is one, start another, and name this incarnation in all that is
    /// heard from it.
    Start(u32),
    /// Have the worker add some units to its partial.
    Compute(Compute),
    /// Have the worker finish its partial, so that the agent can commit it.
    HandOver,
    /// Make the partial that was handed over, of these units, part of the local output.
    Commit(UnitSet),
    /// Ask the worker to begin no more units of its order, and to reply as soon as it can.
    EndEarly,
    /// The same, but all that the worker has summed will be dropped.
    Cancel,
    /// Kill the worker, which has shown no progress for this long, and report that it failed.
    Kill {
        /// The time since its last progress.
        silent_s: f64,
    },
    /// Tell the user that some of these units are taking long. The worker goes on.
    Warn {
        /// The units.
        units: Range<u64>,
        /// How long they have taken.
        silent_s: f64,
    },
    /// The worker's health has changed.
    Enter(WorkerState),
}

/// An order to compute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compute {
    /// The new units. With none, the worker replies when it has finished some that are under way.
    pub units: Range<u64>,
    /// How many units of earlier orders are still under way.
    pub under_way_units: u64,
    /// Whether the order begins a partial. Unless units are under way, the worker then drops all
    /// that it has.
    pub is_first: bool,
    /// Whether the units may have killed a worker before. The worker must then leave none under way
    /// when it replies, so that a crash can be blamed on this order.
    pub is_suspect: bool,
    /// Whether they are known to hold a unit that does. Such an order never ends early.
    pub is_trial: bool,
}

/// What a worker has not finished when it replies. All else that it was given is in its partial.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unfinished {
    /// The end of its order, which it has not begun and never will.
    pub returned: Range<u64>,
    /// What its threads are still computing, of this order and of earlier ones.
    pub under_way: Vec<Range<u64>>,
    /// Whether that keeps all of its threads busy.
    pub is_full: bool,
}
