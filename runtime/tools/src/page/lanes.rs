//! The page's timeline: a lane for the master, and one for each device.

use std::collections::{BTreeSet, HashMap};

use hetrun_core::timeline::{Activity, Span};
use hetrun_engine::os::format;
use hetrun_engine::records::trace::activity;

use super::html::{Text, legend, length, percent, seconds};
use super::run::Run;

const TICKS_MAX: f64 = 8.0;
/// A gap at its end shows where a chunk of this part of the axis ends, and would hide a shorter one.
const WIDE: f64 = 0.006;
/// No bar is drawn narrower than about this part of the axis.
const NARROWEST: f64 = 0.001;
/// More bars than this, of one activity, would hide the others if they were drawn in full colour.
const CROWD: usize = 40;

/// `shown` are the devices that get a lane.
pub(super) fn timeline(run: &Run, shown: &[usize]) -> String {
    if run.spans.is_empty() && run.progress.is_empty() {
        return "<p class=\"note\">This file has no timeline. To draw one from the run's event log, \
                add --events F.jsonl.</p>"
            .into();
    }
    let ends = run.spans.values().flatten().map(|span| span.end_s);
    let axis_s = ends.fold(run.wall_s.0, f64::max).max(1e-6);
    let (tops, mut drawn) = (top_rates(run), BTreeSet::new());
    let mut rows = progress(run, axis_s);
    for device in [None].into_iter().chain(shown.iter().copied().map(Some)) {
        let tracks = run.spans.range((device, Activity::StartUp)..(device, Activity::Other));
        let top = device.and_then(|id| tops.get(&run.devices[id].model())).copied();
        let mut bars = String::new();
        for (&(_, activity), spans) in tracks {
            drawn.insert(activity);
            let is_crowded = spans.len() > CROWD;
            bars.extend(spans.iter().map(|span| bar(activity, span, axis_s, (top, is_crowded))));
        }
        rows += &match device {
            None if bars.is_empty() => continue,
            None => row("master", "<b>master</b>", &bars),
            Some(id) => {
                let (label, host) = (Text(&run.devices[id].label), Text(&run.devices[id].host));
                let name = format!("<b>{id}: {label}</b><span title=\"{host}\">{host}</span>");
                row("device", &name, &bars)
            }
        };
    }
    let mut entries: Vec<_> = drawn.iter().map(|activity| look(*activity)).collect();
    entries.dedup();
    let legend = legend(entries.into_iter().map(|(class, text)| (class, text.into())));
    let (ticks, grid) = axis(axis_s);
    format!(
        "<div class=\"lanes\" style=\"--grid:{grid}\">{rows}{}</div>{legend}<p class=\"note\">{}</p>",
        row("axis", "", &ticks),
        footnote(run)
    )
}

/// The class of an activity's bars, and its entry in the legend.
fn look(activity: Activity) -> (&'static str, &'static str) {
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

fn row(class: &str, name: &str, content: &str) -> String {
    format!("<div class=\"name\">{name}</div><div class=\"lane {class}\">{content}</div>\n")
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
    (top_rate, is_crowded): (Option<f64>, bool),
) -> String {
    let (mut class, width) = (look(activity).0.to_owned(), (span.end_s - span.start_s) / axis_s);
    let mut style = format!("left:{}", length(span.start_s / axis_s));
    let mut title = format!("{} at {}", activity::name(activity), seconds(span.start_s));
    if span.count > 1 {
        title = format!("{} × {title}", span.count);
    }
    if !activity::is_instant(activity) {
        style += &format!(";width:{}", length(width));
        title += &format!(", for {}", seconds(span.busy_s));
    }
    if span.amount > 0.0 {
        title += &format!(": {}{}", format::scaled(span.amount), activity::unit(activity));
    }
    if let (Activity::Chunk, Some(top)) = (activity, top_rate) {
        style += &format!(";--rate:{}", length(rate(span) / top));
        title += &format!(" at {}pairs/s", format::scaled(rate(span)));
        class += if width > WIDE && span.count == 1 { " wide" } else { "" };
    }
    // A bar that is longer than its turns were, for its gaps or its least width, is as much paler.
    if (span.count > 1 || is_crowded) && !activity::is_instant(activity) {
        let filled = span.busy_s / axis_s / width.max(NARROWEST);
        style += &format!(";opacity:{}", length(filled.max(0.12)));
    }
    format!("<i class=\"{class}\" style=\"{style}\" title=\"{}\"></i>", Text(title))
}

fn progress(run: &Run, axis_s: f64) -> String {
    let Some([end_s, done]) = run.progress.last() else {
        return String::new();
    };
    let point = |[at_s, done]: [f64; 2]| format!("{:.4},{:.4} ", at_s / axis_s, 1.0 - done);
    let outline = [[run.progress[0][0], 0.0]].into_iter().chain(run.progress.iter().copied());
    let points: String = outline.chain([[*end_s, 0.0]]).map(point).collect();
    let svg = format!(
        "<svg viewBox=\"0 0 1 1\" preserveAspectRatio=\"none\"><polygon points=\"{points}\"/></svg>"
    );
    row("progress", &format!("<b>progress</b><span>to {}</span>", percent(*done)), &svg)
}

/// The labels, and the distance between them.
fn axis(axis_s: f64) -> (String, String) {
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
    let ticks = (0..).map(f64::from).take_while(|at| at * part < 0.96).map(|at| {
        // A narrow page has no room for a label this late.
        let class = if at * part > 0.8 { " class=\"late\"" } else { "" };
        let (left, time) = (length(at * part), at * step);
        format!("<span{class} style=\"left:{left}\">{time:.decimals$} {unit}</span>")
    });
    (ticks.collect(), length(part))
}

fn footnote(run: &Run) -> String {
    let Some(error_s) = run.clock_error_s else {
        return "Drawn from an event log, which has no chunks. Each host's times are by its own clock."
            .into();
    };
    let mut text = "A chunk is filled to its rate, against the best of that kind of \
                    device. Point at a bar for its figures."
        .to_owned();
    if run.spans.values().flatten().any(|span| span.count > 1) {
        text += " Short neighbours are merged; --trace keeps more detail.";
    }
    if error_s > 0.0 {
        text += &format!(" The hosts' clocks are aligned to within {}.", seconds(error_s));
    }
    text
}
