//! The temporary files that are being written under a name, as they must be on NFS and Lustre.
//!
//! A job that stops in the middle of a write exits without waiting for it, so no destructor runs.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn paths() -> MutexGuard<'static, Vec<PathBuf>> {
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a path in the list until this is dropped.
pub(super) struct Listed(PathBuf);

pub(super) fn list(path: &Path) -> Listed {
    paths().push(path.into());
    Listed(path.into())
}

impl Drop for Listed {
    fn drop(&mut self) {
        paths().retain(|path| *path != self.0);
    }
}

/// Call this just before the process exits.
pub(crate) fn remove_unfinished() {
    paths().iter().for_each(|path| drop(std::fs::remove_file(path)));
}
