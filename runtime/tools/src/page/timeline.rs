//! The page's timeline: a lane for the master, and one for each device.
//! `templates/timeline.html` draws it.

use std::collections::{BTreeSet, HashMap};

use hetrun_core::timeline::{Activity, Span};
use hetrun_engine::os::format;
use hetrun_engine::records::trace::activity;

use super::run::{Device, Run};
use super::text::{length, percent, seconds};

const TICKS_MAX: f64 = 8.0;
/// A chunk longer than this part of the axis gets a gap at its end, which would hide a shorter one.
const WIDE: f64 = 0.006;
/// No bar is drawn narrower than about this part of the axis.
const NARROWEST: f64 = 0.001;
/// More bars than this, of one activity, would hide the others if they were drawn in full colour.
const CROWD: usize = 40;

pub(super) struct TimelineView<'a> {
    pub(super) progress: Option<ProgressCurve>,
    pub(super) lanes: Vec<Lane<'a>>,
    pub(super) axis: TimeAxis,
    pub(super) legend: Vec<LegendEntry>,
    pub(super) is_from_log: bool,
    pub(super) is_map: bool,
    pub(super) has_merged_bars: bool,
    /// How far the hosts' clocks may differ, if they may.
    pub(super) clock_error: Option<String>,
}

pub(super) struct ProgressCurve {
    /// The part of the job that was done in the end.
    pub(super) done: String,
    /// The corners of an SVG polygon in the unit square.
    pub(super) points: String,
}

pub(super) struct Lane<'a> {
    pub(super) label: String,
    /// None for the master.
    pub(super) host: Option<&'a str>,
    pub(super) bars: Vec<Bar>,
}

/// One span. Its lengths are CSS percentages.
pub(super) struct Bar {
    pub(super) class: &'static str,
    pub(super) is_wide: bool,
    pub(super) left: String,
    /// None for an instant, such as a failure.
    pub(super) width: Option<String>,
    /// How high a chunk is filled.
    pub(super) rate: Option<String>,
    pub(super) opacity: Option<String>,
    pub(super) title: String,
}

pub(super) struct TimeAxis {
    pub(super) ticks: Vec<Tick>,
    pub(super) spacing: String,
}

pub(super) struct Tick {
    pub(super) left: String,
    pub(super) text: String,
    /// Whether it is so far right that a narrow page has no room for its text.
    pub(super) is_late: bool,
}

#[derive(PartialEq)]
pub(super) struct LegendEntry {
    pub(super) class: &'static str,
    pub(super) text: &'static str,
}

impl<'a> TimelineView<'a> {
    /// With a lane for each of the `shown` devices. None if the run has nothing to draw.
    pub(super) fn new(run: &'a Run, shown: &[usize]) -> Option<Self> {
        if run.spans.is_empty() && run.progress.is_empty() {
            return None;
        }
        let spans = || run.spans.values().flatten();
        let axis_s = spans().map(|span| span.end_s).fold(run.wall_s.0, f64::max).max(1e-6);
        let (tops, mut drawn, mut lanes) = (top_rates(run), BTreeSet::new(), Vec::new());
        for device in [None].into_iter().chain(shown.iter().copied().map(Some)) {
            let tracks = run.spans.range((device, Activity::StartUp)..(device, Activity::Other));
            let top = device.and_then(|id| tops.get(&run.devices[id].model())).copied();
            let mut bars = Vec::new();
            for (&(_, activity), spans) in tracks {
                drawn.insert(activity);
                let is_crowded = spans.len() > CROWD;
                bars.extend(spans.iter().map(|span| match activity {
                    Activity::Chunk if run.is_map() => bar_of_tasks(span, axis_s),
                    _ => bar(activity, span, axis_s, top, is_crowded),
                }));
            }
            lanes.push(match device {
                None if bars.is_empty() => continue,
                None => Lane { label: "master".into(), host: None, bars },
                Some(id) => {
                    let Device { label, host, .. } = &run.devices[id];
                    Lane { label: format!("{id}: {label}"), host: Some(host), bars }
                }
            });
        }
        let entries = drawn.into_iter().map(|activity| match activity {
            Activity::Chunk if run.is_map() => ("chunk", "tasks"),
            Activity::Finish if run.is_map() => ("finish", "writing the results"),
            _ => class_and_name(activity),
        });
        let mut legend: Vec<_> = entries.map(|(class, text)| LegendEntry { class, text }).collect();
        legend.dedup();
        Some(Self {
            progress: progress(run, axis_s),
            lanes,
            axis: axis(axis_s),
            legend,
            is_map: run.is_map(),
            is_from_log: run.clock_error_s.is_none(),
            has_merged_bars: spans().any(|span| span.count > 1),
            clock_error: run.clock_error_s.filter(|error_s| *error_s > 0.0).map(seconds),
        })
    }
}

/// The class of an activity's bars, and its entry in the legend.
fn class_and_name(activity: Activity) -> (&'static str, &'static str) {
    match activity {
        Activity::StartUp => ("start-up", "start-up"),
        Activity::Round => ("round", "handing out work"),
        Activity::Step | Activity::Finish => ("finish", "the app"),
        Activity::WorkerStart => ("worker-start", "worker starting"),
        Activity::Worker => ("worker", "worker running"),
        Activity::Chunk => ("chunk", "chunks"),
        Activity::Lost => ("lost", "lost work"),
        Activity::HandOver | Activity::Upload | Activity::Download | Activity::LayerFetch => {
            ("copy", "copies")
        }
        Activity::LayerWait => ("layer-wait", "waiting for a layer"),
        Activity::Checkpoint => ("checkpoint", "checkpoint"),
        Activity::Reduce => ("reduce", "reduce"),
        Activity::Failure => ("failure", "failure"),
        Activity::Recall | Activity::Other => ("recall", "recall"),
    }
}

fn rate(span: &Span) -> f64 {
    if span.busy_s > 0.0 { span.amount / span.busy_s } else { 0.0 }
}

/// The rate that fills a lane, for each model of device. The fastest twentieth of the time is left
/// out, so that one cheap chunk does not flatten the rest.
fn top_rates(run: &Run) -> HashMap<(&str, &str, Option<u64>), f64> {
    let mut models: HashMap<_, Vec<&Span>> = HashMap::new();
    for (id, device) in run.devices.iter().enumerate() {
        models.entry(device.model()).or_default().extend(run.track(Some(id), Activity::Chunk));
    }
    let top = |mut spans: Vec<&Span>| {
        spans.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
        let mut left_s = spans.iter().map(|span| span.busy_s).sum::<f64>() / 20.0;
        let found = spans.into_iter().find(|span| {
            left_s -= span.busy_s;
            left_s < 0.0
        });
        found.map_or(0.0, rate)
    };
    models.into_iter().map(|(model, spans)| (model, top(spans))).collect()
}

fn bar(
    activity: Activity,
    span: &Span,
    axis_s: f64,
    top_rate: Option<f64>,
    is_crowded: bool,
) -> Bar {
    let (lasts, width) = (!activity::is_instant(activity), (span.end_s - span.start_s) / axis_s);
    let top_rate = top_rate.filter(|_| activity == Activity::Chunk);
    let mut title = format!("{} at {}", activity::name(activity), seconds(span.start_s));
    if span.count > 1 {
        title = format!("{} × {title}", span.count);
    }
    if lasts {
        title += &format!(", for {}", seconds(span.busy_s));
    }
    if span.amount > 0.0 {
        title += &format!(": {}{}", format::scaled(span.amount), activity::unit(activity));
    }
    if top_rate.is_some() {
        title += &format!(" at {}pairs/s", format::scaled(rate(span)));
    }
    // A merged or widened bar covers more than its busy time, and is paler in proportion.
    let filled = span.busy_s / axis_s / width.max(NARROWEST);
    Bar {
        class: class_and_name(activity).0,
        is_wide: top_rate.is_some() && width > WIDE && span.count == 1,
        left: length(span.start_s / axis_s),
        width: lasts.then(|| length(width)),
        rate: top_rate.map(|top| length(rate(span) / top)),
        opacity: (lasts && (span.count > 1 || is_crowded)).then(|| length(filled.max(0.12))),
        title,
    }
}

/// Under `map`, a span is an interval in which any number of tasks ran side by side.
fn bar_of_tasks(span: &Span, axis_s: f64) -> Bar {
    let length_s = span.end_s - span.start_s;
    let busy = (span.busy_s / length_s.max(1e-9)).min(1.0);
    let (from, ended) = (seconds(span.start_s), format::count(span.amount as usize, "task"));
    Bar {
        class: class_and_name(Activity::Chunk).0,
        is_wide: false,
        left: length(span.start_s / axis_s),
        width: Some(length(length_s / axis_s)),
        rate: Some(length(busy)),
        opacity: None,
        title: format!("from {from}: {} busy, and {ended} ended", percent(busy)),
    }
}

fn progress(run: &Run, axis_s: f64) -> Option<ProgressCurve> {
    let [end_s, done] = *run.progress.last()?;
    let point = |[at_s, done]: [f64; 2]| format!("{:.4},{:.4} ", at_s / axis_s, 1.0 - done);
    let outline = [[run.progress[0][0], 0.0]].into_iter().chain(run.progress.iter().copied());
    Some(ProgressCurve {
        done: percent(done),
        points: outline.chain([[end_s, 0.0]]).map(point).collect(),
    })
}

/// Ticks at multiples of 1, 2 or 5 times a power of ten.
fn axis(axis_s: f64) -> TimeAxis {
    let (unit_s, unit) = match axis_s {
        ..0.5 => (1e-3, "ms"),
        ..300.0 => (1.0, "s"),
        ..18_000.0 => (60.0, "min"),
        _ => (3600.0, "h"),
    };
    let least = axis_s / unit_s / TICKS_MAX;
    let power = 10_f64.powf(least.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
    let step = steps.find(|step| *step >= least).unwrap_or(10.0 * power);
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    let part = step * unit_s / axis_s;
    let ticks = (0..).map(f64::from).take_while(|at| at * part < 0.96).map(|at| Tick {
        left: length(at * part),
        text: format!("{:.decimals$} {unit}", at * step),
        is_late: at * part > 0.8,
    });
    TimeAxis { ticks: ticks.collect(), spacing: length(part) }
}
