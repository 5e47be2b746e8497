//! The CPU device: a rayon pool over some of a node's cores.

mod pieces;

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Mutex;

use hetrun_core::{Chunk, Layout, Partition};
use rayon::{ThreadPool, ThreadPoolBuilder};

pub use self::pieces::CpuSchedule;
use self::pieces::Pieces;
use crate::partial::Section;
use crate::progress::Slicer;
use crate::{Device, Kernel, Partial, Progress, Tile};

/// How long one call of the kernel should take.
const SLICE_S: f64 = 0.03;

/// Runs a [`Kernel`] on a pool of threads.
pub struct CpuDevice<'a> {
    kernel: &'a dyn Kernel,
    layout: Layout,
    schedule: CpuSchedule,
    pool: ThreadPool,
    slicer: Slicer,
    /// Each thread's own output under the input partition, zero after each hand-over.
    private: Vec<Mutex<Vec<f64>>>,
}

impl<'a> CpuDevice<'a> {
    /// Starts `threads` threads, each of which first calls `bind` with its index.
    pub fn new(
        kernel: &'a dyn Kernel,
        layout: Layout,
        schedule: CpuSchedule,
        threads: usize,
        bind: impl Fn(usize) + Sync,
    ) -> Result<Self, String> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("hetrun-cpu-{index}"))
            .build()
            .map_err(|error| format!("cannot start {threads} threads: {error}"))?;
        let length = if layout.partition == Partition::Input { layout.shape.outputs } else { 0 };
        let private = pool.broadcast(|thread| {
            bind(thread.index());
            Mutex::new(vec![0.0; length])
        });
        let slicer = Slicer::new(SLICE_S, layout.shape.block_items, usize::MAX);
        Ok(Self { kernel, layout, schedule, pool, slicer, private })
    }

    /// Cuts `length` steps into pieces with `cut`, which gets each size in turn, and has the
    /// threads call `work` on them.
    fn share_out<T: Send>(
        &self,
        (length, most): (usize, usize),
        cut: impl FnMut(usize) -> Option<T>,
        work: impl Fn(usize, T) + Sync,
    ) {
        let threads = self.pool.current_num_threads();
        let sizes = self.schedule.sizes(length, threads, most);
        let pieces = Pieces::new(self.schedule, threads, sizes.into_iter().map_while(cut));
        self.pool.broadcast(|thread| {
            while let Some(piece) = pieces.take(thread.index()) {
                work(thread.index(), piece);
            }
        });
    }

    /// Has the threads call `work` on each cache-sized tile of `section`, with its first output.
    fn for_each_tile(&self, mut section: Section<'_>, work: impl Fn(usize, &mut [f64]) + Sync) {
        let granule = self.layout.shape.granule_outputs;
        let tile_outputs = self.layout.cache_tile_outputs();
        self.share_out(
            (section.outputs().len().div_ceil(granule), tile_outputs / granule),
            |granules| section.take_front(granules * granule),
            |_, mut piece| {
                while let Some(tile) = piece.take_front(tile_outputs) {
                    work(tile.outputs().start, tile.open());
                }
            },
        );
    }

    fn add_tile(&self, items: Range<usize>, first: usize, sums: &mut [f64], progress: &Progress) {
        let rounding = self.layout.fixed_point().filter(|_| self.layout.reproducible);
        let mut tile = Tile::new(first, sums).with_rounding(rounding);
        let Ok(()) = self.slicer.run(Chunk { items, outputs: tile.outputs() }, progress, |items| {
            self.kernel.add(items, &mut tile);
            Ok::<(), Infallible>(())
        });
    }

    fn add_to_private_outputs(&self, mut items: Range<usize>, progress: &Progress) {
        let block = self.layout.shape.block_items;
        let tile_outputs = self.layout.cache_tile_outputs();
        self.share_out(
            (items.len().div_ceil(block), usize::MAX),
            |blocks| {
                let end = (items.start + blocks * block).min(items.end);
                Some(std::mem::replace(&mut items.start, end)..end)
            },
            |thread, piece| {
                let mut own = self.private[thread].lock().expect("a panic ends the chunk");
                for (index, sums) in own.chunks_mut(tile_outputs).enumerate() {
                    self.add_tile(piece.clone(), index * tile_outputs, sums, progress);
                }
            },
        );
    }
}

impl Device for CpuDevice<'_> {
    fn add(
        &mut self,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), String> {
        if self.layout.partition == Partition::Input {
            self.add_to_private_outputs(chunk.items.clone(), progress);
        } else {
            self.for_each_tile(partial.section(chunk.outputs.clone()), |first, sums| {
                self.add_tile(chunk.items.clone(), first, sums, progress);
            });
        }
        Ok(())
    }

    fn discard(&mut self) {
        if self.layout.partition == Partition::Input {
            self.pool.broadcast(|thread| {
                self.private[thread.index()].lock().expect("a panic ends the chunk").fill(0.0);
            });
        }
    }

    fn on_each_thread(&self, work: &(dyn Fn(usize, usize) + Sync)) {
        self.pool.broadcast(|thread| work(thread.index(), thread.num_threads()));
    }

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), String> {
        if self.layout.partition != Partition::Input {
            return Ok(());
        }
        let private: Vec<Vec<f64>> = std::mem::take(&mut self.private)
            .into_iter()
            .map(|own| own.into_inner().expect("a panic ends the chunk"))
            .collect();
        self.for_each_tile(partial.section(0..self.layout.shape.outputs), |first, sums| {
            for own in &private {
                sums.iter_mut().zip(&own[first..]).for_each(|(sum, term)| *sum += term);
            }
        });
        self.private = private.into_iter().map(Mutex::new).collect();
        self.discard();
        Ok(())
    }
}
