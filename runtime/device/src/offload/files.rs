//! The files of the slow tier.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use hetrun_core::{Error, cut};
use rayon::prelude::*;
use rustix::fs::{Advice, FallocateFlags};

use super::blueprint::{Format, Weights};

/// Halves are widened so many at a time, which stay in cache.
const WIDENED_VALUES: usize = 1 << 15;
/// The values that one of several threads reads at a time.
const THREAD_VALUES: usize = 1 << 16;

/// The files with a model's weights, laid end to end: the start of [`Weights`] counts the bytes of
/// all earlier files. They are read and never mapped, so that they are no part of the process's memory.
#[derive(Clone, Debug)]
pub struct SlowTier {
    /// Each with the bytes before it.
    files: Arc<[(u64, File)]>,
}

impl SlowTier {
    /// Takes one file or more. No [`Weights`] may reach from one into the next.
    pub fn new(files: Vec<File>) -> io::Result<Self> {
        if files.is_empty() {
            return Err(io::Error::other("the weights lie in no file"));
        }
        let mut end = 0;
        let place = |file: File| {
            let start = end;
            end += file.metadata()?.len();
            Ok((start, file))
        };
        Ok(Self { files: files.into_iter().map(place).collect::<io::Result<_>>()? })
    }

    /// Whether the files have so many `bytes`.
    pub(super) fn has(&self, bytes: usize) -> bool {
        let end = |(start, file): &(u64, File)| Some(start + file.metadata().ok()?.len());
        self.files.last().and_then(end).is_some_and(|end| end >= bytes as u64)
    }

    /// The file that holds `piece`, and the piece's place in that file.
    fn find(&self, piece: Weights) -> (&File, Weights) {
        let after = self.files.partition_point(|(start, _)| *start <= piece.start_byte);
        let (start, file) = &self.files[after - 1];
        (file, Weights { start_byte: piece.start_byte - start, ..piece })
    }

    /// Has the system begin to read from the disk, so that the pieces need not wait for each other.
    pub(super) fn announce(&self, pieces: &[Weights]) {
        for (file, piece) in pieces.iter().map(|piece| self.find(*piece)) {
            let bytes = std::num::NonZero::new((piece.values * piece.format.bytes()) as u64);
            let _ =
                bytes.map(|_| rustix::fs::fadvise(file, piece.start_byte, bytes, Advice::WillNeed));
        }
    }

    /// Fills the start of `values` with `pieces`, one after another.
    pub fn read(&self, pieces: &[Weights], mut values: &mut [f32]) -> Result<(), String> {
        for (file, piece) in pieces.iter().map(|piece| self.find(*piece)) {
            let own =
                values.split_off_mut(..piece.values).ok_or("the weights exceed their place")?;
            piece.read(file, own).map_err(|cause| format!("cannot read the weights: {cause}"))?;
        }
        Ok(())
    }

    /// The same on the threads of the current rayon pool.
    pub(super) fn read_in_parallel(
        &self,
        pieces: &[Weights],
        mut values: &mut [f32],
    ) -> Result<(), String> {
        let mut parts = Vec::new();
        for piece in pieces {
            for part in cut(0..piece.values, THREAD_VALUES) {
                let own =
                    values.split_off_mut(..part.len()).ok_or("the weights exceed their place")?;
                parts.push((piece.part(part.start, part.len()), own));
            }
        }
        parts.into_par_iter().try_for_each(|(part, own)| self.read(&[part], own))
    }
}

impl Weights {
    /// Reads them from `file`.
    ///
    /// # Panics
    ///
    /// If `values` has another length.
    pub fn read(self, file: &File, values: &mut [f32]) -> io::Result<()> {
        assert_eq!(values.len(), self.values, "weights are read whole");
        if self.format == Format::F32 {
            return file.read_exact_at(bytemuck::cast_slice_mut(values), self.start_byte);
        }
        let mut bits = vec![0_u16; WIDENED_VALUES.min(self.values)];
        for (index, wide) in values.chunks_mut(WIDENED_VALUES).enumerate() {
            let at = self.part(index * WIDENED_VALUES, wide.len()).start_byte;
            let bits = &mut bits[..wide.len()];
            file.read_exact_at(bytemuck::cast_slice_mut(bits), at)?;
            match self.format {
                Format::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(wide),
                _ => bytemuck::cast_slice::<_, bf16>(bits).convert_to_f32_slice(wide),
            }
        }
        Ok(())
    }
}

/// A file of zeros on the node's disk, which vanishes with its last user. The disk's room for
/// `reserved_bytes` of it is taken at once, so that it cannot run out in mid-job.
pub fn scratch_file(name: &str, bytes: usize, reserved_bytes: usize) -> Result<File, Error> {
    // `/tmp` is often held in memory, where offload would save nothing.
    let chosen = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
    let usual = || ["/var/tmp", "/tmp"].map(PathBuf::from).into_iter().find(|path| path.is_dir());
    let folder = chosen.map(PathBuf::from).or_else(usual).unwrap_or(".".into());
    let create = || {
        let file = tempfile::Builder::new().prefix(name).tempfile_in(&folder)?.into_file();
        match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, reserved_bytes as u64) {
            Ok(()) | Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::INVAL) => {}
            Err(cause) => return Err(io::Error::from(cause)),
        }
        file.set_len(bytes as u64).map(|()| file)
    };
    create().map_err(|cause| {
        Error::failure(format!(
            "cannot offload {} MiB to {}: {cause}; set TMPDIR to a folder on a disk with room",
            reserved_bytes.div_ceil(1 << 20),
            folder.display()
        ))
    })
}
