//! The file of `--trace`, in the JSON Trace Event Format.
//!
//! The master and each device are a process there, and each of their activities is a thread. So no
//! two slices of a thread overlap, merged or not.

use std::io::{self, BufWriter, Write};

use hetrun_core::Error;
use hetrun_core::timeline::{Activity, Span};
use serde_json::{Value, json};

use super::report::Report;
use super::trace::activity::{is_instant, name, unit};
use super::trace::timeline::{FinishedTimeline, TRACE_SPANS_MAX};
use crate::job::output_file::OutputFile;

/// Raise this when a name or an argument changes its meaning or goes.
pub const VERSION: u32 = 1;
/// Perfetto wants a thread's number to be unique among all processes.
const THREADS_PER_PROCESS: usize = 100;
const CAUSE_CHARS_MAX: usize = 200;

/// `report` names the devices, and goes into the file too.
pub(crate) fn write(
    timeline: &FinishedTimeline,
    report: &Report,
    file: &OutputFile,
) -> Result<(), Error> {
    file.write(|file| {
        let mut out = BufWriter::new(file);
        out.write_all(b"{\"displayTimeUnit\":\"ms\",\"traceEvents\":[")?;
        let mut separator = "\n";
        each_event(timeline, report, &mut |event| {
            out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
            Ok(serde_json::to_writer(&mut out, &event)?)
        })?;
        let about = json!({"hetrun": {
            "version": VERSION,
            "clock_error_s": timeline.clock_error_s,
            "slices_max": TRACE_SPANS_MAX,
            "merged": timeline.tracks.spans().any(|(_, span)| span.count > 1),
            "note": "Nothing is dropped. Where there would be too many slices, neighbours are \
                     merged into one, whose name ends in (merged) and whose count and busy_s \
                     are their totals.",
            "report": report,
        }});
        writeln!(out, "\n],\n\"otherData\":{about}}}")?;
        out.flush()
    })
}

fn each_event(
    timeline: &FinishedTimeline,
    report: &Report,
    emit: &mut dyn FnMut(Value) -> io::Result<()>,
) -> io::Result<()> {
    let process_of = |device: Option<usize>| device.map_or(1, |device| device + 2);
    let devices = report.devices.iter().enumerate().map(|(id, it)| {
        (Some(id), format!("device {id}: {} on {}, rank {}", it.label, it.host, it.rank))
    });
    for (device, name) in [(None, "master".into())].into_iter().chain(devices) {
        let pid = process_of(device);
        emit(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
    }
    for ((device, activity), track) in timeline.tracks.tracks() {
        let pid = process_of(device);
        let tid = pid * THREADS_PER_PROCESS + activity as usize;
        let args = json!({"name": name(activity)});
        emit(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}))?;
        let failures = device.map_or(&[][..], |device| &report.devices[device].failures);
        let mut earlier = 0;
        for span in track.spans() {
            let mut event = slice(activity, span, report.partition == "output");
            (event["pid"], event["tid"]) = (pid.into(), tid.into());
            if let (Activity::Failure, Some(failure)) = (activity, failures.get(earlier)) {
                let cause: String = failure.cause.chars().take(CAUSE_CHARS_MAX).collect();
                event["args"]["cause"] = cause.into();
            }
            earlier += span.count as usize;
            emit(event)?;
        }
    }
    Ok(())
}

fn slice(activity: Activity, span: &Span, is_by_output: bool) -> Value {
    // Both ends are rounded alike, and a nanosecond is left free for the reader's own rounding.
    let [start_ns, end_ns] = [span.start_s, span.end_s].map(|time_s| (time_s * 1e9).round());
    let mut event = json!({"ph": "X", "name": name(activity), "ts": start_ns / 1e3, "args": {}});
    if is_instant(activity) && span.count == 1 {
        (event["ph"], event["s"]) = ("i".into(), "t".into());
    } else {
        event["dur"] = ((end_ns - start_ns - 1.0).max(0.0) / 1e3).into();
    }
    if span.count > 1 {
        event["name"] = format!("{} (merged)", name(activity)).into();
        event["args"] = json!({"count": span.count, "busy_s": span.busy_s});
    }
    let (args, [first, end]) = (&mut event["args"], span.range);
    if span.round > 0 {
        args["round"] = span.round.into();
    }
    if span.amount > 0.0 {
        args[unit(activity)] = span.amount.into();
    }
    match activity {
        _ if first == end => {}
        Activity::LayerFetch => args["layer"] = first.into(),
        _ if is_by_output => (args["first_output"], args["outputs"]) = split(first, end),
        _ => (args["first_item"], args["items"]) = split(first, end),
    }
    event
}

fn split(first: u64, end: u64) -> (Value, Value) {
    (first.into(), (end - first).into())
}
