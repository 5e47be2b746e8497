//! Ranges of files that are part of a job's input, and that workers map without a copy in memory.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

/// A mapping starts at a multiple of this, in the file and in the input. No page is larger.
const PAGE_BYTES_MAX: usize = 1 << 16;

/// The room that these `bytes` of a file take in the input, up to where the next mapping starts.
pub(crate) fn padded(bytes: &Range<usize>) -> usize {
    bytes.len().next_multiple_of(PAGE_BYTES_MAX)
}

/// Bytes in a file.
#[derive(Clone, Debug)]
pub struct Extent {
    /// It is open for reading.
    pub file: Arc<File>,
    /// The name of a user's file. Without one, `file` is the app's own, and is no longer written to.
    pub path: Option<PathBuf>,
    /// They lie within the file.
    pub bytes: Range<usize>,
}

/// The extents that a job's input starts with. See [`Job::after`](super::description::Job::after).
#[derive(Debug, Default)]
pub struct Extents(pub(crate) Vec<Extent>);

impl Extents {
    /// Adds one of four at most, and gives its place in the input. It is aligned as in its file.
    pub fn push(&mut self, extent: Extent) -> Range<usize> {
        assert!(self.0.len() < 4, "a worker's order carries no more files");
        let Range { start, end } = extent.bytes;
        let place = self.bytes() + start % PAGE_BYTES_MAX;
        self.0.push(Extent { bytes: start - start % PAGE_BYTES_MAX..end, ..extent });
        place..place + (end - start)
    }

    /// Where the rest of the input starts.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|extent| padded(&extent.bytes)).sum()
    }
}
