//! One transformer block on one micro-batch, forward and backward.

use hetrun::{Blueprint, Pass, Tensor};

use super::config::Sizes;
use super::ops::Ops;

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
    fn apply(self, pass: &mut Pass<'_>, output: Tensor, input: Tensor) -> Result<(), String> {
        pass.multiply(output, input.matrix(self.sizes().0), self.matrix.matrix(self.sizes().1))
    }

    /// Adds the map of `input` to the residual `stream`.
    fn add_to(
        self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        stream: Tensor,
        input: Tensor,
    ) -> Result<(), String> {
        ops.add_bias(pass, stream, self.bias)?;
        pass.multiply_add(stream, input.matrix(self.sizes().0), self.matrix.matrix(self.sizes().1))
    }

    /// From the `slopes` of its output, adds to `gradient` and sets the slopes of its `input`, which
    /// may take the input's place.
    fn backward(
        self,
        (ops, pass): (&Ops, &mut Pass<'_>),
        gradient: Self,
        [input, input_slopes, slopes]: [Tensor; 3],
    ) -> Result<(), String> {
        let (inputs, outputs) = self.sizes();
        ops.add_columns(pass, gradient.bias, slopes)?;
        pass.multiply_add(
            gradient.matrix,
            input.matrix(inputs).transposed(),
            slopes.matrix(outputs),
        )?;
        pass.multiply(
            input_slopes,
            slopes.matrix(outputs),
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
    notes: Tensor,
    pub hidden: Tensor,
    activated: Tensor,
    /// Only in training: the stream after attention, and later the slopes of `attended`.
    middle: Tensor,
    /// Only in training.
    qkv_slopes: Tensor,
}

impl Scratch {
    pub fn new(sizes: &Sizes, rows: usize, trains: bool, blueprint: &mut Blueprint) -> Self {
        let Sizes { width, hidden, heads, .. } = *sizes;
        let extra = usize::from(trains) * width;
        let columns = [width, 3 * width, width, 2 * heads, hidden, hidden, extra, 3 * extra];
        Self::of(rows, columns.map(|columns| blueprint.tensor(rows * columns)))
    }

    fn of(rows: usize, tensors: [Tensor; 8]) -> Self {
        let [normed, qkv, attended, notes, hidden, activated, middle, qkv_slopes] = tensors;
        Self { rows, normed, qkv, attended, notes, hidden, activated, middle, qkv_slopes }
    }

    /// For a micro-batch of so many `rows`.
    pub fn cut_to(self, rows: usize) -> Self {
        let Self { normed, qkv, attended, notes, hidden, activated, middle, qkv_slopes, .. } = self;
        let tensors = [normed, qkv, attended, notes, hidden, activated, middle, qkv_slopes];
        Self::of(rows, tensors.map(|tensor| tensor.part(0, tensor.values() / self.rows * rows)))
    }

    /// All of a block but its last map. `stream` gets the attention added.
    fn activate(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        block: &Block,
        stream: Tensor,
    ) -> Result<(), String> {
        ops.norm(pass, self.normed, stream, block.first_norm)?;
        block.qkv.apply(pass, self.qkv, self.normed)?;
        ops.add_bias(pass, self.qkv, block.qkv.bias)?;
        ops.attend(pass, self.attended, self.notes, self.qkv)?;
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
    ) -> Result<(), String> {
        let block = Block::of(weights, ops.sizes);
        self.activate(ops, pass, &block, stream)?;
        block.down.add_to(ops, pass, stream, self.activated)
    }

    /// Turns the `slopes` of the block's output into those of its `input`, and adds to the gradient.
    /// The activations are computed again first.
    pub fn backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        layer: [Tensor; 2],
        [input, slopes]: [Tensor; 2],
    ) -> Result<(), String> {
        let [block, gradient] = layer.map(|tensor| Block::of(tensor, ops.sizes));
        let Self { normed, qkv, attended, notes, hidden, activated, middle, qkv_slopes, .. } =
            *self;
        pass.copy(middle, input)?;
        self.activate(ops, pass, &block, middle)?;

        block.down.backward((ops, pass), gradient.down, [activated, activated, slopes])?;
        ops.gelu_backward(pass, activated, hidden, block.up.bias)?;
        block.up.backward((ops, pass), gradient.up, [normed, normed, activated])?;
        let norm = [block.second_norm, gradient.second_norm];
        ops.norm_backward(pass, norm, [middle, slopes], normed, qkv_slopes)?;

        block.mix.backward((ops, pass), gradient.mix, [attended, middle, slopes])?;
        ops.attend_backward(pass, [qkv_slopes, notes], [qkv, attended, middle])?;
        ops.norm(pass, normed, input, block.first_norm)?;
        block.qkv.backward((ops, pass), gradient.qkv, [normed, normed, qkv_slopes])?;
        ops.norm_backward(
            pass,
            [block.first_norm, gradient.first_norm],
            [input, slopes],
            normed,
            notes,
        )
    }

    /// The same for the final norm, which has no residual stream beside it.
    pub fn norm_backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        layer: [Tensor; 2],
        [input, slopes]: [Tensor; 2],
    ) -> Result<(), String> {
        pass.copy(self.normed, slopes)?;
        pass.zero(slopes)?;
        ops.norm_backward(pass, layer, [input, slopes], self.normed, self.notes)
    }
}
