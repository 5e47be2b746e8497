//! Reading files with care, and replacing them whole or not at all.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;

use super::unfinished;

/// Opens a file without waiting for the writer of a pipe that someone has put in its place.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let is_regular = file.metadata()?.is_file();
    is_regular.then_some(file).ok_or_else(|| io::Error::other("it is not a regular file"))
}

/// Linux follows no more links than this.
const LINKS_MAX: usize = 40;

/// `path`, and each path that a link leads to from there.
pub(crate) fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |path: &PathBuf| Some(folder_of(path).join(fs::read_link(path).ok()?));
    std::iter::successors(Some(path.into()), next).take(LINKS_MAX)
}

/// Where `path` leads, even if no file is there yet.
pub(crate) fn target(path: &Path) -> PathBuf {
    links(path).last().unwrap_or_default()
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes, syncs and renames.
pub(crate) fn replace(
    path: &Path,
    permissions: Option<Permissions>,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    write_beside(path, permissions, fill)?.persist(path).map_err(|failure| failure.error)
}

/// Writes and syncs a temporary file in the folder of `path`. Where the file system can, the file
/// has no name until it is whole, so that a killed job leaves nothing behind.
pub(crate) fn write_beside(
    path: &Path,
    permissions: Option<Permissions>,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<TempPath> {
    let complete = |file: &mut File| {
        fill(file)?;
        if let Some(permissions) = permissions {
            // Some file systems have no permissions to set.
            let _ = file.set_permissions(permissions);
        }
        file.sync_data()
    };
    let folder = folder_of(path);
    let mut names = tempfile::Builder::new();
    names.prefix(".hetrun-").suffix(".tmp");
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(match rustix::fs::open(folder, flags, Mode::from(0o666)).map(File::from) {
        Ok(mut file) => {
            complete(&mut file)?;
            let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
            let link = |name: &Path| {
                Ok(rustix::fs::linkat(CWD, &unnamed, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
            };
            names.make_in(folder, link)?.into_temp_path()
        }
        Err(_) => {
            let mut file = names.permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            let _listed = unfinished::list(file.path());
            complete(file.as_file_mut())?;
            file.into_temp_path()
        }
    })
}

/// The text of a file that people write, or why it cannot be had.
pub fn read_small(path: &std::path::Path) -> std::io::Result<Vec<u8>> {
    use std::io::Read;
    const BYTES_MAX: u64 = 4 << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(BYTES_MAX + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > BYTES_MAX {
        return Err(std::io::Error::other(format!("it is larger than {BYTES_MAX} bytes")));
    }
    Ok(bytes)
}

/// The file that a shell would run for `name`, if its search path were the lists of folders in
/// these environment `variables`, one after the other.
pub fn find_program(name: &Path, variables: &[&str]) -> Option<PathBuf> {
    if name.components().count() > 1 {
        return Some(name.into());
    }
    let lists: Vec<_> = variables.iter().filter_map(std::env::var_os).collect();
    let can_run = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let folders = lists.iter().flat_map(std::env::split_paths);
    std::path::absolute(folders.map(|folder| folder.join(name)).find(can_run)?).ok()
}

/// Moves a descriptor off 0, 1 and 2. Where a program has closed its stdout, what it prints would
/// otherwise go into this file, and a child's stdin would take the place of it.
pub(crate) fn off_stdio(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    if descriptor.as_raw_fd() > 2 {
        Ok(descriptor)
    } else {
        Ok(rustix::io::fcntl_dupfd_cloexec(&descriptor, 3)?)
    }
}
