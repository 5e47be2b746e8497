//! GPT-2 as layers: the blocks, the final norm, and then the head in tiles of the vocabulary.
//!
//! A window of `n` tokens has `n - 1` *rows*, each of which predicts the next token. Every micro-batch
//! of a pass goes through a layer before the next layer is taken up.

use std::ops::Range;
use std::sync::Arc;

use hetrun::{Blueprint, Error, Model, Optimiser, Pass, Precision, Room, Saved, SlowTier, Tensor};

use super::batch::Batch;
use super::batching::{Batching, Windows};
use super::block::Activations;
use super::common::Common;
use super::config::{BLOCK_TENSORS, TABLES};
use super::embedding::Embedding;
use super::head::Head;
use super::ops::{Ops, Outcome, Rows, Variable};
use crate::ranges::cut;
use crate::simd::Isa;

pub struct Transformer<'a> {
    common: &'a Common,
    /// The weights, unless they lie in the job's input or store.
    shards: Option<SlowTier>,
    optimiser: Option<&'a dyn Optimiser>,
    blueprint: Blueprint,
    round: Option<Network>,
}

impl<'a> Transformer<'a> {
    pub(super) fn new(common: &'a Common, shards: Option<SlowTier>) -> Result<Self, Error> {
        Isa::choose()?;
        Ok(Self { common, shards, optimiser: None, blueprint: Blueprint::new(1), round: None })
    }

    pub(super) fn trained_by(self, optimiser: &'a dyn Optimiser) -> Self {
        Self { optimiser: Some(optimiser), ..self }
    }

    fn windows(&self, batch: &Batch) -> Windows {
        self.common.windows(batch.tokens.len().div_ceil(batch.context))
    }

    fn lay_out(&self, batch: &Arc<Batch>, batching: Batching) -> (Blueprint, Option<Network>) {
        let mut blueprint = Blueprint::new(batching.pass);
        let network = Network::new(Arc::clone(batch), batching, &mut blueprint);
        blueprint.precision(if self.common.is_tf32() { Precision::Tf32 } else { Precision::F32 });
        (blueprint, Some(network))
    }
}

impl Model for Transformer<'_> {
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        let batch = Arc::new(Batch::decode(state).map_err(|error| error.to_string())?);
        (self.blueprint, self.round) = self.lay_out(&batch, self.windows(&batch).least());
        Ok(())
    }

    fn fit(&mut self, room: &Room<'_>) {
        let Some(Network { batch, .. }) = self.round.take() else { return };
        let windows = self.windows(&batch);
        let ways = windows.faster(room, batch.history.is_some()).into_iter();
        let allowed = ways.map(|way| self.lay_out(&batch, way)).find(|(it, _)| room.allows(it));
        (self.blueprint, self.round) =
            allowed.unwrap_or_else(|| self.lay_out(&batch, windows.least()));
    }

    fn slow_tier(&self) -> Option<SlowTier> {
        self.shards.clone()
    }

    fn optimiser(&self) -> Option<&dyn Optimiser> {
        self.optimiser
    }

    fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    fn pass(&self, items: Range<usize>, pass: &mut Pass<'_>) -> Result<(), String> {
        let network = self.round.as_ref().ok_or("no round has begun")?;
        network.forward(&items, pass)?;
        match &network.training {
            Some(training) => network.backward(training, &items, pass)?,
            None if items.end * network.batch.context < network.batch.tokens.len() => {
                pass.prefetch(0)?
            }
            None => {}
        }
        // This waits for a GPU, so it comes when all else has been queued.
        network.add_loss(&items, pass)
    }
}

/// The tensors of a round.
struct Network {
    batch: Arc<Batch>,
    ops: Ops,
    embedding: Embedding,
    head: Head,
    micro_batch: usize,
    /// For each row of the pass, the input of the first layer that keeps none of its own.
    stream: Tensor,
    /// For each block: its input and its activations, for the whole pass. Empty if they are not kept.
    kept: Vec<(Tensor, Activations)>,
    /// The activations of one micro-batch, for the layers that keep none.
    passing: Activations,
    training: Option<Training>,
}

struct Training {
    /// The inputs of the layers that keep none, up to the final norm.
    inputs: Vec<Saved>,
    /// The derivatives by `stream`.
    gradient: Tensor,
    /// Those by one micro-batch's queries, keys and values.
    qkv_gradient: Tensor,
    /// Those by one layer's weights. The layers take them in turn.
    weight_gradients: Vec<Tensor>,
    /// Turns the sum of the losses into their mean over the batch.
    scale: f64,
}

impl Network {
    fn new(batch: Arc<Batch>, batching: Batching, blueprint: &mut Blueprint) -> Self {
        let Batching { micro_batch, pass, keeps_activations, weight_gradients } = batching;
        let (sizes, window_rows, trains) =
            (batch.sizes, batch.context - 1, batch.history.is_some());
        let (width, micro_rows, pass_rows) =
            (sizes.width, micro_batch * window_rows, pass * window_rows);
        let ops = Ops::new(sizes, window_rows, if trains { micro_rows } else { 0 }, blueprint);
        let (body, own_head) = batch.tensors.split_at(sizes.tensors_before_head());
        body[TABLES..].chunks(BLOCK_TENSORS).for_each(|layer| _ = blueprint.layer(layer));
        let keep = |_| {
            (blueprint.tensor(pass_rows * width), Activations::kept(&sizes, pass_rows, blueprint))
        };
        let kept: Vec<_> =
            (0..if keeps_activations { sizes.blocks } else { 0 }).map(keep).collect();
        let training = trains.then(|| Training {
            inputs: (kept.len()..=sizes.blocks)
                .map(|_| blueprint.saved(pass_rows * width))
                .collect(),
            gradient: blueprint.tensor(pass_rows * width),
            qkv_gradient: blueprint.tensor(micro_rows * 3 * width),
            weight_gradients: (0..weight_gradients)
                .map(|_| blueprint.tensor(sizes.block_values()))
                .collect(),
            scale: 1.0 / (batch.tokens.len() / batch.context * window_rows) as f64,
        });
        let stream = blueprint.tensor(pass_rows * width);
        let passing = match keeps_activations {
            true => Activations::of_norm(&sizes, micro_rows, blueprint),
            false => Activations::passing(&sizes, micro_rows, trains, blueprint),
        };
        let (table, spare) =
            (own_head.first().unwrap_or(&body[0]), (!keeps_activations).then_some(passing.hidden));
        let head = Head::new(sizes, *table, pass_rows, spare, blueprint);
        let embedding = Embedding::new(&batch, pass, blueprint);
        Self { batch, ops, embedding, head, micro_batch, stream, kept, passing, training }
    }

    fn all_rows(&self, items: &Range<usize>) -> Rows {
        Rows { start: 0, count: items.len() * self.ops.window_rows }
    }

    /// The micro-batches of a pass of `items`.
    fn micro_batches(&self, items: &Range<usize>) -> Vec<Rows> {
        let all = cut(0..self.all_rows(items).count, self.micro_batch * self.ops.window_rows);
        all.map(|rows| Rows { start: rows.start, count: rows.len() }).collect()
    }

    /// The input of `layer`, for the whole pass.
    fn input(&self, layer: usize) -> Tensor {
        self.kept.get(layer).map_or(self.stream, |(input, _)| *input)
    }

    fn activations(&self, layer: usize, rows: Rows) -> Activations {
        let passing = || self.passing.of(Rows { start: 0, ..rows });
        self.kept.get(layer).map_or_else(passing, |(_, kept)| kept.of(rows))
    }

    /// Where the input of `layer` is saved, if the backward pass needs that.
    fn saved(&self, layer: usize) -> Option<Saved> {
        self.training.as_ref()?.inputs.get(layer.checked_sub(self.kept.len())?).copied()
    }

    /// Leaves the final norm's output in `stream`, and each row's softmax with the head.
    fn forward(&self, items: &Range<usize>, pass: &mut Pass<'_>) -> Outcome {
        let (ops, width, blocks) = (&self.ops, self.batch.sizes.width, self.batch.sizes.blocks);
        let (micro_batches, all) = (self.micro_batches(items), self.all_rows(items));
        self.embedding.forward(&self.batch, items, pass, self.input(0), self.head.targets)?;
        for layer in 0..=blocks + self.head.tiles() {
            let mut pass = pass.forward(layer)?;
            let (weights, pass) = (pass.weights(), &mut *pass);
            if let Some(saved) = self.saved(layer) {
                pass.save(saved, all.of(self.stream, width))?;
            }
            for &rows in &micro_batches {
                let [input, output] = [layer, layer + 1].map(|it| rows.of(self.input(it), width));
                let activations = self.activations(layer, rows);
                match layer.checked_sub(blocks + 1) {
                    Some(tile) => self.head.forward(ops, pass, tile, weights, rows, input),
                    None if layer == blocks => activations.norm_forward(ops, pass, weights, input),
                    None => activations.forward(ops, pass, weights, input, output),
                }?;
            }
        }
        Ok(())
    }

    fn backward(&self, training: &Training, items: &Range<usize>, pass: &mut Pass<'_>) -> Outcome {
        let (ops, sizes, all) = (&self.ops, self.batch.sizes, self.all_rows(items));
        let (micro_batches, width) = (self.micro_batches(items), sizes.width);
        // Sums in `f32` would make the bits depend on which micro-batches share a pass.
        let together = if pass.is_reproducible() { 1 } else { micro_batches.len() };
        let mut weight_gradients = training.weight_gradients.iter().cycle();
        pass.zero(all.of(training.gradient, width))?;
        for layer in (0..=sizes.blocks + self.head.tiles()).rev() {
            let mut pass = pass.backward(layer)?;
            let (weights, pass) = (pass.weights(), &mut *pass);
            let tile = layer.checked_sub(sizes.blocks + 1);
            if let Some(saved) = self.saved(layer) {
                pass.restore(all.of(self.stream, width), saved)?;
            }
            for (group, whole) in micro_batches.chunks(together).zip(&mut weight_gradients) {
                let own = Variable::new(weights, whole.part(0, weights.values()));
                pass.zero(own.gradient)?;
                for &rows in group {
                    let [input, gradient] =
                        [self.input(layer), training.gradient].map(|it| rows.of(it, width));
                    let (stream, activations) =
                        (Variable::new(input, gradient), self.activations(layer, rows));
                    let spare = training.qkv_gradient.part(0, 3 * input.values());
                    match tile {
                        Some(tile) => self.head.backward(
                            ops,
                            pass,
                            (tile, own),
                            (rows, stream),
                            training.scale as f32,
                        ),
                        None if layer == sizes.blocks => {
                            activations.norm_backward(ops, pass, own, stream, spare)
                        }
                        None => activations.backward(ops, pass, own, stream, spare),
                    }?;
                }
                let start =
                    tile.map_or_else(|| sizes.block_start(layer), |it| self.head.tile_start(it));
                pass.add_tensor(start, own.gradient)?;
            }
        }
        self.embedding.backward(&self.batch, items, pass, training.gradient)
    }

    fn add_loss(&self, items: &Range<usize>, pass: &mut Pass<'_>) -> Outcome {
        let losses = self.head.losses(pass, self.all_rows(items))?;
        let loss_of = |row| self.batch.tokens_of(items.start, row).map_or(0.0, |_| losses[row]);
        let (output, scale) =
            self.training.as_ref().map_or((0, 1.0), |it| (self.batch.sizes.parameters(), it.scale));
        self.micro_batches(items).iter().try_for_each(|rows| {
            pass.add(output, &[scale * (rows.start..).take(rows.count).map(loss_of).sum::<f64>()])
        })
    }
}
