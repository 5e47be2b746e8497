//! GPT-2's operations other than products. On a CPU each runs `cpu.rs` or `attention.rs`, and on a GPU
//! `kernels.c` or `attention.c`.
//!
//! A `gradient` is that of the loss by some activations, and `upstream` that by an operation's output.

use hetrun::{Argument, Blueprint, Launch, Pass, Tensor};

use super::config::Sizes;
use super::{attention, cpu};

/// The threads of a group in every kernel.
const GROUP_THREADS: usize = 128;
/// The rows that a thread goes down in one column.
const BAND_ROWS: usize = 64;
/// The side of the squares of `attention.c`.
const ATTENTION_TILE: usize = 64;

/// What the methods of [`Pass`] return, and `Model::pass` too.
pub type Outcome<T = ()> = Result<T, String>;

/// Weights or activations, with the gradient of the loss by them.
#[derive(Clone, Copy)]
pub struct Variable {
    pub values: Tensor,
    pub gradient: Tensor,
}

impl Variable {
    pub fn new(values: Tensor, gradient: Tensor) -> Self {
        Self { values, gradient }
    }
}

/// Consecutive rows, such as those of a micro-batch within its pass.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: usize,
    pub count: usize,
}

impl Rows {
    /// Their part of a tensor with so many `columns`.
    pub fn of(self, tensor: Tensor, columns: usize) -> Tensor {
        tensor.part(self.start * columns, self.count * columns)
    }
}

/// What attention leaves for its backward step.
#[derive(Clone, Copy)]
pub struct Attention {
    /// The queries, keys and values. A CPU adds their bias in place, and a GPU whenever it reads them.
    pub qkv: Tensor,
    /// Two numbers for each row and head, which only a GPU uses.
    pub softmax_stats: Tensor,
    pub output: Tensor,
}

pub struct Ops {
    pub sizes: Sizes,
    pub window_rows: usize,
    /// Where a GPU puts each column's sum over each band of rows.
    band_sums: Tensor,
}

fn by_rows(rows: usize) -> Launch {
    Launch::new(rows, GROUP_THREADS)
}

/// Runs a kernel that has a thread for each column in each band of rows. The first of `tensors` is a
/// matrix of so many `columns`. The kernel also gets those, and the number of rows.
fn launch_by_bands(pass: &mut Pass<'_>, name: &str, tensors: &[Tensor], columns: usize) -> Outcome {
    let rows = tensors[0].values() / columns;
    let groups = rows.div_ceil(BAND_ROWS) * columns.div_ceil(GROUP_THREADS);
    let arguments: Vec<_> =
        tensors.iter().map(|it| Argument::from(*it)).chain([columns.into(), rows.into()]).collect();
    pass.launch(name, Launch::new(groups, GROUP_THREADS), &arguments)
}

impl Ops {
    /// Registers the kernels, and the memory for a backward step on so many `rows`.
    pub fn new(sizes: Sizes, window_rows: usize, rows: usize, blueprint: &mut Blueprint) -> Self {
        let Sizes { width, hidden, heads, epsilon, .. } = sizes;
        let head = width / heads;
        let scale = attention::scale(head);
        // Then each head's columns start at a multiple of 16 bytes, in the weights too.
        let is_aligned = u8::from(head.is_multiple_of(4) && hidden.is_multiple_of(4));
        blueprint.gpu_source(format!(
            "#define WIDTH {width}\n#define HEADS {heads}\n#define HEAD {head}\n#define EPSILON {epsilon:e}f\n\
             #define SCALE {scale:e}f\n#define IS_ALIGNED {is_aligned}\n#define THREADS {GROUP_THREADS}\n\
             #define BAND_ROWS {BAND_ROWS}\n#define TILE {ATTENTION_TILE}\n#line 1\n{}\n#line 1\n{}",
            include_str!("kernels.c"),
            include_str!("attention.c")
        ));
        let band_sums = blueprint.tensor(rows.div_ceil(BAND_ROWS) * hidden.max(3 * width));
        Self { sizes, window_rows, band_sums }
    }

    /// As `launch_by_bands`, for a kernel that also adds its columns to `sums`, which it gets last.
    fn launch_summing(
        &self,
        pass: &mut Pass<'_>,
        name: &str,
        tensors: &[Tensor],
        columns: usize,
        sums: Tensor,
    ) -> Outcome {
        let bands = (tensors[0].values() / columns).div_ceil(BAND_ROWS);
        if bands == 1 {
            return launch_by_bands(pass, name, &[tensors, &[sums]].concat(), columns);
        }
        let band_sums = self.band_sums.part(0, bands * sums.values());
        launch_by_bands(pass, name, &[tensors, &[band_sums]].concat(), columns)?;
        pass.launch(
            "add_bands",
            by_rows(sums.values()),
            &[sums.into(), band_sums.into(), bands.into()],
        )
    }

    pub fn norm(
        &self,
        pass: &mut Pass<'_>,
        output: Tensor,
        input: Tensor,
        norm: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            let rows = input.values() / self.sizes.width;
            return pass.launch(
                "norm_rows",
                by_rows(rows),
                &[output.into(), input.into(), norm.into()],
            );
        }
        pass.on_cpu([output], [input, norm], |[output], [input, norm]| {
            cpu::norm(output, input, norm, self.sizes.epsilon)
        })
    }

    /// From the `upstream` gradient, adds to the gradients of a `norm` and of its `input`.
    /// `spare` has room for two numbers a row.
    pub fn norm_backward(
        &self,
        pass: &mut Pass<'_>,
        norm: Variable,
        input: Variable,
        upstream: Tensor,
        spare: Tensor,
    ) -> Outcome {
        let Sizes { width, epsilon, .. } = self.sizes;
        let Variable { values: norm, gradient: weight_gradient } = norm;
        let Variable { values: input, gradient } = input;
        let rows = input.values() / width;
        let moments = spare.part(0, 2 * rows);
        if pass.is_gpu() {
            pass.launch(
                "norm_backward",
                by_rows(rows),
                &[gradient, moments, upstream, input, norm].map(Into::into),
            )?;
            let tensors = [upstream, input, moments];
            return self.launch_summing(pass, "sum_norm_columns", &tensors, width, weight_gradient);
        }
        self.add_columns(pass, weight_gradient.part(width, width), upstream)?;
        let gains = weight_gradient.part(0, width);
        pass.on_cpu([gradient, moments, gains], [upstream, input, norm], |written, read| {
            cpu::norm_backward(written, read, epsilon)
        })
    }

    /// Sets each row of `output` to that of `input` plus `bias`.
    pub fn add_bias(
        &self,
        pass: &mut Pass<'_>,
        output: Tensor,
        input: Tensor,
        bias: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            return launch_by_bands(pass, "add_bias", &[output, input, bias], bias.values());
        }
        pass.on_cpu([output], [input, bias], |[output], [input, bias]| {
            cpu::add_bias(output, Some(input), bias)
        })
    }

    /// Adds all `rows` to `sums`.
    pub fn add_columns(&self, pass: &mut Pass<'_>, sums: Tensor, rows: Tensor) -> Outcome {
        if pass.is_gpu() {
            return self.launch_summing(pass, "sum_columns", &[rows], sums.values(), sums);
        }
        pass.on_cpu([sums], [rows], |[sums], [rows]| cpu::add_columns(sums, rows))
    }

    /// The activation of `input` plus `bias`.
    pub fn gelu(
        &self,
        pass: &mut Pass<'_>,
        output: Tensor,
        input: Tensor,
        bias: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            return launch_by_bands(pass, "gelu", &[output, input, bias], bias.values());
        }
        pass.on_cpu([output], [input, bias], |[output], [input, bias]| {
            cpu::gelu::<false>(output, input, bias)
        })
    }

    /// Turns the `gradient` of its output into that of its input, and adds to that of the `bias`.
    pub fn gelu_backward(
        &self,
        pass: &mut Pass<'_>,
        gradient: Tensor,
        input: Tensor,
        bias: Variable,
    ) -> Outcome {
        let Variable { values: bias, gradient: sums } = bias;
        if pass.is_gpu() {
            return self.launch_summing(
                pass,
                "gelu_backward",
                &[gradient, input, bias],
                bias.values(),
                sums,
            );
        }
        pass.on_cpu([gradient], [input, bias], |[gradient], [input, bias]| {
            cpu::gelu::<true>(gradient, input, bias)
        })?;
        self.add_columns(pass, sums, gradient)
    }

    /// Runs a kernel of `attention.c`, which has a group for each square of each head in each window.
    fn launch_by_heads(
        &self,
        pass: &mut Pass<'_>,
        name: &str,
        attention: Attention,
        others: &[Tensor],
    ) -> Outcome {
        let (Sizes { width, heads, .. }, Attention { qkv, softmax_stats, output }) =
            (self.sizes, attention);
        let windows = output.values() / width / self.window_rows;
        let squares =
            self.window_rows.div_ceil(ATTENTION_TILE) * (width / heads).div_ceil(ATTENTION_TILE);
        let tensors = [&[qkv, softmax_stats], others].concat().into_iter().map(Argument::from);
        let arguments: Vec<_> = tensors.chain([self.window_rows.into()]).collect();
        pass.launch(name, Launch::new(windows * heads * squares, GROUP_THREADS), &arguments)
    }

    /// Causal attention within each window. The queries, keys and values still lack their `bias`.
    pub fn attend(&self, pass: &mut Pass<'_>, attention: Attention, bias: Tensor) -> Outcome {
        if pass.is_gpu() {
            return self.launch_by_heads(pass, "attend", attention, &[bias, attention.output]);
        }
        pass.on_cpu([attention.output, attention.qkv], [bias], |[output, qkv], [bias]| {
            cpu::add_bias(qkv, None, bias);
            attention::forward(&self.sizes, self.window_rows, output, qkv)
        })
    }

    /// Sets the `gradient` of the queries, keys and values from the `upstream` one of the output.
    pub fn attend_backward(
        &self,
        pass: &mut Pass<'_>,
        gradient: Tensor,
        attention: Attention,
        bias: Tensor,
        upstream: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            let tensors = [bias, gradient, upstream, attention.output];
            self.launch_by_heads(pass, "query_gradient", attention, &tensors)?;
            return self.launch_by_heads(pass, "key_value_gradient", attention, &tensors[..3]);
        }
        pass.on_cpu([gradient], [attention.qkv, upstream], |[gradient], [qkv, upstream]| {
            attention::backward(&self.sizes, self.window_rows, gradient, qkv, upstream)
        })
    }

    /// Takes the `logits` of the tokens from `first` on into each row's running softmax.
    pub fn scan(
        &self,
        pass: &mut Pass<'_>,
        scans: Tensor,
        logits: Tensor,
        targets: Tensor,
        first: usize,
    ) -> Outcome {
        if pass.is_gpu() {
            let columns = logits.values() / targets.values();
            let arguments =
                [scans.into(), logits.into(), targets.into(), columns.into(), first.into()];
            return pass.launch("scan", by_rows(targets.values()), &arguments);
        }
        pass.on_cpu([scans], [logits, targets], |[scans], [logits, targets]| {
            cpu::scan(scans, logits, targets, first)
        })
    }

    /// Turns those `logits` into their gradient, for a loss times `scale`.
    pub fn softmax_backward(
        &self,
        pass: &mut Pass<'_>,
        logits: Tensor,
        scans: Tensor,
        targets: Tensor,
        first: usize,
        scale: f32,
    ) -> Outcome {
        if pass.is_gpu() {
            let columns = logits.values() / targets.values();
            let arguments = [
                logits.into(),
                scans.into(),
                targets.into(),
                columns.into(),
                first.into(),
                scale.into(),
            ];
            return pass.launch("softmax_backward", by_rows(targets.values()), &arguments);
        }
        pass.on_cpu([logits], [scans, targets], |[logits], [scans, targets]| {
            cpu::softmax_backward(logits, scans, targets, first, scale)
        })
    }
}
