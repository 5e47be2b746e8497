//! Joins all local outputs into the result, on the master.

use std::os::unix::fs::FileExt;

use hetrun_core::{Layout, cannot};
use memmap2::MmapMut;

use super::devices::LocalDevices;
use crate::job::parts::Parts;
use crate::os::halt::Halt;
use crate::os::shared_memory::{AlignedMap, HUGE_PAGE_BYTES, large_file, private_sums};
use crate::protocol::{Comm, Down};
use crate::worker::local_output::Address;

/// The outputs in one MPI call. Segments keep every count far below 2^31, stay in cache, and
/// let each be freed as soon as it is sent.
const SEGMENT_OUTPUTS: usize = HUGE_PAGE_BYTES / size_of::<f64>();

/// A round's result, as it is stored.
pub enum StoredResult {
    Reduced(MmapMut),
    /// The one device's local output, where it lies.
    InPlace {
        map: AlignedMap,
        start: usize,
        outputs: usize,
    },
}

impl StoredResult {
    pub fn values(&self) -> &[f64] {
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

/// The master's part in the reduce, which adds to the `inherited` sums.
///
/// If one device on this node did the whole job and has ended, there is nothing to join, and its
/// local output at `complete` is the result.
pub(crate) fn collect(
    comm: &mut Comm,
    local: &LocalDevices<'_>,
    complete: Option<&Address>,
    inherited: Option<MmapMut>,
) -> Result<StoredResult, Halt> {
    let Layout { shape, .. } = local.layout();
    if let Some((map, start)) =
        complete.and_then(|at| Some((AlignedMap::new(&at.link.open()?).ok()?, at.start)))
    {
        return Ok(StoredResult::InPlace { map, start, outputs: shape.outputs });
    }
    let mut map = inherited
        .map_or_else(|| private_sums(shape.values()), Ok)
        .map_err(cannot("hold the result in memory"))?;
    (1..comm.size()).for_each(|rank| comm.send_down(rank, Down::Reduce));
    let result: &mut [f64] = bytemuck::cast_slice_mut(&mut map);
    reduce(comm, local, |first, sums| shape.fold.join().apply(&mut result[first..], sums))?;
    Ok(StoredResult::Reduced(map))
}

/// Any other rank's part in the reduce.
pub(crate) fn contribute(comm: &mut Comm, local: &LocalDevices<'_>) -> Result<(), Halt> {
    reduce(comm, local, |_, _| {})
}

fn reduce(
    comm: &mut Comm,
    local: &LocalDevices<'_>,
    mut deliver: impl FnMut(usize, &[f64]),
) -> Result<(), Halt> {
    let shape = local.layout().shape;
    let (mut terms, mut scratch) = (Vec::new(), Vec::new());
    let segment_outputs = shape.fold.join().whole_records(SEGMENT_OUTPUTS);
    for segment in hetrun_core::cut(0..shape.values(), segment_outputs) {
        let (first, count) = (segment.start, segment.len());
        terms.resize(count, 0.0);
        scratch.resize(count, 0.0);
        for (index, output) in local.local_outputs().enumerate() {
            let buffer = if index == 0 { &mut terms } else { &mut scratch };
            output.committed().read(first, buffer).map_err(cannot("read a local output"))?;
            if local.is_dismissed() {
                output.free_committed(segment.clone());
            }
            if index > 0 {
                shape.fold.join().apply(&mut terms, &scratch);
            }
        }
        comm.reduce(&mut terms, &mut scratch, shape.fold.join())?;
        deliver(first, &scratch);
    }
    Ok(())
}

/// As [`collect`]. Local outputs on this node are read where they lie, if those are all.
pub(crate) fn collect_parts(
    comm: &mut Comm,
    local: &LocalDevices<'_>,
    committed: &[&Address],
) -> Result<Parts, Halt> {
    let layout = local.layout();
    let (outputs, rounding) = (layout.shape.outputs, layout.rounding());
    if let Some(slots) = committed.iter().map(|at| Some((at.link.open()?, at.start))).collect() {
        return Ok(Parts { slots, outputs, rounding });
    }
    let (bytes, mut outcome) = (outputs * size_of::<f64>(), Ok(()));
    let file = large_file("hetrun-result", bytes, layout.shape.is_on_disk.then_some(bytes))?;
    (1..comm.size()).for_each(|rank| comm.send_down(rank, Down::Reduce));
    reduce(comm, local, |first, sums| {
        if outcome.is_ok() {
            outcome =
                file.write_all_at(bytemuck::cast_slice(sums), (first * size_of::<f64>()) as u64);
        }
    })?;
    outcome.map_err(cannot("keep the result"))?;
    Ok(Parts { slots: vec![(file, 0)], outputs, rounding })
}
