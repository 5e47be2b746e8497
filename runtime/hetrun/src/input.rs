//! The bytes that every worker gets, and their way from the master to each rank.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hetrun_core::cut;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::comm::Comm;
use crate::comm::packet::{Down, Up};
use crate::error::{Halt, cannot};
use crate::shared::memory_file;
use crate::view::format;
use crate::{Error, survey};

/// The bytes in one MPI call.
const SEGMENT_BYTES: usize = 4 << 20;
/// A file is recognised by so many pieces of it, evenly spread.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 4096;

/// A job's input, as its app gives it.
#[derive(Debug)]
pub(crate) enum Input {
    Bytes(Vec<u8>),
    File(PathBuf),
}

/// What the other ranks are told about the input.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    bytes: usize,
    /// Where they may find it themselves.
    file: Option<(OsString, Stamp)>,
}

/// Tells a file from another at the same path on another node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    bytes: u64,
    modified_s: i64,
    samples: u128,
}

/// Opens a file without waiting for the writer of a pipe that someone has put in its place.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let is_regular = file.metadata()?.is_file();
    is_regular.then_some(file).ok_or_else(|| io::Error::other("it is not a regular file"))
}

fn open(path: &Path) -> io::Result<(File, Stamp)> {
    let file = open_regular(path)?;
    let facts = file.metadata()?;
    let (bytes, mut hash) = (facts.len(), Xxh3::new());
    hash.update(&bytes.to_le_bytes());
    let mut sample = vec![0; bytes.min(SAMPLE_BYTES) as usize];
    for index in 0..=SAMPLES {
        let at = u128::from(bytes - sample.len() as u64) * u128::from(index) / u128::from(SAMPLES);
        file.read_exact_at(&mut sample, at as u64)?;
        hash.update(&sample);
    }
    Ok((file, Stamp { bytes, modified_s: facts.mtime(), samples: hash.digest128() }))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::input(format!("cannot read {}: {cause}", path.display()))
}

impl Input {
    /// The memory that it takes on each rank that has a device. A file stays where it is.
    pub(crate) fn memory_bytes(&self) -> usize {
        if let Self::Bytes(bytes) = self { bytes.len() } else { 0 }
    }

    /// Of a file, only samples count.
    pub(crate) fn fingerprint(&self) -> Result<u128, Error> {
        match self {
            Self::Bytes(bytes) => Ok(xxh3_128(bytes)),
            Self::File(path) => Ok(open(path).map_err(unreadable(path))?.1.samples),
        }
    }

    /// Reads all of a file, so that no change to it can go unnoticed.
    pub(crate) fn file_checksum(&self) -> Result<Option<u128>, Error> {
        let Self::File(path) = self else {
            return Ok(None);
        };
        let read = || {
            let ((file, stamp), mut hash, mut segment) = (open(path)?, Xxh3::new(), Vec::new());
            for part in cut(0..stamp.bytes as usize, SEGMENT_BYTES) {
                segment.resize(part.len(), 0);
                file.read_exact_at(&mut segment, part.start as u64)?;
                hash.update(&segment);
            }
            Ok(Some(hash.digest128()))
        };
        read().map_err(unreadable(path))
    }

    pub(crate) fn offer(&self) -> Result<Offer, Error> {
        match self {
            Self::Bytes(bytes) => Ok(Offer { bytes: bytes.len(), file: None }),
            Self::File(path) => {
                // A name such as /dev/stdin means another file in each process.
                let found = path.canonicalize().and_then(|full| Ok((open(&full)?.1, full)));
                let (stamp, full) = found.map_err(unreadable(path))?;
                Ok(Offer { bytes: stamp.bytes as usize, file: Some((full.into(), stamp)) })
            }
        }
    }
}

impl Offer {
    /// Gives this rank the input, if it `is_needed` here. All ranks call this, the master with `own`.
    pub(crate) fn take(
        &self,
        comm: &mut Comm,
        own: Option<&Input>,
        is_needed: bool,
    ) -> Result<File, Halt> {
        let Some((path, stamp)) = &self.file else {
            let bytes = if let Some(Input::Bytes(bytes)) = own { Some(&bytes[..]) } else { None };
            return share_bytes(comm, bytes, self.bytes, is_needed);
        };
        let path = Path::new(path);
        let found = open(path).ok().filter(|(_, seen)| seen == stamp).map(|(file, _)| file);
        let is_lacking = is_needed && found.is_none();
        let free_bytes = hetrun_device::limits::available_memory_bytes().unwrap_or(u64::MAX);
        if comm.is_master() && found.is_none() {
            return Err(
                Error::input(format!("{} changed while it was read", path.display())).into()
            );
        } else if is_lacking && stamp.bytes > free_bytes {
            return Err(Error::input(format!(
                "{} cannot see {}, and has only {} of memory free for a copy; put it on a shared file system",
                survey::host(),
                path.display(),
                format::bytes(free_bytes as f64)
            ))
            .into());
        }
        let is_sent = agree_on_sending(comm, is_lacking)?;
        let source = found.as_ref().filter(|_| comm.is_master());
        let read = |at: usize, segment: &mut [u8]| {
            source.map_or(Ok(()), |file| file.read_exact_at(segment, at as u64))
        };
        let copy = share(comm, read, if is_sent { self.bytes } else { 0 }, is_lacking)?;
        Ok(found.unwrap_or(copy))
    }
}

/// Tells all ranks whether any of them `is_lacking` a file that the master has.
pub(crate) fn agree_on_sending(comm: &mut Comm, is_lacking: bool) -> Result<bool, Halt> {
    comm.send_up(Up::LacksInput(is_lacking));
    if comm.is_master() {
        let answers =
            comm.gather(|up| if let Up::LacksInput(lacks) = up { Some(lacks) } else { None })?;
        comm.send_to_all(|| Down::SendsInput(answers.contains(&true)));
    }
    let Down::SendsInput(is_sent) = comm.wait(Comm::take_down)? else {
        unreachable!("out of turn")
    };
    Ok(is_sent)
}

/// Copies the master's `bytes`, of this `length`, into a file in memory on each rank that keeps them.
pub(crate) fn share_bytes(
    comm: &mut Comm,
    bytes: Option<&[u8]>,
    length: usize,
    is_kept: bool,
) -> Result<File, Halt> {
    let read = |at: usize, segment: &mut [u8]| {
        bytes.inspect(|bytes| segment.copy_from_slice(&bytes[at..][..segment.len()]));
        Ok(())
    };
    share(comm, read, length, is_kept)
}

fn share(
    comm: &mut Comm,
    read: impl Fn(usize, &mut [u8]) -> io::Result<()>,
    length: usize,
    is_kept: bool,
) -> Result<File, Halt> {
    // A rank that fails still takes part in every broadcast, or the others would wait for it.
    let (mut file, mut segment) = (memory_file("hetrun-input", 0), Vec::new());
    for part in cut(0..length, SEGMENT_BYTES) {
        segment.resize(part.len(), 0);
        file = file.and_then(|file| read(part.start, &mut segment).map(|()| file));
        comm.broadcast(&mut segment)?;
        if is_kept {
            file = file.and_then(|mut file| file.write_all(&segment).map(|()| file));
        }
    }
    Ok(file.map_err(cannot("copy the input into memory"))?)
}
