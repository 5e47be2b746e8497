//! Files that appear whole or not at all.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};

use crate::Error;

/// Linux follows no more links than this.
const LINKS_MAX: usize = 40;

/// A path that was found writable before the work began.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
}

impl OutputFile {
    /// Refuses a path that cannot be written, and leaves whatever is there untouched.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let file = Self { path: path.into() };
        file.check().map_err(|cause| Error::input(file.complaint(&cause)))?;
        Ok(file)
    }

    /// Has `fill` write a temporary file, syncs it, and renames it over the path.
    ///
    /// A link is followed, and a device or a pipe is written to directly.
    pub fn write(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
        let written = match fs::metadata(&self.path) {
            Ok(found) if !found.is_file() || self.names_a_stream() => {
                File::options().append(true).open(&self.path).and_then(|mut file| fill(&mut file))
            }
            found => replace(&self.target(), found.ok().map(|old| old.permissions()), fill),
        };
        written.map_err(|cause| Error::failure(self.complaint(&cause)))
    }

    /// Such a name may lead to a log that the shell has opened, which must not be replaced.
    fn names_a_stream(&self) -> bool {
        ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|name| self.path.starts_with(name))
    }

    /// Whether writing to this would change the file at `other`.
    pub(crate) fn collides_with(&self, other: &Path) -> bool {
        let resolve = |path: &Path| {
            let target = Self { path: path.into() }.target();
            Some(folder_of(&target).canonicalize().ok()?.join(target.file_name()?))
        };
        let is_special = fs::metadata(&self.path).is_ok_and(|found| !found.is_file());
        !is_special && !self.names_a_stream() && resolve(&self.path) == resolve(other)
    }

    fn complaint(&self, cause: &io::Error) -> String {
        format!("cannot write {}: {cause}", self.path.display())
    }

    fn check(&self) -> io::Result<()> {
        let names_folder = self.path.as_os_str().as_encoded_bytes().ends_with(b"/");
        match fs::metadata(&self.path) {
            Ok(found) if found.is_dir() => return Err(io::Error::other("it is a folder")),
            Ok(found) => {
                rustix::fs::access(&self.path, Access::WRITE_OK)?;
                if !found.is_file() || self.names_a_stream() {
                    return Ok(());
                }
            }
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            Err(_) if names_folder || self.path.file_name().is_none() => {
                return Err(io::Error::other("that is not a file name"));
            }
            Err(_) => {}
        }
        let target = self.target();
        if !folder_of(&target).is_dir() {
            let folder = folder_of(&target).display();
            return Err(io::Error::other(format!("the folder {folder} does not exist")));
        }
        tempfile::tempfile_in(folder_of(&target)).map(drop)
    }

    /// Where the path leads, even if no file is there yet.
    fn target(&self) -> PathBuf {
        let next = |path: &PathBuf| Some(folder_of(path).join(fs::read_link(path).ok()?));
        let chain = std::iter::successors(Some(self.path.clone()), next);
        chain.take(LINKS_MAX).last().unwrap_or_default()
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes, syncs and renames. Where the file system can, the file has no name until it is
/// whole, so that a killed job leaves nothing behind.
pub(crate) fn replace(
    path: &Path,
    permissions: Option<Permissions>,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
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
    let temporary = match rustix::fs::open(folder, flags, Mode::from(0o666)).map(File::from) {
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
            complete(file.as_file_mut())?;
            file.into_temp_path()
        }
    };
    temporary.persist(path).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("map");
        fs::write(&path, "old").unwrap();
        let fail = |file: &mut File| file.write_all(b"half").and(Err(io::Error::other("full")));
        let error = OutputFile::new(&path).unwrap().write(fail).unwrap_err();
        assert!(error.to_string().ends_with("map: full"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_is_followed_and_permissions_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (link, real) = (folder.path().join("link"), folder.path().join("real"));
        fs::write(&real, "old").unwrap();
        fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink("real", &link).unwrap();
        OutputFile::new(&link).unwrap().write(|file| file.write_all(b"new")).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&real).unwrap(), b"new");
        assert_eq!(fs::metadata(&real).unwrap().permissions().mode() & 0o777, 0o640);
    }
}
