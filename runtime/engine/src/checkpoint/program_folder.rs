//! The checkpoint folder of a user's program under `hetrun launch`.
//!
//! Rank 0 saves in the folder itself. Any other process that is the master of a runtime, as on a
//! split communicator, has a folder `process-RANK-N` there. Each holds a folder for each call that is
//! under way, and the [`results`] of the sums that are finished. Python's `map` leaves its results in its
//! call's folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::mailbox::Mailbox;
use super::names::{names_in, newest_generation};
use super::status::JobStatus;
use super::{results, root};

const PROCESS: &str = "process-";
/// The name of a sum's folder begins with this.
pub const SUM: &str = "sum-";
/// The same for a call of Python's `map`.
pub const MAP: &str = "map-";
/// How the names of the files in that folder begin. The number is the version of their format.
pub const MAP_RESULTS: &str = "results.v1.";
/// The same for the failures that such a call has returned to a program under `hetrun launch`.
pub const MAP_FAILURES: &str = "failures.v1.";

/// The folder in which this process saves. A rank's script may run several programs, and each takes
/// the next number.
pub fn claim(root: &Path, mailbox: &Mailbox, rank: usize) -> PathBuf {
    let name = |number: u64| format!("{PROCESS}{rank}-{number}");
    let is_taken = |number: &u64| {
        File::create_new(mailbox.0.join(name(*number)))
            .is_err_and(|cause| cause.kind() == ErrorKind::AlreadyExists)
    };
    match (0..u64::MAX).find(|number| !is_taken(number)).unwrap_or_default() {
        0 if rank == 0 => root.into(),
        number => root.join(name(number)),
    }
}

fn below(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let names = names_in(folder).into_iter().filter(|name| name.starts_with(prefix));
    names.map(|name| folder.join(name)).collect()
}

/// The root comes last.
fn processes(root: &Path) -> Vec<PathBuf> {
    [below(root, PROCESS), vec![root.into()]].concat()
}

/// The folders of the calls that have been begun, but for the sums that are finished.
pub fn calls(root: &Path) -> Vec<PathBuf> {
    let of_process = |folder: PathBuf| [SUM, MAP].map(|prefix| below(&folder, prefix));
    processes(root).into_iter().flat_map(of_process).flatten().collect()
}

/// How much a program has saved.
#[derive(Clone, Debug, Default)]
pub struct SavedWork {
    /// The length of each file of results.
    pub results: BTreeMap<PathBuf, u64>,
    /// The saved part of each call that has a folder, and how often it has been begun.
    pub calls: BTreeMap<PathBuf, (f64, u64)>,
}

impl SavedWork {
    pub fn read(root: &Path) -> Self {
        let files = processes(root).into_iter().flat_map(|folder| results::files(&folder));
        let length = |(_, path): (u64, PathBuf)| Some((path.clone(), path.metadata().ok()?.len()));
        let share = |folder: PathBuf| {
            // The status of a sum that was killed is as old as its start.
            let status = JobStatus::read(&folder)?;
            let saved = status.saved.max(super::lease::saved(&folder));
            (saved > 0.0).then_some((folder, (saved, status.generation)))
        };
        Self {
            results: files.filter_map(length).collect(),
            calls: calls(root).into_iter().filter_map(share).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.results.is_empty() && self.calls.is_empty()
    }
}

/// Has the tasks that failed run again.
pub fn forget_failures(root: &Path) {
    let files = calls(root).into_iter().flat_map(|folder| below(&folder, MAP_FAILURES));
    files.for_each(|path| drop(fs::remove_file(path)));
}

/// Removes all that a program's runtimes have saved in `root`.
pub fn clear(root: &Path) {
    forget_failures(root);
    // The user may have a folder with a like name.
    for folder in calls(root).iter().filter(|folder| newest_generation(folder).is_some()) {
        below(folder, MAP_RESULTS).into_iter().for_each(|path| drop(fs::remove_file(path)));
        root::remove(folder);
    }
    for folder in processes(root) {
        results::files(&folder).into_iter().for_each(|(_, path)| drop(fs::remove_file(path)));
        if folder != root {
            let _ = fs::remove_dir(folder);
        }
    }
}
