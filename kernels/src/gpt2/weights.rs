//! Finds a model's tensors in a `.safetensors` file, and writes the header of one.

use std::collections::HashMap;
use std::fs::File;

use hetrun::{Format, Weights};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::config::Sizes;

/// `transformers` writes names with this, and the first published models have none.
const PREFIX: &str = "transformer.";
const LENGTH_BYTES: usize = 8;

/// Where each of [`Sizes::tensors`] lies.
pub fn locate(file: &File, sizes: &Sizes) -> Result<Vec<Weights>, String> {
    // SAFETY: a user's file is not to be changed while a job reads it. Only the header is touched.
    let bytes = unsafe { memmap2::Mmap::map(file) }.map_err(|cause| cause.to_string())?;
    let (header_bytes, header) =
        SafeTensors::read_metadata(&bytes).map_err(|cause| match cause {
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
        })?;
    let find = |name: &str| header.info(name).or_else(|| header.info(&format!("{PREFIX}{name}")));
    if find(&format!("h.{}.ln_1.weight", sizes.blocks)).is_some() {
        return Err(format!("it has more layers than the {} of config.json", sizes.blocks));
    }
    let locate = |(name, shape): (String, Vec<usize>)| {
        // Of two tied tensors, a writer may have kept either.
        let tied = || header.info("lm_head.weight").filter(|_| name == "wte.weight");
        let info = find(&name)
            .or_else(tied)
            .ok_or(format!("it has no tensor {name}, which GPT-2 needs"))?;
        if info.shape != shape {
            return Err(format!(
                "{name} has the shape {:?}, but config.json says {shape:?}",
                info.shape
            ));
        }
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => {
                return Err(format!("{name} is {other}, and only F32, F16 and BF16 can be read"));
            }
        };
        let start_byte = (LENGTH_BYTES + header_bytes + info.data_offsets.0) as u64;
        Ok(Weights::new(start_byte, shape.iter().product(), format))
    };
    sizes.tensors().into_iter().map(locate).collect()
}

/// The start of a file whose `f32` tensors follow in the order of [`Sizes::tensors`].
pub fn header(sizes: &Sizes) -> std::io::Result<Vec<u8>> {
    let mut end = 0;
    let describe = |(name, shape): (String, Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<f32>();
        (
            format!("{PREFIX}{name}"),
            TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) },
        )
    };
    let tensors = sizes.tensors().into_iter().map(describe).collect();
    let notes = HashMap::from([("format".into(), "pt".into())]);
    let mut text =
        serde_json::to_vec(&Metadata::new(Some(notes), tensors).map_err(std::io::Error::other)?)?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
