//! The head and the loss. The vocabulary comes in tiles, which are layers, and a tile in strips.

use std::ops::Range;

use hetrun::{Blueprint, Pass, Tensor, Weights};

use super::config::Sizes;
use super::cpu::SCAN_VALUES;
use super::ops::{Ops, Outcome, Rows, Variable};
use crate::ranges::cut;

#[derive(Clone, Copy)]
enum Logits {
    /// Those of the whole pass, strip after strip. For GPT-2 they are 65 times the size of the stream.
    Kept(Tensor),
    /// Room for one strip of one micro-batch.
    Passing(Tensor),
}

pub struct Head {
    sizes: Sizes,
    /// The tokens of each tile.
    tiles: Vec<Range<usize>>,
    /// For each row of the pass: its target, and its running softmax.
    pub targets: Tensor,
    scans: Tensor,
    logits: Logits,
}

impl Head {
    /// Registers the tiles of `table` as the next layers. With a `spare` tensor, which is as large as
    /// a micro-batch's hidden layer, the logits are not kept.
    pub fn new(
        sizes: Sizes,
        table: Weights,
        pass_rows: usize,
        spare: Option<Tensor>,
        blueprint: &mut Blueprint,
    ) -> Self {
        // A tile is nearly as large as a block, and a strip is as wide as the hidden layer.
        let tile_tokens = sizes.block_values() / sizes.width / sizes.hidden * sizes.hidden;
        let tiles: Vec<_> = cut(0..sizes.vocabulary, tile_tokens).collect();
        for tile in &tiles {
            blueprint.layer(&[table.part(tile.start * sizes.width, tile.len() * sizes.width)]);
        }
        let [targets, scans] =
            [1, SCAN_VALUES].map(|columns| blueprint.tensor(pass_rows * columns));
        let kept = || Logits::Kept(blueprint.tensor(pass_rows * sizes.vocabulary));
        Self { sizes, tiles, targets, scans, logits: spare.map_or_else(kept, Logits::Passing) }
    }

    pub fn tiles(&self) -> usize {
        self.tiles.len()
    }

    /// Where a tile starts among the parameters.
    pub fn tile_start(&self, tile: usize) -> usize {
        self.sizes.head_start() + self.tiles[tile].start * self.sizes.width
    }

    /// Each strip's first token, its part of the tile's weights, and the place for its logits.
    fn strips(&self, tile: usize, rows: Rows) -> impl Iterator<Item = (usize, Rows, Tensor)> {
        let (tile, pass_rows) = (&self.tiles[tile], self.targets.values());
        cut(tile.clone(), self.sizes.hidden).map(move |strip| {
            let logits = match self.logits {
                Logits::Kept(all) => {
                    rows.of(all.part(strip.start * pass_rows, strip.len() * pass_rows), strip.len())
                }
                Logits::Passing(spare) => spare.part(0, rows.count * strip.len()),
            };
            (strip.start, Rows { start: strip.start - tile.start, count: strip.len() }, logits)
        })
    }

    /// Takes a tile into the softmax of some `rows`, whose final norm's output is in `stream`.
    pub fn forward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        tile: usize,
        weights: Tensor,
        rows: Rows,
        stream: Tensor,
    ) -> Outcome {
        let width = self.sizes.width;
        let (scans, targets) = (rows.of(self.scans, SCAN_VALUES), rows.of(self.targets, 1));
        self.strips(tile, rows).try_for_each(|(first, part, logits)| {
            let table = part.of(weights, width).matrix(width);
            pass.multiply(logits, stream.matrix(width), table.transposed())?;
            ops.scan(pass, scans, logits, targets, first)
        })
    }

    /// Adds to the gradients of the `stream` and of the tile's `layer`, for the losses times `scale`.
    pub fn backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        (tile, layer): (usize, Variable),
        (rows, stream): (Rows, Variable),
        scale: f32,
    ) -> Outcome {
        let width = self.sizes.width;
        let (scans, targets) = (rows.of(self.scans, SCAN_VALUES), rows.of(self.targets, 1));
        self.strips(tile, rows).try_for_each(|(first, part, logits)| {
            let (table, input) =
                (part.of(layer.values, width).matrix(width), stream.values.matrix(width));
            if let Logits::Passing(_) = self.logits {
                pass.multiply(logits, input, table.transposed())?;
            }
            ops.softmax_backward(pass, logits, scans, targets, first, scale)?;
            let logits = logits.matrix(part.count);
            pass.multiply_add(stream.gradient, logits, table)?;
            pass.multiply_add(part.of(layer.gradient, width), logits.transposed(), input)
        })
    }

    /// Waits for the loss of each of `rows`. That of a row without a target means nothing.
    pub fn losses(&self, pass: &mut Pass<'_>, rows: Rows) -> Outcome<Vec<f64>> {
        let loss = |scan: &[f32; SCAN_VALUES]| {
            let [most, sum, target] = scan.map(f64::from);
            most + sum.ln() - target
        };
        Ok(pass.read(rows.of(self.scans, SCAN_VALUES))?.as_chunks().0.iter().map(loss).collect())
    }
}
