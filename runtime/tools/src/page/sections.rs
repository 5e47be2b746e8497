//! Fills in `templates/page.html`, which escapes all that it is given.

use askama::Template;
use hetrun_core::timeline::Activity;
use hetrun_core::{Error, cannot};
use hetrun_engine::checkpoint::status::State;
use hetrun_engine::os::format;

use super::costs::{Cause, Costs};
use super::diagnosis::Diagnosis;
use super::run::{Amount, Device, Run};
use super::table::{TableCell, TableView};
use super::text::{length, percent, printable, seconds};
use super::timeline::TimelineView;

const DEVICES_MAX: usize = 64;
const FAULTS_MAX: usize = 100;
const RESULT_CHARS_MAX: usize = 400;

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    app: &'a str,
    state: &'static str,
    diagnosis: &'a Diagnosis,
    figures: Vec<Fact>,
    timeline: Option<TimelineView<'a>>,
    costs: Option<Vec<CostBar>>,
    devices: TableView,
    /// With those that the table has no room for.
    device_count: usize,
    faults: TableView,
    fault_count: usize,
    facts: Vec<Fact>,
}

struct Fact {
    name: String,
    value: String,
}

/// One cause's part of the wall time.
struct CostBar {
    class: &'static str,
    text: String,
    width: String,
}

pub(super) fn render(run: &Run, diagnosis: &Diagnosis) -> Result<String, Error> {
    let shown = shown_devices(run, diagnosis);
    let page = Page {
        app: if run.app.is_empty() { "job" } else { &run.app },
        state: match run.state {
            State::Running => "unfinished",
            State::Stopped => "stopped",
            State::Failed => "failed",
            State::Done => "done",
        },
        diagnosis,
        figures: figures(run),
        timeline: TimelineView::new(run, &shown),
        costs: diagnosis.costs.as_ref().map(|costs| cost_bars(run, costs)),
        devices: devices(run, &shown),
        device_count: run.devices.len(),
        faults: faults(run),
        fault_count: run.faults.len(),
        facts: about(run),
    };
    Ok(printable(&page.render().map_err(cannot("draw the page"))?))
}

/// The entries that have a value.
fn facts<const N: usize>(entries: [(&str, Option<String>); N]) -> Vec<Fact> {
    let known = entries.into_iter().filter_map(|(name, value)| {
        Some(Fact { name: name.into(), value: value.filter(|text| !text.is_empty())? })
    });
    known.collect()
}

/// The devices that get a lane and a row. Where there are too many, the one that the diagnosis
/// blames comes first, then those with faults, and then the least busy.
fn shown_devices(run: &Run, diagnosis: &Diagnosis) -> Vec<usize> {
    let laggard = diagnosis.costs.as_ref().and_then(|costs| costs.laggard);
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

fn figures(run: &Run) -> Vec<Fact> {
    let mut hosts: Vec<_> = run.devices.iter().map(|device| &device.host).collect();
    hosts.sort_unstable();
    hosts.dedup();
    let on_hosts = format!("devices, on {}", format::count(hosts.len(), "host"));
    facts([
        ("wall time", Some(seconds(run.wall_s.0))),
        (&on_hosts, Some(run.devices.len().to_string())),
        ("efficiency", run.efficiency.map(|it| format!("{:.2}", it.0))),
        ("peak memory of a node", run.peak_memory_bytes.map(bytes)),
        ("faults", Some(run.faults.len().to_string())),
        ("done before this run", Some(run.resumed_share.0).filter(|it| *it > 0.0).map(percent)),
    ])
}

/// The class of a cause's colour, and its name.
fn class_and_name(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::Computing => ("worker", "computing"),
        Cause::StartUp => ("start-up", "start-up"),
        Cause::WorkerStart => ("worker-start", "workers starting"),
        Cause::SlowDevice => ("slow", "slow devices"),
        Cause::Faults => ("lost", "lost work and restarts"),
        Cause::Waiting => ("round", "idle"),
        Cause::HandOvers => ("copy", "hand-overs"),
        Cause::LayerWaits => ("layer-wait", "waiting for layers"),
        Cause::HostWaits => ("host-wait", "GPUs waiting for the host"),
        Cause::BusWaits => ("layer-wait", "GPUs waiting for the bus"),
        Cause::Reduce => ("reduce", "reduce"),
        Cause::Step => ("finish", "between rounds"),
        Cause::Finish => ("finish", "writing the result"),
        Cause::Outside => ("start-up", "start-up and writing the result"),
    }
}

fn cost_bars(run: &Run, costs: &Costs) -> Vec<CostBar> {
    let visible = costs.seconds.iter().filter(|part| part.1 >= 0.001 * run.wall_s.0);
    let bars = visible.map(|&(cause, time_s)| {
        let (class, name) = class_and_name(cause);
        CostBar {
            class,
            text: format!("{name} {}", seconds(time_s)),
            width: length(time_s / run.wall_s.0),
        }
    });
    bars.collect()
}

fn devices(run: &Run, shown: &[usize]) -> TableView {
    let share = |device: &Device| Some(device.share?.0);
    let rate = |device: &Device| {
        let busy_s = device.busy_s.filter(|busy_s| busy_s.0 > 0.0 && run.pairs() > 0.0)?;
        Some(share(device)? * run.pairs() / busy_s.0)
    };
    let memory = |device: &Device| Some(device.peak_memory_bytes?.0).filter(|bytes| *bytes > 0.0);
    let most =
        |of: &dyn Fn(&Device) -> Option<f64>| run.devices.iter().filter_map(of).fold(0.0, f64::max);
    let (share_max, rate_max, memory_max) = (most(&share), most(&rate), most(&memory));
    let gauge = |part: f64, text: String| TableCell::Gauge { part: length(part), text };
    let row = |id: &usize| {
        let device = &run.devices[*id];
        let retired = if device.is_retired() && run.app != "exec" { ", retired" } else { "" };
        [
            Some(TableCell::Device {
                label: format!("{id}: {}", device.label),
                model: device.name.clone(),
            }),
            Some(TableCell::Plain(device.host.clone())),
            device.rank.map(|rank| TableCell::Plain(rank.to_string())),
            share(device).map(|it| gauge(it / share_max, format!("{:.1}%", 100.0 * it))),
            rate(device).map(|it| gauge(it / rate_max, format::scaled(it) + "pairs/s")),
            device.busy_s.map(|busy_s| TableCell::Plain(seconds(busy_s.0))),
            device.discarded_s.filter(|it| it.0 > 0.0).map(|it| TableCell::Plain(seconds(it.0))),
            device.chunks.map(|chunks| TableCell::Plain(chunks.to_string())),
            device.slots.map(|slots| TableCell::Plain(slots.to_string())),
            device.tasks.map(|tasks| TableCell::Plain(tasks.to_string())),
            memory(device).map(|it| gauge(it / memory_max, format::bytes(it))),
            device
                .uploaded_bytes
                .zip(device.downloaded_bytes)
                .map(|(up, down)| TableCell::Lines(vec![bytes(up) + " up", bytes(down) + " down"])),
            device.launches.zip(device.waits).map(|(launches, waits)| {
                TableCell::Lines(vec![format!("{launches} launched"), format!("{waits} awaited")])
            }),
            device.host_wait_s.zip(device.bus_wait_s).map(|(host, bus)| {
                TableCell::Lines(vec![seconds(host.0) + " host", seconds(bus.0) + " bus"])
            }),
            device.offload.as_ref().map(|it| {
                TableCell::Lines(vec![
                    bytes(it.peak_resident_bytes) + " resident",
                    bytes(it.prefetch_bytes) + " fetched",
                    seconds(it.stall_s.0) + " waited",
                ])
            }),
            device.restarts.map(|restarts| TableCell::Plain(format!("{restarts}{retired}"))),
        ]
    };
    let header = [
        "device",
        "host",
        "rank",
        "share",
        "rate",
        "busy",
        "discarded",
        "chunks",
        "slots",
        "tasks",
        "memory",
        "copied",
        "calls",
        "waited for",
        "layers",
        "restarts",
    ];
    TableView::new(header, shown.iter().map(row).collect())
}

fn faults(run: &Run) -> TableView {
    let rows = run.faults.iter().take(FAULTS_MAX).map(|fault| {
        [
            fault.at_s.map(|at_s| TableCell::Plain(seconds(at_s))),
            Some(TableCell::Plain(fault.device.map_or("the job".into(), |id| run.device_name(id)))),
            Some(TableCell::Message(fault.text.clone())),
        ]
    });
    TableView::new(["time", "where", "what"], rows.collect())
}

fn about(run: &Run) -> Vec<Fact> {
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
    facts([
        ("command", Some(run.command.join(" "))),
        ("cause of its end", run.cause.clone()),
        ("result", Some(results.collect::<Vec<_>>().join("\n"))),
        ("size", size),
        ("tasks", run.items.filter(|_| run.is_map()).map(|tasks| tasks.to_string())),
        ("schedule", run.schedule.clone()),
        ("partition", run.partition.clone()),
        ("batch job", run.batch_job_id.clone()),
        ("hetrun", run.hetrun_version.clone()),
        ("drawn from", Some(run.sources.join(", "))),
    ])
}
