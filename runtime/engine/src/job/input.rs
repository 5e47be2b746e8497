//! A job's input: the bytes that every worker gets, and the files that must not change.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::extents::{Extent, Extents};
use super::watch::{Stamp, WatchedFile, Watchlist, unreadable};
use crate::os::shared_memory::FileLink;

/// A job's input, as its app gives it.
#[derive(Debug, Default)]
pub(crate) struct JobInput {
    /// What the workers get. Without these, they map the first of the watched files.
    pub(crate) bytes: Option<Vec<u8>>,
    /// What comes before `bytes`.
    pub(crate) extents: Vec<Extent>,
    pub(crate) watched: Watchlist,
    /// The places in `watched` of the files that only the master reads, or that hold an extent.
    master_only: Vec<usize>,
    /// Why a file could not be opened. The methods of `Job` have no way to fail, so this waits.
    failure: Option<Error>,
}

/// What the other ranks are told about the input.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct InputInfo {
    pub(crate) bytes: usize,
    /// Whether the workers map the first of `files`.
    pub(crate) is_mapped: bool,
    /// The watched files, by their full paths.
    pub(crate) files: Vec<(OsString, Stamp)>,
    pub(crate) extents: Vec<(ExtentFile, Range<usize>)>,
}

/// Where another rank may find the file of an extent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ExtentFile {
    Named(OsString, Stamp),
    Own(FileLink),
}

impl JobInput {
    pub(crate) fn of_bytes(bytes: Vec<u8>) -> Self {
        Self { bytes: Some(bytes), ..Self::default() }
    }

    pub(crate) fn watch(&mut self, path: &Path) {
        match WatchedFile::open(path) {
            Ok(new) if self.workers_files().any(|old| old.is_same_file(&new)) => {}
            Ok(new) => self.watched.files.push(new),
            Err(error) => drop(self.failure.get_or_insert(error)),
        }
    }

    pub(crate) fn watch_on_master(&mut self, path: &Path) {
        let earlier = self.watched.files.len();
        if self.watched.files.iter().all(|file| file.path != path) {
            self.watch(path);
        }
        self.master_only.extend(earlier..self.watched.files.len());
    }

    pub(crate) fn start_with(&mut self, Extents(extents): Extents) {
        extents.iter().flat_map(|extent| &extent.path).for_each(|path| self.watch_on_master(path));
        self.extents = extents;
    }

    fn workers_files(&self) -> impl Iterator<Item = &WatchedFile> {
        let all = self.watched.files.iter().enumerate();
        all.filter(|(place, _)| !self.master_only.contains(place)).map(|(_, file)| file)
    }

    /// Fails if a file could not be opened, or has changed since it was among the `earlier` ones.
    /// Call this before any of the methods below.
    pub(crate) fn check_opening(&self, earlier: Watchlist) -> Result<(), Error> {
        self.failure.clone().map_or_else(|| earlier.check_among(&self.watched), Err)
    }

    /// Fails if a file has changed.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        self.watched.check()
    }

    fn mapped(&self) -> Option<&WatchedFile> {
        self.watched.files.first().filter(|_| self.bytes.is_none())
    }

    /// The memory that the input takes on each rank that has a device. A file stays where it is.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.bytes.as_ref().map_or(0, Vec::len)
    }

    pub(crate) fn mapped_bytes(&self) -> u64 {
        let extents = self.extents.iter().map(|extent| extent.bytes.len() as u64);
        extents.chain(self.mapped().map(|file| file.stamp.bytes)).sum()
    }

    /// Of a file, only samples count.
    pub(crate) fn fingerprint(&self) -> u128 {
        let of_bytes = || xxh3_128(self.bytes.as_deref().unwrap_or_default());
        self.mapped().map_or_else(of_bytes, |file| file.stamp.samples)
    }

    /// Reads all of the workers' files, so that a checkpoint is refused after any change to them.
    pub(crate) fn file_checksum(&self) -> Result<Option<u128>, Error> {
        let checksums = self.workers_files().map(WatchedFile::checksum);
        let join = |a: u128, b: u128| xxh3_128([a, b].map(u128::to_le_bytes).as_flattened());
        Ok(checksums.collect::<Result<Vec<_>, _>>()?.into_iter().reduce(join))
    }

    pub(crate) fn offer(&self) -> Result<InputInfo, Error> {
        let describe = |WatchedFile { path, stamp, .. }: &WatchedFile| {
            // A name such as /dev/stdin means another file in each process.
            Ok((path.canonicalize().map_err(unreadable(path))?.into(), *stamp))
        };
        let locate = |extent: &Extent| {
            let file = match &extent.path {
                Some(path) => {
                    let (path, stamp) = describe(&WatchedFile::open(path)?)?;
                    ExtentFile::Named(path, stamp)
                }
                None => ExtentFile::Own(FileLink::to_temporary(&extent.file)),
            };
            Ok((file, extent.bytes.clone()))
        };
        Ok(InputInfo {
            bytes: self.mapped().map_or(self.memory_bytes(), |file| file.stamp.bytes as usize),
            extents: self.extents.iter().map(locate).collect::<Result<_, Error>>()?,
            is_mapped: self.bytes.is_none(),
            files: self.workers_files().map(describe).collect::<Result<_, Error>>()?,
        })
    }
}
