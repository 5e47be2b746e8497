//! GPT-2 as layers: the blocks, the final norm, and then the head in tiles of the vocabulary.
//!
//! A window of `n` tokens has `n - 1` *rows*, each of which predicts the next token. Every micro-batch
//! of a pass goes through a layer before the next layer is taken up.

use std::ops::Range;

use hetrun::{Blueprint, Error, Model, Pass, Saved, SlowTier, Tensor};

use super::batch::Batch;
use super::block::Scratch;
use super::common::Common;
use super::config::{BLOCK_TENSORS, Sizes, TABLES};
use super::cpu::SCAN_VALUES;
use super::embedding::Embedding;
use super::ops::{Ops, Outcome, Variable};
use crate::ranges::cut;
use crate::simd::Isa;

pub struct Transformer<'a> {
    common: &'a Common,
    /// The weights, unless they lie in the job's input or store.
    shards: Option<SlowTier>,
    blueprint: Blueprint,
    round: Option<Network>,
}

impl<'a> Transformer<'a> {
    pub(super) fn new(common: &'a Common, shards: Option<SlowTier>) -> Result<Self, Error> {
        Isa::choose()?;
        Ok(Self { common, shards, blueprint: Blueprint::new(1), round: None })
    }
}

impl Model for Transformer<'_> {
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        let batch = Batch::decode(state).map_err(|error| error.to_string())?;
        let windows = batch.tokens.len().div_ceil(batch.context);
        let (micro_batch, pass) = (self.common.micro_batch(windows), self.common.pass(windows));
        self.blueprint = Blueprint::new(pass);
        self.round = Some(Network::new(batch, [micro_batch, pass], &mut self.blueprint));
        Ok(())
    }

    fn slow_tier(&self) -> Option<SlowTier> {
        self.shards.clone()
    }

    fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    fn pass(&self, items: Range<usize>, pass: &mut Pass<'_>) -> Result<(), String> {
        let network = self.round.as_ref().ok_or("no round has begun")?;
        network.forward(&items, pass)?;
        match &network.training {
            Some(training) => network.backward(training, &items, pass),
            None if items.end * network.batch.context < network.batch.tokens.len() => {
                pass.prefetch(0)
            }
            None => Ok(()),
        }
    }
}

/// The tensors of a round.
struct Network {
    batch: Batch,
    ops: Ops,
    embedding: Embedding,
    micro_batch: usize,
    /// The tokens of each tile of the head.
    tiles: Vec<Range<usize>>,
    /// For each row of the pass: its activations, its target, and its running softmax.
    stream: Tensor,
    targets: Tensor,
    scans: Tensor,
    scratch: Scratch,
    training: Option<Training>,
}

struct Training {
    /// The input of each block, and of the final norm.
    inputs: Vec<Saved>,
    /// The derivatives by `stream`.
    gradient: Tensor,
    /// Those by one layer's weights.
    weight_gradient: Tensor,
    /// Turns the sum of the losses into their mean over the batch.
    scale: f64,
}

/// The rows of a micro-batch, within its pass.
#[derive(Clone, Copy)]
struct Rows {
    start: usize,
    count: usize,
}

impl Rows {
    /// Their part of a tensor with so many `columns`.
    fn of(self, tensor: Tensor, columns: usize) -> Tensor {
        tensor.part(self.start * columns, self.count * columns)
    }
}

impl Network {
    fn new(batch: Batch, [micro_batch, pass]: [usize; 2], blueprint: &mut Blueprint) -> Self {
        let (sizes, ops) =
            (batch.sizes, Ops { sizes: batch.sizes, window_rows: batch.context - 1 });
        let (width, micro_rows) = (sizes.width, micro_batch * ops.window_rows);
        let pass_rows = pass * ops.window_rows;
        let (body, own_head) = batch.tensors.split_at(sizes.tensors_before_head());
        let head = own_head.first().unwrap_or(&body[0]);
        body[TABLES..].chunks(BLOCK_TENSORS).for_each(|layer| _ = blueprint.layer(layer));
        // A tile is nearly as large as a block, and is taken in strips as wide as the hidden layer.
        let tile_tokens = sizes.block_values() / width / sizes.hidden * sizes.hidden;
        let tiles: Vec<_> = cut(0..sizes.vocabulary, tile_tokens).collect();
        for tile in &tiles {
            blueprint.layer(&[head.part(tile.start * width, tile.len() * width)]);
        }
        blueprint.gpu_source(ops.gpu_source());
        let training = batch.history.as_ref().map(|_| Training {
            inputs: (0..=sizes.blocks).map(|_| blueprint.saved(pass_rows * width)).collect(),
            gradient: blueprint.tensor(pass_rows * width),
            weight_gradient: blueprint.tensor(sizes.block_values()),
            scale: 1.0 / (batch.tokens.len() / batch.context * ops.window_rows) as f64,
        });
        let [stream, targets, scans] =
            [width, 1, SCAN_VALUES].map(|columns| blueprint.tensor(pass_rows * columns));
        let scratch = Scratch::new(&sizes, micro_rows, training.is_some(), blueprint);
        let embedding = Embedding::new(&batch, [micro_batch, pass], blueprint);
        Self {
            batch,
            ops,
            embedding,
            micro_batch,
            tiles,
            stream,
            targets,
            scans,
            scratch,
            training,
        }
    }

    /// The micro-batches of a pass of `items`.
    fn micro_batches(&self, items: &Range<usize>) -> Vec<Rows> {
        let all =
            cut(0..items.len() * self.ops.window_rows, self.micro_batch * self.ops.window_rows);
        all.map(|rows| Rows { start: rows.start, count: rows.len() }).collect()
    }

    /// Leaves the final norm's output in `stream`, and adds the loss.
    fn forward(&self, items: &Range<usize>, pass: &mut Pass<'_>) -> Outcome {
        let Sizes { width, blocks, .. } = self.batch.sizes;
        let (micro_batches, all) = (self.micro_batches(items), self.all_rows(items));
        self.embedding.forward(&self.batch, items, pass, self.stream, self.targets)?;
        for layer in 0..=blocks {
            let mut pass = pass.forward(layer)?;
            let weights = pass.weights();
            self.training
                .iter()
                .try_for_each(|it| pass.save(it.inputs[layer], all.of(self.stream, width)))?;
            for rows in &micro_batches {
                let (stream, scratch) =
                    (rows.of(self.stream, width), self.scratch.cut_to(rows.count));
                if layer < blocks {
                    scratch.forward(&self.ops, &mut pass, weights, stream)?;
                } else {
                    self.ops.norm(&mut pass, scratch.normed, stream, weights)?;
                    pass.copy(stream, scratch.normed)?;
                }
            }
        }
        for (index, tile) in self.tiles.iter().enumerate() {
            let mut pass = pass.forward(blocks + 1 + index)?;
            let weights = pass.weights();
            for (rows, strip) in
                micro_batches.iter().flat_map(|rows| self.strips(tile).map(move |it| (*rows, it)))
            {
                let logits =
                    self.logits(&mut pass, rows, self.part_of_tile(weights, tile, &strip))?;
                let (scans, targets) = (rows.of(self.scans, SCAN_VALUES), rows.of(self.targets, 1));
                self.ops.scan(&mut pass, scans, logits, targets, strip.start)?;
            }
        }
        let scans = pass.read(all.of(self.scans, SCAN_VALUES))?;
        let loss_of = |row: usize| {
            let [most, sum, target] =
                [0, 1, 2].map(|part| f64::from(scans[row * SCAN_VALUES + part]));
            self.batch.tokens_of(items.start, row).map_or(0.0, |_| most + sum.ln() - target)
        };
        let (output, scale) =
            self.training.as_ref().map_or((0, 1.0), |it| (self.batch.sizes.parameters(), it.scale));
        micro_batches.iter().try_for_each(|rows| {
            pass.add(output, &[scale * (rows.start..).take(rows.count).map(loss_of).sum::<f64>()])
        })
    }

    fn all_rows(&self, items: &Range<usize>) -> Rows {
        Rows { start: 0, count: items.len() * self.ops.window_rows }
    }

    fn strips(&self, tile: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(tile.clone(), self.batch.sizes.hidden)
    }

    fn part_of_tile(&self, tensor: Tensor, tile: &Range<usize>, strip: &Range<usize>) -> Tensor {
        Rows { start: strip.start - tile.start, count: strip.len() }
            .of(tensor, self.batch.sizes.width)
    }

    /// The logits of the tokens whose rows of the head are in `table`.
    fn logits(&self, pass: &mut Pass<'_>, rows: Rows, table: Tensor) -> Outcome<Tensor> {
        let width = self.batch.sizes.width;
        let logits = self.scratch.hidden.part(0, rows.count * (table.values() / width));
        let (stream, table) = (rows.of(self.stream, width).matrix(width), table.matrix(width));
        pass.multiply(logits, stream, table.transposed()).map(|()| logits)
    }

    fn backward(&self, training: &Training, items: &Range<usize>, pass: &mut Pass<'_>) -> Outcome {
        let (sizes, all) = (self.batch.sizes, self.all_rows(items));
        let (micro_batches, width) = (self.micro_batches(items), sizes.width);
        // Sums in `f32` would make the bits depend on which micro-batches share a pass.
        let together = if pass.is_reproducible() { 1 } else { micro_batches.len() };
        pass.zero(all.of(training.gradient, width))?;
        for layer in (0..=sizes.blocks + self.tiles.len()).rev() {
            let mut pass = pass.backward(layer)?;
            let tile = layer.checked_sub(sizes.blocks + 1).map(|index| &self.tiles[index]);
            let weights = pass.weights();
            let weight_gradient = training.weight_gradient.part(0, weights.values());
            if tile.is_none() {
                pass.restore(all.of(self.stream, width), training.inputs[layer])?;
            }
            for group in micro_batches.chunks(together) {
                pass.zero(weight_gradient)?;
                for rows in group {
                    let stream = Variable::new(
                        rows.of(self.stream, width),
                        rows.of(training.gradient, width),
                    );
                    let (scratch, layer_tensors) =
                        (self.scratch.cut_to(rows.count), Variable::new(weights, weight_gradient));
                    match tile {
                        Some(tile) => {
                            self.tile_backward(&mut pass, training, *rows, tile, layer_tensors)
                        }
                        None if layer == sizes.blocks => {
                            scratch.norm_backward(&self.ops, &mut pass, layer_tensors, stream)
                        }
                        None => scratch.backward(&self.ops, &mut pass, layer_tensors, stream),
                    }?;
                }
                pass.add_tensor(
                    tile.map_or_else(
                        || sizes.block_start(layer),
                        |tile| sizes.head_start() + tile.start * width,
                    ),
                    weight_gradient,
                )?;
            }
        }
        self.embedding.backward(&self.batch, items, pass, training.gradient)
    }

    /// The logits are computed again: all of them would take 65 times the memory of the stream.
    fn tile_backward(
        &self,
        pass: &mut Pass<'_>,
        training: &Training,
        rows: Rows,
        tile: &Range<usize>,
        layer: Variable,
    ) -> Outcome {
        let width = self.batch.sizes.width;
        let [stream, gradient] =
            [self.stream, training.gradient].map(|tensor| rows.of(tensor, width));
        let (scans, targets) = (rows.of(self.scans, SCAN_VALUES), rows.of(self.targets, 1));
        self.strips(tile).try_for_each(|strip| {
            let [table, weight_gradient] = [layer.values, layer.gradient]
                .map(|tensor| self.part_of_tile(tensor, tile, &strip));
            let logits = self.logits(pass, rows, table)?;
            self.ops.softmax_backward(
                pass,
                logits,
                scans,
                targets,
                strip.start,
                training.scale as f32,
            )?;
            let logits = logits.matrix(strip.len());
            pass.multiply_add(gradient, logits, table.matrix(width))?;
            pass.multiply_add(weight_gradient, logits.transposed(), stream.matrix(width))
        })
    }
}
