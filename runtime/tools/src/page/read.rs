//! Reads a report, a trace or an event log, whichever a file is.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use hetrun_core::Error;
use hetrun_engine::records::perfetto::VERSION;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::from_events::Log;
use super::html;
use super::run::Run;

/// The event log of a job of three weeks is shorter.
const FILE_BYTES_MAX: u64 = 1 << 30;
const EXPECTED: &str = "expected a file that --report, --trace or --events wrote";

/// Enough of a file's first object to tell its kind and its version.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    version: Option<u64>,
    event: Option<IgnoredAny>,
    app: Option<IgnoredAny>,
    other_data: Option<OtherData<Version>>,
}

#[derive(Deserialize)]
struct Version {
    version: u64,
}

#[derive(Deserialize)]
struct OtherData<T> {
    hetrun: Option<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Trace {
    other_data: OtherData<Embedded>,
}

#[derive(Deserialize)]
struct Embedded {
    report: Run,
}

pub(super) fn run(path: &Path) -> Result<Run, Error> {
    let mut run = load(path).and_then(|text| parse_run(&text)).map_err(|cause| at(path, &cause))?;
    run.sources.push(path.display().to_string());
    Ok(run)
}

/// Gives `run` the timeline that the event log at `path` has of it.
pub(super) fn add_log(run: &mut Run, path: &Path) -> Result<(), Error> {
    let log = load(path).and_then(|text| Log::parse(&text));
    log.and_then(|log| log.add_to(run)).map_err(|cause| at(path, &cause))?;
    run.sources.push(path.display().to_string());
    Ok(())
}

fn at(path: &Path, cause: &str) -> Error {
    Error::input(format!("{}: {}", path.display(), html::printable(cause)))
}

fn load(path: &Path) -> Result<Vec<u8>, String> {
    let too_long = || format!("it is longer than 1 GiB; {EXPECTED}");
    let unreadable = |cause| format!("cannot read it: {cause}");
    let file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > FILE_BYTES_MAX {
        return Err(too_long());
    }
    let (mut reader, mut text) = (DecodeReaderBytes::new(file), Vec::new());
    // The start is looked at first, so that an app's large output is refused at once.
    (&mut reader).take(4096).read_to_end(&mut text).map_err(unreadable)?;
    match text.trim_ascii_start().first() {
        Some(b'{') => {}
        Some(_) => return Err(format!("line 1: this is not a JSON object; {EXPECTED}")),
        None => return Err(format!("it is empty; {EXPECTED}")),
    }
    reader.take(FILE_BYTES_MAX).read_to_end(&mut text).map_err(unreadable)?;
    if text.len() as u64 > FILE_BYTES_MAX { Err(too_long()) } else { Ok(text) }
}

fn parse_run(text: &[u8]) -> Result<Run, String> {
    let mut first = serde_json::Deserializer::from_slice(text);
    let head = Head::deserialize(&mut first).map_err(|error| explain(&error, 1))?;
    match head {
        Head { event: Some(_), .. } => Log::parse(text)?.last_run(),
        Head { other_data: Some(OtherData { hetrun: Some(Version { version }) }), .. } => {
            check_version(version, VERSION)?;
            let embedded = parse::<Trace>(text, 1)?.other_data.hetrun;
            embedded.ok_or(EXPECTED)?.report.complete()
        }
        Head { app: Some(_), version: Some(version), .. } => {
            check_version(version, hetrun_engine::records::report::VERSION)?;
            parse::<Run>(text, 1)?.complete()
        }
        _ => Err(format!("this is JSON of another kind; {EXPECTED}")),
    }
}

pub(super) fn check_version(version: u64, known: u32) -> Result<(), String> {
    match (1..=known.into()).contains(&version) {
        true => Ok(()),
        false => Err(format!(
            "it has version {version}, but this hetrun reads version {known}; use a later release"
        )),
    }
}

/// `text` begins on that line of its file.
pub(super) fn parse<T: DeserializeOwned>(text: &[u8], line: usize) -> Result<T, String> {
    serde_json::from_slice(text).map_err(|error| explain(&error, line))
}

fn explain(error: &serde_json::Error, first_line: usize) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    let cause = if error.is_eof() { "it ends too early, as if cut off" } else { cause };
    let (line, column) = (first_line + error.line().max(1) - 1, error.column());
    format!("line {line}, column {column}: {}", cause.chars().take(200).collect::<String>())
}
