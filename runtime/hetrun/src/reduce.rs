//! Joins all local outputs into the result, on the master.

use memmap2::MmapMut;

use crate::comm::Comm;
use crate::comm::packet::Down;
use crate::error::{Halt, cannot};
use crate::local_output::{Address, LocalOutput};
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

/// The master's part in the reduce, which adds to the `inherited` sums. All workers must be gone.
///
/// If one device on this node did the whole job, there is nothing to join, and its local output
/// at `complete` is the result.
pub(crate) fn collect(
    comm: &mut Comm,
    own: &[LocalOutput],
    outputs: usize,
    complete: Option<&Address>,
    inherited: Option<MmapMut>,
) -> Result<Sum, Halt> {
    if let Some((map, start)) = complete.and_then(|at| Some((at.map()?, at.start))) {
        return Ok(Sum::InPlace { map, start, outputs });
    }
    (1..comm.size()).for_each(|rank| comm.send_down(rank, Down::Reduce));
    let mut map = inherited
        .map_or_else(|| private_sums(outputs), Ok)
        .map_err(cannot("hold the result in memory"))?;
    let result: &mut [f64] = bytemuck::cast_slice_mut(&mut map);
    reduce(comm, own, outputs, |first, sums| {
        result[first..].iter_mut().zip(sums).for_each(|(sum, term)| *sum += term);
    })?;
    Ok(Sum::Reduced(map))
}

/// Any other rank's part in the reduce, if the master calls for one before it ends the job.
pub(crate) fn contribute(comm: &mut Comm, own: &[LocalOutput], outputs: usize) -> Result<(), Halt> {
    // A rank that a signal has stopped may still get packets that were meant for its agents.
    comm.wait(|comm| std::iter::from_fn(|| comm.take_down()).find(|p| matches!(p, Down::Reduce)))?;
    reduce(comm, own, outputs, |_, _| {})
}

fn reduce(
    comm: &mut Comm,
    own: &[LocalOutput],
    outputs: usize,
    mut deliver: impl FnMut(usize, &[f64]),
) -> Result<(), Halt> {
    let (mut terms, mut scratch) = (Vec::new(), Vec::new());
    for segment in hetrun_core::cut(0..outputs, SEGMENT_OUTPUTS) {
        let (first, count) = (segment.start, segment.len());
        terms.resize(count, 0.0);
        scratch.resize(count, 0.0);
        for (index, output) in own.iter().enumerate() {
            let buffer = if index == 0 { &mut terms } else { &mut scratch };
            output.committed().read(first, buffer).map_err(cannot("read a local output"))?;
            output.free_committed(segment.clone());
            if index > 0 {
                terms.iter_mut().zip(&scratch).for_each(|(sum, term)| *sum += term);
            }
        }
        comm.reduce(&mut terms, &mut scratch)?;
        deliver(first, &scratch);
    }
    Ok(())
}
