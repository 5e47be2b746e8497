//! Brings the job's input and each round's state from the master to every rank.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hetrun_core::{Error, cannot, cut};

use crate::job::input::{InputInfo, JobInput};
use crate::job::watch::{WatchedFile, Watchlist};
use crate::os::halt::Halt;
use crate::os::shared_memory::memory_file;
use crate::os::{format, proc};
use crate::protocol::{Comm, Down, Up};

/// The bytes in one MPI call.
const SEGMENT_BYTES: usize = 4 << 20;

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

impl InputInfo {
    /// Gives this rank the input, if it `is_needed` here, and the files to watch. All ranks call
    /// this, the master with `own`.
    pub(crate) fn take(
        &self,
        comm: &mut Comm,
        own: Option<JobInput>,
        is_needed: bool,
    ) -> Result<(File, Watchlist), Halt> {
        let (bytes, mut watched, has_mapped) = match own {
            Some(own) => (own.bytes, own.watched, self.is_mapped),
            None if is_needed => {
                let (watched, has_mapped) = self.open_files()?;
                (None, watched, has_mapped)
            }
            None => Default::default(),
        };
        let is_lacking = is_needed && !has_mapped;
        let is_sent = self.files.is_empty() || agree_on_sending(comm, is_lacking)?;
        let mapped = watched.files.first().filter(|_| has_mapped).map(|it| it.file.try_clone());
        let mapped = mapped.transpose().map_err(cannot("open the input"))?;
        let source = mapped.as_ref().filter(|_| comm.is_master());
        let read = |at: usize, segment: &mut [u8]| {
            bytes.iter().for_each(|bytes| segment.copy_from_slice(&bytes[at..][..segment.len()]));
            source.map_or(Ok(()), |file| file.read_exact_at(segment, at as u64))
        };
        let copy = share(comm, read, if is_sent { self.bytes } else { 0 }, is_lacking);
        // Every rank has opened its files or has its copy by now, so the master's check vouches for all.
        watched.check()?;
        Ok((mapped.unwrap_or(copy?), watched))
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
