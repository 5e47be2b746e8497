//! The lookup of tokens and positions, and its gradient.

use std::ops::Range;

use hetrun::{Blueprint, Pass, Tensor, Weights};

use super::batch::Batch;
use super::ops::Outcome;

/// The target of a row that only fills up a short window.
const NO_TARGET: f32 = -1.0;

pub struct Embedding {
    /// The tokens' table, and as much of the positions' as a window needs.
    tables: [Weights; 2],
    positions: Vec<u32>,
    indices: Tensor,
}

impl Embedding {
    /// For passes of up to `pass` windows.
    pub fn new(batch: &Batch, pass: usize, blueprint: &mut Blueprint) -> Self {
        let window_rows = batch.context - 1;
        let tables = [batch.tensors[0], batch.tensors[1].part(0, window_rows * batch.sizes.width)];
        tables.into_iter().for_each(|table| blueprint.table(table));
        let indices = blueprint.tensor(2 * pass * window_rows);
        Self { tables, positions: (0..window_rows as u32).collect(), indices }
    }

    /// Each row's own token and its target, in the windows `items`.
    fn tokens(&self, batch: &Batch, items: &Range<usize>) -> (Vec<u32>, Vec<f32>) {
        let pairs =
            (0..items.len() * self.positions.len()).map(|row| batch.tokens_of(items.start, row));
        pairs
            .map(|pair| pair.map_or((0, NO_TARGET), |[own, next]| (own as u32, next as f32)))
            .unzip()
    }

    /// Sets the first rows of `stream` and `targets`, for the windows `items`.
    pub fn forward(
        &self,
        batch: &Batch,
        items: &Range<usize>,
        pass: &mut Pass<'_>,
        stream: Tensor,
        targets: Tensor,
    ) -> Outcome {
        let ((tokens, next), width) = (self.tokens(batch, items), batch.sizes.width);
        let lookups = [(self.tables[0], &tokens[..]), (self.tables[1], &self.positions[..])];
        pass.look_up(stream.part(0, tokens.len() * width).matrix(width), &lookups, self.indices)?;
        pass.write(targets.part(0, next.len()), &next)
    }

    /// Adds the tables' gradient, from the first rows of the stream's. Training has only whole windows.
    pub fn backward(
        &self,
        batch: &Batch,
        items: &Range<usize>,
        pass: &mut Pass<'_>,
        gradient: Tensor,
    ) -> Outcome {
        let ((tokens, _), width) = (self.tokens(batch, items), batch.sizes.width);
        let tables = [(0, &tokens[..]), (batch.sizes.vocabulary * width, &self.positions[..])];
        pass.add_rows(&tables, gradient.part(0, tokens.len() * width).matrix(width), self.indices)
    }
}
