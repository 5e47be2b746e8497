//! Whether a chain of batch jobs brings a user's program any nearer to its end.

use hetrun_core::Error;
use hetrun_engine::checkpoint::mailbox::Note;
use hetrun_engine::checkpoint::program_folder::SavedWork;
use hetrun_engine::os::stdio;

pub(super) struct Progress {
    /// The folder as this launch found it.
    before: SavedWork,
    has_reused: bool,
    is_full: bool,
    /// Whether the program has exited with 75 though no call told it to stop. It then has files of
    /// its own, of which hetrun knows nothing.
    pub(super) saves_for_itself: bool,
}

impl Progress {
    pub(super) fn new(before: SavedWork) -> Self {
        Self { before, has_reused: false, is_full: false, saves_for_itself: false }
    }

    pub(super) fn hear(&mut self, note: &Note) {
        self.has_reused |= *note == Note::Reused;
        self.is_full |= *note == Note::Full;
    }

    /// Fails if the launch has saved nothing from which the next one would gain. Warns where only the
    /// user can tell.
    pub(super) fn judge(&self, after: &SavedWork) -> Result<(), Error> {
        if self.saves_for_itself {
            return Ok(());
        }
        let before = &self.before;
        let has_new_results =
            after.results.iter().any(|(path, bytes)| Some(bytes) > before.results.get(path));
        // Past the last kept result, each run does the same sums again, and stops in some other one.
        let new_sums_count = !self.is_full || before.calls.is_empty();
        let has_advanced = after.calls.iter().any(|(folder, (saved, _))| {
            before.calls.get(folder).map_or(new_sums_count, |(earlier, _)| *saved > earlier + 1e-12)
        });
        if !has_new_results && !has_advanced {
            return Err(Error::failure(match self.is_full {
                true => "the sums whose results could not be kept take longer than a walltime",
                false => "it has saved no new work; ask for more walltime",
            }));
        }
        let has_continued =
            before.calls.iter().any(|(it, saved)| after.calls.get(it) != Some(saved));
        if !before.is_empty() && !self.has_reused && !has_continued {
            stdio::warning(
                "the program has used none of the sums that its last run saved. That is harmless if it restarts from files of its own. If not, it starts over in each job, because its sums differ from run to run, as with random numbers that have no seed",
            );
        }
        Ok(())
    }
}
