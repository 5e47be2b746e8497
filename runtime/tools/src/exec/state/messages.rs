//! What a worker, its holder and the keeper say to each other.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::folder::{Inheritance, StoredSegment};

/// In place of a slot's number: the state that the job has found on disk.
pub(super) const INHERITED: usize = 2;

/// Named bytes in a slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(super) name: String,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

/// A worker has reached the end of a step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(super) step: u64,
    /// Whether the script wants a copy of this very step.
    pub(super) is_forced: bool,
    /// Whether the worker is in a process group, whose members must all resume from one step.
    pub(super) is_in_step: bool,
}

/// From a worker to its holder. Each is answered.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Asks for the state to resume from.
    Restore,
    /// Copies of about so many bytes will follow.
    Prepare(u64),
    Step(Call),
    /// After [`Answer::Copy`], asks for a file with room for so many bytes.
    Begin(u64),
    /// The copy is in that file, or has failed for this reason.
    End(Result<Vec<Segment>, String>),
    /// The state does not fit the script, and no restart can change that.
    Refuse(String),
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer<'a> {
    GoOn,
    Copy,
    Stop,
    /// This comes with the slot's file.
    InMemory {
        step: u64,
        segments: &'a [Segment],
    },
    /// This comes with the open folder.
    OnDisk(&'a Inheritance),
    Error(String),
}

/// From the keeper to a holder.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// The state in this folder is the slot [`INHERITED`].
    Inherit(OsString, Inheritance),
    /// The worker is about to start, with the state in this slot.
    Resume(Option<usize>),
    /// Let no step pass, and answer with [`Report::Passed`].
    Hold,
    /// Have the worker copy its next step to the slot. If it is in step, that must be `after` this.
    Copy {
        after: Option<u64>,
        slot: usize,
    },
    /// The job is stopping, so keep the worker waiting once it has copied.
    WaitAfterCopy,
    /// Let a worker that waits go on.
    Release,
    Stop,
    Write {
        slot: usize,
        folder: OsString,
    },
}

/// From a holder to the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Joined,
    /// The worker's longest step so far has taken so many seconds.
    Pace(f64),
    /// The worker waits for a copy to be ordered.
    Wanted,
    /// The last step that has passed, if the worker is in step.
    Passed(Option<u64>),
    /// What the slot held is no longer whole.
    Begun,
    Copied(Result<Copied, String>),
    Written(Result<Vec<StoredSegment>, String>),
    Refused(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Copied {
    pub(super) call: Call,
    pub(super) bytes: u64,
    pub(super) duration_s: f64,
    pub(super) is_waiting: bool,
}
