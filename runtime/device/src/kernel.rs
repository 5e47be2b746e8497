//! What an app gives a device to compute with.

use std::ops::Range;

use hetrun_core::FixedPoint;

/// Computes the terms of a job's sum.
pub trait Kernel: Sync {
    /// Adds the terms of `items` to each output of `tile`, on the calling thread.
    ///
    /// In a reproducible job `items` starts at a multiple of the job's block. Call [`Tile::add`]
    /// with the sum of each block, computed in a way that depends on nothing but the block and
    /// the output.
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>);

    /// The same sum for GPUs, if the app has one.
    fn gpu(&self) -> Option<&dyn GpuKernel> {
        None
    }
}

/// Computes the terms of a job's sum on a GPU, from one source for CUDA and OpenCL.
///
/// `docs/apps.md` gives the entry point's signature and the macros that the source may use.
pub trait GpuKernel {
    /// The source text, which defines `KERNEL void add_items(...)`.
    fn source(&self) -> String;

    /// The bytes behind the kernel's `params` argument.
    fn params(&self) -> &[u8];

    /// The bytes behind the kernel's `items` argument.
    fn items(&self, items: Range<usize>) -> &[u8];

    /// The threads that cover this many outputs.
    fn launch(&self, outputs: usize) -> Launch;
}

/// How many threads run a [`GpuKernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub(crate) groups: usize,
    pub(crate) group_threads: usize,
}

impl Launch {
    /// `groups` blocks (CUDA) or work-groups (OpenCL), of `group_threads` each.
    pub fn new(groups: usize, group_threads: usize) -> Self {
        Self { groups, group_threads }
    }
}

/// A range of the output that one thread has to itself.
#[derive(Debug)]
pub struct Tile<'a> {
    first: usize,
    sums: &'a mut [f64],
    rounding: Option<FixedPoint>,
}

impl<'a> Tile<'a> {
    /// A tile whose sums start at output `first`, for calling a [`Kernel`] in its own tests.
    pub fn new(first: usize, sums: &'a mut [f64]) -> Self {
        Self { first, sums, rounding: None }
    }

    pub(crate) fn with_rounding(self, rounding: Option<FixedPoint>) -> Self {
        Self { rounding, ..self }
    }

    /// The outputs that the tile holds. They start at a multiple of the job's granule.
    pub fn outputs(&self) -> Range<usize> {
        self.first..self.first + self.sums.len()
    }

    /// Adds `terms` to consecutive outputs, from `output` on.
    ///
    /// # Panics
    ///
    /// If some of those outputs are not in the tile.
    // Inlined so that it is compiled for the caller's instruction set.
    #[inline(always)]
    pub fn add<T: Copy + Into<f64>>(&mut self, output: usize, terms: &[T]) {
        let sums = &mut self.sums[output.wrapping_sub(self.first)..][..terms.len()];
        match self.rounding {
            None => {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += (*term).into();
                }
            }
            Some(fixed) => {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += fixed.round((*term).into());
                }
            }
        }
    }
}
