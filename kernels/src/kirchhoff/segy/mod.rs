//! SEG-Y, revisions 0 to 2.
//!
//! The master walks the headers once with [`scan()`]. That gives a small [`Layout`], with which a
//! worker finds any trace in its own mapping of the file.
//!
//! The `giga-segy` crates do not serve: the reader opens the file itself and keeps every header,
//! where a worker has only bytes, and it steps over traces by the 16-bit sample count alone,
//! without the wide counts and extra trace headers of revision 2.

mod fields;
mod file_header;
mod format_check;
mod layout;
mod samples;
mod scan;
#[cfg(test)]
mod tests;
mod text;
mod trace_codes;
mod trace_header;
pub mod write;

use hetrun::Error;

pub use self::file_header::{FILE_HEADER_BYTES, FileHeader, Sorting, Unit, has_sample_format};
pub use self::layout::Layout;
use self::layout::Run;
use self::samples::Format;
pub use self::scan::Scan;
pub use self::text::wrap;
pub use self::trace_header::Header;
use self::trace_header::{RawHeader, TRACE_HEADER_BYTES};

/// The most samples in a trace.
pub const SAMPLES_MAX: usize = 1 << 20;

/// The options that overrule a file's headers.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "Overruling the headers", about = None, long_about = None)]
pub struct Overrides {
    /// The samples' format: ibm, ieee, int32 and so on [default: as bytes 3225-3226 say]
    #[arg(long, value_name = "FORMAT", value_parser = Format::parse)]
    sample_format: Option<Format>,

    /// The unit of the coordinates and offsets [default: as bytes 3255-3256 say]
    #[arg(long, value_name = "UNIT")]
    length_unit: Option<Unit>,

    /// Migrate all traces that are not dead or auxiliary, whatever else bytes 29-30 call them
    #[arg(long)]
    any_trace_code: bool,
}

/// Reads every header of `bytes`, and enough of the samples to check their format.
pub fn scan(bytes: &[u8], overrides: &Overrides) -> Result<Scan, Error> {
    let mut file = FileHeader::read(bytes)?;
    file.format = overrides.sample_format.unwrap_or(file.format);
    file.unit = overrides.length_unit.unwrap_or(file.unit);
    let mut attempts = file.starts.iter().map(|start| find_traces(bytes, &file, *start));
    let first = attempts.next().expect("a file header has a start");
    let (walk, warnings) = first.or_else(|cause| attempts.find_map(Result::ok).ok_or(cause))?;
    if !walk.headers.iter().any(|header| header.is_live) {
        return Err(Error::input(format!(
            "all {} traces are marked as dead or auxiliary in bytes 29-30",
            walk.headers.len()
        )));
    }
    let interval_s = walk.interval_us()? / 1e6;
    let layout = Layout { order: file.order, format: file.format, runs: walk.runs };
    let scan = Scan { file, layout, headers: walk.headers, interval_s, warnings };
    if !overrides.any_trace_code {
        trace_codes::check(&scan)?;
    }
    if overrides.sample_format.is_none() {
        format_check::check(&scan, bytes)?;
    }
    Ok(scan)
}

/// Where the sample counts disagree, believes those that lead to the end of the file.
fn find_traces(
    bytes: &[u8],
    file: &FileHeader,
    start: usize,
) -> Result<(Walk, Vec<String>), Error> {
    let mut walk = Walk::default();
    let outcome = walk.run(bytes, file, start, Trust::TraceHeaders);
    let Some((trace, count)) = walk.other_count.filter(|_| file.samples != 0) else {
        return outcome.map(|()| (walk, Vec::new()));
    };
    let dispute = format!(
        "trace {} has {count} samples by its own header, but {} by the binary header",
        trace + 1,
        file.samples
    );
    let Err(cause) = outcome else {
        // Traces of several lengths are within the standard.
        let warning = format!("{dispute}; the file's size agrees with the trace headers");
        let warnings = Vec::from_iter((walk.runs.len() == 1).then_some(warning));
        return Ok((walk, warnings));
    };
    let mut fixed = Walk::default();
    let fits = fixed.run(bytes, file, start, Trust::BinaryHeader).is_ok();
    // A size may fit by chance. The last header then holds some sample's bytes.
    if fits && fixed.last_interval_field == fixed.first_interval_field {
        return Ok((fixed, vec![format!("{dispute}; the file's size agrees with the latter")]));
    }
    Err(Error::input(format!(
        "{dispute}, and neither fits the file's size: by the former, {cause}"
    )))
}

#[derive(Clone, Copy, PartialEq)]
enum Trust {
    TraceHeaders,
    BinaryHeader,
}

/// One pass from trace to trace.
#[derive(Default)]
struct Walk {
    runs: Vec<Run>,
    headers: Vec<Header>,
    /// The first trace whose count of samples is not the binary header's.
    other_count: Option<(usize, usize)>,
    /// The interval, and the trace that gave it if the binary header did not.
    interval: (f64, Option<usize>),
    /// The first live trace with another interval.
    other_interval: Option<(usize, f64)>,
    first_interval_field: f64,
    last_interval_field: f64,
}

impl Walk {
    fn run(
        &mut self,
        bytes: &[u8],
        file: &FileHeader,
        mut start: usize,
        trust: Trust,
    ) -> Result<(), Error> {
        let end = bytes.len().saturating_sub(file.trailer_bytes.unwrap_or(0));
        if start >= end {
            return Err(Error::input(format!(
                "it has no traces: its headers take {start} bytes, and the file has {}",
                bytes.len()
            )));
        }
        self.interval = (file.interval_us, None);
        // Where the trailer's length is unknown, only the count of traces marks its start.
        let most = Some(file.traces).filter(|count| *count > 0 && file.trailer_bytes.is_none());
        while start < end && Some(self.headers.len() as u64) != most {
            start += self.step(&bytes[start..end], file, start, trust)?;
        }
        match self.headers.len() as u64 {
            found if file.traces == 0 || found == file.traces => Ok(()),
            found => Err(Error::input(format!(
                "it ends after trace {found}, but bytes 3513-3520 announce {} traces",
                file.traces
            ))),
        }
    }

    /// Reads the trace at the front of `rest`, and returns its length.
    fn step(
        &mut self,
        rest: &[u8],
        file: &FileHeader,
        start: usize,
        trust: Trust,
    ) -> Result<usize, Error> {
        let (trace, number) = (self.headers.len(), self.headers.len() + 1);
        let known_bytes = TRACE_HEADER_BYTES * (1 + file.extra_headers.min(1));
        let Some(known) = rest.get(..known_bytes) else {
            return Err(Error::input(format!(
                "the file is cut off in the header of trace {number}"
            )));
        };
        let raw = RawHeader::new(known, file.order);
        let own = raw.samples(file.samples);
        if own != file.samples {
            self.other_count.get_or_insert((trace, own));
        }
        let samples = if trust == Trust::TraceHeaders { own } else { file.samples };
        match samples {
            0 => {
                return Err(Error::input(format!(
                    "no header says how many samples trace {number} has"
                )));
            }
            1..=SAMPLES_MAX => {}
            _ => {
                return Err(Error::input(format!(
                    "trace {number} has {samples} samples, and the limit is {SAMPLES_MAX}"
                )));
            }
        }
        let headers = 1 + raw.extra_headers().unwrap_or(file.extra_headers);
        let header_bytes = headers * TRACE_HEADER_BYTES;
        let length = header_bytes + samples * file.format.bytes();
        if length > rest.len() {
            return Err(Error::input(format!(
                "the file is cut off in trace {number}, after {} of its {length} bytes",
                rest.len()
            )));
        }
        let size = |run: &Run| (run.header_bytes, run.samples);
        if self.runs.last().map(size) != Some((header_bytes, samples)) {
            self.runs.push(Run { first_trace: trace, start, header_bytes, samples });
        }
        let header = raw.parse();
        self.note_interval(raw, header.is_live);
        self.headers.push(header);
        Ok(length)
    }

    fn note_interval(&mut self, raw: RawHeader<'_>, is_live: bool) {
        let trace = self.headers.len();
        self.last_interval_field = raw.interval_us(0.0);
        if trace == 0 {
            self.first_interval_field = self.last_interval_field;
        }
        let (usual, own) = (self.interval.0, raw.interval_us(self.interval.0));
        if is_live && usual == 0.0 {
            self.interval = (own, Some(trace));
        } else if is_live && (own - usual).abs() > 1e-6 * usual {
            self.other_interval.get_or_insert((trace, own));
        }
    }

    fn interval_us(&self) -> Result<f64, Error> {
        let (usual, giver) = self.interval;
        let giver = giver.map_or("the binary header".into(), |t| format!("trace {}", t + 1));
        match self.other_interval {
            _ if usual == 0.0 => Err(Error::input("no header gives the sample interval")),
            _ if !(1e-6..=1e9).contains(&usual) => {
                Err(Error::input(format!("{giver} gives a sample interval of {usual:e} µs")))
            }
            Some((trace, own)) => Err(Error::input(format!(
                "trace {} has a sample interval of {own} µs, but {giver} gives {usual} µs",
                trace + 1
            ))),
            None => Ok(usual),
        }
    }
}
