//! Brings the job's input and each round's state from the master to every rank.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use hetrun_core::{Error, cannot, cut};

use crate::job::extents::Extent;
use crate::job::input::{ExtentFile, InputInfo, JobInput};
use crate::job::watch::{WatchedFile, Watchlist};
use crate::os::halt::Halt;
use crate::os::shared_memory::memory_file;
use crate::os::spool::{cannot_spool, spool_file};
use crate::os::{caller, format, proc};
use crate::protocol::{Comm, Down, Up};

/// The bytes in one MPI call.
pub(crate) const SEGMENT_BYTES: usize = 4 << 20;
const COPY: &str = "copy the input into memory";

/// The job's input, as a rank gives it to its workers.
pub struct LocalInput {
    pub(crate) extents: Vec<Extent>,
    pub(crate) rest: File,
}

impl LocalInput {
    /// For an input of one extent, which is a whole file: the workers get no padding after it.
    pub(crate) fn without_padding(self) -> Result<Self, Error> {
        let rest = self.extents.first().map_or(Ok(self.rest), |whole| whole.file.try_clone());
        Ok(Self { extents: Vec::new(), rest: rest.map_err(cannot("open the input"))? })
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
    Ok(share(comm, read, length, is_kept, in_memory())?.map_err(cannot(COPY))?)
}

fn in_memory() -> io::Result<File> {
    memory_file("hetrun-input", 0)
}

fn share(
    comm: &mut Comm,
    read: impl Fn(usize, &mut [u8]) -> io::Result<()>,
    length: usize,
    is_kept: bool,
    mut file: io::Result<File>,
) -> Result<io::Result<File>, Halt> {
    // A rank that fails still takes part in every broadcast, or the others would wait for it.
    let mut segment = Vec::new();
    for part in cut(0..length, SEGMENT_BYTES) {
        if part.start > 0 && !comm.has_heartbeats() {
            comm.agree(caller::check_interrupt())?;
        }
        segment.resize(part.len(), 0);
        file = file.and_then(|file| read(part.start, &mut segment).map(|()| file));
        comm.broadcast(&mut segment)?;
        if is_kept {
            file = file.and_then(|mut file| file.write_all(&segment).map(|()| file));
        }
    }
    Ok(file)
}

/// Gives this rank an extent if it `is_needed` here: the master's `own`, the same file, or a copy on
/// the disk. A failure of the copy is the inner one, since the rank must take part in what follows.
fn take_extent(
    comm: &mut Comm,
    (place, bytes): &(ExtentFile, Range<usize>),
    own: Option<Extent>,
    is_needed: bool,
    watched: &mut Watchlist,
) -> Result<Result<Extent, Error>, Halt> {
    let found = own.map(|own| own.file).or_else(|| match place {
        _ if !is_needed => None,
        ExtentFile::Own(link) => link.open().map(Arc::new),
        ExtentFile::Named(path, stamp) => {
            let found = WatchedFile::open(Path::new(path)).ok().filter(|it| it.stamp == *stamp)?;
            let file = found.file.try_clone().ok().map(Arc::new);
            watched.files.push(found);
            file
        }
    });
    let is_lacking = is_needed && found.is_none();
    let length = if agree_on_sending(comm, is_lacking)? { bytes.len() } else { 0 };
    let source = found.as_ref().filter(|_| comm.is_master());
    let read = |at: usize, segment: &mut [u8]| {
        source.map_or(Ok(()), |file| file.read_exact_at(segment, (bytes.start + at) as u64))
    };
    let file = if is_lacking { spool_file() } else { in_memory() };
    Ok(share(comm, read, length, is_lacking, file)?.map_err(cannot_spool).map(|copy| match found {
        Some(file) => Extent { file, path: None, bytes: bytes.clone() },
        None => Extent { file: copy.into(), path: None, bytes: 0..length },
    }))
}

impl InputInfo {
    /// Gives this rank the input, if it `is_needed` here, and the files to watch. All ranks call
    /// this, the master with `own`.
    pub(crate) fn take(
        &self,
        comm: &mut Comm,
        own: Option<JobInput>,
        is_needed: bool,
    ) -> Result<(LocalInput, Watchlist), Halt> {
        let (bytes, own_extents, mut watched, has_mapped) = match own {
            Some(own) => (own.bytes, own.extents, own.watched, self.is_mapped),
            None if is_needed => {
                let (watched, has_mapped) = self.open_files()?;
                (None, Vec::new(), watched, has_mapped)
            }
            None => Default::default(),
        };
        let (mut own_extents, mut extents) = (own_extents.into_iter(), Vec::new());
        for extent in &self.extents {
            extents.push(take_extent(comm, extent, own_extents.next(), is_needed, &mut watched)?);
        }
        let is_lacking = is_needed && !has_mapped;
        let is_sent = self.files.is_empty() || agree_on_sending(comm, is_lacking)?;
        let mapped = watched.files.first().filter(|_| has_mapped).map(|it| it.file.try_clone());
        let mapped = mapped.transpose().map_err(cannot("open the input"))?;
        let source = mapped.as_ref().filter(|_| comm.is_master());
        let read = |at: usize, segment: &mut [u8]| {
            bytes.iter().for_each(|bytes| segment.copy_from_slice(&bytes[at..][..segment.len()]));
            source.map_or(Ok(()), |file| file.read_exact_at(segment, at as u64))
        };
        let copy = share(comm, read, if is_sent { self.bytes } else { 0 }, is_lacking, in_memory());
        // Every rank has opened its files or has its copy by now, so the master's check vouches for all.
        watched.check()?;
        let extents = extents.into_iter().collect::<Result<_, Error>>()?;
        Ok((LocalInput { extents, rest: mapped.unwrap_or(copy?.map_err(cannot(COPY))?) }, watched))
    }

    /// The master's files that this rank sees too, and whether the mapped one is among them.
    fn open_files(&self) -> Result<(Watchlist, bool), Error> {
        let (mut files, mut has_mapped) = (Vec::new(), false);
        for (index, (path, stamp)) in self.files.iter().enumerate() {
            let (path, host) = (Path::new(path), proc::host());
            let mut found = WatchedFile::open(path).ok();
            if self.is_mapped && index == 0 {
                found = found.filter(|found| found.stamp == *stamp);
                has_mapped = found.is_some();
                let free_bytes = hetrun_device::memory::available_memory_bytes();
                if let Some(free) = free_bytes.filter(|free| !has_mapped && stamp.bytes > *free) {
                    return Err(Error::input(format!(
                        "{host} cannot see {}, and has only {} of memory free for a copy; put it on a shared file system",
                        path.display(),
                        format::bytes(free as f64)
                    )));
                }
            } else if found.as_ref().is_some_and(|found| found.stamp.samples != stamp.samples) {
                return Err(Error::failure(format!(
                    "the input file {} on {host} differs from the one that rank 0 has read",
                    path.display()
                )));
            }
            files.extend(found);
        }
        Ok((Watchlist::new(files), has_mapped))
    }
}
