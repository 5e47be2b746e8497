//! A checkpoint folder in memory, whose user can be killed between any two operations.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hetrun_core::UnitSet;
use hetrun_core::recovery::Folder;

/// A sum, as the terms that were really added, beside the units that its writer says it holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sum {
    pub(crate) terms: Vec<Range<u64>>,
    pub(crate) claimed: UnitSet,
}

#[derive(Clone, Debug)]
pub(crate) struct File {
    /// No two files have the same, but links to one do.
    pub(crate) name: u64,
    pub(crate) round: u32,
    pub(crate) sum: Rc<Sum>,
}

#[derive(Default)]
struct Generation {
    has_manifest: bool,
    files: BTreeMap<u64, File>,
}

#[derive(Default)]
pub(crate) struct Disk {
    generations: BTreeMap<u64, Generation>,
    rotten: Vec<u64>,
    /// If set, only so many more changes take effect: their author has been killed by then.
    pub(crate) changes_left: Option<u32>,
}

impl Disk {
    pub(crate) fn claim(&mut self) -> u64 {
        let generation = self.generations.keys().last().map_or(1, |last| last + 1);
        self.generations.insert(generation, Generation::default());
        generation
    }

    /// Tells whether the generation was still there to write to.
    pub(crate) fn write(&mut self, generation: u64, file: File) -> bool {
        self.change(generation).map(|own| own.files.insert(file.name, file)).is_some()
    }

    pub(crate) fn delete(&mut self, generation: u64, name: u64) {
        self.change(generation).map(|own| own.files.remove(&name));
    }

    /// Damages one of the files, if there is any.
    pub(crate) fn rot(&mut self, pick: usize) {
        let names: Vec<_> = self.generations.values().flat_map(|own| own.files.keys()).collect();
        self.rotten.extend(names.get(pick % names.len().max(1)).copied());
    }

    pub(crate) fn is_rotten(&self, name: u64) -> bool {
        self.rotten.contains(&name)
    }

    pub(crate) fn generation_count(&self) -> usize {
        self.generations.len()
    }

    fn change(&mut self, generation: u64) -> Option<&mut Generation> {
        if let Some(left) = &mut self.changes_left {
            *left = left.checked_sub(1)?;
        }
        self.generations.get_mut(&generation)
    }
}

impl Folder for Disk {
    type File = File;

    fn generations(&mut self) -> Vec<u64> {
        self.generations.keys().copied().collect()
    }

    fn has_manifest(&mut self, generation: u64) -> bool {
        self.generations[&generation].has_manifest
    }

    fn files(&mut self, generation: u64) -> Vec<(File, u32, UnitSet)> {
        let files = self.generations[&generation].files.values();
        files.map(|file| (file.clone(), file.round, file.sum.claimed.clone())).collect()
    }

    fn verify(&mut self, file: &File) -> bool {
        !self.is_rotten(file.name)
    }

    fn link(&mut self, file: &File, generation: u64) -> bool {
        // A killed start cannot see that its changes were lost, so none of them reports failure.
        self.write(generation, file.clone());
        true
    }

    fn publish(&mut self, generation: u64, _: &[File]) -> bool {
        self.change(generation).into_iter().for_each(|own| own.has_manifest = true);
        true
    }

    fn remove(&mut self, generation: u64) {
        for (file, ..) in self.files(generation) {
            self.delete(generation, file.name);
        }
        if self.change(generation).is_some() {
            self.generations.remove(&generation);
        }
    }
}
