//! Decides what a new generation inherits from a checkpoint folder.
//!
//! Each file holds a sum together with the units in it, and never changes. So any files whose
//! units are disjoint add up to a correct partial sum, whoever wrote them and whenever. All else
//! here serves only to lose no work:
//!
//! - A start links its files into its own generation before it publishes the manifest, and removes
//!   older generations only after that. If it is killed before the manifest, the next start reads
//!   the older generation as well; if after, the links are enough.
//! - A rank that was cut off may go on writing, and deleting what it wrote before. It does so in
//!   its own generation, which the next manifest puts out of sight, and cannot touch the links.

use std::cmp::Reverse;

use crate::{UnitSet, count_units};

/// A checkpoint folder, real or simulated. It tells the user about any file that it cannot read.
pub trait Folder {
    /// A file of sums, whose header has been read.
    type File;

    /// The generations that have a folder.
    fn generations(&mut self) -> Vec<u64>;
    /// Whether the generation's start got as far as its manifest.
    fn has_manifest(&mut self, generation: u64) -> bool;
    /// The generation's files, each with its round and its units.
    fn files(&mut self, generation: u64) -> Vec<(Self::File, u32, UnitSet)>;
    /// Whether the whole file is intact.
    fn verify(&mut self, file: &Self::File) -> bool;
    /// Gives the file a name in another generation too, if it can.
    fn link(&mut self, file: &Self::File, generation: u64) -> bool;
    /// Writes the generation's manifest, if it can.
    fn publish(&mut self, generation: u64, inherited: &[Self::File]) -> bool;
    /// Removes a generation.
    fn remove(&mut self, generation: u64);
}

/// The generations that may hold something that no later one has, oldest first.
pub fn live_generations(folder: &mut impl Folder) -> Vec<u64> {
    let mut generations = folder.generations();
    generations.sort_unstable();
    let newest_whole = generations.iter().rposition(|generation| folder.has_manifest(*generation));
    generations.split_off(newest_whole.unwrap_or(0))
}

/// Fills `generation`, whose folder has just been claimed, with the files of `round` that are
/// worth the most. Returns them, and the units in them.
pub fn inherit<F: Folder>(folder: &mut F, generation: u64, round: u32) -> (Vec<F::File>, UnitSet) {
    let mut candidates = Vec::new();
    for source in live_generations(folder).into_iter().filter(|source| *source < generation) {
        candidates.extend(folder.files(source).into_iter().filter(|file| file.1 == round));
    }
    // Files overlap where one has replaced others: a device's later save, or a merge.
    candidates.sort_by_key(|(_, _, units)| Reverse(count_units(units)));
    let (mut files, mut inherited, mut has_all_links) = (Vec::new(), UnitSet::new(), true);
    for (file, _, units) in candidates {
        if !units.iter().any(|range| inherited.overlaps(range)) && folder.verify(&file) {
            has_all_links &= folder.link(&file, generation);
            inherited.extend(units);
            files.push(file);
        }
    }
    if has_all_links && folder.publish(generation, &files) {
        let older = folder.generations().into_iter().filter(|older| *older < generation);
        older.for_each(|older| folder.remove(older));
    }
    (files, inherited)
}
