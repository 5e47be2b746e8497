//! Undoes the two filters that most files have, gzip and shuffle.
//!
//! `hdf5-pure` knows these and more, but is ten times slower: it is built without optimisation, which
//! would take minutes.

use std::io::Read;

use flate2::bufread::ZlibDecoder;
use hdf5_pure::{Chunk, FilterDisposition, FilterParameters};
use hetrun::Error;

use super::errors::unreadable;
use crate::formats::stored::Stored;

/// All the `bytes` of `chunk`, or `None` if it has another filter.
pub fn undo(file: &Stored, chunk: &Chunk, bytes: usize) -> Result<Option<Vec<u8>>, Error> {
    let applied = chunk.filters().dispositions().filter(|it| it.1 == FilterDisposition::Applied);
    let steps: Vec<_> = applied.map(|(filter, _)| filter.parameters()).collect();
    let (shuffle, is_deflated) = match steps[..] {
        [] => (None, false),
        [FilterParameters::Deflate(_)] => (None, true),
        [FilterParameters::Shuffle(width)] => (Some(width), false),
        [FilterParameters::Shuffle(width), FilterParameters::Deflate(_)] => (Some(width), true),
        _ => return Ok(None),
    };
    let stored = file.part(chunk.address as usize, chunk.storage_size as usize);
    let mut data = vec![0; stored.len()];
    stored.read_at(0, &mut data).map_err(unreadable)?;
    if is_deflated {
        let packed = std::mem::replace(&mut data, Vec::with_capacity(bytes + 1));
        let mut stream = ZlibDecoder::new(&packed[..]).take(bytes as u64 + 1);
        stream.read_to_end(&mut data).map_err(unreadable)?;
    }
    if data.len() != bytes {
        return Err(unreadable(format!("the chunk at {:?} has another length", chunk.offset)));
    }
    Ok(Some(match shuffle {
        Some(width) => unshuffle(&data, width.get() as usize),
        None => data,
    }))
}

/// `planes` has the first byte of every value, then the second, and so on to `width`.
fn unshuffle(planes: &[u8], width: usize) -> Vec<u8> {
    let (mut data, count) = (planes.to_vec(), planes.len() / width);
    for (place, plane) in planes[..count * width].chunks(count.max(1)).enumerate() {
        data.chunks_exact_mut(width).zip(plane).for_each(|(value, byte)| value[place] = *byte);
    }
    data
}
