//! One run's reading and writing of the history.
//!
//! The history is never a reason for a job to fail or to hang. A job touches it only from threads
//! that it can abandon, since it may lie on a file server that has stopped answering.

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use hetrun_core::Error;

use super::folder::{FoundRuns, HistoryFolder, kind_of};
use super::profile::{Profile, Subject};

/// A warm start looks at so many of the latest runs of its kind.
const WARM_RUNS: usize = 16;
/// The longest wait for the file system. It is well below the shortest heartbeat timeout.
const PATIENCE: Duration = Duration::from_millis(500);

/// File work on a thread of its own.
struct BackgroundTask<T>(Receiver<io::Result<T>>);

impl<T: Send + 'static> BackgroundTask<T> {
    fn start(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Self {
        let (sender, outcome) = mpsc::channel();
        // If no thread can be had, the sender is dropped, and the wait ends at once.
        let _ = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
        Self(outcome)
    }

    fn wait(self) -> io::Result<T> {
        let late = |_| Err(io::Error::other("the file system is slow to answer"));
        self.0.recv_timeout(PATIENCE).unwrap_or_else(late)
    }
}

/// One run's dealings with the history.
pub(crate) struct History {
    folder: HistoryFolder,
    past: Option<BackgroundTask<FoundRuns>>,
}

impl History {
    /// Begins to read the runs that are like `subject`.
    pub(crate) fn open(folder: HistoryFolder, subject: &Subject) -> Self {
        let (own, kind) = (folder.clone(), kind_of(subject));
        Self { folder, past: Some(BackgroundTask::start(move || own.read_kind(&kind, WARM_RUNS))) }
    }

    /// Those runs, unless they cannot be read or have been taken before.
    pub(crate) fn take_past(&mut self) -> Option<FoundRuns> {
        // A folder that cannot be read cannot be written either, and one warning is enough.
        self.past.take()?.wait().ok()
    }

    /// Adds the run, or gives a warning for the user.
    pub(crate) fn record(self, profile: Profile) -> Result<(), Error> {
        let place = self.folder.path().display().to_string();
        BackgroundTask::start(move || self.folder.add(&profile)).wait().map_err(|cause| {
            Error::failure(format!(
                "this run is not in the history in {place}: {cause}; see --no-history"
            ))
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// `coulomb` on two one-thread devices.
    pub(crate) fn fixture() -> Profile {
        Profile::parse(include_bytes!("../../../../../tests/fixtures/profile-v1.json")).unwrap()
    }

    #[test]
    fn a_file_system_that_never_answers_is_given_up() {
        let (_keep, never) = mpsc::channel::<()>();
        let errand = BackgroundTask::start(move || never.recv().map_err(io::Error::other));
        assert!(errand.wait().unwrap_err().to_string().contains("slow to answer"));
    }

    #[test]
    fn the_folder_is_bounded_and_a_sweep_leaves_other_jobs_alone() {
        let root = tempfile::tempdir().unwrap();
        let (folder, mut run) = (HistoryFolder::at(root.path().into()), fixture());
        let strangers = ["notes.txt", "run-1-of-mine.json"].map(|name| root.path().join(name));
        let orphan = root.path().join("run-0000000000001-00000000-0000000000000000.tmp");
        strangers.iter().chain([&orphan]).for_each(|path| std::fs::write(path, "").unwrap());
        let mut add = |app: usize, count: usize| {
            for _ in 0..count {
                (run.subject.app, run.time) = (app.to_string(), run.time + 1.0);
                folder.add(&run).unwrap();
            }
            let all = folder.read_all().unwrap().profiles;
            assert_eq!(all[0], run);
            (all.len(), all.iter().filter(|run| run.subject.app == "0").count())
        };
        add(0, 5);
        assert_eq!(add(1, 150), (105, 5));
        (2..10).for_each(|app| assert_eq!(add(app, 100).1, 5));
        assert_eq!(add(10, 98), (1000, 2));
        assert!(strangers.iter().all(|path| path.exists()) && !orphan.exists());
    }
}
