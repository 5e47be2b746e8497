//! The page, from top to bottom.

use hetrun_core::timeline::Activity;
use hetrun_engine::checkpoint::status::State;
use hetrun_engine::os::format;

use super::costs::{Cause, Costs};
use super::html::{Text, legend, length, percent, seconds};
use super::lanes;
use super::run::{Amount, Device, Run};
use super::verdict::Verdict;

const DEVICES_MAX: usize = 64;
const FAULTS_MAX: usize = 100;
const RESULT_CHARS_MAX: usize = 400;
/// Should any text get past [`Text`], it could still neither run nor fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub(super) fn page(run: &Run, verdict: &Verdict) -> String {
    let shown = shown_devices(run, verdict);
    let state = match run.state {
        State::Running => "unfinished",
        State::Stopped => "stopped",
        State::Failed => "failed",
        State::Done => "done",
    };
    let section = |id: &str, title: &str, body: String| {
        format!("<section id=\"{id}\"><h2>{title}</h2>\n{body}</section>\n")
    };
    let sections = [
        Some(section("timeline", "Timeline", lanes::timeline(run, &shown))),
        verdict.costs.as_ref().map(|it| section("time", "Where the time went", costs(run, it))),
        Some(section("devices", "Devices", devices(run, &shown))),
        Some(section("faults", "Faults", faults(run))),
        Some(section("about", "The job", about(run))),
    ];
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <link rel=\"icon\" href=\"data:,\">\n\
         <title>hetrun {app}: {state}</title>\n<style>\n{style}</style></head>\n<body><main>\n\
         <h1>hetrun {app} <span class=\"state {state}\">{state}</span></h1>\n\
         <p id=\"verdict\"><strong>{finding}</strong> <span>{advice}</span></p>\n\
         {figures}\n{sections}</main></body></html>\n",
        app = Text(if run.app.is_empty() { "job" } else { &run.app }),
        style = include_str!("page.css"),
        finding = Text(&verdict.finding),
        advice = Text(&verdict.advice),
        figures = figures(run),
        sections = sections.into_iter().flatten().collect::<String>(),
    )
}

/// Of too many, the one that the verdict blames, those with faults, and then the least busy.
fn shown_devices(run: &Run, verdict: &Verdict) -> Vec<usize> {
    let laggard = verdict.costs.as_ref().and_then(|costs| costs.laggard);
    let mut ids: Vec<usize> = (0..run.devices.len()).collect();
    ids.sort_by_cached_key(|id| {
        let (device, is_named) =
            (&run.devices[*id], laggard.is_some_and(|it| [it.device, it.peer].contains(id)));
        let has_failed =
            !device.failures.is_empty() || !run.track(Some(*id), Activity::Failure).is_empty();
        (!is_named, !has_failed, device.busy_s.unwrap_or_default().0.to_bits())
    });
    ids.truncate(DEVICES_MAX);
    ids.sort_unstable();
    ids
}

fn bytes(amount: Amount) -> String {
    format::bytes(amount.0)
}

fn figures(run: &Run) -> String {
    let mut hosts: Vec<_> = run.devices.iter().map(|device| &device.host).collect();
    hosts.sort_unstable();
    hosts.dedup();
    let on_hosts = format!("devices, on {}", format::count(hosts.len(), "host"));
    let figures = [
        ("wall time", Some(seconds(run.wall_s.0))),
        (&on_hosts, Some(run.devices.len().to_string())),
        ("efficiency", run.efficiency.map(|it| format!("{:.2}", it.0))),
        ("peak memory of a node", run.peak_memory_bytes.map(bytes)),
        ("faults", Some(run.faults.len().to_string())),
        ("done before this run", Some(run.resumed_share.0).filter(|it| *it > 0.0).map(percent)),
    ];
    let figure = |(name, value): (&str, Option<String>)| {
        Some(format!("<div><dt>{name}</dt><dd>{}</dd></div>", value?))
    };
    format!("<dl id=\"figures\">{}</dl>", figures.into_iter().flat_map(figure).collect::<String>())
}

/// The class of a cause's colour, and its name.
fn look(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::Computing => ("worker", "computing"),
        Cause::StartUp => ("start-up", "start-up"),
        Cause::WorkerStart => ("worker-start", "workers starting"),
        Cause::SlowDevice => ("slow", "slow devices"),
        Cause::Faults => ("lost", "lost work and restarts"),
        Cause::Waiting => ("round", "idle"),
        Cause::HandOvers => ("copy", "hand-overs"),
        Cause::LayerWaits => ("layer-wait", "waiting for layers"),
        Cause::Reduce => ("reduce", "reduce"),
        Cause::Step => ("finish", "between rounds"),
        Cause::Finish => ("finish", "writing the result"),
        Cause::Outside => ("start-up", "start-up and writing the result"),
    }
}

fn costs(run: &Run, costs: &Costs) -> String {
    let parts = costs.seconds.iter().filter(|part| part.1 >= 0.001 * run.wall_s.0);
    let parts = parts.map(|(cause, time_s)| {
        let (class, name) = look(*cause);
        (class, format!("{name} {}", seconds(*time_s)), length(time_s / run.wall_s.0))
    });
    let bars = parts.clone().map(|(class, text, width)| {
        format!("<i class=\"{class}\" style=\"width:{width}\" title=\"{text}\"></i>")
    });
    let legend = legend(parts.map(|(class, text, _)| (class, text)));
    format!("<div class=\"stack\">{}</div>{legend}", bars.collect::<String>())
}

/// A column that no row has a cell in is left out. The cells are HTML.
fn table<const N: usize>(header: [&str; N], rows: &[[Option<String>; N]]) -> String {
    let columns: Vec<_> = (0..N).filter(|at| rows.iter().any(|row| row[*at].is_some())).collect();
    let head: String = columns.iter().map(|at| format!("<th>{}</th>", header[*at])).collect();
    let line = |row: &[Option<String>; N]| {
        let cell = |at: &usize| format!("<td>{}</td>", row[*at].as_deref().unwrap_or("–"));
        format!("<tr>{}</tr>\n", columns.iter().map(cell).collect::<String>())
    };
    let body: String = rows.iter().map(line).collect();
    format!(
        "<div class=\"scroll\"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )
}

fn devices(run: &Run, shown: &[usize]) -> String {
    let share = |device: &Device| Some(device.share?.0);
    let rate = |device: &Device| {
        let busy_s = device.busy_s.filter(|busy_s| busy_s.0 > 0.0 && run.pairs() > 0.0)?;
        Some(share(device)? * run.pairs() / busy_s.0)
    };
    let memory = |device: &Device| Some(device.peak_memory_bytes?.0).filter(|bytes| *bytes > 0.0);
    let most =
        |of: &dyn Fn(&Device) -> Option<f64>| run.devices.iter().filter_map(of).fold(0.0, f64::max);
    let (share_max, rate_max, memory_max) = (most(&share), most(&rate), most(&memory));
    let gauge = |part: f64, text: String| {
        format!("<span class=\"gauge\" style=\"--part:{}\">{text}</span>", length(part))
    };
    let row = |id: &usize| {
        let device = &run.devices[*id];
        let retired = if device.is_retired() && run.app != "exec" { ", retired" } else { "" };
        [
            Some(format!(
                "<b>{id}: {}</b> <small>{}</small>",
                Text(&device.label),
                Text(&device.name)
            )),
            Some(Text(&device.host).to_string()),
            device.rank.map(|rank| rank.to_string()),
            share(device).map(|it| gauge(it / share_max, format!("{:.1}%", 100.0 * it))),
            rate(device).map(|it| gauge(it / rate_max, format::scaled(it) + "pairs/s")),
            device.busy_s.map(|busy_s| seconds(busy_s.0)),
            device.chunks.map(|chunks| chunks.to_string()),
            memory(device).map(|it| gauge(it / memory_max, format::bytes(it))),
            device.offload.as_ref().map(|it| {
                let (resident, fetched) = (bytes(it.peak_resident_bytes), bytes(it.prefetch_bytes));
                format!(
                    "{resident} resident<br>{fetched} fetched<br>{} waited",
                    seconds(it.stall_s.0)
                )
            }),
            device.restarts.map(|restarts| format!("{restarts}{retired}")),
        ]
    };
    let header = [
        "device", "host", "rank", "share", "rate", "busy", "chunks", "memory", "layers", "restarts",
    ];
    let mut html = table(header, &shown.iter().map(row).collect::<Vec<_>>());
    if shown.len() < run.devices.len() {
        html += &format!(
            "<p class=\"note\">The page shows {} of {} devices: the slowest, those with faults, and \
             the least busy.</p>",
            shown.len(),
            run.devices.len()
        );
    }
    html
}

fn faults(run: &Run) -> String {
    let rows = run.faults.iter().take(FAULTS_MAX).map(|fault| {
        let place = fault.device.map_or("the job".into(), |id| run.device_name(id));
        let text = format!("<span class=\"text\">{}</span>", Text(&fault.text));
        [fault.at_s.map(seconds), Some(Text(place).to_string()), Some(text)]
    });
    let listed = || table(["time", "where", "what"], &rows.clone().collect::<Vec<_>>());
    match run.faults.len() {
        0 => "<p class=\"note\">None.</p>".into(),
        1..=FAULTS_MAX => listed(),
        count => format!("{}<p class=\"note\">And {} more.</p>", listed(), count - FAULTS_MAX),
    }
}

fn about(run: &Run) -> String {
    let size = run.items.zip(run.outputs).map(|(items, outputs)| {
        let rounds = format::count(run.rounds.unwrap_or(1) as usize, "round");
        let [items, outputs] = [(items, "item"), (outputs, "output")]
            .map(|(number, noun)| format::count(number as usize, noun));
        format!("{items}, {outputs}, {rounds}")
    });
    let results = run.result.as_object().into_iter().flatten().map(|(name, value)| {
        let text = value.to_string();
        let more = if text.chars().count() > RESULT_CHARS_MAX { " …" } else { "" };
        format!("{name}: {}{more}", text.chars().take(RESULT_CHARS_MAX).collect::<String>())
    });
    let facts = [
        ("command", Some(run.command.join(" "))),
        ("cause of its end", run.cause.clone()),
        ("result", Some(results.collect::<Vec<_>>().join("\n"))),
        ("size", size),
        ("schedule", run.schedule.clone()),
        ("partition", run.partition.clone()),
        ("batch job", run.batch_job_id.clone()),
        ("hetrun", run.hetrun_version.clone()),
        ("drawn from", Some(run.sources.join(", "))),
    ];
    let fact = |(name, value): (&str, Option<String>)| {
        let value = Text(value.filter(|text| !text.is_empty())?);
        Some(format!("<dt>{name}</dt><dd class=\"text\">{value}</dd>\n"))
    };
    format!("<dl>{}</dl>", facts.into_iter().flat_map(fact).collect::<String>())
}
