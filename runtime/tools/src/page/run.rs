//! What a page shows of a run. It reads every release's reports, so all that came later is optional.

use std::collections::BTreeMap;

use hetrun_core::Error;
use hetrun_core::timeline::{Activity, Span};
use hetrun_engine::checkpoint::status::State;
use hetrun_engine::records::report::efficiency;
use hetrun_engine::records::trace::activity::TrackKey;
use hetrun_engine::records::trace::stored::StoredTimeline;
use serde::Deserialize;
use serde_json::Value;

/// A time, a size or a rate. No sum or product of a few overflows.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Amount(pub(super) f64);

impl TryFrom<f64> for Amount {
    type Error = Error;

    fn try_from(value: f64) -> Result<Self, Error> {
        match value == 0.0 || (1e-40..=1e40).contains(&value) {
            true => Ok(Self(value)),
            false => Err(Error::input(format!("{value:?} cannot be a time, a size or a share"))),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
pub(super) struct Run {
    pub(super) app: String,
    pub(super) wall_s: Amount,
    #[serde(alias = "workers")]
    pub(super) devices: Vec<Device>,
    /// The first release wrote a report only for a job that was done.
    #[serde(default = "done")]
    pub(super) state: State,
    pub(super) cause: Option<String>,
    pub(super) compute_s: Option<Amount>,
    pub(super) efficiency: Option<Amount>,
    pub(super) items: Option<u64>,
    pub(super) outputs: Option<u64>,
    pub(super) rounds: Option<u32>,
    #[serde(default)]
    pub(super) resumed_share: Amount,
    pub(super) peak_memory_bytes: Option<Amount>,
    #[serde(default)]
    pub(super) result: Value,
    #[serde(default)]
    pub(super) metrics: StoredMetrics,
    pub(super) schedule: Option<String>,
    pub(super) partition: Option<String>,
    #[serde(default)]
    pub(super) command: Vec<String>,
    pub(super) hetrun_version: Option<String>,
    pub(super) batch_job_id: Option<String>,
    timeline: Option<StoredTimeline>,
    /// These two are in the history's files only.
    start_s: Option<Amount>,
    finish_s: Option<Amount>,

    #[serde(skip)]
    pub(super) spans: BTreeMap<TrackKey, Vec<Span>>,
    /// None unless hetrun itself has recorded the spans.
    #[serde(skip)]
    pub(super) clock_error_s: Option<f64>,
    /// Times, and the part done by then.
    #[serde(skip)]
    pub(super) progress: Vec<[f64; 2]>,
    #[serde(skip)]
    pub(super) faults: Vec<FaultEntry>,
    /// The files that it was read from.
    #[serde(skip)]
    pub(super) sources: Vec<String>,
}

fn done() -> State {
    State::Done
}

#[derive(Debug, Default, Deserialize)]
pub(super) struct StoredMetrics {
    #[serde(default)]
    pub(super) time_lost_s: Amount,
}

/// A device, or a worker of `exec`.
#[derive(Debug, Default, Deserialize)]
pub(super) struct Device {
    pub(super) host: String,
    pub(super) rank: Option<u64>,
    #[serde(default, alias = "device")]
    pub(super) label: String,
    #[serde(default)]
    pub(super) kind: String,
    #[serde(default)]
    pub(super) name: String,
    pub(super) threads: Option<u64>,
    pub(super) share: Option<Amount>,
    pub(super) chunks: Option<u64>,
    /// These two are only under `map`.
    pub(super) slots: Option<u64>,
    pub(super) tasks: Option<u64>,
    pub(super) busy_s: Option<Amount>,
    pub(super) idle_threads_s: Option<Amount>,
    pub(super) discarded_s: Option<Amount>,
    pub(super) restarts: Option<u64>,
    pub(super) peak_memory_bytes: Option<Amount>,
    /// These six are only for a GPU.
    pub(super) uploaded_bytes: Option<Amount>,
    pub(super) downloaded_bytes: Option<Amount>,
    pub(super) launches: Option<u64>,
    pub(super) waits: Option<u64>,
    pub(super) host_wait_s: Option<Amount>,
    pub(super) bus_wait_s: Option<Amount>,
    pub(super) offload: Option<Offload>,
    pub(super) state: Option<String>,
    #[serde(default)]
    pub(super) failures: Vec<StoredFailure>,
    /// The history has this in place of the share.
    pub(super) pairs_per_s: Option<Amount>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Offload {
    pub(super) peak_resident_bytes: Amount,
    pub(super) prefetch_bytes: Amount,
    pub(super) stall_s: Amount,
}

#[derive(Debug, Deserialize)]
pub(super) struct StoredFailure {
    pub(crate) cause: String,
}

#[derive(Debug)]
pub(super) struct FaultEntry {
    pub(super) at_s: Option<f64>,
    /// None for one of the whole job.
    pub(super) device: Option<usize>,
    pub(super) text: String,
}

impl Device {
    pub(super) fn is_retired(&self) -> bool {
        self.state.as_deref() == Some("FAILED")
    }

    /// Devices of one model should be equally fast.
    pub(super) fn model(&self) -> (&str, &str, Option<u64>) {
        (&self.kind, &self.name, self.threads)
    }
}

impl Run {
    /// Checks what the types cannot, and works out what the file leaves to its reader.
    pub(super) fn complete(mut self) -> Result<Self, Error> {
        if let Some(start_s) = self.start_s {
            self.complete_profile(start_s.0 + self.finish_s.unwrap_or_default().0);
        }
        if self.done() > 1.001 {
            return Err(Error::input(format!(
                "the shares add up to {}, which is more than 1",
                self.done()
            )));
        }
        for device in self.devices.iter_mut().filter(|device| device.label.is_empty()) {
            device.label = match (device.kind.as_str(), device.threads) {
                ("cpu", Some(threads)) => format!("cpu:{threads}"),
                (kind, _) => kind.into(),
            };
        }
        if let Some(timeline) = self.timeline.take() {
            self.clock_error_s = Some(Amount::try_from(timeline.clock_error_s)?.0);
            timeline.spans().try_for_each(|(key, span)| self.add_span(key, span))?;
        }
        self.list_failures();
        Ok(self)
    }

    fn complete_profile(&mut self, outside_s: f64) {
        let (pairs, compute_s) = (self.pairs(), (self.wall_s.0 - outside_s).max(0.0));
        for device in &mut self.devices {
            let computed = device.pairs_per_s.zip(device.busy_s).map(|(rate, s)| rate.0 * s.0);
            device.share = computed.filter(|_| pairs > 0.0).map(|own| Amount(own / pairs));
        }
        // Rates may have been measured on work that was lost later.
        let excess = self.done().max(1.0);
        self.devices.iter_mut().flat_map(|it| &mut it.share).for_each(|share| share.0 /= excess);
        let parts = self.devices.iter().flat_map(|it| Some((it.share?.0, it.busy_s?.0)));
        self.efficiency = (compute_s > 0.0).then(|| Amount(efficiency(parts, compute_s).min(1.0)));
        self.compute_s = Some(Amount(compute_s));
    }

    fn add_span(&mut self, key: TrackKey, span: Span) -> Result<(), Error> {
        if let Some(device) = key.0.filter(|device| *device >= self.devices.len()) {
            return Err(Error::input(format!(
                "the timeline has device {device}, but the report does not"
            )));
        }
        for value in [span.start_s, span.end_s, span.busy_s, span.amount] {
            Amount::try_from(value)
                .map_err(|cause| Error::input(format!("in the timeline, {cause}")))?;
        }
        if span.end_s < span.start_s || span.count == 0 {
            let Span { start_s, end_s, count, .. } = span;
            return Err(Error::input(format!(
                "the timeline has {count} turns from {start_s} s to {end_s} s"
            )));
        }
        self.spans.entry(key).or_default().push(span);
        Ok(())
    }

    /// A failure's own time is on its node's clock, so that of its mark in the timeline is used.
    fn list_failures(&mut self) {
        let mut faults = Vec::new();
        for (id, device) in self.devices.iter().enumerate() {
            let marks = self.track(Some(id), Activity::Failure).iter();
            let mut times =
                marks.flat_map(|mark| (0..mark.count).map(|at| (at == 0).then_some(mark.start_s)));
            faults.extend(device.failures.iter().map(|failure| FaultEntry {
                at_s: times.next().flatten(),
                device: Some(id),
                text: failure.cause.clone(),
            }));
            faults.extend(self.track(Some(id), Activity::Recall).iter().map(|mark| FaultEntry {
                at_s: Some(mark.start_s),
                device: Some(id),
                text: RECALLED.into(),
            }));
        }
        faults.sort_by(|a, b| a.at_s.unwrap_or(f64::MAX).total_cmp(&b.at_s.unwrap_or(f64::MAX)));
        self.faults = faults;
    }

    pub(super) fn track(&self, device: Option<usize>, activity: Activity) -> &[Span] {
        self.spans.get(&(device, activity)).map_or(&[], Vec::as_slice)
    }

    /// The time spent at `activity`.
    pub(super) fn total_s(&self, device: Option<usize>, activity: Activity) -> f64 {
        self.track(device, activity).iter().fold(0.0, |sum, span| sum + span.busy_s)
    }

    /// Whether its work is tasks, which hetrun does not take to be alike.
    pub(super) fn is_map(&self) -> bool {
        self.app == "map"
    }

    /// Of all rounds.
    pub(super) fn pairs(&self) -> f64 {
        let [items, outputs] = [self.items, self.outputs].map(|count| count.unwrap_or(0) as f64);
        items * outputs * f64::from(self.rounds.unwrap_or(1))
    }

    /// The part of the job that is done, this run's or not.
    pub(super) fn done(&self) -> f64 {
        let shares = self.devices.iter().flat_map(|device| device.share);
        shares.fold(self.resumed_share.0, |sum, share| sum + share.0)
    }

    /// As in `device 1 (cpu:4 on n02)`.
    pub(super) fn device_name(&self, id: usize) -> String {
        let Device { label, host, .. } = &self.devices[id];
        format!("device {id} ({label} on {host})")
    }

    /// Whether the command has that option, with a value other than `auto`.
    pub(super) fn has_option(&self, name: &str) -> bool {
        let words: Vec<_> = self.command.iter().flat_map(|word| word.splitn(2, '=')).collect();
        words.windows(2).any(|pair| pair[0] == name && pair[1] != "auto")
    }
}

pub(super) const RECALLED: &str = "it fell behind, and its work was given to another device";
