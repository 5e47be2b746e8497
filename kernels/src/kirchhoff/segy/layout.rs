//! Finds any trace in the bytes of a file whose headers have been read.

use serde::{Deserialize, Serialize};

use super::fields::Order;
use super::samples::Format;
use super::trace_header::{Header, RawHeader};

/// Where the traces lie, and how to read them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub(super) order: Order,
    pub(super) format: Format,
    pub(super) runs: Vec<Run>,
}

/// Consecutive traces of one size. Most files have one run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) first_trace: usize,
    pub(super) start: usize,
    pub(super) header_bytes: usize,
    pub(super) samples: usize,
}

/// Samples of one, two or three bytes, which an `f32` holds exactly.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShortIntegers {
    pub bytes: usize,
    pub is_signed: bool,
    pub is_big_endian: bool,
}

impl Layout {
    pub(super) fn run_of(&self, trace: usize) -> Run {
        self.runs[self.runs.partition_point(|run| run.first_trace <= trace) - 1]
    }

    /// The bytes of a trace's headers, and those of its samples.
    pub fn parts<'a>(&self, file: &'a [u8], trace: usize) -> (&'a [u8], &'a [u8]) {
        let run = self.run_of(trace);
        let length = run.header_bytes + run.samples * self.format.bytes();
        file[run.start + (trace - run.first_trace) * length..][..length].split_at(run.header_bytes)
    }

    pub fn header(&self, file: &[u8], trace: usize) -> Header {
        RawHeader::new(self.parts(file, trace).0, self.order).parse()
    }

    /// The format of the samples, if they are integers that are shorter than an `f32`.
    pub fn short_integers(&self) -> Option<ShortIntegers> {
        let (bytes, is_signed) = (self.format.bytes(), matches!(self.format, Format::Signed(_)));
        let is_big_endian = self.order == Order::Big;
        (bytes < size_of::<f32>()).then_some(ShortIntegers { bytes, is_signed, is_big_endian })
    }

    pub fn sample_count(&self, trace: usize) -> usize {
        self.run_of(trace).samples
    }

    /// Replaces `values` with a trace's samples.
    pub fn samples(&self, file: &[u8], trace: usize, values: &mut Vec<f64>) {
        self.format.decode(self.order, self.parts(file, trace).1, values);
    }
}
