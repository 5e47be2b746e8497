//! The logic of a hetrun job: who computes what, and when it counts.
//!
//! [`Master`] and [`Agent`] are state machines. They take events and the time, and give out
//! actions. MPI drives them in production, and a seeded simulator drives them in tests.
//!
//! Work is counted in *units*, which a [`Layout`] turns into items and outputs.
//!
//! This crate is internal to hetrun and may change in any release.

#![forbid(unsafe_code)]

mod agent;
mod error;
mod fixed_point;
mod fold;
pub mod group;
mod join;
mod layout;
mod ledger;
mod master;
pub mod memory_guard;
mod message;
pub mod offload;
mod pacing;
pub mod perf_model;
mod rate;
pub mod recovery;
pub mod scaling;
mod schedule;
pub mod timeline;

use std::ops::Range;

pub use agent::{Action, Agent, Compute, Supervision, Unfinished, WorkerState};
pub use error::{Error, ErrorKind, STOPPED, cannot};
pub use fixed_point::FixedPoint;
pub use fold::{Fold, Number, Reduction};
pub use join::Join;
pub use layout::{Chunk, ItemCosts, Layout, Partition, Shape, Work};
pub use master::{FatalFailure, Master};
pub use message::{Directive, Fault, Grant, Readiness, Status, ToAgent, ToMaster};
pub use schedule::{PriorRate, Schedule, apportion};

/// A device's position in the job's list of devices.
pub type DeviceId = usize;

/// A set of units, stored as ranges.
pub type UnitSet = rangemap::RangeSet<u64>;

/// How many units the set holds.
pub fn count_units(set: &UnitSet) -> u64 {
    set.iter().map(|range| range.end - range.start).sum()
}

/// `range` in consecutive pieces of `most` each, but for the last.
pub fn cut(range: Range<usize>, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}
