//! One transformer block on one micro-batch, forward and backward.

use hetrun::{Blueprint, Pass, Tensor};

use super::config::Sizes;
use super::ops::{Attention, Ops, Outcome, Rows, Variable};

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

    /// Sets `output` to the `residual` stream plus the map of `input`.
    fn add_to(
        self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        output: Tensor,
        residual: Tensor,
        input: Tensor,
    ) -> Outcome {
        ops.add_bias(pass, output, residual, self.bias)?;
        pass.multiply_add(output, input.matrix(self.sizes().0), self.matrix.matrix(self.sizes().1))
    }

    /// From the `gradient` of its output, adds to the matrix's in `weight_gradient`, and puts that of
    /// the input in `input_gradient`, which may take the input's place. Leaves out the bias.
    fn backward(
        self,
        pass: &mut Pass<'_>,
        weight_gradient: Self,
        input: Tensor,
        input_gradient: Tensor,
        gradient: Tensor,
    ) -> Outcome {
        let (inputs, outputs) = self.sizes();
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

/// The activations of some rows within one block. The backward step overwrites them.
#[derive(Clone, Copy)]
pub struct Activations {
    rows: usize,
    /// If not, all blocks share them, and the backward step computes them again.
    are_kept: bool,
    /// Each norm's output. Unless they are kept, the two are one tensor.
    first_normed: Tensor,
    second_normed: Tensor,
    attention: Attention,
    /// The stream after attention.
    middle: Tensor,
    pub hidden: Tensor,
    activated: Tensor,
}

impl Activations {
    fn new(rows: usize, columns: [usize; 8], blueprint: &mut Blueprint) -> Self {
        let [first_normed, second_normed, qkv, softmax_stats, output, middle, hidden, activated] =
            columns.map(|columns| blueprint.tensor(rows * columns));
        let attention = Attention { qkv, softmax_stats, output };
        Self {
            rows,
            are_kept: false,
            first_normed,
            second_normed,
            attention,
            middle,
            hidden,
            activated,
        }
    }

    /// Those that one block keeps for the backward step.
    pub fn kept(
        &Sizes { width, hidden, heads, .. }: &Sizes,
        rows: usize,
        blueprint: &mut Blueprint,
    ) -> Self {
        let columns = [width, width, 3 * width, 2 * heads, width, width, hidden, hidden];
        Self { are_kept: true, ..Self::new(rows, columns, blueprint) }
    }

    /// Those that all layers share.
    pub fn passing(sizes: &Sizes, rows: usize, trains: bool, blueprint: &mut Blueprint) -> Self {
        let Sizes { width, hidden, heads, .. } = *sizes;
        let middle = usize::from(trains) * width;
        let own = Self::new(
            rows,
            [width, 0, 3 * width, 2 * heads, width, middle, hidden, hidden],
            blueprint,
        );
        // Without a backward step, nothing needs the queries once attention is over.
        let middle = if trains { own.middle } else { own.attention.qkv.part(0, rows * width) };
        Self { second_normed: own.first_normed, middle, ..own }
    }

    /// As much as the final norm needs.
    pub fn of_norm(sizes: &Sizes, rows: usize, blueprint: &mut Blueprint) -> Self {
        Self::new(rows, [sizes.width, 0, 0, 0, 0, 0, 0, 0], blueprint)
    }

    /// Those of some of its `rows`, which are whole windows.
    pub fn of(self, rows: Rows) -> Self {
        let cut = |tensor: Tensor| rows.of(tensor, tensor.values() / self.rows);
        let Attention { qkv, softmax_stats, output } = self.attention;
        Self {
            rows: rows.count,
            are_kept: self.are_kept,
            first_normed: cut(self.first_normed),
            second_normed: cut(self.second_normed),
            attention: Attention {
                qkv: cut(qkv),
                softmax_stats: cut(softmax_stats),
                output: cut(output),
            },
            middle: cut(self.middle),
            hidden: cut(self.hidden),
            activated: cut(self.activated),
        }
    }

    /// All of a block but its last map.
    fn compute(&self, ops: &Ops, pass: &mut Pass<'_>, block: &Block, input: Tensor) -> Outcome {
        ops.norm(pass, self.first_normed, input, block.first_norm)?;
        block.qkv.apply(pass, self.attention.qkv, self.first_normed)?;
        ops.attend(pass, self.attention, block.qkv.bias)?;
        block.mix.add_to(ops, pass, self.middle, input, self.attention.output)?;
        ops.norm(pass, self.second_normed, self.middle, block.second_norm)?;
        block.up.apply(pass, self.hidden, self.second_normed)?;
        ops.gelu(pass, self.activated, self.hidden, block.up.bias)
    }

    /// The block's `output` may take the place of its `input`.
    pub fn forward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        weights: Tensor,
        input: Tensor,
        output: Tensor,
    ) -> Outcome {
        let block = Block::of(weights, ops.sizes);
        self.compute(ops, pass, &block, input)?;
        block.down.add_to(ops, pass, output, self.middle, self.activated)
    }

    /// `stream` has the block's input and the gradient of its output. Turns that into the gradient of
    /// the input, and adds to the `layer`'s. `spare` is as large as the queries, keys and values.
    pub fn backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        layer: Variable,
        stream: Variable,
        spare: Tensor,
    ) -> Outcome {
        let [block, sums] =
            [layer.values, layer.gradient].map(|tensor| Block::of(tensor, ops.sizes));
        let Variable { values: input, gradient } = stream;
        let Self { first_normed, second_normed, attention, middle, hidden, activated, .. } = *self;
        if !self.are_kept {
            self.compute(ops, pass, &block, input)?;
        }

        ops.add_columns(pass, sums.down.bias, gradient)?;
        block.down.backward(pass, sums.down, activated, activated, gradient)?;
        ops.gelu_backward(pass, activated, hidden, Variable::new(block.up.bias, sums.up.bias))?;
        block.up.backward(pass, sums.up, second_normed, second_normed, activated)?;
        let norm = Variable::new(block.second_norm, sums.second_norm);
        ops.norm_backward(pass, norm, Variable::new(middle, gradient), second_normed, spare)?;

        ops.add_columns(pass, sums.mix.bias, gradient)?;
        block.mix.backward(pass, sums.mix, attention.output, middle, gradient)?;
        ops.attend_backward(pass, spare, attention, block.qkv.bias, middle)?;
        if !self.are_kept {
            ops.norm(pass, first_normed, input, block.first_norm)?;
        }
        ops.add_columns(pass, sums.qkv.bias, spare)?;
        block.qkv.backward(pass, sums.qkv, first_normed, first_normed, spare)?;
        let norm = Variable::new(block.first_norm, sums.first_norm);
        ops.norm_backward(pass, norm, stream, first_normed, spare)
    }

    /// Takes the `stream` through the final norm.
    pub fn norm_forward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        weights: Tensor,
        stream: Tensor,
    ) -> Outcome {
        ops.norm(pass, self.first_normed, stream, weights)?;
        pass.copy(stream, self.first_normed)
    }

    /// As [`Self::backward`] for the final norm, which has no residual stream beside it.
    pub fn norm_backward(
        &self,
        ops: &Ops,
        pass: &mut Pass<'_>,
        layer: Variable,
        stream: Variable,
        spare: Tensor,
    ) -> Outcome {
        pass.copy(self.first_normed, stream.gradient)?;
        pass.zero(stream.gradient)?;
        ops.norm_backward(pass, layer, stream, self.first_normed, spare)
    }
}
