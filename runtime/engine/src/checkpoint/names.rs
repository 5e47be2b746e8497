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

pub fn newest_generation(root: &Path) -> Option<u64> {
    generations(root).last().copied()
}

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
