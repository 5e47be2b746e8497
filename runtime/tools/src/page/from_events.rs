//! Makes a run out of an event log, which knows of workers, saves and faults, but not of chunks.
//!
//! Runs append to one log. A *start* is one `mpirun`, and a run is one start, or all of a `launch`.

use std::collections::HashMap;

use hetrun_core::Error;
use hetrun_core::timeline::{Activity, Span, Tracks};
use hetrun_engine::checkpoint::status::State;
use hetrun_engine::os::stdio;
use hetrun_engine::records::events::VERSION;
use hetrun_engine::records::trace::activity::TrackKey;
use serde::Deserialize;
use serde_json::Value;

use super::json::{check_version, parse};
use super::run::{Amount, Device, FaultEntry, RECALLED, Run, StoredMetrics};

const SPANS_MAX: usize = 2000;
const PROGRESS_POINTS_MAX: usize = 400;

#[derive(Deserialize)]
struct Event {
    time: Amount,
    event: String,
    rank: u64,
    host: String,
    #[serde(default = "first_version")]
    version: u64,
    /// Later events may give these names other types, so each is looked at only where it is known.
    #[serde(default)]
    device: Value,
    #[serde(default)]
    kind: Value,
    #[serde(default)]
    cause: Value,
    #[serde(default)]
    to: Value,
    #[serde(default)]
    name: Value,
    #[serde(default)]
    status: Value,
    done: Option<Amount>,
    duration_s: Option<Amount>,
    bytes: Option<Amount>,
    wall_s: Option<Amount>,
    state: Option<State>,
    metrics: Option<Box<StoredMetrics>>,
}

fn first_version() -> u64 {
    1
}

impl Event {
    fn is_start(&self) -> bool {
        self.event == "rank_started" && self.rank == 0
    }

    fn cause(&self) -> &str {
        self.cause.as_str().unwrap_or("no cause is known")
    }
}

pub(super) struct Log(Vec<Event>);

impl Log {
    pub(super) fn parse(text: &[u8]) -> Result<Self, Error> {
        let mut events = Vec::new();
        let lines = (1..).zip(text.split_inclusive(|byte| *byte == b'\n'));
        for (number, line) in lines.filter(|(_, line)| !line.trim_ascii().is_empty()) {
            match parse::<Event>(line.trim_ascii_end(), number) {
                Ok(event) => {
                    check_version(event.version, VERSION)
                        .map_err(|cause| cause.at(format!("line {number}")))?;
                    events.push(event);
                }
                // Its job may still be writing it.
                Err(_) if !line.ends_with(b"\n") && !events.is_empty() => {
                    stdio::warning(&format!("line {number} of the log is cut off, and left out"));
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(Self(events))
    }

    pub(super) fn last_run(&self) -> Result<Run, Error> {
        let (mut first, mut is_launched, mut awaits_start) = (0, false, false);
        for (at, event) in self.0.iter().enumerate() {
            if event.event == "job_launched" {
                first = if is_launched { first } else { at };
                (is_launched, awaits_start) = (true, true);
            } else if event.event == "launch_finished" {
                (is_launched, awaits_start) = (false, false);
            } else if event.is_start() && !std::mem::take(&mut awaits_start) {
                (first, is_launched) = (at, false);
            }
        }
        if self.0.is_empty() {
            return Err(Error::input("it has no events"));
        }
        Ok(Replay::run(&self.0[first..], None).0)
    }

    /// Finds the start that `report` is of by its wall time. A report's own timeline is better than
    /// the log's, and stays.
    pub(super) fn add_to(&self, report: &mut Run) -> Result<(), Error> {
        let starts = self.0.chunk_by(|_, next| !next.is_start());
        let mismatches = starts.filter_map(|start| {
            let end = start.iter().rposition(|event| event.event == "job_finished")?;
            Some(((start[end].wall_s?.0 - report.wall_s.0).abs(), &start[..=end]))
        });
        // In the first release the event came a moment after the report.
        let best = mismatches.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|best| best.0 < 0.25);
        let other = || Error::input("none of its runs is the one in the report");
        let events = best.ok_or_else(other)?.1;
        let end = &events[events.len() - 1];
        let (run, ids) = Replay::run(events, end.wall_s.map(|wall_s| end.time.0 - wall_s.0));
        let is_known = |(device, id): (&Device, &usize)| {
            report.devices.get(*id).is_some_and(|own| own.host == device.host)
        };
        if !run.devices.iter().zip(&ids).all(is_known) {
            return Err(other());
        }
        report.progress = run.progress;
        if report.spans.is_empty() {
            let renumber = |device: Option<usize>| device.map(|device| ids[device]);
            let spans = run.spans.into_iter();
            report.spans = spans.map(|((at, what), all)| ((renumber(at), what), all)).collect();
            let faults = run.faults.into_iter();
            report.faults =
                faults.map(|it| FaultEntry { device: renumber(it.device), ..it }).collect();
        }
        Ok(())
    }
}

struct Replay {
    run: Run,
    /// Each of its devices' place in the job's list.
    ids: Vec<usize>,
    places: HashMap<(String, usize), usize>,
    tracks: Tracks<TrackKey>,
    /// What each device has been doing since when.
    open: HashMap<usize, (Activity, f64)>,
    /// The latest time on rank 0's clock.
    now_s: f64,
}

impl Replay {
    /// Times count from `origin`, or else from the first event.
    fn run(events: &[Event], origin: Option<f64>) -> (Run, Vec<usize>) {
        let (run, ids, places, open, now_s) = Default::default();
        let mut own = Self { run, ids, places, tracks: Tracks::new(SPANS_MAX), open, now_s };
        let origin = origin.unwrap_or(events[0].time.0);
        // The first release did not say when a worker was up.
        let tells_states = events.iter().any(|event| event.event == "worker_state");
        for event in events {
            own.take(event, (event.time.0 - origin).max(0.0), tells_states);
        }
        own.close_all();
        let Self { mut run, ids, tracks, now_s, .. } = own;
        run.spans = tracks.tracks().map(|(key, track)| (key, track.spans().into())).collect();
        run.wall_s = Amount(now_s);
        let (step, last) = (run.progress.len().div_ceil(PROGRESS_POINTS_MAX), run.progress.pop());
        run.progress = run.progress.into_iter().step_by(step.max(1)).chain(last).collect();
        (run, ids)
    }

    fn take(&mut self, event: &Event, at_s: f64, tells_states: bool) {
        if event.rank == 0 {
            self.now_s = self.now_s.max(at_s);
        }
        if event.is_start() || event.event == "job_lost" {
            self.close_all();
            (self.run.state, self.run.cause) = (State::Running, None);
        }
        let device = self.find_device(event);
        match (event.event.as_str(), device) {
            ("worker_started", Some(id)) => {
                let entry = &mut self.run.devices[id];
                entry.label = event.kind.as_str().unwrap_or_default().into();
                entry.restarts = Some(entry.restarts.map_or(0, |count| count + 1));
                let first = if tells_states { Activity::WorkerStart } else { Activity::Worker };
                self.switch(id, Some(first), at_s);
            }
            ("worker_state", Some(id)) => match event.to.as_str() {
                Some("HEALTHY") => self.switch(id, Some(Activity::Worker), at_s),
                Some("FAILED" | "STOPPED" | "SUCCEEDED") => self.switch(id, None, at_s),
                _ => {}
            },
            ("worker_failed", Some(id)) => {
                self.switch(id, None, at_s);
                self.fault(device, Activity::Failure, at_s, event.cause().into());
            }
            ("chunk_recalled", Some(_)) => {
                self.fault(device, Activity::Recall, at_s, RECALLED.into());
            }
            ("device_retired", Some(id)) => self.run.devices[id].state = Some("FAILED".into()),
            ("checkpoint_saved", _) => {
                let [duration_s, bytes] =
                    [event.duration_s, event.bytes].map(|value| value.unwrap_or_default().0);
                let span = Span::new((at_s - duration_s).max(0.0), at_s, bytes);
                self.tracks.push((device, Activity::Checkpoint), span);
            }
            ("checkpoint_failed" | "job_lost" | "host_excluded", _) => {
                let what = match event.event.as_str() {
                    "checkpoint_failed" => "a checkpoint failed".into(),
                    "job_lost" => "the job was lost".into(),
                    _ => format!("{} was left out", event.name.as_str().unwrap_or("a host")),
                };
                self.fault(None, Activity::Failure, at_s, format!("{what}: {}", event.cause()));
            }
            ("progress", _) => self.run.progress.extend(event.done.map(|it| [at_s, it.0.min(1.0)])),
            ("job_finished" | "sum_finished", _) => {
                self.close_all();
                self.run.state = event.state.unwrap_or_default();
                self.run.cause = event.cause.as_str().map(String::from);
                let lost_s = event.metrics.as_ref().map_or(0.0, |it| it.time_lost_s.0);
                self.run.metrics.time_lost_s.0 += lost_s;
            }
            ("launch_finished", _) if self.run.state == State::Running => {
                let is_stop = event.status == hetrun_core::STOPPED;
                self.run.state = if is_stop { State::Stopped } else { State::Failed };
            }
            _ => {}
        }
    }

    /// The master logs some events of other hosts' devices, so only a worker's start names one.
    fn find_device(&mut self, event: &Event) -> Option<usize> {
        let key = (event.host.clone(), usize::try_from(event.device.as_u64()?).ok()?);
        let is_own = matches!(event.event.as_str(), "worker_started" | "worker_failed");
        if is_own && !self.places.contains_key(&key) {
            self.places.insert(key.clone(), self.ids.len());
            self.ids.push(key.1);
            let (host, rank) = (event.host.clone(), Some(event.rank));
            self.run.devices.push(Device { host, rank, ..Device::default() });
        }
        self.places.get(&key).copied()
    }

    fn switch(&mut self, device: usize, to: Option<Activity>, at_s: f64) {
        if let Some((activity, start_s)) = self.open.remove(&device) {
            self.tracks.push((Some(device), activity), Span::new(start_s, at_s, 0.0));
        }
        self.open.extend(to.map(|activity| (device, (activity, at_s))));
    }

    fn close_all(&mut self) {
        let devices: Vec<usize> = self.open.keys().copied().collect();
        devices.into_iter().for_each(|device| self.switch(device, None, self.now_s));
    }

    fn fault(&mut self, device: Option<usize>, mark: Activity, at_s: f64, text: String) {
        self.tracks.push((device, mark), Span::new(at_s, at_s, 0.0));
        self.run.faults.push(FaultEntry { at_s: Some(at_s), device, text });
    }
}
