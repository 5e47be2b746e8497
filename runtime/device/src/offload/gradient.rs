//! A gradient that is summed on a GPU: the first outputs of a job with a store, one for each weight.

use std::ops::Range;

use hetrun_core::{Error, Layout};
use rangemap::RangeSet;

use super::accumulator::Accumulator;
use super::blueprint::Blueprint;
use super::executor::{Executor, SendTarget};
use super::tensor::{Matrix, Tensor};
use crate::gpu::launch::Launch;

/// A gradient's squares are summed in pieces of so many, and then those sums in their order.
pub const NORM_PIECE_VALUES: usize = 1 << 15;
/// The interleaved runs in a piece: `HETRUN_LANES` in `resident.c`.
const LANES: usize = 256;
/// The columns that one group of `hetrun_add_rows` takes.
const GROUP_COLUMNS: usize = 128;

/// Of one piece of a gradient, with the bits that a GPU gets.
pub fn sum_of_squares(piece: &[f64]) -> f64 {
    let mut lanes = [0.0; LANES];
    for values in piece.chunks(LANES) {
        lanes.iter_mut().zip(values).for_each(|(lane, value)| *lane += value * value);
    }
    lanes.iter().sum()
}

pub(super) struct Gradient {
    sums: Tensor,
    /// The `f32` values in one sum. A reproducible job's are `f64`, in which they are exact.
    words: usize,
    /// The `f64` sum of each piece's squares.
    squares: Tensor,
    /// The sums that have a term. The others hold anything, and count as zero.
    held: RangeSet<usize>,
    /// The sums that get more terms at the very end of a pass.
    tables: RangeSet<usize>,
    /// Whether each layer's sums go to the host as soon as this pass has added to them.
    pub(super) leaves_early: bool,
}

impl Gradient {
    pub(super) fn new(
        blueprint: &mut Blueprint,
        layout: &Layout,
        tables: Vec<Range<usize>>,
    ) -> Self {
        let (weights, words) = (layout.shape.weight_values, 1 + usize::from(layout.reproducible));
        Self {
            sums: blueprint.tensor(weights * words),
            words,
            squares: blueprint.tensor(2 * weights.div_ceil(NORM_PIECE_VALUES)),
            held: RangeSet::new(),
            tables: tables.into_iter().filter(|table| !table.is_empty()).collect(),
            leaves_early: false,
        }
    }

    pub(super) fn outputs(&self) -> usize {
        self.sums.values / self.words
    }

    pub(super) fn tensor(&self) -> Tensor {
        self.sums
    }

    fn part(&self, outputs: &Range<usize>) -> Tensor {
        self.sums.part(outputs.start * self.words, outputs.len() * self.words)
    }

    /// Makes all sums zero.
    pub(super) fn clear(&mut self) {
        self.held.clear();
    }

    /// Writes the zeros of those `outputs` that have no term.
    fn fill(&mut self, executor: &mut dyn Executor, outputs: Range<usize>) -> Result<(), Error> {
        self.held.gaps(&outputs).try_for_each(|gap| executor.set(self.part(&gap), None))?;
        self.held.insert(outputs);
        Ok(())
    }

    /// Adds `terms`, one at least, to the sums from `first` on.
    pub(super) fn add(
        &mut self,
        executor: &mut dyn Executor,
        first: usize,
        terms: Tensor,
        partial: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        let outputs = first..first + terms.values;
        let adds = self.held.overlaps(&outputs);
        if adds {
            self.fill(executor, outputs.clone())?;
        }
        let arguments = [
            self.part(&outputs).into(),
            terms.into(),
            terms.values.into(),
            usize::from(adds).into(),
        ];
        executor.launch("hetrun_add_gradient", Launch::covering(terms.values), &arguments)?;
        if self.leaves_early && !self.tables.overlaps(&outputs) {
            self.held.remove(outputs.clone());
            return self.send(executor, &outputs, partial);
        }
        self.held.insert(outputs);
        Ok(())
    }

    /// Adds rows of `terms` to those of a table, which is `outputs`. `hetrun_add_rows` explains `pairs`.
    pub(super) fn add_rows(
        &mut self,
        executor: &mut dyn Executor,
        outputs: Range<usize>,
        terms: Matrix,
        pairs: Tensor,
    ) -> Result<(), Error> {
        self.fill(executor, outputs.clone())?;
        let (tensors, count) = ([self.part(&outputs), terms.tensor, pairs], pairs.values / 2);
        let counts = [count, terms.rows, terms.columns];
        let arguments = [tensors.map(Into::into), counts.map(Into::into)].concat();
        let launch = Launch::new(count * terms.columns.div_ceil(GROUP_COLUMNS), GROUP_COLUMNS);
        executor.launch("hetrun_add_rows", launch, &arguments)
    }

    fn send(
        &self,
        executor: &mut dyn Executor,
        outputs: &Range<usize>,
        partial: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        let target = if self.words == 1 { SendTarget::Sums } else { SendTarget::ExactSums };
        executor.send(self.part(outputs), target(outputs.start), partial)
    }

    /// Adds all sums to `partial`, and makes them zero here.
    pub(super) fn hand_over(
        &mut self,
        executor: &mut dyn Executor,
        partial: &mut Accumulator<'_>,
    ) -> Result<(), Error> {
        let held = std::mem::take(&mut self.held);
        held.iter().try_for_each(|outputs| self.send(executor, outputs, partial))?;
        executor.finish(partial).map(drop)
    }

    /// Its length. After this, every sum holds its value.
    pub(super) fn norm(
        &mut self,
        executor: &mut dyn Executor,
        partial: &mut Accumulator<'_>,
    ) -> Result<f64, Error> {
        self.fill(executor, 0..self.outputs())?;
        let mut squares = vec![0.0_f64; self.squares.values / 2];
        let arguments = [
            self.squares.into(),
            self.sums.into(),
            self.outputs().into(),
            NORM_PIECE_VALUES.into(),
        ];
        executor.launch("hetrun_squares", Launch::new(squares.len(), LANES), &arguments)?;
        executor.read(self.squares, bytemuck::cast_slice_mut(&mut squares), partial)?;
        Ok(squares.iter().sum::<f64>().sqrt())
    }
}
