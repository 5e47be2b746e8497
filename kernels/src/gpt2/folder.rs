//! Reads a Hugging Face model folder.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use hetrun::{Error, SlowTier, Weights};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::config::Sizes;
use super::weights::Catalogue;
use crate::arguments::{cannot_read, in_file};

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
/// `transformers` lays a PEFT adapter over the weights beside it.
pub const ADAPTER: &str = "adapter_config.json";
/// The key in the config that names the weights or their index, in place of the usual names.
pub const WEIGHTS_KEY: &str = "transformers_weights";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";
const INDEX: &str = "model.safetensors.index.json";
/// What a trained model takes over unchanged, where it is there.
pub const COMPANIONS: [&str; 8] = [
    TOKENIZER,
    TOKENIZER_SETTINGS,
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
];
const SMALL_BYTES_MAX: u64 = 256 << 20;

/// A text file as UTF-8, without any byte-order mark. Bytes that are not UTF-8 are kept as they are.
pub fn read_text(file: File, bytes_max: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let is_large = file.metadata()?.len() > bytes_max;
    if !is_large {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        text.take(bytes_max + 1).read_to_end(&mut bytes)?;
    }
    if is_large || bytes.len() as u64 > bytes_max {
        let cause = format!("it is larger than the limit of {} MiB", bytes_max >> 20);
        return Err(io::Error::other(cause));
    }
    Ok(bytes)
}

pub fn read_small(path: &Path) -> Result<Vec<u8>, Error> {
    read_text(open_regular(path)?, SMALL_BYTES_MAX).map_err(in_file(path))
}

pub fn open_regular(path: &Path) -> Result<File, Error> {
    let open = || match fs::metadata(path)?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is not a regular file")),
    };
    open().map_err(cannot_read(path))
}

/// The files that have been opened, each with its metadata at that time.
#[derive(Default)]
struct Opened(Vec<(PathBuf, Metadata)>);

impl Opened {
    fn open(&mut self, path: &Path) -> Result<File, Error> {
        let file = open_regular(path)?;
        self.0.push((path.into(), file.metadata().map_err(in_file(path))?));
        Ok(file)
    }

    fn read(&mut self, path: &Path) -> Result<Vec<u8>, Error> {
        read_text(self.open(path)?, SMALL_BYTES_MAX).map_err(in_file(path))
    }

    fn parse<T: DeserializeOwned>(&mut self, path: &Path) -> Result<T, Error> {
        serde_json::from_slice(&self.read(path)?).map_err(in_file(path))
    }
}

pub struct Folder {
    pub path: PathBuf,
    pub config: Map<String, Value>,
    /// The contents of those [`COMPANIONS`] that are there.
    pub companions: BTreeMap<&'static str, Vec<u8>>,
    pub sizes: Sizes,
    /// The files of weights: one, or the shards.
    pub shards: Vec<PathBuf>,
    pub weights: SlowTier,
    /// Where each of [`Sizes::tensors`] lies in `weights`.
    pub tensors: Vec<Weights>,
    opened: Opened,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        if !path.is_dir() {
            return Err(in_file(path)(
                "--model needs a folder; to fetch one, run hf download NAME --local-dir DIR",
            ));
        } else if path.join(ADAPTER).exists() {
            return Err(in_file(path)(format!(
                "it has {ADAPTER}, and hetrun reads no PEFT adapter; save merge_and_unload() in a folder of its own"
            )));
        }
        let mut opened = Opened::default();
        let config = opened.parse(&path.join(CONFIG))?;
        let sizes = Sizes::of(&config).map_err(in_file(&path.join(CONFIG)))?;

        let (list, shards) = find_shards(path, &config, &mut opened)?;
        let (mut catalogue, mut files) = (Catalogue::default(), Vec::new());
        for shard in &shards {
            let file = opened.open(shard)?;
            catalogue.add(&file).map_err(in_file(shard))?;
            files.push(file);
        }
        let weights = SlowTier::new(files).map_err(in_file(&list))?;
        let (sizes, tensors) = catalogue.locate(sizes, &weights).map_err(in_file(&list))?;

        let mut companions = BTreeMap::new();
        for name in COMPANIONS.into_iter().filter(|name| path.join(name).exists()) {
            companions.insert(name, opened.read(&path.join(name))?);
        }
        Ok(Self { path: path.into(), config, companions, sizes, shards, weights, tensors, opened })
    }

    /// The companion of this `name`, if it is there.
    pub fn parse<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let parsed = self.companions.get(name).map(|bytes| serde_json::from_slice(bytes));
        parsed.transpose().map_err(in_file(&self.path.join(name)))
    }

    /// The files that make the model.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.opened.0.iter().map(|(path, _)| path.as_path())
    }

    /// Fails if one of [`Self::files`] has been written to or replaced since it was opened.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        let version = |it: &Metadata| (it.dev(), it.ino(), it.ctime(), it.ctime_nsec());
        self.opened.0.iter().try_for_each(|(path, then)| {
            match path.metadata().is_ok_and(|now| version(&now) == version(then)) {
                true => Ok(()),
                false => Err(Error::failure(format!(
                    "the input file {} changed while the job was reading it",
                    path.display()
                ))),
            }
        })
    }

    /// Changes with any byte of the weights.
    pub fn checksum(&self) -> Result<String, Error> {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        let mut segment = vec![0; 1 << 18];
        for shard in &self.shards {
            let mut file = open_regular(shard)?;
            while let count @ 1.. = file.read(&mut segment).map_err(in_file(shard))? {
                hash.update(&segment[..count]);
            }
        }
        Ok(format!("{:032x}", hash.digest128()))
    }
}

/// The file that `transformers` would take the weights from, and the shards if that is an index.
fn find_shards(
    folder: &Path,
    config: &Map<String, Value>,
    opened: &mut Opened,
) -> Result<(PathBuf, Vec<PathBuf>), Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let inside = |name: &str| {
        let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let outside = || in_file(folder)(format!("the weights {name:?} lie outside this folder"));
        Path::new(name).components().all(stays).then(|| folder.join(name)).ok_or_else(outside)
    };
    let found = |names: [&'static str; 2]| names.into_iter().find(|it| folder.join(it).exists());
    let name = config.get(WEIGHTS_KEY).and_then(Value::as_str).or(found([WEIGHTS, INDEX]));
    let pickle = found(["pytorch_model.bin", "pytorch_model.bin.index.json"]);
    if let (None, Some(pickle)) = (name, pickle) {
        return Err(in_file(folder)(format!(
            "it has {pickle}, but no {WEIGHTS}; write one with save_pretrained(DIR)"
        )));
    }
    let name = name.unwrap_or(WEIGHTS);
    let list = inside(name)?;
    if !name.ends_with(".index.json") {
        return Ok((list.clone(), vec![list]));
    }
    let mut names: Vec<_> = opened.parse::<Index>(&list)?.weight_map.into_values().collect();
    names.sort();
    names.dedup();
    Ok((list, names.iter().map(|name| inside(name)).collect::<Result<_, _>>()?))
}
