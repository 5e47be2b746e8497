//! The lookup of tokens and positions, and its gradient.

use std::ops::Range;

use hetrun::{Blueprint, Pass, Tensor};

use super::batch::Batch;
use super::ops::Outcome;
use crate::ranges::cut;

/// The target of a row that only fills up a short window.
const NO_TARGET: f32 = -1.0;

pub struct Embedding {
    micro_rows: usize,
}

impl Embedding {
    /// For micro-batches and passes of so many windows.
    pub fn new(batch: &Batch, [micro_batch, _]: [usize; 2], _: &mut Blueprint) -> Self {
        Self { micro_rows: micro_batch * (batch.context - 1) }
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
        let (width, window_rows, tables) = (batch.sizes.width, batch.context - 1, &batch.tensors);
        let mut positions = vec![0.0; window_rows * width];
        pass.read_weights(&[tables[1].part(0, positions.len())], &mut positions)?;
        for rows in cut(0..items.len() * window_rows, self.micro_rows) {
            let tokens: Vec<_> =
                rows.clone().map(|row| batch.tokens_of(items.start, row)).collect();
            let row = |pair: &Option<[usize; 2]>| {
                tables[0].part(pair.map_or(0, |[own, _]| own) * width, width)
            };
            let mut values = vec![0.0; rows.len() * width];
            pass.read_weights(&tokens.iter().map(row).collect::<Vec<_>>(), &mut values)?;
            for window in values.chunks_mut(positions.len()) {
                window.iter_mut().zip(&positions).for_each(|(value, position)| *value += position);
            }
            pass.write(stream.part(rows.start * width, values.len()), &values)?;
            let next = tokens.iter().map(|pair| pair.map_or(NO_TARGET, |[_, next]| next as f32));
            pass.write(targets.part(rows.start, rows.len()), &next.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Adds the tables' gradient, from the first rows of the stream's.
    pub fn backward(
        &self,
        batch: &Batch,
        items: &Range<usize>,
        pass: &mut Pass<'_>,
        gradient: Tensor,
    ) -> Outcome {
        let (width, window_rows) = (batch.sizes.width, batch.context - 1);
        for rows in cut(0..items.len() * window_rows, self.micro_rows) {
            let gradient = pass.read(gradient.part(rows.start * width, rows.len() * width))?;
            for window in gradient.chunks(window_rows * width) {
                pass.add(batch.sizes.vocabulary * width, window)?;
            }
            for (row, gradient) in rows.zip(gradient.chunks(width)) {
                batch
                    .tokens_of(items.start, row)
                    .map_or(Ok(()), |[own, _]| pass.add(own * width, gradient))?;
            }
        }
        Ok(())
    }
}
