//! Writes a trained model's folder, and spares the files that were in it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use hetrun::{Error, OutputFile};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::config::{Sizes, TIED_KEY};
use super::folder::{ADAPTER, CONFIG, Folder, WEIGHTS, WEIGHTS_KEY, open_regular, read_small};
use super::{tokenizer, weights};
use crate::arguments::{cannot_write, is_among};
use crate::ranges::cut;

/// The values in one write.
const SEGMENT_VALUES: usize = 1 << 20;

/// A folder that was found writable and roomy before the work began.
pub struct OutputFolder {
    path: PathBuf,
    /// All files but the weights.
    small_files: Vec<(&'static str, Vec<u8>)>,
    /// Files that the model lacks, and that a loader would take for part of it.
    intruders: Vec<&'static str>,
    sizes: Sizes,
    /// The fingerprint of the training job.
    job: String,
    overwrites: bool,
}

/// The source's config, for the weights as they are written.
fn config_of(source: &Folder) -> Vec<u8> {
    let mut config = source.config.clone();
    for name in ["dtype", "torch_dtype"] {
        config.get_mut(name).into_iter().for_each(|kind| *kind = "float32".into());
    }
    config.shift_remove(WEIGHTS_KEY);
    config.insert("model_type".into(), "gpt2".into());
    if source.sizes.has_own_head {
        config.insert(TIED_KEY.into(), false.into());
    }
    format!("{:#}\n", Value::from(config)).into_bytes()
}

impl OutputFolder {
    /// For the model that the `job` of this fingerprint trains from `source`.
    pub fn new(path: &Path, source: &Folder, job: String, overwrites: bool) -> Result<Self, Error> {
        let mut small_files = vec![(CONFIG, config_of(source))];
        small_files.extend(source.companions.clone());
        let mut intruders = tokenizer::sources(source)?;
        intruders.retain(|name| !source.companions.contains_key(name));
        intruders.push(ADAPTER);
        let (path, sizes) = (path.components().collect(), source.sizes);
        let output = Self { path, small_files, intruders, sizes, job, overwrites };
        output.check(source).map(|()| output)
    }

    fn check(&self, source: &Folder) -> Result<(), Error> {
        let path = &self.path;
        let existing = if path.is_dir() {
            let sources: Vec<_> = source.files().collect();
            if self.at_risk().iter().any(|name| is_among(&path.join(name), &sources))
                || is_among(path, &[&source.path])
            {
                return Err(cannot_write(path, "it holds the model that is being trained"));
            }
            self.check_losses()?;
            let mut files = self.names().map(|name| path.join(name)).filter(|it| !it.is_symlink());
            files.try_for_each(|file| OutputFile::new(&file).map(drop))?;
            path
        } else if path.symlink_metadata().is_ok() {
            return Err(cannot_write(path, "it is not a folder"));
        } else {
            OutputFile::new(path)?;
            path.parent().filter(|parent| parent.is_dir()).unwrap_or(Path::new("."))
        };
        let needed = self.sizes.parameters() * size_of::<f32>()
            + self.small_files.iter().map(|it| it.1.len()).sum::<usize>();
        let disk = rustix::fs::statvfs(existing).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        if let Some(free) = free.filter(|free| *free < needed as u64) {
            let [needed, free] =
                [needed as f64, free as f64].map(|bytes| bytes / f64::from(1 << 20));
            let cause = format!(
                "no space: the model takes {needed:.1} MiB, and the disk has {free:.1} MiB free"
            );
            return Err(cannot_write(path, &cause));
        }
        Ok(())
    }

    /// The files that are written or removed.
    fn names(&self) -> impl Iterator<Item = &'static str> {
        let small = self.small_files.iter().map(|(name, _)| *name);
        small.chain([WEIGHTS]).chain(self.intruders.iter().copied())
    }

    /// Whether the file of this `name` already has the `bytes` that it is to have.
    fn has(&self, name: &str, bytes: &[u8]) -> bool {
        read_small(&self.path.join(name)).is_ok_and(|found| found == bytes)
    }

    /// The files in the folder that saving would change or remove, and that this job did not write.
    fn at_risk(&self) -> Vec<&'static str> {
        let is_own = |name: &str| match self.small_files.iter().find(|(own, _)| *own == name) {
            Some((_, bytes)) => self.has(name, bytes),
            None if name == WEIGHTS => open_regular(&self.path.join(name))
                .is_ok_and(|file| weights::is_from(&self.job, &file)),
            None => false,
        };
        let is_there = |name: &str| self.path.join(name).symlink_metadata().is_ok();
        self.names().filter(|name| is_there(name) && !is_own(name)).collect()
    }

    fn check_losses(&self) -> Result<(), Error> {
        let (removed, replaced): (Vec<_>, Vec<_>) =
            self.at_risk().into_iter().partition(|name| self.intruders.contains(name));
        let losses = [("replace", replaced), ("delete", removed)].into_iter();
        let losses = losses.filter(|(_, names)| !names.is_empty());
        let losses: Vec<_> =
            losses.map(|(verb, names)| format!("{verb} {}", names.join(", "))).collect();
        if self.overwrites || losses.is_empty() {
            return Ok(());
        }
        let cause = format!(
            "saving the model there would {}, which this job did not write; name another folder, or add --overwrite",
            losses.join(" and ")
        );
        Err(cannot_write(&self.path, &cause))
    }

    /// The folder, and the files that it may write or remove.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.names().map(|name| self.path.join(name)).chain([self.path.clone()])
    }

    /// `weights` gives the parameters from one on.
    pub fn write(
        &self,
        weights: impl Fn(usize, &mut [f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let failed = |error: Error| Error::failure(error.to_string());
        let cannot = |path: &Path, cause: io::Error| failed(cannot_write(path, cause));
        // Files may have come into the folder while the job ran.
        self.check_losses().map_err(failed)?;
        fs::create_dir_all(&self.path).map_err(|cause| cannot(&self.path, cause))?;
        let remove = |path: &Path| fs::remove_file(path).map_err(|cause| cannot(path, cause));
        let file = |name: &str| {
            let path = self.path.join(name);
            // A link is replaced itself. The file that it leads to may be another model's, as in a cache.
            if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
                remove(&path)?;
            }
            OutputFile::new(&path).map_err(failed)
        };
        let mut own_error = None;
        let mut put = |sink: &mut dyn Write| {
            let mut segment = Vec::new();
            cut(0..self.sizes.parameters(), SEGMENT_VALUES).try_for_each(|part| {
                segment.resize(part.len(), 0.0);
                weights(part.start, &mut segment)
                    .map_err(|error| io::Error::other(own_error.insert(error).clone()))?;
                sink.write_all(bytemuck::cast_slice(&segment))
            })
        };
        let written = file(WEIGHTS)?.write(|file| {
            let mut hash = Xxh3::new();
            put(&mut hash)?;
            file.write_all(&weights::header(&self.sizes, &self.job, hash.digest())?)?;
            put(file)
        });
        own_error.map_or(written, Err)?;
        for path in self.intruders.iter().map(|name| self.path.join(name)) {
            if path.symlink_metadata().is_ok() {
                remove(&path)?;
            }
        }
        let mut missing = self.small_files.iter().filter(|(name, bytes)| !self.has(name, bytes));
        missing.try_for_each(|(name, bytes)| file(name)?.write(|file| file.write_all(bytes)))
    }
}
