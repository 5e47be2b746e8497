//! A running job: its ranks, workers, checkpoints and records.
//!
//! This crate is internal to hetrun and may change in any release, except for the items that the
//! `hetrun` crate exports. `docs/architecture.md` shows its layout.

#![allow(missing_docs, reason = "most items are public only for the other crates of hetrun")]

pub mod checkpoint;
pub mod cluster;
pub mod comm;
pub mod job;
pub mod master;
pub mod os;
pub mod protocol;
pub mod rank;
pub mod records;
pub mod session;
pub mod worker;
