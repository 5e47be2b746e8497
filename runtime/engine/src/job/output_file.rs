//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use hetrun_core::Error;
use rustix::fs::Access;

use super::default_name::DefaultName;
use super::options::RunOptions;
use crate::os::files::{folder_of, replace, target, write_beside};
use crate::os::stream::{self, append};

/// A path that was found writable before the work began.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    default_name: Option<DefaultName>,
}

impl OutputFile {
    /// Refuses a path that cannot be written, and leaves whatever is there untouched.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let file = Self { path: path.into(), default_name: None };
        file.check().map_err(|cause| Error::input(file.complaint(&cause)))?;
        Ok(file)
    }

    /// As [`Self::new`], for a name that the program has chosen and the user has not: such an
    /// output replaces no file. Give it to [`Job::output`](crate::job::description::Job::output), which refuses the
    /// job if the name is taken. The refusal tells of the options `-o` and `--overwrite`.
    pub fn with_default_name(path: &Path, options: &RunOptions) -> Result<Self, Error> {
        Ok(Self { default_name: Some(DefaultName::new(options)), ..Self::new(path)? })
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses a default name that another file has.
    #[doc(hidden)]
    pub fn check_name(&self) -> Result<(), Error> {
        let is_foreign = |name: &DefaultName| !name.takes_over && !name.has_written(&self.path);
        if self.default_name.as_ref().is_some_and(is_foreign)
            && self.path.is_file()
            && !self.names_a_stream()
        {
            return Err(Error::input(format!(
                "{} exists already; name the output with -o, or give --overwrite to replace it",
                self.path.display()
            )));
        }
        Ok(())
    }

    /// Has `fill` write a temporary file, syncs it, and renames it over the path.
    ///
    /// A link is followed. A device, a pipe or an open descriptor is written to directly. If a
    /// default name is taken by now, the file gets a numbered name, which the error gives.
    pub fn write(&self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
        let path = target(&self.path);
        let written = match (fs::metadata(&self.path), &self.default_name) {
            (Ok(found), _) if !found.is_file() || self.names_a_stream() => {
                append(&self.path).and_then(|mut file| fill(&mut file))
            }
            (_, Some(name)) => {
                write_beside(&path, None, fill).and_then(|file| name.publish(file, &path))
            }
            (found, None) => replace(&path, found.ok().map(|old| old.permissions()), fill),
        };
        written.map_err(|cause| Error::failure(self.complaint(&cause)))
    }

    fn names_a_stream(&self) -> bool {
        stream::descriptor(&self.path).is_some()
    }

    /// Whether writing to this would change the file at `other`.
    #[doc(hidden)]
    pub fn collides_with(&self, other: &Path) -> bool {
        let resolve = |path: &Path| {
            let target = target(path);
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
        let target = target(&self.path);
        if !folder_of(&target).is_dir() {
            let folder = folder_of(&target).display();
            return Err(io::Error::other(format!("the folder {folder} does not exist")));
        }
        tempfile::tempfile_in(folder_of(&target)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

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
