//! The files of a generation, and the real file system behind the core's recovery.

use std::path::{Path, PathBuf};
use std::{fs, io};

use hetrun_core::recovery::{self, Folder};
use hetrun_core::{Error, Layout, UnitSet, cannot};
use serde::{Deserialize, Serialize};

use super::identity::{Axis, Identity};
use super::json::{self, VERSION};
use super::lease::NAMES;
use super::names::{generation_folder, generations, names_in};
use super::state_file;
use super::sum_file::SumFile;
use crate::job::round::{Round, RoundHeader};
use crate::job::store::Store;
use crate::os::files;

const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    job: Identity,
    generation: u64,
    /// The names of the inherited files.
    inherited: Vec<String>,
}

/// The name of a device's save with this number, or else of a merge. No two are ever the same.
pub(super) fn sum_name(generation: u64, save: Option<(usize, u64)>) -> String {
    match save {
        Some((device, count)) => format!("g{generation}-device{device}-{count}.sum"),
        None => format!("g{generation}-merged.sum"),
    }
}

fn is_sum_name(name: &str) -> bool {
    let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse::<u64>().ok());
    match numbers.collect::<Vec<_>>()[..] {
        [generation] => name == sum_name(generation, None),
        [generation, device, count] => name == sum_name(generation, Some((device as usize, count))),
        _ => false,
    }
}

/// Whether a file of this name holds part of a job's work.
fn is_work_name(name: &str) -> bool {
    is_sum_name(name) || state_file::parse_name(name).is_some()
}

/// Gives the file at `path` a name in `folder` too.
fn link_into(path: &Path, folder: &Path) -> io::Result<PathBuf> {
    let link = folder.join(path.file_name().unwrap_or_default());
    let copy = |_| {
        let mut source = fs::File::open(path)?;
        files::replace(&link, None, |file| io::copy(&mut source, file).map(drop))
    };
    fs::hard_link(path, &link).or_else(copy).map(|()| link.clone())
}

/// Whether hetrun made this generation's folder, and not just someone who chose the same name.
pub(super) fn is_own(root: &Path, generation: u64) -> bool {
    let names = names_in(&generation_folder(root, generation));
    names.iter().any(|name| is_work_name(name) || NAMES.contains(&name.as_str()))
}

/// Removes a generation's sums and states. Anything with a name that hetrun does not give stays.
pub(super) fn remove_sums(folder: &Path) {
    let is_temporary = |name: &str| name.starts_with(".hetrun-") && name.ends_with(".tmp");
    for name in names_in(folder).iter().filter(|name| is_work_name(name) || is_temporary(name)) {
        let _ = fs::remove_file(folder.join(name));
    }
}

/// The job that the checkpoint in `root` belongs to, by its newest manifest or file of sums.
pub(crate) fn saved_job(root: &Path) -> Option<Identity> {
    let no_job = Identity::default();
    let disk = Disk::new(root, &no_job);
    generations(root).into_iter().rev().find_map(|generation| {
        let of_sums = |path: &PathBuf| Some(SumFile::open(path).ok()?.header.job);
        let manifest = disk.manifest(generation).ok().map(|manifest| manifest.job);
        manifest.or_else(|| disk.sum_paths(generation).iter().find_map(of_sums))
    })
}

/// A file of sums that a generation may inherit.
pub(super) struct InheritedFile {
    pub(super) path: PathBuf,
    pub(super) file: SumFile,
}

/// A checkpoint folder, as one job sees it.
pub(super) struct Disk<'a> {
    pub(super) root: &'a Path,
    pub(super) job: &'a Identity,
    /// The round whose sums are wanted, and its layout. None for a job that has no sums.
    pub(super) round: Option<(RoundHeader, Layout)>,
    /// Whether a state that counts is only in an older generation, which must then stay.
    lacks_link: bool,
    pub(super) warnings: Vec<String>,
}

impl<'a> Disk<'a> {
    pub(super) fn new(root: &'a Path, job: &'a Identity) -> Self {
        Self { root, job, round: None, lacks_link: false, warnings: Vec::new() }
    }

    /// Links the two latest intact states into `generation`. Returns the later, and the links.
    pub(super) fn inherit_state(
        &mut self,
        generation: u64,
        store: Option<&Store>,
    ) -> Result<(Option<Round>, Vec<PathBuf>), Error> {
        let mut found = self.state_files(generation);
        let (mut latest, mut links, mut taken) = (None, Vec::new(), Vec::new());
        while let Some((name, path)) = found.pop().filter(|_| taken.len() < 2) {
            match state_file::read(&path, self.job, store, false) {
                Ok(_) if taken.contains(&name) => {}
                Ok(round) => {
                    if latest.is_none() && store.is_some() {
                        let loaded = state_file::read(&path, self.job, store, true);
                        loaded.map_err(cannot(&format!("read {}", path.display())))?;
                    }
                    let link = link_into(&path, &generation_folder(self.root, generation));
                    self.lacks_link |= link.is_err();
                    links.splice(..0, link);
                    taken.push(name);
                    latest.get_or_insert(round);
                }
                Err(cause) if latest.is_none() => self.pass_over(&path, &cause),
                Err(_) => {}
            }
        }
        Ok((latest, links))
    }

    /// The state files of those before `generation`, with their rounds and writers, oldest first.
    pub(super) fn state_files(&mut self, generation: u64) -> Vec<((u32, u64), PathBuf)> {
        let mut found = Vec::new();
        for source in
            recovery::live_generations(self).into_iter().filter(|source| *source < generation)
        {
            let folder = generation_folder(self.root, source);
            found.extend(
                names_in(&folder)
                    .iter()
                    .filter_map(|name| Some((state_file::parse_name(name)?, folder.join(name)))),
            );
        }
        found.sort();
        found
    }

    fn manifest(&self, generation: u64) -> io::Result<Manifest> {
        let path = generation_folder(self.root, generation).join(MANIFEST);
        json::read_json(&path)
    }

    fn sum_paths(&self, generation: u64) -> Vec<PathBuf> {
        let folder = generation_folder(self.root, generation);
        names_in(&folder).iter().filter(|name| is_sum_name(name)).map(|n| folder.join(n)).collect()
    }

    /// Refuses another job's checkpoint, and changes nothing. Returns the axis of its sums.
    /// The generations up to `finished` are those of a job that is done, and hold nothing to lose.
    pub(super) fn examine(&mut self, finished: u64) -> Result<Option<Axis>, Error> {
        let mut axis = None;
        for generation in recovery::live_generations(self) {
            let manifest = self.manifest(generation).map(|manifest| (manifest.job, None));
            let files = self.sum_paths(generation).into_iter().map(|path| SumFile::open(&path));
            let headers = files.map(|file| file.map(|f| (f.header.job, Some(f.header.axis))));
            // The manifest speaks for its folder, so that a stray file cannot lock the job out.
            let has_manifest = manifest.is_ok();
            for (index, found) in [manifest].into_iter().chain(headers).enumerate() {
                let why = match found {
                    Ok((job, own_axis)) if job == *self.job => {
                        axis = own_axis.or(axis);
                        continue;
                    }
                    Ok(_) if generation <= finished || (has_manifest && index > 0) => continue,
                    Ok((job, _)) => {
                        format!(
                            "belongs to another job: {}",
                            self.job.difference_from(&job).unwrap_or_default()
                        )
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::Unsupported => cause.to_string(),
                    Err(_) => continue,
                };
                let root = self.root.display();
                return Err(Error::input(format!(
                    "the checkpoint in {root} {why}; use another folder, or remove this one"
                )));
            }
        }
        Ok(axis)
    }

    fn pass_over(&mut self, path: &Path, cause: &dyn std::fmt::Display) {
        self.warnings.push(format!(
            "{} is not used, so its part is computed again: {cause}",
            path.display()
        ));
    }
}

impl Folder for Disk<'_> {
    type File = InheritedFile;

    fn generations(&mut self) -> Vec<u64> {
        generations(self.root)
    }

    fn has_manifest(&mut self, generation: u64) -> bool {
        self.manifest(generation).is_ok()
    }

    fn files(&mut self, generation: u64) -> Vec<(InheritedFile, u32, UnitSet)> {
        if let Err(cause) = self.manifest(generation)
            && cause.kind() != io::ErrorKind::NotFound
        {
            let path = generation_folder(self.root, generation).join(MANIFEST);
            self.warnings
                .push(format!("{} is damaged, which loses no work: {cause}", path.display()));
        }
        let mut files = Vec::new();
        for path in self.sum_paths(generation) {
            let Some((header, layout)) = &self.round else { break };
            let units =
                |file: &SumFile| file.header.units(layout).filter(|_| file.header.job == *self.job);
            match SumFile::open(&path).map(|file| (units(&file), file.header.round, file)) {
                // Its round was not saved, or was computed again from a state that differs in its last bits.
                Ok((Some(_), _, file)) if file.header.state != header.state_fingerprint => {}
                Ok((Some(units), round, file)) => {
                    files.push((InheritedFile { path, file }, round, units))
                }
                Ok(_) => self.pass_over(&path, &"it belongs to another job"),
                Err(cause) => self.pass_over(&path, &cause),
            }
        }
        files
    }

    fn verify(&mut self, found: &InheritedFile) -> bool {
        let outcome =
            self.round.as_ref().map_or(Ok(()), |(_, layout)| found.file.read(layout, |_, _| {}));
        outcome.map_err(|cause| self.pass_over(&found.path, &cause)).is_ok()
    }

    fn link(&mut self, found: &InheritedFile, generation: u64) -> bool {
        link_into(&found.path, &generation_folder(self.root, generation)).is_ok()
    }

    fn publish(&mut self, generation: u64, inherited: &[InheritedFile]) -> bool {
        if self.lacks_link {
            return false;
        }
        let names = inherited.iter().filter_map(|found| found.path.file_name()?.to_str());
        let inherited = names.map(String::from).collect();
        let manifest = Manifest { version: VERSION, job: self.job.clone(), generation, inherited };
        let path = generation_folder(self.root, generation).join(MANIFEST);
        // The links must be durable before the manifest that vouches for them.
        json::sync_folder(&path);
        let outcome = json::write_json(&path, &manifest);
        outcome
            .map_err(|cause| {
                self.warnings.push(format!("cannot write {}: {cause}", path.display()))
            })
            .is_ok()
    }

    fn remove(&mut self, generation: u64) {
        let folder = generation_folder(self.root, generation);
        if is_own(self.root, generation) || self.has_manifest(generation) {
            remove_sums(&folder);
            for name in [MANIFEST].iter().chain(&NAMES) {
                let _ = fs::remove_file(folder.join(name));
            }
        }
        // This fails, as it should, if the user has put something there.
        let _ = fs::remove_dir(folder);
    }
}
