//! A Hugging Face model folder: reading one, and writing a trained one.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use hetrun::{Error, OutputFile, Weights};
use serde_json::{Map, Value};

use super::config::Sizes;
use super::{bad, weights};
use crate::arguments::{cannot_write, is_among};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
/// What a trained model takes over unchanged, where it is there.
const COMPANIONS: [&str; 7] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
];
const CONFIG_BYTES_MAX: u64 = 1 << 20;
const COMPANION_BYTES_MAX: u64 = 256 << 20;
/// The values in one write.
const SEGMENT_VALUES: usize = 1 << 20;

/// The contents of a regular file, without any byte-order mark.
pub fn read_small(path: &Path, bytes_max: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    open_regular(path)?.take(bytes_max + 1).read_to_end(&mut bytes).map_err(bad(path))?;
    if bytes.len() as u64 > bytes_max {
        return Err(bad(path)(format!("it is larger than the limit of {} MiB", bytes_max >> 20)));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(bytes))
}

pub fn read_companion(path: &Path) -> Result<Vec<u8>, Error> {
    read_small(path, COMPANION_BYTES_MAX)
}

fn open_regular(path: &Path) -> Result<File, Error> {
    let open = || match fs::metadata(path)?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is not a regular file")),
    };
    open().map_err(|cause| Error::input(format!("cannot read {}: {cause}", path.display())))
}

pub struct Folder {
    path: PathBuf,
    config: Map<String, Value>,
    pub sizes: Sizes,
    pub file: File,
    pub tensors: Vec<Weights>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        if !path.is_dir() {
            return Err(bad(path)(
                "--model needs a folder; to fetch one, run hf download NAME --local-dir DIR",
            ));
        }
        let (config_path, weights_path) = (path.join(CONFIG), path.join(WEIGHTS));
        let config = serde_json::from_slice(&read_small(&config_path, CONFIG_BYTES_MAX)?);
        let config = config.map_err(bad(&config_path))?;
        let sizes = Sizes::of(&config).map_err(bad(&config_path))?;
        let others = ["model.safetensors.index.json", "pytorch_model.bin"];
        if let Some(other) =
            others.iter().find(|name| !weights_path.exists() && path.join(name).exists())
        {
            return Err(bad(path)(format!(
                "it has {other}, but no {WEIGHTS}; write one with save_pretrained(DIR, max_shard_size=\"1000GB\")"
            )));
        }
        let file = open_regular(&weights_path)?;
        let tensors = weights::locate(&file, &sizes).map_err(bad(&weights_path))?;
        Ok(Self { path: path.into(), config, sizes, file, tensors })
    }

    pub fn weights_path(&self) -> PathBuf {
        self.path.join(WEIGHTS)
    }

    /// The files that make the model.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        names().map(|name| self.path.join(name)).filter(|path| path.exists())
    }

    /// Changes with any byte of the weights.
    pub fn checksum(&self) -> Result<String, Error> {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        let (mut file, mut segment) = (open_regular(&self.weights_path())?, vec![0; 1 << 18]);
        loop {
            match file.read(&mut segment).map_err(bad(&self.weights_path()))? {
                0 => return Ok(format!("{:032x}", hash.digest128())),
                count => hash.update(&segment[..count]),
            }
        }
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    [CONFIG, WEIGHTS].into_iter().chain(COMPANIONS)
}

/// A folder that was found writable and roomy before the work began.
pub struct Destination {
    path: PathBuf,
    /// All files but the weights.
    others: Vec<(&'static str, Vec<u8>)>,
    sizes: Sizes,
}

impl Destination {
    pub fn new(path: &Path, source: &Folder) -> Result<Self, Error> {
        let path: PathBuf = path.components().collect();
        let mut config = source.config.clone();
        for name in ["dtype", "torch_dtype"] {
            config.get_mut(name).into_iter().for_each(|kind| *kind = "float32".into());
        }
        config.insert("model_type".into(), "gpt2".into());
        let mut others = vec![(CONFIG, format!("{:#}\n", Value::from(config)).into_bytes())];
        for name in COMPANIONS.into_iter().filter(|name| source.path.join(name).exists()) {
            others.push((name, read_companion(&source.path.join(name))?));
        }
        let existing = if path.is_dir() {
            if is_among(&path.join(WEIGHTS), &[&source.weights_path()]) {
                return Err(cannot_write(&path, "it holds the model that is being trained"));
            }
            names().try_for_each(|name| OutputFile::new(&path.join(name)).map(drop))?;
            &path
        } else if path.symlink_metadata().is_ok() {
            return Err(cannot_write(&path, "it is not a folder"));
        } else {
            OutputFile::new(&path)?;
            path.parent().filter(|parent| parent.is_dir()).unwrap_or(Path::new("."))
        };
        let needed = source.sizes.parameters() * size_of::<f32>()
            + others.iter().map(|it| it.1.len()).sum::<usize>();
        let disk = rustix::fs::statvfs(existing).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        if let Some(free) = free.filter(|free| *free < needed as u64) {
            let [needed, free] =
                [needed as f64, free as f64].map(|bytes| bytes / f64::from(1 << 20));
            let cause = format!(
                "no space: the model takes {needed:.1} MiB, and the disk has {free:.1} MiB free"
            );
            return Err(cannot_write(&path, &cause));
        }
        Ok(Self { path, others, sizes: source.sizes })
    }

    /// The folder, and the files that it may write.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        names().map(|name| self.path.join(name)).chain([self.path.clone()])
    }

    /// `weights` gives the parameters from one on.
    pub fn write(
        &self,
        weights: impl Fn(usize, &mut [f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let failed = |error: Error| Error::failure(error.to_string());
        let created = fs::create_dir_all(&self.path);
        created.map_err(|cause| failed(cannot_write(&self.path, &cause.to_string())))?;
        let file = |name: &str| OutputFile::new(&self.path.join(name)).map_err(failed);
        file(WEIGHTS)?.write(|file| {
            file.write_all(&weights::header(&self.sizes)?)?;
            let (count, mut segment) = (self.sizes.parameters(), Vec::new());
            (0..count).step_by(SEGMENT_VALUES).try_for_each(|first| {
                segment.resize(SEGMENT_VALUES.min(count - first), 0.0);
                weights(first, &mut segment).map_err(io::Error::other)?;
                file.write_all(bytemuck::cast_slice(&segment))
            })
        })?;
        // An earlier model's tokenizer would be taken for this one's.
        for name in COMPANIONS.iter().filter(|name| self.others.iter().all(|own| own.0 != **name)) {
            let path = self.path.join(name);
            if path.symlink_metadata().is_ok() {
                fs::remove_file(&path)
                    .map_err(|cause| failed(cannot_write(&path, &cause.to_string())))?;
            }
        }
        self.others
            .iter()
            .try_for_each(|(name, bytes)| file(name)?.write(|file| file.write_all(bytes)))
    }
}
