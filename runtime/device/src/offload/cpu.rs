//! The executor of a CPU device, whose fast tier is memory and whose slow tier is files.
//!
//! A thread of its own makes the copies. A buffer is moved to that thread and back, so nothing can
//! use one while it is being filled.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use hetrun_core::timeline::Activity;
use hetrun_core::{Error, ErrorKind, Layout, cannot};
use memmap2::{Advice, MmapMut, MmapRaw};
use rayon::prelude::*;

use super::accumulator::Accumulator;
use super::blueprint::Weights;
use super::executor::{CopyTimes, Executor, Product, SendTarget};
use super::files::{SlowTier, scratch_file};
use super::tensor::{Argument, Matrix, Tensor};
use crate::gpu::launch::Launch;
use crate::gpu::precision::Precision;
use crate::host::memory::available_memory_bytes;
use crate::journal;

/// The rows and columns of the result that a thread takes at a time. They are the same for any number
/// of threads, and so are the bits.
const TILE: [usize; 2] = [512, 192];
/// The values that a thread copies at a time.
const PIECE_VALUES: usize = 1 << 16;
const COPIER_GONE: &str = "the thread that copies layers has ended";

struct LayerCopy {
    layer: usize,
    buffer: usize,
    memory: MmapRaw,
    pieces: Vec<Weights>,
}

pub(super) struct CpuExecutor {
    /// None while the copier has it.
    buffers: Vec<Option<MmapRaw>>,
    saved: Option<File>,
    requests: Sender<LayerCopy>,
    /// The copies that are over, each with the seconds that it took.
    arrivals: Receiver<(LayerCopy, Result<f64, Error>)>,
    timing: CopyTimes,
}

fn copy_layers(
    weights: &SlowTier,
    requests: Receiver<LayerCopy>,
    done: &Sender<(LayerCopy, Result<f64, Error>)>,
) {
    for copy in requests {
        let (started, count) = (Instant::now(), copy.memory.len() / size_of::<f32>());
        // SAFETY: the mapping is aligned and this long, and this thread owns it.
        let values =
            unsafe { std::slice::from_raw_parts_mut(copy.memory.as_mut_ptr().cast(), count) };
        let (bytes, layer) = (
            copy.pieces.iter().map(|piece| piece.values()).sum::<usize>() * size_of::<f32>(),
            journal::layer(copy.layer),
        );
        let read = || weights.read(&copy.pieces, values).map_err(Error::failure);
        let outcome = journal::time(Activity::LayerFetch, bytes as f64, layer, read);
        let _ = done.send((copy, outcome.map(|()| started.elapsed().as_secs_f64())));
    }
}

impl CpuExecutor {
    pub(super) fn new(weights: SlowTier) -> Result<Self, Error> {
        let ((requests, taken), (done, arrivals)) = (mpsc::channel(), mpsc::channel());
        let copier = std::thread::Builder::new().name("hetrun-copier".into());
        let started = copier.spawn(move || copy_layers(&weights, taken, &done));
        started.map_err(cannot("start a thread"))?;
        Ok(Self {
            buffers: Vec::new(),
            saved: None,
            requests,
            arrivals,
            timing: CopyTimes::default(),
        })
    }

    fn await_buffer(&mut self, buffer: usize) -> Result<(), Error> {
        while self.buffers[buffer].is_none() {
            let started = Instant::now();
            let arrival = journal::time(Activity::LayerWait, 0.0, [0; 2], || self.arrivals.recv());
            let (copy, outcome) = arrival.map_err(|_| Error::failure(COPIER_GONE))?;
            self.buffers[copy.buffer] = Some(copy.memory);
            self.timing.stall_s += started.elapsed().as_secs_f64();
            self.timing.copy_s += outcome?;
        }
        Ok(())
    }

    fn values(&mut self, tensor: Tensor) -> Result<&mut [f32], Error> {
        // SAFETY: the address has that many values, and `self` stays borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address(tensor)?, tensor.values) })
    }

    /// Moves a tensor's bytes to or from the saved activations.
    fn exchange(
        &mut self,
        activity: Activity,
        tensor: Tensor,
        start: usize,
        transfer: impl FnOnce(&File, &mut [u8], u64) -> std::io::Result<()>,
    ) -> Result<(), Error> {
        let file = self.saved.take().ok_or_else(|| Error::failure("the model saves nothing"))?;
        let at = (start * size_of::<f32>()) as u64;
        let outcome = self.values(tensor).map(bytemuck::cast_slice_mut).map(|own: &mut [u8]| {
            journal::time(activity, own.len() as f64, [0; 2], || transfer(&file, own, at))
        });
        self.saved = Some(file);
        outcome?.map_err(cannot("offload activations to disk"))
    }
}

impl Executor for CpuExecutor {
    fn enter(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn free_bytes(&mut self) -> Result<usize, Error> {
        Ok(available_memory_bytes().map_or(usize::MAX, |bytes| bytes as usize))
    }

    fn load(&mut self, _: &str, _: &Layout) -> Result<(), Error> {
        Ok(())
    }

    fn set_precision(&mut self, _: Precision) -> Result<(), Error> {
        Ok(())
    }

    fn allocate(&mut self, buffers: &[usize], saved_values: usize) -> Result<(), Error> {
        (0..self.buffers.len()).try_for_each(|buffer| self.await_buffer(buffer))?;
        (self.buffers, self.saved) = Default::default();
        for values in buffers {
            let memory = MmapMut::map_anon(values * size_of::<f32>());
            let memory = memory.map_err(|cause| {
                cannot("allocate memory")(cause).with_kind(ErrorKind::OutOfMemory)
            })?;
            let _ = memory.advise(Advice::HugePage);
            self.buffers.push(Some(memory.into()));
        }
        let bytes = saved_values * size_of::<f32>();
        self.saved = (bytes > 0).then(|| scratch_file("hetrun-saved", bytes, bytes)).transpose()?;
        Ok(())
    }

    fn forget_weights(&mut self) {}

    fn fetch(
        &mut self,
        layer: usize,
        pieces: &[Weights],
        buffer: usize,
        _: bool,
    ) -> Result<(), Error> {
        self.await_buffer(buffer)?;
        let memory = self.buffers[buffer].take().expect("it has just been awaited");
        self.requests
            .send(LayerCopy { layer, buffer, memory, pieces: pieces.into() })
            .map_err(|_| Error::failure(COPIER_GONE))
    }

    fn acquire(&mut self, buffer: usize) -> Result<(), Error> {
        self.await_buffer(buffer)
    }

    fn release(&mut self, _: usize) -> Result<(), Error> {
        Ok(())
    }

    fn write(&mut self, to: Tensor, values: &[f32]) -> Result<(), Error> {
        self.values(to).map(|own| own.copy_from_slice(values))
    }

    fn read(
        &mut self,
        from: Tensor,
        values: &mut [f32],
        _: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        self.values(from).map(|own| values.copy_from_slice(own))
    }

    fn send(
        &mut self,
        from: Tensor,
        to: SendTarget,
        sums: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        match to {
            SendTarget::Sums(output) => sums.add(output, self.values(from)?),
            SendTarget::ExactSums(output) => {
                sums.add_exact(output, bytemuck::cast_slice(self.values(from)?))
            }
            SendTarget::Saved(start) => {
                self.exchange(Activity::Download, from, start, |file, bytes, at| {
                    file.write_all_at(bytes, at)
                })
            }
        }
    }

    fn restore(&mut self, to: Tensor, start: usize, _: &mut Accumulator<'_>) -> Result<(), Error> {
        self.exchange(Activity::Upload, to, start, File::read_exact_at)
    }

    fn set(&mut self, to: Tensor, from: Option<Tensor>) -> Result<(), Error> {
        let source = from.map(|from| self.address(from)).transpose()?;
        // SAFETY: the source has this many values, lies apart from `to`, and is only read.
        let source = source.map(|start| unsafe { std::slice::from_raw_parts(start, to.values) });
        let pieces = self.values(to)?.par_chunks_mut(PIECE_VALUES).enumerate();
        pieces.for_each(|(index, piece)| match source {
            Some(source) => piece.copy_from_slice(&source[index * PIECE_VALUES..][..piece.len()]),
            None => piece.fill(0.0),
        });
        Ok(())
    }

    fn multiply(&mut self, Product { result, left, right, adds }: Product) -> Result<(), Error> {
        let mut find = |tensor| self.address(tensor).map(|start| start.expose_provenance());
        let starts = [find(result)?, find(left.tensor)?, find(right.tensor)?];
        let result = result.matrix(right.columns);
        // Rows are divided evenly, since a narrow last tile would pack all of `right` for little.
        let tile_rows = result.rows.div_ceil(result.rows.div_ceil(TILE[0]));
        let across = result.columns.div_ceil(TILE[1]);
        (0..result.rows.div_ceil(tile_rows) * across).into_par_iter().with_max_len(1).for_each(
            |tile| {
                let (row, column) = (tile / across * tile_rows, tile % across * TILE[1]);
                let corner = |matrix: Matrix, start: usize, row: usize, column: usize| {
                    let [down, along] = matrix.strides();
                    let start = std::ptr::with_exposed_provenance_mut::<f32>(start);
                    (start.wrapping_add(row * down + column * along), along as isize, down as isize)
                };
                let c = corner(result, starts[0], row, column);
                let (a, b) = (corner(left, starts[1], row, 0), corner(right, starts[2], 0, column));
                let (m, n) =
                    (tile_rows.min(result.rows - row), TILE[1].min(result.columns - column));
                // SAFETY: each part lies within its matrix. No two tiles share any of the result, which
                // lies apart from the factors.
                unsafe {
                    #[rustfmt::skip]
                gemm::gemm(
                    m, n, left.columns, c.0, c.1, c.2, adds, a.0, a.1, a.2, b.0, b.1, b.2, 1.0, 1.0,
                    false, false, false, gemm::Parallelism::None,
                );
                }
            },
        );
        Ok(())
    }

    fn launch(&mut self, name: &str, _: Launch, _: &[Argument]) -> Result<(), Error> {
        Err(Error::failure(format!("the model launches the GPU kernel {name} on a CPU device")))
    }

    fn address(&mut self, tensor: Tensor) -> Result<*mut f32, Error> {
        let memory = self.buffers.get(tensor.buffer).and_then(Option::as_ref);
        let memory = memory.filter(|memory| tensor.range().end <= memory.len() / size_of::<f32>());
        let memory = memory
            .ok_or_else(|| Error::failure("the model uses a tensor that is not on the device"))?;
        Ok(memory.as_mut_ptr().cast::<f32>().wrapping_add(tensor.start))
    }

    fn is_gpu(&self) -> bool {
        false
    }

    fn finish(&mut self, _: &mut Accumulator<'_>) -> Result<CopyTimes, Error> {
        Ok(std::mem::take(&mut self.timing))
    }
}
