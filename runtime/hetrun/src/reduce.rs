//! Joins all local outputs into the result, on the master.

use memmap2::MmapMut;

use crate::comm::Comm;
use crate::error::{Halt, cannot};
use crate::local_output::LocalOutput;
use crate::shared::{AlignedMap, HUGE_PAGE_BYTES, private_sums};

/// The outputs in one MPI call. Segments keep every count far below 2^31, stay in cache, and
/// let each be freed as soon as it is sent.
const SEGMENT_OUTPUTS: usize = HUGE_PAGE_BYTES / size_of::<f64>();

/// The job's result.
pub(crate) enum Sum {
    Reduced(MmapMut),
    /// The one device's local output, where it lies.
    InPlace {
        map: AlignedMap,
        start: usize,
        outputs: usize,
    },
}

impl Sum {
    pub(crate) fn values(&self) -> &[f64] {
        match self {
            Self::Reduced(map) => bytemuck::cast_slice(map),
            // SAFETY: the slot is aligned and holds this many sums. Its worker has been ended,
            // so nothing writes to it.
            Self::InPlace { map, start, outputs } => unsafe {
                std::slice::from_raw_parts(map.address(*start).cast(), *outputs)
            },
        }
    }
}

/// The master's part in the reduce. All workers of this rank must be gone.
pub(crate) fn collect(comm: &mut Comm, own: &[LocalOutput], outputs: usize) -> Result<Sum, Halt> {
    let no_memory = cannot("hold the result in memory");
    if let ([only], 1) = (own, comm.size())
        && let Some((map, start)) = only.map_if_complete().map_err(&no_memory)?
    {
        only.free_spare_slots();
        return Ok(Sum::InPlace { map, start, outputs });
    }
    let mut map = private_sums(outputs).map_err(no_memory)?;
    let result: &mut [f64] = bytemuck::cast_slice_mut(&mut map);
    reduce(comm, own, outputs, |first, sums| result[first..][..sums.len()].copy_from_slice(sums))?;
    Ok(Sum::Reduced(map))
}

/// Any other rank's part in the reduce.
pub(crate) fn contribute(comm: &mut Comm, own: &[LocalOutput], outputs: usize) -> Result<(), Halt> {
    reduce(comm, own, outputs, |_, _| {})
}

fn reduce(
    comm: &mut Comm,
    own: &[LocalOutput],
    outputs: usize,
    mut deliver: impl FnMut(usize, &[f64]),
) -> Result<(), Halt> {
    own.iter().for_each(LocalOutput::free_spare_slots);
    let (mut terms, mut scratch) = (Vec::new(), Vec::new());
    for first in (0..outputs).step_by(SEGMENT_OUTPUTS) {
        let count = SEGMENT_OUTPUTS.min(outputs - first);
        terms.resize(count, 0.0);
        scratch.resize(count, 0.0);
        for (index, output) in own.iter().enumerate() {
            let buffer = if index == 0 { &mut terms } else { &mut scratch };
            output.read(first, buffer).map_err(cannot("read a local output"))?;
            output.free_committed(first..first + count);
            if index > 0 {
                terms.iter_mut().zip(&scratch).for_each(|(sum, term)| *sum += term);
            }
        }
        comm.reduce(&mut terms, &mut scratch)?;
        deliver(first, &scratch);
    }
    Ok(())
}
