//! State that is too large to copy in each round: a model's weights, and its optimiser's.
//!
//! It is one file on the master's node, in memory or, with offload, on disk. The master changes it in
//! place between two rounds, when no result that counts is being computed from it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use hetrun_core::{Error, cannot, cut};
use memmap2::MmapMut;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::os::random;
use crate::os::shared_memory::{FileLink, large_file};

const VALUE_BYTES: usize = size_of::<f32>();
/// The values of each range that a thread takes at a time, which stay in its cache.
const PIECE_VALUES: usize = 1 << 15;
/// The bytes in one read or write of a checkpoint.
pub(crate) const SEGMENT_BYTES: usize = 4 << 20;

/// How many values a store has, and how many at its start the devices see.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreSize {
    pub(crate) values: usize,
    pub(crate) shared_values: usize,
}

impl StoreSize {
    pub(crate) fn bytes(self) -> usize {
        self.values.saturating_mul(VALUE_BYTES)
    }

    pub(crate) fn shared_bytes(self) -> usize {
        self.shared_values.min(self.values).saturating_mul(VALUE_BYTES)
    }
}

/// The `f32` values that last through all rounds of a job. See [`Job::store`](crate::job::description::Job::store).
#[derive(Debug)]
pub struct Store {
    pub(crate) file: File,
    name: String,
    pub(crate) size: StoreSize,
    /// None on disk, where it is to take no memory.
    map: Mutex<Option<MmapMut>>,
    is_changed: AtomicBool,
}

impl Store {
    pub(crate) fn new(size: StoreSize, is_on_disk: bool) -> Result<Self, Error> {
        let name = format!("hetrun-store-{}", random::id());
        let file = large_file(&name, size.bytes(), is_on_disk.then_some(size.bytes()))?;
        // SAFETY: the file has no name, and nothing changes it while the mapping is borrowed.
        let map = (!is_on_disk).then(|| unsafe { MmapMut::map_mut(&file) }).transpose();
        let map = Mutex::new(map.map_err(cannot("map the job's store"))?);
        Ok(Self { file, name, size, map, is_changed: false.into() })
    }

    /// Copies the values from `first` on.
    pub fn read(&self, first: usize, values: &mut [f32]) -> Result<(), Error> {
        let read = self.file.read_exact_at(bytemuck::cast_slice_mut(values), at(first));
        read.map_err(cannot("read the job's store"))
    }

    /// Changes ranges of so many `values`, which begin at `starts` and do not overlap. The threads of
    /// the current rayon pool call `change` with a piece of each range, and its place in them.
    pub fn update<const N: usize>(
        &self,
        starts: [usize; N],
        values: usize,
        change: impl Fn(usize, [&mut [f32]; N]) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        let mut sorted = [&starts[..], &[self.size.values]].concat();
        sorted[..N].sort_unstable();
        if sorted.windows(2).any(|pair| pair[0].saturating_add(values) > pair[1]) {
            return Err(Error::failure("the app's ranges overlap, or exceed its store"));
        }
        self.is_changed.store(true, Relaxed);
        let mut map = self.map.lock().unwrap_or_else(PoisonError::into_inner);
        let pieces: Vec<_> = cut(0..values, PIECE_VALUES).collect();
        if let Some(map) = &mut *map {
            let all: &mut [f32] = bytemuck::cast_slice_mut(map);
            let ranges = all.get_disjoint_mut(starts.map(|start| start..start + values));
            let mut ranges = ranges.map_err(cannot("change the job's store"))?;
            let mut take = |count| {
                ranges.each_mut().map(|range| range.split_off_mut(..count).unwrap_or_default())
            };
            let pieces: Vec<_> =
                pieces.iter().map(|piece| (piece.start, take(piece.len()))).collect();
            return pieces.into_par_iter().try_for_each(|(place, own)| change(place, own));
        }
        let buffers = || [(); N].map(|()| vec![0.0; PIECE_VALUES]);
        pieces.into_par_iter().try_for_each_init(buffers, |buffers, piece| {
            let mut own = buffers.each_mut().map(|buffer| &mut buffer[..piece.len()]);
            let places = starts.map(|start| start + piece.start);
            own.iter_mut().zip(places).try_for_each(|(own, first)| self.read(first, own))?;
            change(piece.start, own.each_mut().map(|own| &mut **own))?;
            let write = |(own, first): (&&mut [f32], usize)| {
                self.file.write_all_at(bytemuck::cast_slice(own), at(first))
            };
            own.iter().zip(places).try_for_each(write).map_err(cannot("write the job's store"))
        })
    }

    /// Takes all values from a `file`, in which they begin at the byte `start`.
    pub(crate) fn replace(&self, file: &File, start: usize) -> Result<(), Error> {
        self.update([0], self.size.values, |first, [values]| {
            let read =
                file.read_exact_at(bytemuck::cast_slice_mut(values), start as u64 + at(first));
            read.map_err(cannot("read the store that a GPU has returned"))
        })
    }

    /// The memory that it has yet to take, since values that are still zero take none.
    pub(crate) fn untouched_bytes(&self) -> u64 {
        let is_in_memory = self.map.lock().unwrap_or_else(PoisonError::into_inner).is_some();
        let facts = self.file.metadata().ok().filter(|_| is_in_memory);
        facts.map_or(0, |facts| facts.len().saturating_sub(512 * facts.blocks()))
    }

    /// Whether it has been changed since the last call.
    pub(crate) fn take_change(&self) -> bool {
        self.is_changed.swap(false, Relaxed)
    }

    /// Writes all values, and their checksum.
    pub(crate) fn save(&self, to: &mut impl Write) -> io::Result<()> {
        let (mut hash, mut segment) = (Xxh3::new(), Vec::new());
        for part in cut(0..self.size.bytes(), SEGMENT_BYTES) {
            segment.resize(part.len(), 0);
            self.file.read_exact_at(&mut segment, part.start as u64)?;
            hash.update(&segment);
            to.write_all(&segment)?;
        }
        to.write_all(&hash.digest128().to_le_bytes())
    }

    /// Tells whether `from` has all that [`Self::save`] wrote. Takes its values if it `is_trusted`.
    pub(crate) fn load(&self, from: &mut impl Read, is_trusted: bool) -> io::Result<bool> {
        let (mut hash, mut segment, mut checksum) = (Xxh3::new(), Vec::new(), [0; 16]);
        let mut read = || {
            for part in cut(0..self.size.bytes(), SEGMENT_BYTES) {
                segment.resize(part.len(), 0);
                from.read_exact(&mut segment)?;
                hash.update(&segment);
                if is_trusted {
                    self.file.write_all_at(&segment, part.start as u64)?;
                }
            }
            from.read_exact(&mut checksum)
        };
        match read() {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            outcome => outcome.map(|()| checksum == hash.digest128().to_le_bytes()),
        }
    }
}

fn at(value: usize) -> u64 {
    value.saturating_mul(VALUE_BYTES) as u64
}

/// What the other ranks are told about the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoreInfo {
    pub(crate) link: FileLink,
    pub(crate) bytes: usize,
}

impl Store {
    pub(crate) fn offer(&self) -> StoreInfo {
        StoreInfo { link: FileLink::to(&self.file, &self.name), bytes: self.size.shared_bytes() }
    }
}
