//! Looking at, creating and removing a whole checkpoint folder.

use std::fs;
use std::path::{Path, PathBuf};

use hetrun_core::Error;
use hetrun_core::recovery::Folder;
use serde::Deserialize;

use super::folder::{self, Disk};
use super::identity::{Axis, Identity};
use super::names::{self, JOURNAL, PROBE};
use super::status::{JobStatus, NAME, State};
use super::{json, state_file};
use crate::job::default_name;
use crate::job::description::Job;
use crate::job::options::RunOptions;
use crate::job::round::{Round, SavedRound};

/// Refuses a folder that is not this job's, and changes nothing. Returns the axis of its sums.
pub fn examine(root: &Path, job: &Identity) -> Result<Option<Axis>, Error> {
    let status = root.join(NAME);
    if status.exists()
        && JobStatus::read(root).is_none()
        && !names::generations(root).into_iter().any(|generation| folder::is_own(root, generation))
    {
        let status = status.display();
        return Err(Error::input(format!(
            "{status} is not hetrun's; give --checkpoint a folder of its own"
        )));
    }
    let finished = JobStatus::read(root).filter(|status| status.state == State::Done);
    Disk::new(root, job).examine(finished.map_or(0, |status| status.generation))
}

/// The latest round that `job` has saved in `root`, if any. Changes nothing.
pub fn peek(root: &Path, job: &Identity) -> Option<SavedRound> {
    let files = Disk::new(root, job).state_files(u64::MAX);
    let Round { state, header } =
        files.iter().rev().find_map(|(_, path)| state_file::read_round(path, job).ok())?;
    let has_diverged = JobStatus::read(root).is_some_and(|it| it.has_diverged_from(header.number));
    Some(SavedRound { number: header.number, state, has_diverged })
}

/// Creates the folder, and refuses one that cannot be written.
pub fn create(root: &Path) -> Result<PathBuf, Error> {
    let refuse =
        |cause| Error::input(format!("cannot use {} for checkpoints: {cause}", root.display()));
    fs::create_dir_all(root).map_err(refuse)?;
    root.canonicalize().map_err(refuse)
}

/// Removes all that hetrun has written in `root`, and `root` itself if that was all.
pub fn remove(root: &Path) {
    let no_job = Identity::default();
    let mut disk = Disk::new(root, &no_job);
    names::generations(root).into_iter().for_each(|generation| disk.remove(generation));
    names::states(root).into_iter().for_each(|state| state.remove(root));
    let _ = fs::remove_file(root.join(NAME));
    default_name::forget_outputs(root);
    let _ = fs::remove_file(root.join(PROBE));
    let _ = fs::remove_file(root.join(JOURNAL));
    let _ = fs::remove_dir(root);
}

impl RunOptions {
    /// The [parameters](crate::job::description::Job::parameter) of the job whose checkpoint this one would continue.
    /// An app needs them to continue what an earlier release of it has begun.
    #[doc(hidden)]
    pub fn saved_parameters(&self) -> Option<std::collections::BTreeMap<String, String>> {
        let status = JobStatus::read(self.checkpoint.as_ref()?);
        self.last_parameters().filter(|_| status.is_none_or(|it| it.state != State::Done))
    }

    /// The same for the last job in the folder, even if that is done and so cannot be continued.
    #[doc(hidden)]
    pub fn last_parameters(&self) -> Option<std::collections::BTreeMap<String, String>> {
        folder::saved_job(self.checkpoint.as_ref()?).map(|job| job.parameters)
    }
}

/// Gives a job with a [`Job::new_start`] its earlier size, if the checkpoint in `root` has a
/// round that was saved at that size. That round's sums then still fit.
pub fn match_saved_size(job: &mut Job, root: Option<&Path>) {
    #[derive(Deserialize)]
    struct SavedJob {
        job: Identity,
    }
    let Some(((outputs, rounds), root)) = job.earlier_size.zip(root) else { return };
    let is_earlier_state = |path: &Path| {
        state_file::parse_name(path.file_name()?.to_str()?)?;
        let start = json::read_small(path).ok()?;
        let line = start.split(|&byte| byte == b'\n').next()?;
        let SavedJob { job } = serde_json::from_slice(line).ok()?;
        Some(job.outputs == outputs && state_file::read(path, &job, None, false).is_ok())
    };
    let generations = names::generations(root).into_iter();
    let folders = generations.flat_map(|g| names::generation_folder(root, g).read_dir());
    if folders.flatten().flatten().any(|file| is_earlier_state(&file.path()) == Some(true)) {
        job.resize(outputs, rounds);
    }
}
