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

impl Layout {
    pub(super) fn run_of(&self, trace: usize) -> Run {
        self.runs[self.runs.partition_point(|run| run.first_trace <= trace) - 1]
    }

    /// The bytes of a trace's headers, and those of its samples.
    pub(super) fn parts<'a>(&self, file: &'a [u8], trace: usize) -> (&'a [u8], &'a [u8]) {
        let run = self.run_of(trace);
        let length = run.header_bytes + run.samples * self.format.bytes();
        file[run.start + (trace - run.first_trace) * length..][..length].split_at(run.header_bytes)
    }

    pub fn header(&self, file: &[u8], trace: usize) -> Header {
        RawHeader::new(self.parts(file, trace).0, self.order).parse()
    }

    pub fn sample_count(&self, trace: usize) -> usize {
        self.run_of(trace).samples
    }

    /// Replaces `values` with a trace's samples.
    pub fn samples(&self, file: &[u8], trace: usize, values: &mut Vec<f64>) {
        self.format.decode(self.order, self.parts(file, trace).1, values);
    }
}
