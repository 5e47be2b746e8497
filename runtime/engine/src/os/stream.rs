//! Names such as `/dev/stdout`, which stand for a file that is open already.
//!
//! That file is often a log that the shell has opened, so hetrun only adds to its end.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::{Path, PathBuf};

use super::files::{folder_of, links};

/// The entry of a `/proc/PID/fd` folder that `path` leads through, by any chain of links.
pub(crate) fn descriptor(path: &Path) -> Option<PathBuf> {
    links(path).find_map(|link| {
        let folder = folder_of(&link).canonicalize().ok()?;
        let is_listing = folder.starts_with("/proc") && folder.ends_with("fd");
        is_listing.then_some(folder.join(link.file_name()?))
    })
}

/// Opens `path` to write at its end, and creates it if it is missing.
pub(crate) fn append(path: &Path) -> io::Result<File> {
    let Some(number) = own_descriptor(path).filter(|_| path.is_file()) else {
        return File::options().append(true).create(true).open(path);
    };
    // After `> log`, opening the log again would give a second position in it, and the next line
    // on stdout would overwrite what was written there. A duplicate shares the one position.
    // SAFETY: `is_file` has just found the descriptor open. It is borrowed only to be duplicated,
    // and hetrun closes none of the descriptors that it has inherited.
    let mut file = File::from(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?);
    file.seek(SeekFrom::End(0))?;
    Ok(file)
}

fn own_descriptor(path: &Path) -> Option<RawFd> {
    let own = Path::new("/proc/self").canonicalize().ok()?;
    let entry = descriptor(path).filter(|entry| entry.starts_with(own))?;
    entry.file_name()?.to_str()?.parse().ok()
}
