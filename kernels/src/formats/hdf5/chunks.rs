//! Reads a chunked dataset in bands of rows, so that each chunk is unpacked once.

use hdf5_pure::{Chunk, Dataset};
use hetrun::Error;
use rayon::prelude::*;

use super::errors::{explain, unreadable};
use super::filters;
use crate::formats::array::{Feed, Shape};
use crate::formats::stored::{Spool, Stored};

/// All threads together unpack so much at a time, or else one chunk.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_CHUNKS_MAX: usize = 4096;
const CHUNK_BYTES_MAX: usize = 128 << 20;

/// Rows and columns.
type Size = [usize; 2];

/// A dataset of one or two dimensions.
pub struct Chunked<'a> {
    file: &'a Stored,
    dataset: &'a Dataset,
    whole: Size,
    chunk: Size,
    value_bytes: usize,
}

fn size(lengths: &[u64], columns: usize) -> Size {
    [lengths[0] as usize, lengths.get(1).map_or(columns, |length| *length as usize)]
}

impl<'a> Chunked<'a> {
    /// `shape` has been made from the dataset's `lengths`.
    pub fn new(
        file: &'a Stored,
        dataset: &'a Dataset,
        [lengths, chunk]: [&[u64]; 2],
        shape: &Shape,
    ) -> Result<Self, Error> {
        if chunk.is_empty() || chunk.len() != lengths.len() || chunk.contains(&0) {
            return Err(unreadable(format!("chunks of {chunk:?}")));
        }
        let (whole, chunk) = (size(lengths, 1), size(chunk, 1));
        let chunked = Self { file, dataset, whole, chunk, value_bytes: shape.row_bytes / whole[1] };
        if chunked.bytes(chunk) > CHUNK_BYTES_MAX {
            return Err(Error::input(format!(
                "its chunks have {} MiB, and the most is {}; write smaller ones, as with chunks=True",
                chunked.bytes(chunk).div_ceil(1 << 20),
                CHUNK_BYTES_MAX >> 20
            )));
        }
        Ok(chunked)
    }

    fn bytes(&self, [rows, columns]: Size) -> usize {
        rows.saturating_mul(columns).saturating_mul(self.value_bytes)
    }

    /// The dataset's chunks, band after band.
    fn list(&self) -> Result<Vec<Chunk>, Error> {
        let [bands, across] = [0, 1].map(|axis| self.whole[axis].div_ceil(self.chunk[axis]));
        let mut chunks = self.dataset.chunks().map_err(unreadable)?;
        chunks.retain(|chunk| {
            let start = size(&chunk.offset, 0);
            (0..2).all(|at| start[at] < self.whole[at] && start[at].is_multiple_of(self.chunk[at]))
        });
        chunks.sort_unstable_by(|a, b| a.offset.cmp(&b.offset));
        chunks.dedup_by(|a, b| a.offset == b.offset);
        // HDF5 would fill the gaps, and a sum would count rows that nobody wrote.
        let (written, needed) = (chunks.len(), bands.saturating_mul(across));
        if written < needed {
            return Err(Error::input(format!(
                "only {written} of the dataset's {needed} chunks were written; write the rest, or resize it"
            )));
        }
        Ok(chunks)
    }

    /// The part of `chunk` that lies within the dataset, row after row.
    fn unpack(&self, chunk: &Chunk) -> Result<Vec<u8>, Error> {
        let start = size(&chunk.offset, 0);
        let used = [0, 1].map(|axis| self.chunk[axis].min(self.whole[axis] - start[axis]));
        let mut data = match filters::undo(self.file, chunk, self.bytes(self.chunk))? {
            Some(data) if used[1] == self.chunk[1] => data,
            Some(data) => {
                let rows = data.chunks(self.bytes([1, self.chunk[1]]));
                rows.flat_map(|row| &row[..self.bytes([1, used[1]])]).copied().collect()
            }
            None => {
                let count = &used.map(|length| length as u64)[..chunk.offset.len()];
                self.dataset.read_raw_region(&chunk.offset, count).map_err(explain)?
            }
        };
        data.truncate(self.bytes(used));
        Some(data)
            .filter(|it| it.len() == self.bytes(used))
            .ok_or_else(|| unreadable("a short chunk"))
    }

    pub fn read(&self, feed: &mut Feed) -> Result<(), Error> {
        let at_once = (BATCH_BYTES / self.bytes(self.chunk)).clamp(1, BATCH_CHUNKS_MAX);
        let mut band = Spool::default();
        for batch in self.list()?.chunks(at_once) {
            let unpacked: Vec<_> = batch.par_iter().map(|chunk| self.unpack(chunk)).collect();
            for (chunk, data) in batch.iter().zip(unpacked) {
                if self.chunk[1] >= self.whole[1] {
                    feed.add(&data?)?;
                    continue;
                }
                band.add(&data?)?;
                if size(&chunk.offset, 0)[1] + self.chunk[1] >= self.whole[1] {
                    let strips = std::mem::take(&mut band).finish();
                    feed.add_strips(&strips, self.bytes([1, self.chunk[1]]))?;
                }
            }
        }
        Ok(())
    }
}
