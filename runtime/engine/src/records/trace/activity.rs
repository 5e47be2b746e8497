//! What a timeline shows, and under which names.

use hetrun_core::timeline::Activity;

use crate::job::options::RunOptions;

/// The device that a track belongs to, or none for the master, and what it shows.
pub type TrackKey = (Option<usize>, Activity);

pub(crate) fn is_wanted(options: &RunOptions) -> bool {
    options.trace.is_some() || options.report.is_some()
}

/// One turn at `activity`, as users read it.
pub fn name(activity: Activity) -> &'static str {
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
pub fn is_instant(activity: Activity) -> bool {
    matches!(activity, Activity::Failure | Activity::Recall)
}

/// What the amounts of `activity` count.
pub fn unit(activity: Activity) -> &'static str {
    if matches!(activity, Activity::Chunk | Activity::Lost) { "pairs" } else { "bytes" }
}
