//! The master's record of the whole job.

use std::time::{Duration, Instant};

use hetrun_core::DeviceId;
use hetrun_core::timeline::{Activity, Span, Tracks};

use super::activity::{self, TrackKey};
use super::clocks::{self, RankClock};
use super::stored::StoredTimeline;
use crate::cluster::placement::Cluster;
use crate::job::options::RunOptions;
use crate::os::clock::now_s;
use crate::os::halt::Halt;
use crate::protocol::{Comm, Up};

/// The most slices in a trace.
pub(crate) const TRACE_SPANS_MAX: usize = 200_000;

/// The most spans in a report: about what a page has room for, and some for each of many devices.
fn report_spans_max(devices: usize) -> usize {
    (40 * devices).clamp(2000, TRACE_SPANS_MAX)
}

pub(crate) struct Timeline {
    tracks: Tracks<TrackKey>,
    /// When rank 0 started.
    origin_s: f64,
    /// By rank.
    clocks: Vec<RankClock>,
    /// What the master is doing, since when, and in which round.
    phase: (Activity, f64, u32),
    save_started_s: Option<f64>,
}

/// A timeline in seconds from the start of rank 0.
pub(crate) struct FinishedTimeline {
    pub(crate) tracks: Tracks<TrackKey>,
    pub(crate) clock_error_s: f64,
}

impl Timeline {
    /// None if nobody wants one. The ranks must be waiting for their first round.
    pub(crate) fn begin(
        comm: &mut Comm,
        options: &RunOptions,
        devices: usize,
        started: Instant,
    ) -> Result<Option<Self>, Halt> {
        if !activity::is_wanted(options) {
            return Ok(None);
        }
        let mut clocks = vec![RankClock::default(); comm.size()];
        clocks::measure(comm, &mut clocks, Duration::MAX, drop)?;
        let spans_max =
            if options.trace.is_some() { TRACE_SPANS_MAX } else { report_spans_max(devices) };
        let origin_s = now_s() - started.elapsed().as_secs_f64();
        let (tracks, phase) = (Tracks::new(spans_max), (Activity::StartUp, origin_s, 0));
        Ok(Some(Self { tracks, origin_s, clocks, phase, save_started_s: None }))
    }

    /// Takes in what a device's recorder has sent.
    pub(crate) fn add(&mut self, device: DeviceId, spans: &[(Activity, Span)]) {
        add(&mut self.tracks, device, spans);
    }

    /// The master has ended what it was doing, and goes on to `activity`.
    pub(crate) fn enter(&mut self, activity: Activity, round: u32) {
        let end_s = now_s();
        let (ended, start_s, round) = std::mem::replace(&mut self.phase, (activity, end_s, round));
        self.tracks.push((None, ended), Span { round, ..Span::new(start_s, end_s, 0.0) });
    }

    /// Call it after each look at the save of the round's state, with whether one has just ended
    /// and whether one is in flight.
    pub(crate) fn watch_save(&mut self, has_ended: bool, is_saving: bool) {
        if let Some(start_s) = self.save_started_s.take_if(|_| has_ended) {
            let span = Span { round: self.phase.2, ..Span::new(start_s, now_s(), 0.0) };
            self.tracks.push((None, Activity::Checkpoint), span);
        }
        self.save_started_s = is_saving.then(|| self.save_started_s.unwrap_or_else(now_s));
    }

    /// Collects the ranks' last spans and reads their clocks again, unless one of them has failed.
    /// They must have been dismissed, and have `patience` to answer in.
    pub(crate) fn finish(
        mut self,
        comm: &mut Comm,
        cluster: &Cluster,
        patience: Duration,
    ) -> FinishedTimeline {
        self.enter(Activity::Other, 0);
        let Self { mut tracks, origin_s, mut clocks, .. } = self;
        let mut take = |packet| {
            if let Up::Trace(device, spans) = packet {
                add(&mut tracks, device, &spans);
            }
        };
        if comm.lost().is_empty() && !comm.has_failed_rank() {
            // The job's outcome is settled, and a rank that is lost only now does not change it.
            let _ = clocks::measure(comm, &mut clocks, patience, &mut take);
        }
        std::iter::from_fn(|| comm.take_up()).for_each(|(_, packet)| take(packet));
        let convert = |(key @ (device, _), span): (TrackKey, Span)| {
            let clock = clocks[device.map_or(0, |device| cluster.devices[device].rank)];
            (key, span.on_clock(|time_s| (clock.to_master(time_s) - origin_s).max(0.0)))
        };
        let mut converted = Tracks::new(tracks.len());
        converted.extend(tracks.spans().map(convert));
        let clock_error_s = clocks.iter().map(RankClock::error_s).fold(0.0, f64::max);
        FinishedTimeline { tracks: converted, clock_error_s }
    }
}

fn add(tracks: &mut Tracks<TrackKey>, device: DeviceId, spans: &[(Activity, Span)]) {
    tracks.extend(spans.iter().map(|&(activity, span)| ((Some(device), activity), span)));
}

impl FinishedTimeline {
    /// The coarser one that a report holds.
    pub(crate) fn for_report(&self, devices: usize) -> StoredTimeline {
        let mut coarse = Tracks::new(report_spans_max(devices));
        coarse.extend(self.tracks.spans());
        StoredTimeline::new(&coarse, self.clock_error_s)
    }
}
