//! The field `timeline` of a report, whose version it shares.

use hetrun_core::timeline::{Activity, Span, Tracks};
use serde::{Deserialize, Serialize};

use super::activity::TrackKey;

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredTimeline {
    pub clock_error_s: f64,
    tracks: Vec<StoredTrack>,
}

#[derive(Debug, Serialize, Deserialize)]
struct StoredTrack {
    device: Option<usize>,
    activity: Activity,
    /// The start, the end, the busy time, the count and the amount.
    spans: Vec<(f64, f64, f64, u64, f64)>,
}

/// To whole nanoseconds, since further digits would only take room.
fn rounded(time_s: f64) -> f64 {
    (time_s * 1e9).round() / 1e9
}

impl StoredTimeline {
    pub fn new(tracks: &Tracks<TrackKey>, clock_error_s: f64) -> Self {
        let row = |it: &Span| {
            (rounded(it.start_s), rounded(it.end_s), rounded(it.busy_s), it.count, it.amount)
        };
        let tracks = tracks.tracks().map(|((device, activity), track)| StoredTrack {
            device,
            activity,
            spans: track.spans().iter().map(row).collect(),
        });
        Self { clock_error_s: rounded(clock_error_s), tracks: tracks.collect() }
    }

    pub fn spans(&self) -> impl Iterator<Item = (TrackKey, Span)> {
        self.tracks.iter().flat_map(|track| {
            track.spans.iter().map(|&(start_s, end_s, busy_s, count, amount)| {
                let span = Span { start_s, end_s, busy_s, count, amount, ..Span::default() };
                ((track.device, track.activity), span)
            })
        })
    }
}
