//! The CPU device: a rayon pool over some of a node's cores.

mod frontier;
mod pacer;
pub(crate) mod pieces;
pub(crate) mod queue;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hetrun_core::{Chunk, Error, ErrorKind, ItemCosts, Layout, Partition, cut};
use rayon::ThreadPool;

use self::frontier::Frontier;
use self::pacer::Pacer;
use self::pieces::{CpuSchedule, Pieces};
use super::device::Device;
use super::kernel::Kernel;
use super::slicer::Slicer;
use super::tile::Tile;
use crate::partial::{Partial, Section};
use crate::progress::Progress;

/// How long one call of the kernel should take.
const SLICE_S: f64 = 0.03;
/// A chunk of uneven items ends early once its first tiles show that it takes this long, or so
/// long for each of its outputs.
const TILED_CHUNK_S: f64 = 0.5;
const TILED_CHUNK_OUTPUT_S: f64 = 1e-6;
/// Items differ in cost and cores in speed, so no piece is more than one in this many of a thread's part.
const ITEM_PIECES_PER_THREAD: usize = 8;
/// Joining this many sums takes less time than waking the pool.
const SMALL_JOIN_SUMS: usize = 1 << 15;

/// Runs a [`Kernel`] on a pool of threads.
pub struct CpuDevice {
    schedule: CpuSchedule,
    pool: ThreadPool,
    round: Option<(Layout, Slicer)>,
    /// Sizes the threads' pieces, in a round where any one item or output may be costly.
    pacer: Option<Mutex<Pacer>>,
    /// Each thread's own output under the input partition. Empty until it has a term.
    private: Vec<Mutex<Vec<f64>>>,
}

/// Where threads count their idle time, and whether they may leave pieces undone when asked to.
#[derive(Clone, Copy)]
struct Watch<'a> {
    progress: &'a Progress,
    may_end: bool,
}

/// Adds `items` to all of `partial` in one call of the kernel, for work that is too short for a pool.
pub fn add_on_this_thread(
    kernel: &dyn Kernel,
    layout: &Layout,
    items: Range<usize>,
    partial: &mut Partial<'_>,
) -> Result<(), Error> {
    let per_item = layout.shape.item_outputs;
    let values = std::mem::take(&mut partial.item_outputs);
    let own = &mut values[items.start * per_item..items.end * per_item];
    let sums = partial.section(0..layout.shape.outputs).open();
    let mut tile = Tile::of_job(layout, 0, sums).with_items(items.start, per_item, own);
    kernel.add(items, &mut tile);
    let outcome = tile.check();
    partial.item_outputs = values;
    outcome
}

impl CpuDevice {
    /// Computes on the threads of `pool`.
    pub fn new(schedule: CpuSchedule, pool: ThreadPool) -> Self {
        let private = (0..pool.current_num_threads()).map(|_| Mutex::default()).collect();
        Self { schedule, pool, round: None, pacer: None, private }
    }

    fn round(&self) -> &(Layout, Slicer) {
        self.round.as_ref().expect("a round has begun")
    }

    /// The pacer, unless the order is one that was sized in advance.
    fn pacer(&self, watch: Watch<'_>) -> Option<&Mutex<Pacer>> {
        self.pacer.as_ref().filter(|_| watch.may_end && watch.progress.may_end_early.load(Relaxed))
    }

    fn new_pacer(&self, layout: &Layout) -> Option<Pacer> {
        let (shape, threads) = (layout.shape, self.pool.current_num_threads());
        let is_first = self.round.as_ref().is_none_or(|(earlier, _)| earlier != layout);
        let pacer = |steps| Pacer::new(threads, 0, is_first.then_some(steps));
        match layout.partition {
            _ if shape.costs == ItemCosts::Even || shape.has_static_threads => None,
            Partition::Input => {
                let steps = shape.items.div_ceil(layout.least_slice_items());
                Some(pacer(steps).allowing(layout.least_call_s()))
            }
            // More items would have to be read again for each small piece of the output.
            Partition::Output if shape.items <= shape.block_items => {
                Some(pacer(shape.outputs.div_ceil(shape.granule_outputs)).for_outputs())
            }
            Partition::Output | Partition::Both => None,
        }
    }

    /// Cuts `length` steps into pieces of `most` at most with `cut`, which gets each size in turn, and
    /// has the threads call `work` on them, until that fails or they `should_end`. Returns the steps
    /// that were done, which are the first ones.
    fn share_out<T: Send>(
        &self,
        length: usize,
        most: usize,
        cut: impl FnMut(usize) -> Option<T> + Send,
        work: impl Fn(usize, T) -> Result<(), Error> + Sync,
        watch: Watch<'_>,
    ) -> Result<usize, Error> {
        let threads = self.pool.current_num_threads();
        let mut pacer =
            self.pacer(watch).map(|it| it.lock().unwrap_or_else(PoisonError::into_inner));
        let pieces = match &mut pacer {
            Some(pacer) => Pieces::paced(pacer, length, most, cut),
            None => Pieces::planned(self.schedule, threads, length, most, cut),
        };
        let failure = OnceLock::new();
        let may_end = watch.may_end && self.schedule != CpuSchedule::Static;
        let done = self.pool.broadcast(|thread| {
            let (mut steps, mut finished) = (0, None);
            while !(may_end && steps > 0 && watch.progress.should_end())
                && failure.get().is_none()
                && let Some((size, piece)) = pieces.take(thread.index(), finished)
            {
                let started = Instant::now();
                let _ = work(thread.index(), piece).map_err(|cause| failure.set(cause));
                steps += size;
                finished = Some((size, started.elapsed().as_secs_f64()));
            }
            (steps, Instant::now())
        });
        let last = done.iter().map(|(_, ended)| *ended).max().unwrap_or_else(Instant::now);
        watch.progress.add_idle_time(done.iter().map(|(_, ended)| last - *ended).sum());
        failure.into_inner().map_or(Ok(done.iter().map(|(steps, _)| steps).sum()), Err)
    }

    /// Has the threads call `work` on each cache-sized tile of `section`, with its first output.
    /// Returns the outputs that were done.
    fn for_each_tile(
        &self,
        mut section: Section<'_>,
        work: impl Fn(usize, &mut [f64]) -> Result<(), Error> + Sync,
        watch: Watch<'_>,
    ) -> Result<Range<usize>, Error> {
        let (layout, outputs) = (&self.round().0, section.outputs());
        let (granule, tile_outputs) = (layout.shape.granule_outputs, layout.cache_tile_outputs());
        let granules = self.share_out(
            outputs.len().div_ceil(granule),
            tile_outputs / granule,
            |granules| section.take_front(granules * granule),
            |_, mut piece| {
                while let Some(tile) = piece.take_front(tile_outputs) {
                    work(tile.outputs().start, tile.open())?;
                }
                Ok(())
            },
            watch,
        )?;
        Ok(outputs.start..outputs.end.min(outputs.start + granules * granule))
    }

    /// Adds `items` slice by slice. `reach` gets the end of each, and may give an earlier one.
    fn add_to_tile(
        &self,
        kernel: &dyn Kernel,
        items: Range<usize>,
        mut tile: Tile<'_>,
        progress: &Progress,
        reach: impl Fn(usize) -> usize,
    ) -> Result<(), Error> {
        let (slicer, most) = (&self.round().1, self.call_items().unwrap_or(items.len().max(1)));
        for items in cut(items, most).take_while(|_| !progress.is_cancelled.load(Relaxed)) {
            let mut chunk = Chunk { items, outputs: tile.outputs() };
            while let Some(slice) = slicer.take(&mut chunk, 1, usize::MAX, progress) {
                let end = reach(slice.items.end);
                let Some(slice) = slice.ending_at(end) else { return Ok(()) };
                let started = Instant::now();
                kernel.add(slice.items.clone(), &mut tile);
                tile.check()?;
                slicer.finish(&slice, started, progress);
            }
        }
        Ok(())
    }

    /// Adds `items` that the pacer has sized, in one call unless the user fixed the chunks.
    fn add_at_once(
        &self,
        kernel: &dyn Kernel,
        items: Range<usize>,
        mut tile: Tile<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let most = self.call_items().unwrap_or(items.len());
        for items in cut(items, most).take_while(|_| !progress.is_cancelled.load(Relaxed)) {
            let pairs = Chunk { items: items.clone(), outputs: tile.outputs() }.pairs();
            kernel.add(items, &mut tile);
            tile.check()?;
            progress.pairs_done.fetch_add(pairs, Relaxed);
        }
        Ok(())
    }

    /// Has each thread take tiles through the same items. Returns the items that were added.
    fn add_to_all_tiles(
        &self,
        kernel: &dyn Kernel,
        items: Range<usize>,
        section: Section<'_>,
        progress: &Progress,
    ) -> Result<Range<usize>, Error> {
        let (layout, frontier) = (&self.round().0, Frontier::new(items.clone()));
        let outputs = layout.shape.outputs as f64;
        // By the time that the agent asks for an end, the first tiles may have had all the items.
        let is_watched =
            layout.shape.costs != ItemCosts::Even && progress.may_end_early.load(Relaxed);
        let chunk_s = TILED_CHUNK_S.max(TILED_CHUNK_OUTPUT_S * outputs);
        let output_s = chunk_s * self.pool.current_num_threads() as f64 / outputs;
        let add = |first, sums: &mut [f64]| {
            let patience = Duration::from_secs_f64(chunk_s.min(output_s * sums.len() as f64));
            let started = Instant::now();
            let is_long = || is_watched && started.elapsed() > patience;
            let reach = |end| frontier.advance(end, progress.should_end() || is_long());
            self.add_to_tile(
                kernel,
                items.clone(),
                Tile::of_job(layout, first, sums),
                progress,
                reach,
            )
        };
        self.for_each_tile(section, add, Watch { progress, may_end: false })?;
        Ok(frontier.into_items())
    }

    /// The most items in a call of the kernel, if the user fixed the chunks. Threads that divide
    /// the items have about one chunk in hand between them, or one block each.
    fn call_items(&self) -> Option<usize> {
        let layout = &self.round().0;
        let items = layout.fixed_chunk_items()?;
        let threads =
            if layout.partition == Partition::Input { self.pool.current_num_threads() } else { 1 };
        Some(items.div_ceil(threads).next_multiple_of(layout.shape.block_items).min(items))
    }

    /// Returns the items that were added.
    fn add_to_private_outputs(
        &self,
        kernel: &dyn Kernel,
        mut items: Range<usize>,
        item_outputs: &mut [f64],
        progress: &Progress,
    ) -> Result<Range<usize>, Error> {
        let ((layout, slicer), all) = (self.round(), items.clone());
        let (tile_outputs, per_item) = (layout.cache_tile_outputs(), layout.shape.item_outputs);
        let watch = Watch { progress, may_end: true };
        let is_paced = self.pacer(watch).is_some();
        let (step, least_pieces) = match is_paced {
            true => (layout.least_slice_items(), 1),
            false => (
                slicer.step_items(tile_outputs.min(layout.shape.outputs)),
                ITEM_PIECES_PER_THREAD * self.pool.current_num_threads(),
            ),
        };
        let steps = items.len().div_ceil(step);
        let mut item_outputs = &mut item_outputs[items.start * per_item..];
        let done = self.share_out(
            steps,
            steps.div_ceil(least_pieces),
            |steps| {
                let end = (items.start + steps * step).min(items.end);
                let piece = std::mem::replace(&mut items.start, end)..end;
                Some((item_outputs.split_off_mut(..piece.len() * per_item)?, piece))
            },
            |thread, (values, piece)| {
                // A panic ends the partial, so what it has left here is discarded.
                let mut own = self.private[thread].lock().unwrap_or_else(PoisonError::into_inner);
                let missing = layout.shape.outputs - own.len();
                own.try_reserve_exact(missing).map_err(|_| {
                    Error::new(ErrorKind::OutOfMemory, "no memory is left for a thread's sums")
                })?;
                own.resize(layout.shape.outputs, 0.0);
                // A job with item outputs has one tile.
                own.chunks_mut(tile_outputs).enumerate().try_for_each(|(index, sums)| {
                    let tile = Tile::of_job(layout, index * tile_outputs, sums);
                    let tile = tile.with_items(piece.start, per_item, values);
                    match is_paced {
                        true => self.add_at_once(kernel, piece.clone(), tile, progress),
                        false => self.add_to_tile(kernel, piece.clone(), tile, progress, |end| end),
                    }
                })
            },
            watch,
        )?;
        Ok(all.start..all.end.min(all.start + done * step))
    }
}

impl Device for CpuDevice {
    fn begin(&mut self, kernel: &dyn Kernel, layout: Layout) -> Result<(), Error> {
        kernel.prepare_cpu().map_err(Error::unsupported)?;
        self.pacer = self.new_pacer(&layout).map(Mutex::new);
        self.round = Some((layout, Slicer::new(SLICE_S, &layout, layout.least_slice_items())));
        self.discard();
        Ok(())
    }

    fn add(
        &mut self,
        kernel: &dyn Kernel,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<Chunk, Error> {
        let (layout, Chunk { mut items, mut outputs }) = (&self.round().0, chunk.clone());
        match layout.partition {
            Partition::Input => {
                items =
                    self.add_to_private_outputs(kernel, items, partial.item_outputs, progress)?;
            }
            Partition::Both => {
                let section = partial.section(outputs.clone());
                items = self.add_to_all_tiles(kernel, items, section, progress)?;
            }
            Partition::Output => {
                let add = |first, sums: &mut [f64]| {
                    let tile = Tile::of_job(layout, first, sums);
                    self.add_to_tile(kernel, items.clone(), tile, progress, |end| end)
                };
                let watch = Watch { progress, may_end: true };
                outputs = self.for_each_tile(partial.section(outputs), add, watch)?;
                partial.forget(outputs.end..chunk.outputs.end);
            }
        }
        Ok(Chunk { items, outputs })
    }

    fn queue_pool(&self) -> Option<&ThreadPool> {
        self.round().0.is_queued().then_some(&self.pool)
    }

    /// Waking the pool takes longer than a small chunk, and would leave most threads without work.
    /// Under the output partition all tiles share each chunk, so that its items are read once.
    fn cuts_chunks(&self) -> bool {
        self.round().0.partition != Partition::Output
    }

    fn discard(&mut self) {
        for own in &mut self.private {
            own.get_mut().unwrap_or_else(PoisonError::into_inner).clear();
        }
    }

    fn free_host_sums(&mut self) {
        self.private.fill_with(Mutex::default);
    }

    fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        self.pool.broadcast(|thread| work(thread.index(), thread.num_threads()));
    }

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), Error> {
        let Layout { shape, partition: Partition::Input, .. } = self.round().0 else {
            return Ok(());
        };
        let locks =
            self.private.iter().map(|own| own.lock().unwrap_or_else(PoisonError::into_inner));
        let locks: Vec<_> = locks.collect();
        let private: Vec<&[f64]> =
            locks.iter().map(|own| &own[..]).filter(|own| !own.is_empty()).collect();
        let join = |first: usize, sums: &mut [f64]| {
            private.iter().for_each(|own| shape.fold.join().apply(sums, &own[first..]));
            Ok(())
        };
        let section = partial.section(0..shape.outputs);
        match private.len() * shape.outputs {
            ..=SMALL_JOIN_SUMS => join(0, section.open()),
            _ => {
                let watch = Watch { progress: &Progress::default(), may_end: false };
                self.for_each_tile(section, join, watch).map(drop)
            }
        }?;
        drop(locks);
        self.discard();
        Ok(())
    }
}
