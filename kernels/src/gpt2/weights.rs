//! Finds a model's tensors in `.safetensors` files, and writes the header of one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use hetrun::{Error, Format, SlowTier, Weights};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::json;
use xxhash_rust::xxh3::Xxh3;

use super::config::{HEAD, Sizes};
use crate::ranges::cut;

/// `transformers` writes all names but the head's with this. The first published models have none.
const PREFIX: &str = "transformer.";
const EMBEDDING: &str = "wte.weight";
const LENGTH_BYTES: usize = 8;
/// The note in a trained model's header that holds the fingerprint of the job that wrote it.
const JOB_NOTE: &str = "hetrun_job";
/// Two tensors are compared so many values at a time.
const COMPARED_VALUES: usize = 1 << 16;

/// The header of `file`, the bytes before its tensors, and all its bytes.
fn read_header(file: &File) -> Result<(Metadata, usize, usize), Error> {
    // SAFETY: only the header is touched, within this call. If the file is written to meanwhile, the
    // job fails before it uses what was read.
    let bytes =
        unsafe { memmap2::Mmap::map(file) }.map_err(|cause| Error::input(cause.to_string()))?;
    let (header_bytes, header) = SafeTensors::read_metadata(&bytes).map_err(|cause| {
        Error::input(match cause {
            _ if bytes.starts_with(b"version https://git-lfs") => {
                "it is a Git LFS pointer, and not the weights; run git lfs pull".into()
            }
            SafeTensorError::MetadataIncompleteBuffer
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::HeaderTooSmall => {
                format!(
                    "it is truncated or damaged: its {} bytes are not what its header says",
                    bytes.len()
                )
            }
            cause => format!("it is not a safetensors file: {cause}"),
        })
    })?;
    Ok((header, LENGTH_BYTES + header_bytes, bytes.len()))
}

/// The tensors of some files that are laid end to end, as in a [`SlowTier`].
#[derive(Default)]
pub struct Catalogue {
    /// By their names without [`PREFIX`], each with its first byte.
    tensors: HashMap<String, (TensorInfo, usize)>,
    bytes: usize,
}

impl Catalogue {
    /// Takes in the next file.
    pub fn add(&mut self, file: &File) -> Result<(), Error> {
        let (header, data_start, bytes) = read_header(file)?;
        for (name, info) in header.tensors() {
            let name = name.strip_prefix(PREFIX).unwrap_or(&name);
            let start = self.bytes + data_start + info.data_offsets.0;
            if self.tensors.insert(name.into(), (info.clone(), start)).is_some() {
                return Err(Error::input(format!("the model has the tensor {name} twice")));
            }
        }
        self.bytes += bytes;
        Ok(())
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<Weights, Error> {
        let (info, start) = self
            .tensors
            .get(name)
            .ok_or_else(|| Error::input(format!("it has no tensor {name}, which GPT-2 needs")))?;
        if info.shape != shape {
            return Err(Error::input(format!(
                "{name} has the shape {:?}, but config.json says {shape:?}",
                info.shape
            )));
        }
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => {
                return Err(Error::input(format!(
                    "{name} is {other}, and only F32, F16 and BF16 can be read"
                )));
            }
        };
        Ok(Weights::new(*start as u64, shape.iter().product(), format))
    }

    /// The model's sizes, and where each of [`Sizes::tensors`] lies in `files`. As in `transformers`,
    /// a head that differs from the embedding is the model's own, whatever `config.json` says.
    pub fn locate(
        &self,
        mut sizes: Sizes,
        files: &SlowTier,
    ) -> Result<(Sizes, Vec<Weights>), Error> {
        let has = |name: &str| self.tensors.contains_key(name);
        if has(&format!("h.{}.ln_1.weight", sizes.blocks)) {
            return Err(Error::input(format!(
                "it has more layers than the {} of config.json",
                sizes.blocks
            )));
        } else if sizes.has_own_head && !has(HEAD) {
            return Err(Error::input(format!(
                "it has no {HEAD}, though config.json turns tie_word_embeddings off"
            )));
        } else if !sizes.has_own_head && has(HEAD) && has(EMBEDDING) {
            let table = |name| self.find(name, &[sizes.vocabulary, sizes.width]);
            sizes.has_own_head = differ([table(EMBEDDING)?, table(HEAD)?], files)?;
        }
        // Of two tied tensors, a writer may have kept either.
        let has_only_head = !sizes.has_own_head && has(HEAD) && !has(EMBEDDING);
        let locate = |(name, shape): (String, Vec<usize>)| {
            self.find(if has_only_head && name == EMBEDDING { HEAD } else { &name }, &shape)
        };
        Ok((sizes, sizes.tensors().into_iter().map(locate).collect::<Result<_, _>>()?))
    }
}

/// Whether two tensors of one size differ in any value.
fn differ(tensors: [Weights; 2], files: &SlowTier) -> Result<bool, Error> {
    for part in cut(0..tensors[0].values(), COMPARED_VALUES) {
        let mut values = vec![0.0; 2 * part.len()];
        files
            .read(&tensors.map(|tensor| tensor.part(part.start, part.len())), &mut values)
            .map_err(Error::input)?;
        if values[..part.len()] != values[part.len()..] {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The start of a file whose `f32` tensors follow in the order of [`Sizes::tensors`], written by the
/// `job` of this fingerprint.
pub fn header(sizes: &Sizes, job: &str, checksum: u64) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let describe = |(name, shape): (String, Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<f32>();
        (
            if name == HEAD { name } else { format!("{PREFIX}{name}") },
            TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) },
        )
    };
    let tensors = sizes.tensors().into_iter().map(describe).collect();
    let mut header = serde_json::to_value(Metadata::new(None, tensors).map_err(io::Error::other)?)?;
    // `Metadata` would write its notes in an order that changes from run to run.
    header["__metadata__"] = json!({"format": "pt", JOB_NOTE: note(job, checksum)});
    let mut text = serde_json::to_vec(&header)?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

fn note(job: &str, checksum: u64) -> String {
    format!("{job}-{checksum:016x}")
}

/// Whether the training job with this fingerprint wrote `file`, and its tensors are still the same.
pub fn is_from(job: &str, mut file: &File) -> bool {
    let mut check = || {
        let (header, start, _) = read_header(file).ok()?;
        let found = header.metadata().as_ref()?.get(JOB_NOTE).filter(|it| it.starts_with(job))?;
        let mut hash = Xxh3::new();
        file.seek(SeekFrom::Start(start as u64)).ok()?;
        io::copy(&mut file, &mut hash).ok()?;
        Some(*found == note(job, hash.digest()))
    };
    check() == Some(true)
}
