//! The result of the master's walk over the headers.

use super::fields::Order;
use super::file_header::FileHeader;
use super::layout::Layout;
use super::trace_header::Header;

/// All that the headers of a file say.
#[derive(Debug)]
pub struct Scan {
    pub file: FileHeader,
    pub layout: Layout,
    pub headers: Vec<Header>,
    pub interval_s: f64,
    pub warnings: Vec<String>,
}

impl Scan {
    /// The traces that hold seismic data, each with its index.
    pub fn live(&self) -> impl Iterator<Item = (usize, &Header)> + Clone {
        self.headers.iter().enumerate().filter(|(_, header)| header.is_live)
    }

    /// The samples in the longest live trace.
    pub fn samples(&self) -> usize {
        self.live().map(|(trace, _)| self.layout.sample_count(trace)).max().unwrap_or(0)
    }

    /// The times of the earliest and the latest sample.
    pub fn times_s(&self) -> [f64; 2] {
        self.live().fold([f64::MAX, f64::MIN], |[first, last], (trace, header)| {
            let length_s = (self.layout.sample_count(trace) - 1) as f64 * self.interval_s;
            [first.min(header.delay_s), last.max(header.delay_s + length_s)]
        })
    }

    pub fn encoding(&self) -> String {
        let order = if self.layout.order == Order::Big { "big" } else { "little" };
        format!("{}, {order}-endian", self.layout.format)
    }
}
