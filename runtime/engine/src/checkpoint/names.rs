//! The names at the top of a checkpoint folder.

use std::fs;
use std::path::{Path, PathBuf};

pub(super) fn generation_folder(root: &Path, generation: u64) -> PathBuf {
    root.join(format!("generation-{generation:06}"))
}

/// The generations in `root`, oldest first.
pub(super) fn generations(root: &Path) -> Vec<u64> {
    let number = |name: String| {
        let generation = name.strip_prefix("generation-")?.parse().ok()?;
        generation_folder(root, generation).ends_with(&name).then_some(generation)
    };
    let mut all: Vec<u64> = names_in(root).into_iter().filter_map(number).collect();
    all.sort_unstable();
    all
}

/// The file by which a library call recognises its own sums. It lies beside the generations.
pub const PROBE: &str = "probe.json";

/// The results of the tasks of `hetrun map`. It lies beside the generations too.
pub const JOURNAL: &str = "tasks.journal";

/// The file that is written last into a state's folder.
pub const STATE_MANIFEST: &str = "manifest.json";

/// Names a folder with the state of the workers of `hetrun exec`, which lies beside the generations.
/// A later state compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StateName {
    pub generation: u64,
    /// Counts the writes of that generation.
    pub number: u64,
}

impl StateName {
    pub fn folder(self, root: &Path) -> PathBuf {
        root.join(format!("state-{:06}-{:06}", self.generation, self.number))
    }

    /// The manifest goes first, so that what an interruption leaves is not taken for damage.
    /// Anything with a name that hetrun does not give stays.
    pub fn remove(self, root: &Path) {
        let folder = self.folder(root);
        let _ = fs::remove_file(folder.join(STATE_MANIFEST));
        let is_checksum = |stem: &str| stem.len() == 32 && u128::from_str_radix(stem, 16).is_ok();
        for name in names_in(&folder) {
            if name.strip_suffix(".bin").is_some_and(is_checksum) || name.starts_with(".hetrun-") {
                let _ = fs::remove_file(folder.join(name));
            }
        }
        let _ = fs::remove_dir(folder);
    }
}

/// The states in `root`, oldest first.
pub fn states(root: &Path) -> Vec<StateName> {
    let parse = |name: String| {
        let (generation, number) = name.strip_prefix("state-")?.split_once('-')?;
        let state =
            StateName { generation: generation.parse().ok()?, number: number.parse().ok()? };
        state.folder(root).ends_with(&name).then_some(state)
    };
    let mut all: Vec<StateName> = names_in(root).into_iter().filter_map(parse).collect();
    all.sort_unstable();
    all
}

/// The [`states`] whose writes have ended.
pub fn written_states(root: &Path) -> Vec<StateName> {
    let mut all = states(root);
    all.retain(|it| !matches!(it.folder(root).join(STATE_MANIFEST).try_exists(), Ok(false)));
    all
}

pub fn newest_generation(root: &Path) -> Option<u64> {
    generations(root).last().copied()
}

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
