//! One transformer block on one micro-batch, forward and backward.

use hetrun::{Blueprint, Pass, Tensor};

use super::config::Sizes;
use super::ops::{Ops, Outcome, Variable};

/// A linear map, or its gradient. The matrix has a row for each input.
#[derive(Clone, Copy)]
struct Linear {
    matrix: Tensor,
    bias: Tensor,
}

/// A block's weights, or its gradient. A norm is its gains and then its biases.
struct Block {
    first_norm: Tensor,
    qkv: Linear,
    mix: Linear,
    second_norm: Tensor,
    up: Linear,
    down: Linear,
}

impl Block {
    fn of(tensor: Tensor, Sizes { width, hidden, .. }: Sizes) -> Self {
        let mut end = 0;
        let mut next = |values: usize| {
            end += values;
            tensor.part(end - values, values)
        };
        let linear = |next: &mut dyn FnMut(usize) -> Tensor, inputs: usize, outputs: usize| {
            Linear { matrix: next(inputs * outputs), bias: next(outputs) }
        };
        Self {
            first_norm: next(2 * width),
            qkv: linear(&mut next, width, 3 * width),
            mix: linear(&mut next, width, width),
            second_norm: next(2 * width),
            up: linear(&mut next, width, hidden),
            down: linear(&mut next, hidden, width),
        }
    }
}

impl Linear {
    /// The numbers of its inputs and outputs.
    fn sizes(self) -> (usize, usize) {
        (self.matrix.values() / self.bias.values(), self.bias.values())
    }

    /// Leaves out the bias.
    fn apply(self, pass: &mut Pass<'_>, output: Tensor, input: Tensor) -> Outcome {
        pass.multiply(output, input.matrix(self.sizes().0), self.matrix.matrix(self.sizes().1))
    }

    /// Adds the map of `input` to the residual `stream`.
    fn add_to(self, ops: &Ops, pass: &mut Pass<'_>, stream: Tensor, input: Tensor) -> Outcome {
        ops.add_bias(pass, stream, self.bias)?;
        pass.multiply_add(stream, input.matrix(self.sizes().0), self.matrix.matrix(self.sizes().1))
    }

    /// From the `gradient` of its output, adds to `weight_gradient` and sets `input_gradient`, which
    /// may take the input's place.
    fn backward(
        self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        weight_gradient: Self,
        input: Tensor,
        input_gradient: Tensor,
        gradient: Tensor,
    ) -> Outcome {
        let (inputs, outputs) = self.sizes();
        ops.add_columns(pass, weight_gradient.bias, gradient)?;
        pass.multiply_add(
            weight_gradient.matrix,
            input.matrix(inputs).transposed(),
            gradient.matrix(outputs),
        )?;
        pass.multiply(
            input_gradient,
            gradient.matrix(outputs),
            self.matrix.matrix(outputs).transposed(),
        )
    }
}

/// The activations of one micro-batch within one block.
#[derive(Clone, Copy)]
pub struct Scratch {
    rows: usize,
    pub normed: Tensor,
    qkv: Tensor,
    attended: Tensor,
    /// Two numbers for each row and head, which a GPU keeps for the backward step.
    softmax_stats: Tensor,
    pub hidden: Tensor,
    activated: Tensor,
    /// Only in training: the stream after attention, and later the gradient of `attended`.
    middle: Tensor,
    /// Only in training.
    qkv_gradient: Tensor,
}

impl Scratch {
    pub fn new(sizes: &Sizes, rows: usize, trains: bool, blueprint: &mut Blueprint) -> Self {
        let Sizes { width, hidden, heads, .. } = *sizes;
        let extra = usize::from(trains) * width;
        let columns = [width, 3 * width, width, 2 * heads, hidden, hidden, extra, 3 * extra];
        Self::of(rows, columns.map(|columns| blueprint.tensor(rows * columns)))
    }

    fn of(rows: usize, tensors: [Tensor; 8]) -> Self {
        let [normed, qkv, attended, softmax_stats, hidden, activated, middle, qkv_gradient] =
            tensors;
        Self { rows, normed, qkv, attended, softmax_stats, hidden, activated, middle, qkv_gradient }
    }

    /// For a micro-batch of so many `rows`.
    pub fn cut_to(self, rows: usize) -> Self {
        let Self {
            normed,
            qkv,
            attended,
            softmax_stats,
            hidden,
            activated,
            middle,
            qkv_gradient,
            ..
        } = self;
        let tensors =
            [normed, qkv, attended, softmax_stats, hidden, activated, middle, qkv_gradient];
        Self::of(rows, tensors.map(|tensor| tensor.part(0, tensor.values() / self.rows * rows)))
    }

    /// All of a block but its last map. `stream` gets the attention added.
    fn activate(&self, ops: &Ops, pass: &mut Pass<'_>, block: &Block, stream: Tensor) -> Outcome {
        ops.norm(pass, self.normed, stream, block.first_norm)?;
        block.qkv.apply(pass, self.qkv, self.normed)?;
        ops.add_bias(pass, self.qkv, block.qkv.bias)?;
        ops.attend(pass, self.attended, self.softmax_stats, self.qkv)?;
        block.mix.add_to(ops, pass, stream, self.attended)?;
        ops.norm(pass, self.normed, stream, block.second_norm)?;
        block.up.apply(pass, self.hidden, self.normed)?;
        ops.gelu(pass, self.activated, self.hidden, block.up.bias)
    }

    pub fn forward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        weights: Tensor,
        stream: Tensor,
    ) -> Outcome {
        let block = Block::of(weights, ops.sizes);
        self.activate(ops, pass, &block, stream)?;
        block.down.add_to(ops, pass, stream, self.activated)
    }

    /// `stream` has the block's input and the gradient of its output. Turns that into the gradient of
    /// the input, and adds to the `layer`'s. The activations are computed again first.
    pub fn backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        layer: Variable,
        stream: Variable,
    ) -> Outcome {
        let [block, weight_gradient] =
            [layer.values, layer.gradient].map(|tensor| Block::of(tensor, ops.sizes));
        let Variable { values: input, gradient } = stream;
        let Self {
            normed,
            qkv,
            attended,
            softmax_stats,
            hidden,
            activated,
            middle,
            qkv_gradient,
            ..
        } = *self;
        pass.copy(middle, input)?;
        self.activate(ops, pass, &block, middle)?;

        block.down.backward(ops, pass, weight_gradient.down, activated, activated, gradient)?;
        ops.gelu_backward(pass, activated, hidden, block.up.bias)?;
        block.up.backward(ops, pass, weight_gradient.up, normed, normed, activated)?;
        let norm = Variable::new(block.second_norm, weight_gradient.second_norm);
        ops.norm_backward(pass, norm, Variable::new(middle, gradient), normed, qkv_gradient)?;

        block.mix.backward(ops, pass, weight_gradient.mix, attended, middle, gradient)?;
        ops.attend_backward(pass, qkv_gradient, softmax_stats, qkv, attended, middle)?;
        ops.norm(pass, normed, input, block.first_norm)?;
        block.qkv.backward(ops, pass, weight_gradient.qkv, normed, normed, qkv_gradient)?;
        let norm = Variable::new(block.first_norm, weight_gradient.first_norm);
        ops.norm_backward(pass, norm, stream, normed, softmax_stats)
    }

    /// The same for the final norm, which has no residual stream beside it.
    pub fn norm_backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        layer: Variable,
        stream: Variable,
    ) -> Outcome {
        pass.copy(self.normed, stream.gradient)?;
        pass.zero(stream.gradient)?;
        ops.norm_backward(pass, layer, stream, self.normed, self.softmax_stats)
    }
}
