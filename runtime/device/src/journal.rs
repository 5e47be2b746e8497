//! Under `--trace`, what the one device of a worker process has done during its current order.
//!
//! Copies are made on several threads and deep inside the devices, so the journal belongs to the
//! process. Until it is opened, nothing here reads a clock.

use std::sync::{Mutex, OnceLock};

use hetrun_core::timeline::{Activity, Span, Tracks};

/// They must fit one message to the agent.
const SPANS_MAX: usize = 2000;

struct Journal {
    clock: fn() -> f64,
    tracks: Mutex<Tracks>,
}

static JOURNAL: OnceLock<Journal> = OnceLock::new();

/// Begins to record, by a `clock` that gives seconds. Call it before the device is opened.
pub fn open(clock: fn() -> f64) {
    JOURNAL.get_or_init(|| Journal { clock, tracks: Mutex::new(Tracks::new(SPANS_MAX)) });
}

/// The time, if the journal is open.
pub fn now_s() -> Option<f64> {
    JOURNAL.get().map(|journal| (journal.clock)())
}

fn with_tracks<T>(work: impl FnOnce(&mut Tracks) -> T) -> Option<T> {
    Some(work(&mut *JOURNAL.get()?.tracks.lock().ok()?))
}

/// Records `span`, if the journal is open.
pub fn record(activity: Activity, span: Span) {
    with_tracks(|tracks| tracks.push(activity, span));
}

/// Does `work`, and records it with that amount and range.
pub fn time<T>(activity: Activity, amount: f64, range: [u64; 2], work: impl FnOnce() -> T) -> T {
    let (start_s, outcome) = (now_s(), work());
    if let (Some(start_s), Some(end_s)) = (start_s, now_s()) {
        record(activity, Span { range, ..Span::new(start_s, end_s, amount) });
    }
    outcome
}

/// The range that names a layer.
pub(crate) fn layer(index: usize) -> [u64; 2] {
    [index as u64, index as u64 + 1]
}

/// All that has been recorded since the last call.
pub fn take() -> Vec<(Activity, Span)> {
    with_tracks(Tracks::take).unwrap_or_default()
}
