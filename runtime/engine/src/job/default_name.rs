//! An output that the user has not named, and that must therefore replace no file of theirs.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::options::RunOptions;
use crate::os::stream;

/// In a checkpoint folder, the list of the outputs that its unfinished job has written. A job that
/// is killed after writing its output is started again, and may then replace that very file.
const STAMPS: &str = "written-outputs";

#[derive(Debug)]
pub(super) struct DefaultName {
    stamps: Option<PathBuf>,
    /// The job that this one takes over from may still finish, and write the output.
    pub(super) takes_over: bool,
}

/// Differs for another file, and for the same file once it has been changed.
fn stamp(file: &Metadata) -> String {
    format!("{} {} {}.{:09}", file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

/// Call this once the job in `checkpoint` is done: its output is then a file like any other.
pub(crate) fn forget_outputs(checkpoint: &Path) {
    let _ = fs::remove_file(checkpoint.join(STAMPS));
}

impl DefaultName {
    pub(super) fn new(options: &RunOptions) -> Self {
        let stamps = options.checkpoint.as_ref().map(|folder| folder.join(STAMPS));
        Self { stamps, takes_over: options.takes_over() }
    }

    /// Whether an earlier start of this job wrote the file at `path`.
    pub(super) fn has_written(&self, path: &Path) -> bool {
        let stamps = self.stamps.as_ref().and_then(|list| fs::read_to_string(list).ok());
        let found = stamps.zip(fs::metadata(path).ok());
        found.is_some_and(|(stamps, file)| stamps.lines().any(|line| line == stamp(&file)))
    }

    /// Gives the `finished` file the name `path`. If another file has taken that name meanwhile,
    /// both are kept, and the error says where.
    pub(super) fn publish(&self, mut finished: TempPath, path: &Path) -> io::Result<()> {
        // Without its stamp the output is still safe: a later start refuses to replace it.
        let _ = self.record(&finished);
        if self.has_written(path) {
            return finished.persist(path).map_err(|failure| failure.error);
        }
        let (mut name, mut number) = (path.to_owned(), 1_u32);
        while let Err(failure) = finished.persist_noclobber(&name) {
            if failure.error.kind() != io::ErrorKind::AlreadyExists {
                return Err(failure.error);
            }
            (finished, number) = (failure.path, number + 1);
            let mut stem = path.file_stem().unwrap_or_default().to_owned();
            stem.push(format!("-{number}."));
            stem.push(path.extension().unwrap_or_default());
            name = path.with_file_name(stem);
        }
        if number == 1 {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "another file has taken that name since the start, and is kept; this result is in {}",
            name.display()
        )))
    }

    fn record(&self, finished: &Path) -> io::Result<()> {
        let Some(stamps) = &self.stamps else { return Ok(()) };
        let mut list = stream::append(stamps)?;
        list.write_all((stamp(&fs::metadata(finished)?) + "\n").as_bytes())?;
        list.sync_data()
    }
}
