//! Temporary files for input that is too large for the memory.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use hetrun_core::{Error, cannot};
use rustix::fs::{Access, access, statfs};

use super::random;
use super::shared_memory::memory_file;

/// The first of the usual folders that is on a disk, or else the first that can be written.
fn folder() -> PathBuf {
    let chosen = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let usual = ["/var/tmp", "/tmp"].map(PathBuf::from).into_iter();
    let usual = usual.filter(|folder| access(folder, Access::WRITE_OK).is_ok());
    let folders: Vec<_> = chosen.into_iter().chain(usual).collect();
    let is_in_memory =
        |folder: &PathBuf| statfs(folder).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC);
    let on_disk = folders.iter().find(|folder| !is_in_memory(folder));
    on_disk.or(folders.first()).cloned().unwrap_or(".".into())
}

/// An empty file that has lost its random name, and so vanishes with its last user.
pub fn spool_file() -> io::Result<File> {
    Ok(tempfile::Builder::new().prefix("hetrun-input").tempfile_in(folder())?.into_file())
}

/// An empty file with a random name, for so many `bytes`. It is in memory if that leaves as much free.
pub fn temporary_file(bytes: u64) -> Result<File, Error> {
    match hetrun_device::memory::available_memory_bytes().is_none_or(|free| bytes <= free / 2) {
        true => memory_file(&format!("hetrun-input-{}", random::id()), 0)
            .map_err(cannot("create shared memory")),
        false => spool_file().map_err(cannot_spool),
    }
}

/// The error for a [`spool_file`] that could not be made or written.
pub fn cannot_spool(cause: io::Error) -> Error {
    Error::failure(format!(
        "cannot keep the input in {}: {cause}; set TMPDIR to a folder on a disk with room",
        folder().display()
    ))
}
