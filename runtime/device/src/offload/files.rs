//! The files of the slow tier.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rustix::fs::{Advice, FallocateFlags};

use super::{Format, Weights};

/// Halves are widened so many at a time, which stay in cache.
const WIDENED_VALUES: usize = 1 << 15;

/// The file with a model's weights. It is read and never mapped, so that it is no part of the
/// process's memory.
#[derive(Clone)]
pub(crate) struct SlowTier(Arc<File>);

impl SlowTier {
    pub(super) fn new(file: File) -> Self {
        Self(Arc::new(file))
    }

    /// Has the system begin to read from the disk, so that the pieces need not wait for each other.
    pub(super) fn announce(&self, pieces: &[Weights]) {
        for piece in pieces {
            let bytes = std::num::NonZero::new((piece.values * piece.format.bytes()) as u64);
            let _ = bytes
                .map(|_| rustix::fs::fadvise(&*self.0, piece.start_byte, bytes, Advice::WillNeed));
        }
    }

    /// Fills the start of `values` with `pieces`, one after another.
    pub(crate) fn read(&self, pieces: &[Weights], mut values: &mut [f32]) -> Result<(), String> {
        for piece in pieces {
            let own =
                values.split_off_mut(..piece.values).ok_or("the weights exceed their place")?;
            piece
                .read(&self.0, own)
                .map_err(|cause| format!("cannot read the weights: {cause}"))?;
        }
        Ok(())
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
pub fn scratch_file(name: &str, bytes: usize, reserved_bytes: usize) -> Result<File, String> {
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
        format!(
            "cannot offload {} MiB to {}: {cause}; set TMPDIR to a folder on a disk with room",
            reserved_bytes.div_ceil(1 << 20),
            folder.display()
        )
    })
}
