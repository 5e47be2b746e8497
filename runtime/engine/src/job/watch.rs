//! Notices a change to a file that a job is reading, before anything computed from it counts.
//!
//! Linux moves a file's times before a write changes its bytes. So a check that passes after a read
//! shows that the read saw the original bytes. The checks stand where results move on:
//!
//! - A rank checks whenever a worker has handed over its sums or died, before its agent hears of
//!   that. So no sum from a changed file is committed or saved, and no item is blamed for a crash on
//!   a truncated file.
//! - The master checks before the first round, and on both sides of the app's step between rounds.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::os::cancel::cancellation_point;
use crate::os::files::open_regular;

/// A file is recognised by so many pieces of it, evenly spread.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;
/// A checksum reads so many bytes at once.
const PIECE_BYTES: usize = 4 << 20;
/// A job of thousands of files must leave its app room to open one.
const ARGUMENT_FILES_MAX: usize = 256;
/// A rename moves the change time first, and the name at most this much later.
const RENAME_TIME: Duration = Duration::from_millis(100);

/// Tells a file from another at the same path on another node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) bytes: u64,
    modified_s: i64,
    /// The hash of the length and the samples.
    pub(crate) samples: u128,
}

/// All that moves a file's change time and leaves its bytes alone: `chmod`, `chown`, `ln`, `rm`, `mv`.
#[derive(Debug, PartialEq)]
struct FileAttributes {
    mode: u32,
    owner: (u32, u32),
    links: u64,
    /// The file's present name, as far as this node knows.
    name: Option<PathBuf>,
    is_at_path: bool,
}

enum FileChange {
    /// The path leads to another file.
    Replaced,
    Written,
    /// Only the change time has moved, and no attribute shows why.
    Unexplained,
}

/// An open file, and what it was like at the last check.
#[derive(Debug)]
pub(crate) struct WatchedFile {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) stamp: Stamp,
    metadata: fs::Metadata,
    attributes: FileAttributes,
}

fn inode(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn change_time(metadata: &fs::Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

fn hash_samples(file: &File, bytes: u64) -> io::Result<u128> {
    let (mut hash, mut sample) = (Xxh3::new(), vec![0; bytes.min(SAMPLE_BYTES) as usize]);
    hash.update(&bytes.to_le_bytes());
    for index in 0..=SAMPLES {
        let at = u128::from(bytes - sample.len() as u64) * u128::from(index) / u128::from(SAMPLES);
        file.read_exact_at(&mut sample, at as u64)?;
        hash.update(&sample);
    }
    Ok(hash.digest128())
}

impl FileAttributes {
    fn of(file: &File, metadata: &fs::Metadata, is_at_path: bool) -> Self {
        Self {
            mode: metadata.mode(),
            owner: (metadata.uid(), metadata.gid()),
            links: metadata.nlink(),
            name: fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok(),
            is_at_path,
        }
    }
}

impl WatchedFile {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            let file = open_regular(path)?;
            let metadata = file.metadata()?;
            let (bytes, modified_s) = (metadata.len(), metadata.mtime());
            let stamp = Stamp { bytes, modified_s, samples: hash_samples(&file, bytes)? };
            let attributes = FileAttributes::of(&file, &metadata, true);
            Ok(Self { path: path.into(), file, stamp, metadata, attributes })
        };
        open().map_err(unreadable(path))
    }

    pub(crate) fn is_same_file(&self, other: &Self) -> bool {
        inode(&self.metadata) == inode(&other.metadata)
    }

    /// The hash of all the file's bytes.
    pub(crate) fn checksum(&self) -> Result<u128, Error> {
        let (mut hash, mut piece) = (Xxh3::new(), Vec::new());
        for part in hetrun_core::cut(0..self.stamp.bytes as usize, PIECE_BYTES) {
            cancellation_point();
            piece.resize(part.len(), 0);
            let read = self.file.read_exact_at(&mut piece, part.start as u64);
            read.map_err(unreadable(&self.path))?;
            hash.update(&piece);
        }
        Ok(hash.digest128())
    }

    /// How the file has changed since it was opened, if it has.
    fn change(&mut self) -> io::Result<Option<FileChange>> {
        // NFS answers `fstat` from a cache for up to a minute, but asks its server at each `open`.
        let at_path = open_regular(&self.path).and_then(|file| file.metadata()).ok();
        let (now, then) = (self.file.metadata()?, &self.metadata);
        if at_path.as_ref().is_some_and(|other| inode(other) != inode(then)) {
            return Ok(Some(FileChange::Replaced));
        } else if now.len() != then.len() || now.modified()? != then.modified()? {
            return Ok(Some(FileChange::Written));
        } else if change_time(&now) == change_time(then) {
            return Ok(None);
        }
        // `cp -p` can put the modification time back, but nothing can put back the change time.
        let attributes = FileAttributes::of(&self.file, &now, at_path.is_some());
        if hash_samples(&self.file, now.len())? != self.stamp.samples {
            return Ok(Some(FileChange::Written));
        } else if attributes == self.attributes {
            return Ok(Some(FileChange::Unexplained));
        }
        // If a second rename has come meanwhile, its new name must be left to explain its own time.
        if change_time(&self.file.metadata()?) == change_time(&now) {
            (self.metadata, self.attributes) = (now, attributes);
        }
        Ok(None)
    }

    fn check(&mut self) -> Result<(), Error> {
        let mut change = self.change();
        if matches!(change, Ok(Some(FileChange::Unexplained))) {
            std::thread::sleep(RENAME_TIME);
            change = self.change();
        }
        let what = match change {
            Ok(None) => return Ok(()),
            Ok(Some(FileChange::Replaced)) => "was replaced".into(),
            Ok(Some(FileChange::Written)) => "changed".into(),
            Ok(Some(FileChange::Unexplained)) => "may have changed".into(),
            Err(cause) => format!("became unreadable ({cause})"),
        };
        Err(changed(self.path.display(), &what))
    }
}

/// Splits `FILE:PART`, as in `run.h5:/points`, unless a file has all of that name.
pub fn file_and_part(name: &Path) -> (&Path, Option<&OsStr>) {
    let bytes = name.as_os_str().as_bytes();
    let split = |at: usize| {
        (Path::new(OsStr::from_bytes(&bytes[..at])), Some(OsStr::from_bytes(&bytes[at + 1..])))
    };
    let mut ways = (0..bytes.len()).rev().filter(|&at| bytes[at] == b':').map(split);
    let found = ways.find(|(file, _)| file.exists() && !file.is_dir());
    found.filter(|_| !name.exists()).unwrap_or((name, None))
}

pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::input(format!("cannot read {}: {cause}", path.display()))
}

pub(crate) fn changed(name: impl std::fmt::Display, what: &str) -> Error {
    Error::failure(format!("the input file {name} {what} while the job was reading it"))
}

/// The files that one rank watches.
#[derive(Debug, Default)]
pub(crate) struct Watchlist {
    pub(crate) files: Vec<WatchedFile>,
    /// The first change that was found. A file that is put back does not undo it.
    change: Option<Error>,
}

impl Watchlist {
    pub(crate) fn new(files: Vec<WatchedFile>) -> Self {
        Self { files, change: None }
    }

    /// The files that this process's arguments name. An app reads its input before it tells hetrun
    /// which file that is, so the master watches all of these from before the app begins.
    pub(crate) fn of_arguments() -> Self {
        let open = |word: std::ffi::OsString| {
            let value = match word.as_bytes() {
                [b'-', b'-', option @ ..] => option.splitn(2, |byte| *byte == b'=').nth(1)?,
                word => word,
            };
            let path = file_and_part(Path::new(OsStr::from_bytes(value))).0;
            // To open a pipe would wake its writer.
            WatchedFile::open(Some(path).filter(|path| path.is_file())?).ok()
        };
        Self::new(std::env::args_os().skip(1).filter_map(open).take(ARGUMENT_FILES_MAX).collect())
    }

    /// Checks only those files whose paths now lead to one of `others`.
    pub(crate) fn check_among(mut self, others: &Self) -> Result<(), Error> {
        self.files.retain(|own| {
            let now = own.path.metadata().map_or(inode(&own.metadata), |found| inode(&found));
            others.files.iter().any(|other| inode(&other.metadata) == now)
        });
        self.check()
    }

    pub(crate) fn check(&mut self) -> Result<(), Error> {
        if self.change.is_none() {
            self.change = self.files.iter_mut().try_for_each(WatchedFile::check).err();
        }
        self.change.clone().map_or(Ok(()), Err)
    }
}
