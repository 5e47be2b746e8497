//! Reads a report, a trace or an event log, whichever a file is.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use hetrun_core::Error;
use hetrun_engine::records::perfetto::VERSION;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::from_events::Log;
use super::json::{check_version, explain, parse};
use super::run::Run;
use super::text;

/// The event log of a job of three weeks is shorter.
const FILE_BYTES_MAX: u64 = 1 << 30;

/// Enough of a file's first object to tell its kind and its version.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Preamble {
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

fn at(path: &Path, cause: &Error) -> Error {
    Error::input(text::printable(&cause.to_string())).at(path.display())
}

fn unexpected(found: &str) -> Error {
    Error::input(format!("{found}; expected a file that --report, --trace or --events wrote"))
}

fn load(path: &Path) -> Result<Vec<u8>, Error> {
    let too_long = || unexpected("it is longer than 1 GiB");
    let unreadable = |cause| Error::input(format!("cannot read it: {cause}"));
    let file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > FILE_BYTES_MAX {
        return Err(too_long());
    }
    let (mut reader, mut text) = (DecodeReaderBytes::new(file), Vec::new());
    // The start is looked at first, so that an app's large output is refused at once.
    (&mut reader).take(4096).read_to_end(&mut text).map_err(unreadable)?;
    match text.trim_ascii_start().first() {
        Some(b'{') => {}
        Some(_) => return Err(unexpected("line 1: this is not a JSON object")),
        None => return Err(unexpected("it is empty")),
    }
    reader.take(FILE_BYTES_MAX).read_to_end(&mut text).map_err(unreadable)?;
    if text.len() as u64 > FILE_BYTES_MAX { Err(too_long()) } else { Ok(text) }
}

fn parse_run(text: &[u8]) -> Result<Run, Error> {
    let mut first = serde_json::Deserializer::from_slice(text);
    let preamble = Preamble::deserialize(&mut first).map_err(|error| explain(&error, 1))?;
    match preamble {
        Preamble { event: Some(_), .. } => Log::parse(text)?.last_run(),
        Preamble { other_data: Some(OtherData { hetrun: Some(Version { version }) }), .. } => {
            check_version(version, VERSION)?;
            let embedded = parse::<Trace>(text, 1)?.other_data.hetrun;
            embedded.ok_or_else(|| unexpected("this trace has no report"))?.report.complete()
        }
        Preamble { app: Some(_), version: Some(version), .. } => {
            check_version(version, hetrun_engine::records::report::VERSION)?;
            parse::<Run>(text, 1)?.complete()
        }
        _ => Err(unexpected("this is JSON of another kind")),
    }
}
