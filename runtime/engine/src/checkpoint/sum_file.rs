//! The format of a file of sums. `docs/checkpoints.md` describes it.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use hetrun_core::{Layout, UnitSet, cut};
use memmap2::MmapMut;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::identity::{Axis, Identity};
use super::json::{self, VERSION};
use crate::job::round::RoundHeader;
use crate::os::{files, shared_memory};
use crate::worker::local_output::covered;

const MAGIC: &[u8; 8] = b"hetrunCK";
/// The magic, the header's length and the header's checksum.
const PREFIX_BYTES: usize = 24;
const CHECKSUM_BYTES: usize = 16;
const HEADER_BYTES_MAX: u64 = 1 << 28;
/// The sums start at a multiple of this, and direct writes are made of such blocks.
const BLOCK_BYTES: usize = 4096;
const SEGMENT_OUTPUTS: usize = 1 << 19;

const _: () = assert!(cfg!(target_endian = "little"), "sums are stored as they lie in memory");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SumHeader {
    version: u32,
    pub(super) job: Identity,
    generation: u64,
    pub(super) round: u32,
    /// The fingerprint of that round's state, unless it is the first.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) state: String,
    pub(super) axis: Axis,
    /// The items or outputs that are in the sums.
    ranges: Vec<[usize; 2]>,
}

impl SumHeader {
    pub(super) fn new(
        job: &Identity,
        generation: u64,
        round: &RoundHeader,
        layout: &Layout,
        units: &UnitSet,
    ) -> Self {
        let ranges = units.iter().map(|units| layout.range_of(units.clone()));
        let ranges = ranges.map(|range| [range.start, range.end]).collect();
        Self {
            version: VERSION,
            job: job.clone(),
            generation,
            round: round.number,
            state: round.state_fingerprint.clone(),
            axis: layout.partition.into(),
            ranges,
        }
    }

    /// Its units under `layout`, if it can be cut that way.
    pub(super) fn units(&self, layout: &Layout) -> Option<UnitSet> {
        let units = self.ranges.iter().map(|[start, end]| layout.units_of(*start..*end));
        units.collect::<Option<_>>().filter(|_| self.axis == layout.partition.into())
    }
}

fn segments(layout: &Layout, units: &UnitSet) -> impl Iterator<Item = Range<usize>> {
    let most = layout.shape.fold.join().whole_records(SEGMENT_OUTPUTS);
    covered(layout, units, 0..layout.shape.values())
        .into_iter()
        .flat_map(move |outputs| cut(outputs, most))
}

/// Writes the sums of `units`, which `read` gives from an output on. Returns the file's length
/// once it is durable under its name.
pub(super) fn write(
    path: &Path,
    header: &SumHeader,
    layout: &Layout,
    units: &UnitSet,
    mut read: impl FnMut(usize, &mut [f64]) -> io::Result<()>,
) -> io::Result<u64> {
    let text = serde_json::to_vec(header)?;
    let sizes = [text.len() as u64, xxh3_64(&text)].map(u64::to_le_bytes);
    let mut start = [&MAGIC[..], sizes.as_flattened(), &text].concat();
    start.resize(start.len().next_multiple_of(BLOCK_BYTES), 0);
    let mut length = 0;
    files::replace(path, None, |file| {
        let (mut sink, mut sums) = (Sink::new(file)?, Vec::new());
        sink.push(&start)?;
        for outputs in segments(layout, units) {
            sums.resize(outputs.len(), 0.0);
            read(outputs.start, &mut sums)?;
            sink.push(bytemuck::cast_slice(&sums))?;
        }
        sink.finish().map(|bytes| length = bytes)
    })?;
    json::sync_folder(path);
    Ok(length)
}

/// Hashes and writes in large blocks, past the page cache where the file system allows it. A slow
/// disk then holds up this thread alone, and no dirty pages pile up against the job's memory.
struct Sink<'a> {
    file: &'a mut File,
    buffer: MmapMut,
    filled: usize,
    length: u64,
    hash: Xxh3,
}

impl<'a> Sink<'a> {
    fn new(file: &'a mut File) -> io::Result<Self> {
        let _ = rustix::fs::fcntl_setfl(&*file, OFlags::DIRECT);
        let buffer = shared_memory::private_sums(SEGMENT_OUTPUTS)?;
        Ok(Self { file, buffer, filled: 0, length: 0, hash: Xxh3::new() })
    }

    fn push(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        while !bytes.is_empty() {
            let count = (&mut self.buffer[self.filled..]).write(bytes)?;
            (self.filled, bytes) = (self.filled + count, &bytes[count..]);
            if self.filled == self.buffer.len() {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let bytes = &self.buffer[..std::mem::take(&mut self.filled)];
        // Direct writes refuse the last, partial block, and some file systems refuse them all.
        self.file.write_all_at(bytes, self.length).or_else(|_| {
            rustix::fs::fcntl_setfl(&*self.file, OFlags::empty())?;
            self.file.write_all_at(bytes, self.length)
        })?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn finish(mut self) -> io::Result<u64> {
        self.push(&self.hash.digest128().to_le_bytes())?;
        self.flush().map(|()| self.length)
    }
}

/// An open file whose header is intact. It stays readable even if its name is removed.
pub(super) struct SumFile {
    file: File,
    pub(super) header: SumHeader,
    start_bytes: usize,
}

fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn read_at(file: &File, bytes: &mut [u8], at: usize) -> io::Result<()> {
    file.read_exact_at(bytes, at as u64).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("it is truncated"),
        _ => error,
    })
}

impl SumFile {
    /// An error of the kind `Unsupported` means that a later release wrote it.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = files::open_regular(path)?;
        let mut prefix = [0; PREFIX_BYTES];
        read_at(&file, &mut prefix, 0)?;
        let [_, length, checksum] = bytemuck::pod_read_unaligned::<[u64; 3]>(&prefix);
        if !prefix.starts_with(MAGIC) || length > HEADER_BYTES_MAX {
            return Err(damaged("its header is corrupt"));
        } else if length > file.metadata()?.len() {
            return Err(damaged("it is truncated"));
        }
        let mut text = vec![0; length as usize];
        read_at(&file, &mut text, PREFIX_BYTES)?;
        if xxh3_64(&text) != checksum {
            return Err(damaged("its header is corrupt"));
        }
        let start_bytes = (PREFIX_BYTES + text.len()).next_multiple_of(BLOCK_BYTES);
        Ok(Self { file, header: json::parse_versioned(&text)?, start_bytes })
    }

    /// Passes each segment of the sums to `take`, with its first output. They are right only if
    /// this then succeeds.
    pub(super) fn read(
        &self,
        layout: &Layout,
        mut take: impl FnMut(usize, &[f64]),
    ) -> io::Result<()> {
        let units = self.header.units(layout).ok_or_else(|| damaged("it is cut another way"))?;
        let (mut hash, mut start) = (Xxh3::new(), vec![0; self.start_bytes]);
        read_at(&self.file, &mut start, 0)?;
        hash.update(&start);
        let (mut at, mut sums) = (start.len(), Vec::new());
        for outputs in segments(layout, &units) {
            sums.resize(outputs.len(), 0.0);
            read_at(&self.file, bytemuck::cast_slice_mut(&mut sums), at)?;
            hash.update(bytemuck::cast_slice(&sums));
            at += size_of_val(&sums[..]);
            take(outputs.start, &sums);
        }
        let mut checksum = [0; CHECKSUM_BYTES];
        read_at(&self.file, &mut checksum, at)?;
        let is_intact = checksum == hash.digest128().to_le_bytes();
        is_intact.then_some(()).ok_or_else(|| damaged("it is corrupt: its checksum is wrong"))
    }
}
