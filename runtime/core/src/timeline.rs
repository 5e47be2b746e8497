//! What a device or the master did and when, in bounded memory.
//!
//! A [`Track`] that is full merges its neighbours instead of dropping any. So it always covers the
//! whole run, and its totals stay exact.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Something that takes time. Reports store these names, and `docs/monitoring.md` explains them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// The master starts MPI, and reads and hands out the input.
    StartUp,
    /// The master hands out a round's work.
    Round,
    /// The app makes the next round from a sum.
    Step,
    /// The app writes its result.
    Finish,
    /// A worker is started, opens its device and compiles its kernel.
    WorkerStart,
    /// A worker lives. An event log tells no more than that.
    Worker,
    /// Work that was committed. Its amount is in pairs.
    Chunk,
    /// Work that a failure, a recall or a stop threw away.
    Lost,
    /// A worker completes its partial.
    HandOver,
    /// A copy to a GPU, or of activations back to a CPU device. The amounts of copies are in bytes.
    Upload,
    /// A copy from a GPU, or of activations to a CPU device's slow tier.
    Download,
    /// A copy of a layer from the slow tier.
    LayerFetch,
    /// The computing waits for such a copy.
    LayerWait,
    /// A save, from its start until it is on disk or has failed.
    Checkpoint,
    /// The local outputs are joined.
    Reduce,
    /// The moment at which a worker's failure was seen.
    Failure,
    /// The moment at which the master took a straggler's work back.
    Recall,
    /// One that a later release knows.
    #[serde(other)]
    Other,
}

/// One or more turns at an activity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// When the first began.
    pub start_s: f64,
    /// When the last ended.
    pub end_s: f64,
    /// The time that they took, without the gaps between them.
    pub busy_s: f64,
    /// How many they are.
    pub count: u64,
    /// The pairs or bytes in all of them.
    pub amount: f64,
    /// The round of the first, or zero.
    pub round: u32,
    /// The items, outputs or layer of a single turn. Else it is empty.
    pub range: [u64; 2],
}

impl Span {
    /// A single turn.
    pub fn new(start_s: f64, end_s: f64, amount: f64) -> Self {
        let end_s = end_s.max(start_s);
        Self { start_s, end_s, busy_s: end_s - start_s, count: 1, amount, ..Self::default() }
    }

    /// The same on another clock, to which `convert` takes a time.
    pub fn on_clock(self, convert: impl Fn(f64) -> f64) -> Self {
        Self { start_s: convert(self.start_s), end_s: convert(self.end_s), ..self }
    }

    fn absorb(&mut self, later: &Self) {
        (self.end_s, self.range) = (later.end_s, [0; 2]);
        self.busy_s += later.busy_s;
        self.count += later.count;
        self.amount += later.amount;
    }
}

/// The spans of one activity, in order and without overlap.
#[derive(Clone, Debug, Default)]
pub struct Track {
    spans: Vec<Span>,
    /// Time is cut into cells of this length from the first span on, and the spans that begin in
    /// one cell are merged. Zero until the track has been full.
    cell_s: f64,
}

impl Track {
    /// Oldest first.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    fn push(&mut self, mut span: Span) {
        let origin_s = self.spans.first().map_or(0.0, |first| first.start_s);
        let cell = |span: &Span| ((span.start_s - origin_s) / self.cell_s).floor();
        if let Some(last) = self.spans.last_mut() {
            // A GPU's clock and the host's may disagree by a little.
            span.start_s = span.start_s.max(last.end_s);
            span.end_s = span.end_s.max(span.start_s);
            if self.cell_s > 0.0 && cell(last) == cell(&span) {
                return last.absorb(&span);
            }
        }
        self.spans.push(span);
    }

    fn fit(&mut self, spans_max: usize) {
        while self.spans.len() > spans_max.max(1) {
            let extent_s = self.spans[self.spans.len() - 1].start_s - self.spans[0].start_s;
            self.cell_s = (2.0 * self.cell_s).max(extent_s / self.spans.len() as f64).max(1e-9);
            std::mem::take(&mut self.spans).into_iter().for_each(|span| self.push(span));
        }
    }
}

/// Tracks by `K`, with a limit on the spans of all together. The longest give way first, and each
/// keeps one span at least.
#[derive(Clone, Debug)]
pub struct Tracks<K = Activity> {
    tracks: BTreeMap<K, Track>,
    spans: usize,
    spans_max: usize,
    track_spans_max: usize,
}

impl<K: Ord + Copy> Tracks<K> {
    /// Empty ones.
    pub fn new(spans_max: usize) -> Self {
        Self { tracks: BTreeMap::new(), spans: 0, spans_max, track_spans_max: spans_max }
    }

    /// Adds a span behind the others of its track. Its times must be finite.
    pub fn push(&mut self, key: K, span: Span) {
        let track = self.tracks.entry(key).or_default();
        self.spans -= track.spans.len();
        track.push(span);
        track.fit(self.track_spans_max);
        self.spans += track.spans.len();
        while self.spans > self.spans_max && self.track_spans_max > 1 {
            self.track_spans_max = self.track_spans_max * 3 / 4;
            self.tracks.values_mut().for_each(|track| track.fit(self.track_spans_max));
            self.spans = self.tracks.values().map(|track| track.spans.len()).sum();
        }
    }

    /// The number of spans.
    pub fn len(&self) -> usize {
        self.spans
    }

    /// Whether there is no span.
    pub fn is_empty(&self) -> bool {
        self.spans == 0
    }

    /// In the order of their keys.
    pub fn tracks(&self) -> impl Iterator<Item = (K, &Track)> {
        self.tracks.iter().map(|(key, track)| (*key, track))
    }

    /// Track by track.
    pub fn spans(&self) -> impl Iterator<Item = (K, Span)> {
        self.tracks().flat_map(|(key, track)| track.spans.iter().map(move |span| (key, *span)))
    }

    /// Takes all spans out, and starts afresh.
    pub fn take(&mut self) -> Vec<(K, Span)> {
        std::mem::replace(self, Self::new(self.spans_max)).spans().collect()
    }
}

impl<K: Ord + Copy> Extend<(K, Span)> for Tracks<K> {
    fn extend<I: IntoIterator<Item = (K, Span)>>(&mut self, spans: I) {
        spans.into_iter().for_each(|(key, span)| self.push(key, span));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_busy_track_gives_way_and_a_quiet_one_stays_exact() {
        let mut tracks = Tracks::new(1000);
        for step in 0..1_000_000 {
            let at_s = f64::from(step);
            tracks.push(Activity::Chunk, Span::new(at_s, at_s + 0.5, 3.0));
            if step % 100_000 == 7 {
                tracks.push(Activity::Failure, Span::new(at_s, at_s, 0.0));
            }
            assert!(tracks.len() <= 1000);
        }
        let [chunks, failures] = [0, 1].map(|at| tracks.tracks().nth(at).unwrap().1.spans());
        assert_eq!(failures.len(), 10);
        assert_eq!(failures[9], Span::new(900_007.0, 900_007.0, 0.0));
        assert_eq!((chunks[0].start_s, chunks[chunks.len() - 1].end_s), (0.0, 999_999.5));
        // The start of the run is kept as finely as its end.
        assert!(chunks.iter().all(|span| span.count <= 4000), "{}", chunks.len());
    }

    proptest! {
        #[test]
        fn totals_and_order_survive_any_merging(
            turns in prop::collection::vec((0..5_u8, 0..1000_u32, 0..1000_u32), 0..400),
            spans_max in 0..60_usize,
        ) {
            let (mut tracks, mut now_s) = (Tracks::new(spans_max), 1e6);
            let mut expected = BTreeMap::<u8, [f64; 3]>::new();
            for (key, gap, length) in turns {
                let [gap_s, length_s] = [gap, length].map(|time| f64::from(time / 4).powi(3));
                tracks.push(key, Span::new(now_s + gap_s, now_s + gap_s + length_s, gap_s));
                now_s += gap_s + length_s;
                let [count, busy_s, amount] = *expected.entry(key).or_default();
                expected.insert(key, [count + 1.0, busy_s + length_s, amount + gap_s]);
                prop_assert!(tracks.len() <= spans_max.max(expected.len()));
            }
            prop_assert_eq!(tracks.len(), tracks.spans().count());
            for (key, track) in tracks.tracks() {
                let sum = |of: fn(&Span) -> f64| track.spans().iter().map(of).sum::<f64>();
                let totals = [sum(|it| it.count as f64), sum(|it| it.busy_s), sum(|it| it.amount)];
                prop_assert_eq!(totals, expected[&key]);
                prop_assert!(track.spans().windows(2).all(|pair| pair[0].end_s <= pair[1].start_s));
            }
        }
    }
}
