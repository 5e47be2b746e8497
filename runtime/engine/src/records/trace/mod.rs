//! Records who did what and when, for `--trace` and for the timeline in `--report`.
//!
//! ```text
//! worker: journal ──reply──► agent: Recorder ──MPI──► master: Timeline ──► trace, report
//! ```
//!
//! Each keeps a bounded number of spans. Times are those of the node's monotonic clock until the
//! job ends; then the master converts them all to its own. Without either option none of the three
//! exists, and no packet is sent.

pub mod activity;
pub mod clocks;
pub mod recorder;
pub mod stored;
pub mod timeline;
