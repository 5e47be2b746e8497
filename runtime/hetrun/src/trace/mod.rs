//! Records who did what and when, for `--trace` and for the timeline in `--report`.
//!
//! ```text
//! worker: journal ──reply──► agent: Recorder ──MPI──► master: Timeline ──► trace, report
//! ```
//!
//! Each keeps a bounded number of spans. Times are those of the node's monotonic clock until the
//! job ends; then the master converts them all to its own. Without either option none of the three
//! exists, and no packet is sent.

pub(crate) mod clocks;
pub(crate) mod perfetto;
mod recorder;
pub(crate) mod stored;
mod timeline;

use hetrun_core::timeline::Activity;
use hetrun_core::{Chunk, Layout, Partition};

pub(crate) use self::recorder::Recorder;
pub(crate) use self::timeline::{Finished, Timeline};
use crate::RunOptions;

/// The device that a track belongs to, or none for the master, and what it shows.
pub(crate) type TrackKey = (Option<usize>, Activity);

fn is_wanted(options: &RunOptions) -> bool {
    options.trace.is_some() || options.report.is_some()
}

/// Has this worker process record its chunks and copies, under `--trace`.
pub(crate) fn open_journal(options: &RunOptions) {
    if options.trace.is_some() {
        hetrun_device::journal::open(clocks::now_s);
    }
}

/// What tells `chunk` from the others of its round.
pub(crate) fn range_of(chunk: &Chunk, layout: &Layout) -> [u64; 2] {
    let range = if layout.partition == Partition::Output { &chunk.outputs } else { &chunk.items };
    [range.start as u64, range.end as u64]
}

/// One turn at `activity`, as users read it.
pub(crate) fn name(activity: Activity) -> &'static str {
    match activity {
        Activity::StartUp => "start-up",
        Activity::Round => "round",
        Activity::Step => "step",
        Activity::Finish => "finish",
        Activity::WorkerStart => "worker start",
        Activity::Worker => "worker",
        Activity::Chunk => "chunk",
        Activity::Lost => "lost work",
        Activity::HandOver => "hand-over",
        Activity::Upload => "upload",
        Activity::Download => "download",
        Activity::LayerFetch => "layer fetch",
        Activity::LayerWait => "layer wait",
        Activity::Checkpoint => "checkpoint",
        Activity::Reduce => "reduce",
        Activity::Failure => "failure",
        Activity::Recall => "recall",
        Activity::Other => "other",
    }
}

/// Whether `activity` is a moment, and has no length.
pub(crate) fn is_instant(activity: Activity) -> bool {
    matches!(activity, Activity::Failure | Activity::Recall)
}

/// What the amounts of `activity` count.
pub(crate) fn unit(activity: Activity) -> &'static str {
    if matches!(activity, Activity::Chunk | Activity::Lost) { "pairs" } else { "bytes" }
}
