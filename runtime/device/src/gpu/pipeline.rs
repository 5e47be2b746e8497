//! Keeps a GPU busy: while one launch runs, the items of the next are packed and uploaded.
//!
//! ```text
//! host     pack 0 | pack 1 | wait 0 ....... | pack 2 | wait 1 ..... |
//! copy            | up 0   | up 1 |                  | up 2 |
//! compute                  | kernel 0       | kernel 1              | kernel 2
//! ```
//!
//! There are two rules. A kernel waits for its upload, which the backend sees to. The host waits for
//! a lane's mark before it touches that lane again, and for all marks before it returns.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hetrun_core::{Chunk, Error, ErrorKind, Layout, cut};

use super::backend::{Argument, Backend, Buffer, LANES};
use super::launch::Limits;
use crate::progress::{Slice, Slicer};
use crate::{Device, GpuKernel, Kernel, Partial, Progress};

/// How long one launch should take.
const LAUNCH_S: f64 = 0.05;
/// The most that one copy moves, unless a single block of items is larger.
const TRANSFER_BYTES: usize = 8 << 20;
/// Kernels may count the items of a launch in an `int`.
const LAUNCH_ITEMS_MAX: usize = 1 << 30;
/// The most sums in all copies of a small output. Each hand-over downloads them.
const COPIED_SUMS_MAX: usize = 1 << 21;
const SUM_BYTES: usize = size_of::<f64>();
/// The word in which a kernel reports a bad item; see [`GpuKernel::failure`].
const FAILURE_BYTES: usize = size_of::<u64>();
const NO_KERNEL: &str = "the app has no GPU kernel";

pub(super) struct Pipeline {
    backend: Box<dyn Backend>,
    /// The source of the kernel that is loaded, and its limits.
    loaded: (String, Limits),
    /// The latest source that did not compile, and why. A library may bring it in every call.
    refused: Option<(String, Error)>,
    round: Option<Round>,
    /// The largest buffer that the device is to have.
    buffer_bytes_max: usize,
    /// The room in the buffer of sums.
    capacity_sums: usize,
    resident: Option<Resident>,
    /// Whether a failure or a panic may have left work in the streams.
    is_unsettled: bool,
}

struct Round {
    layout: Layout,
    slicer: Slicer,
    /// The most outputs that the device holds at once: whole granules.
    window_outputs: usize,
    /// The most items in a launch, by the size of those that were packed last.
    items_max: usize,
}

/// The sums that are in device memory, and in no partial yet.
struct Resident {
    outputs: Range<usize>,
    /// How many copies have been cleared, and how many of those may have terms.
    copies: usize,
    copies_used: usize,
}

impl Pipeline {
    pub(super) fn new(backend: Box<dyn Backend>, buffer_bytes_max: usize) -> Self {
        let loaded = Default::default();
        Self {
            backend,
            loaded,
            refused: None,
            round: None,
            buffer_bytes_max,
            capacity_sums: 0,
            resident: None,
            is_unsettled: false,
        }
    }

    /// Starts work that leaves the streams empty if it succeeds.
    fn enter(&mut self) -> Result<(), Error> {
        self.backend.enter()?;
        if std::mem::replace(&mut self.is_unsettled, true) {
            self.backend.mark(0)?;
            self.backend.wait(0)?;
        }
        Ok(())
    }

    fn upload_params(&mut self, params: &[u8]) -> Result<(), Error> {
        self.backend.reserve(Buffer::Params, params.len())?;
        for part in cut(0..params.len(), TRANSFER_BYTES) {
            self.backend.host_memory(0, part.len())?.copy_from_slice(&params[part.clone()]);
            self.backend.upload(0, Buffer::Params, part.start, part.len())?;
            self.backend.mark(0)?;
            self.backend.wait(0)?;
        }
        Ok(())
    }

    fn clear_failures(&mut self) -> Result<(), Error> {
        (0..LANES).try_for_each(|lane| {
            self.backend.reserve(Buffer::ItemOutputs(lane), FAILURE_BYTES)?;
            self.backend.host_memory(lane, FAILURE_BYTES)?.fill(0);
            self.backend.upload(lane, Buffer::ItemOutputs(lane), 0, FAILURE_BYTES)?;
            self.backend.mark(lane)?;
            self.backend.wait(lane)
        })
    }

    /// Takes room for the whole output and its copies, or else for as much of it as there is room for.
    fn reserve_sums(&mut self, layout: &Layout) -> Result<usize, Error> {
        let (outputs, granule) = (layout.shape.outputs, layout.shape.granule_outputs);
        let (least, wanted) = (granule.min(outputs), outputs.max(COPIED_SUMS_MAX));
        if self.capacity_sums < wanted {
            // The other half is left for items, the driver and displays.
            let room_bytes = self.backend.room_bytes()?.min(self.buffer_bytes_max);
            let room = self.capacity_sums.max(room_bytes / 2 / SUM_BYTES);
            let mut count = wanted.min(room).max(least);
            self.capacity_sums = 0;
            while let Err(error) = self.backend.reserve(Buffer::Sums, count * SUM_BYTES) {
                if count == least || error.kind() != ErrorKind::OutOfMemory {
                    return Err(error);
                }
                count = (count / 2).max(least);
            }
            self.capacity_sums = count;
        }
        Ok(if self.capacity_sums >= outputs {
            outputs
        } else {
            self.capacity_sums / granule * granule
        })
    }

    /// Makes `outputs` the resident ones, with no term yet.
    fn clear(&mut self, kernel: &dyn GpuKernel, outputs: Range<usize>) -> Result<(), Error> {
        let room = self.capacity_sums.min(COPIED_SUMS_MAX) / outputs.len();
        let copies = kernel.launch(outputs.len()).copies(&self.loaded.1).min(room).max(1);
        self.backend.clear_sums(copies * outputs.len() * SUM_BYTES)?;
        self.resident = Some(Resident { outputs, copies, copies_used: 1 });
        Ok(())
    }

    /// Adds `chunk`, whose outputs are the resident ones.
    fn stream(
        &mut self,
        kernel: &dyn GpuKernel,
        mut chunk: Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let depth = if progress.is_probing.load(Relaxed) { 1 } else { LANES };
        let (mut flying, mut next_lane) = (VecDeque::<(usize, Slice)>::new(), 0);
        // One block for each copy takes no longer than one in all.
        let copies = self.resident.as_ref().map_or(1, |resident| resident.copies);
        let mut started = Instant::now();
        loop {
            let round = self.round.as_ref().expect("a round has begun");
            if flying.len() < depth
                && let Some(slice) =
                    round.slicer.take(&mut chunk, (copies, round.items_max), progress)
            {
                self.submit(kernel, next_lane, slice.items.clone())?;
                flying.push_back((next_lane, slice));
                next_lane = (next_lane + 1) % LANES;
            } else if let Some((lane, slice)) = flying.pop_front() {
                self.backend.wait(lane)?;
                if let Some(describe) = kernel.failure() {
                    let word = self.backend.host_memory(lane, FAILURE_BYTES)?;
                    if let Some(item) = bytemuck::pod_read_unaligned::<u64>(word).checked_sub(1) {
                        return Err(Error::failure(describe(item as usize)));
                    }
                }
                let (Range { start, end }, per_item) =
                    (&slice.items, round.layout.shape.item_outputs);
                let values = &mut partial.item_outputs[start * per_item..end * per_item];
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
                bytes.copy_from_slice(self.backend.host_memory(lane, bytes.len())?);
                round.slicer.finish(
                    &slice,
                    std::mem::replace(&mut started, Instant::now()),
                    progress,
                );
            } else {
                return Ok(());
            }
        }
    }

    /// Queues one launch, with the copies before and after it, in a lane that is free.
    fn submit(
        &mut self,
        kernel: &dyn GpuKernel,
        lane: usize,
        items: Range<usize>,
    ) -> Result<(), Error> {
        let Self { backend, round: Some(round), resident: Some(resident), .. } = self else {
            unreachable!("the sums have been cleared");
        };
        let (packed, shape) = (kernel.pack(items.clone()), round.layout.shape);
        let returned_bytes = items.len() * shape.item_outputs * SUM_BYTES;
        let moved_bytes = packed.len().max(returned_bytes);
        round.items_max = match moved_bytes.div_ceil(items.len()) {
            0 => LAUNCH_ITEMS_MAX,
            item_bytes => TRANSFER_BYTES / item_bytes,
        };
        // To grow later would stall both lanes, so each takes all that it can come to need.
        let most = |bytes: usize| {
            bytes.max((bytes.div_ceil(items.len()) * shape.items).min(TRANSFER_BYTES))
        };
        backend.reserve(Buffer::Items(lane), most(packed.len()))?;
        backend.reserve(Buffer::ItemOutputs(lane), most(returned_bytes))?;
        backend.host_memory(lane, moved_bytes)?[..packed.len()].copy_from_slice(&packed);
        if !packed.is_empty() {
            backend.upload(lane, Buffer::Items(lane), 0, packed.len())?;
        }
        let copies = resident.copies.min(items.len().div_ceil(shape.block_items));
        resident.copies_used = resident.copies_used.max(copies);
        let grid = kernel.launch(resident.outputs.len()).grid(copies, &self.loaded.1)?;
        let arguments = [
            Argument::Memory(Buffer::Sums),
            Argument::Memory(Buffer::Params),
            Argument::Memory(Buffer::Items(lane)),
            Argument::Count(resident.outputs.start),
            Argument::Count(resident.outputs.len()),
            Argument::Count(items.len()),
            Argument::Count(items.start),
            Argument::Count(copies),
            Argument::Memory(Buffer::ItemOutputs(lane)),
        ];
        backend.launch(grid, &arguments)?;
        let returned_bytes = kernel.failure().map_or(returned_bytes, |_| FAILURE_BYTES);
        if returned_bytes > 0 {
            backend.download(lane, Buffer::ItemOutputs(lane), 0, returned_bytes)?;
        }
        backend.mark(lane)
    }

    /// Adds the resident sums to `partial`. One piece is added while the next is on its way.
    fn unload(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        let (Some(Resident { outputs, copies_used, .. }), Some(round)) =
            (self.resident.take(), &self.round)
        else {
            return Ok(());
        };
        let (sums, layout) = (partial.section(outputs).open(), round.layout);
        let pieces: Vec<_> = cut(0..copies_used * sums.len(), TRANSFER_BYTES / SUM_BYTES).collect();
        for step in 0..=pieces.len() {
            if let Some(piece) = pieces.get(step) {
                let (lane, bytes) = (step % LANES, piece.len() * SUM_BYTES);
                self.backend.download(lane, Buffer::Sums, piece.start * SUM_BYTES, bytes)?;
                self.backend.mark(lane)?;
            }
            let Some(arrived) = step.checked_sub(1) else { continue };
            let (lane, piece) = (arrived % LANES, &pieces[arrived]);
            self.backend.wait(lane)?;
            let mut raw: &[f64] =
                bytemuck::cast_slice(self.backend.host_memory(lane, piece.len() * SUM_BYTES)?);
            let mut first = piece.start % sums.len();
            while !raw.is_empty() {
                let (own, others) = raw.split_at(raw.len().min(sums.len() - first));
                join(&layout, &mut sums[first..], own);
                (raw, first) = (others, 0);
            }
        }
        Ok(())
    }
}

/// Joins sums, as a device keeps them, to the host's.
fn join(layout: &Layout, sums: &mut [f64], raw: &[f64]) {
    let Some(fixed) = layout.fixed_point() else {
        return layout.shape.fold.join().apply(sums, raw);
    };
    for (sum, raw) in sums.iter_mut().zip(raw) {
        // Atomic additions may have moved a sum a little way from the prelude's SUM_INVALID.
        let quanta = raw.to_bits() as i64;
        *sum += if quanta.unsigned_abs() < 1 << 62 {
            quanta as f64 * fixed.quantum()
        } else {
            f64::NAN
        };
    }
}

impl Device for Pipeline {
    fn begin(&mut self, kernel: &dyn Kernel, layout: Layout) -> Result<(), Error> {
        let kernel = kernel.gpu().ok_or_else(|| Error::unsupported(NO_KERNEL))?;
        self.enter()?;
        self.discard();
        let source = super::full_source(&kernel.source(), &layout, kernel.arithmetic());
        let mut slicer = Slicer::new(LAUNCH_S, &layout);
        if let Some((_, refusal)) = self.refused.as_ref().filter(|refused| refused.0 == source) {
            return Err(refusal.clone());
        }
        match self.round.take() {
            Some(earlier) if source == self.loaded.0 => slicer = slicer.inherit(&earlier.slicer),
            _ => match self.backend.load(&source) {
                Ok(limits) => self.loaded = (source, limits),
                Err(refusal) if refusal.kind() == ErrorKind::Unsupported => {
                    return Err(self.refused.insert((source, refusal)).1.clone());
                }
                Err(other) => return Err(other),
            },
        }
        // Pinning memory stalls the device, so each lane gets its usual size at once.
        (0..LANES).try_for_each(|lane| self.backend.host_memory(lane, TRANSFER_BYTES).map(drop))?;
        self.upload_params(kernel.params())?;
        if kernel.failure().is_some() {
            self.clear_failures()?;
        }
        let window_outputs = self.reserve_sums(&layout)?;
        kernel
            .launch(window_outputs)
            .grid(1, &self.loaded.1)
            .map_err(|error| error.with_kind(ErrorKind::Unsupported))?;
        self.round = Some(Round { layout, slicer, window_outputs, items_max: 1 });
        self.is_unsettled = false;
        Ok(())
    }

    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let kernel = kernel.gpu().ok_or_else(|| Error::unsupported(NO_KERNEL))?;
        self.enter()?;
        let window_outputs = self.round.as_ref().expect("a round has begun").window_outputs;
        for outputs in cut(chunk.outputs.clone(), window_outputs) {
            if self.resident.as_ref().is_none_or(|resident| resident.outputs != outputs) {
                self.unload(partial)?;
                self.clear(kernel, outputs.clone())?;
            }
            self.stream(kernel, Chunk { items: chunk.items.clone(), outputs }, partial, progress)?;
        }
        // A cancelled order may have queued a clearing that no mark follows.
        self.is_unsettled = progress.is_cancelled.load(Relaxed);
        Ok(())
    }

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        self.enter()?;
        self.unload(partial)?;
        self.is_unsettled = false;
        Ok(())
    }

    fn discard(&mut self) {
        self.resident = None;
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // Queued copies must not outlive their host memory.
        let _ = self.enter();
    }
}
