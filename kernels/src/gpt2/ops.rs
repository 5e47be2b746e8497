//! GPT-2's operations other than products. Each runs `cpu.rs` or `kernels.c`, as the device needs.
//!
//! A `gradient` is that of the loss by some activations, and `upstream` that by an operation's output.

use hetrun::{Launch, Pass, Tensor};

use super::config::Sizes;
use super::{attention, cpu};

/// The threads of a group that takes one row, or 32 columns.
const GROUP_THREADS: usize = 128;
const GROUP_COLUMNS: usize = 32;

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

pub struct Ops {
    pub sizes: Sizes,
    pub window_rows: usize,
}

fn by_rows(rows: usize) -> Launch {
    Launch::new(rows, GROUP_THREADS)
}

fn by_columns(columns: usize) -> Launch {
    Launch::new(columns.div_ceil(GROUP_COLUMNS), GROUP_THREADS)
}

impl Ops {
    pub fn gpu_source(&self) -> String {
        let Sizes { width, heads, epsilon, .. } = self.sizes;
        let head = width / heads;
        let scale = attention::scale(head);
        format!(
            "#define WIDTH {width}\n#define HEADS {heads}\n#define HEAD {head}\n#define EPSILON {epsilon:e}f\n\
             #define SCALE {scale:e}f\n#define THREADS {GROUP_THREADS}\n#define COLUMNS {GROUP_COLUMNS}\n#line 1\n{}",
            include_str!("kernels.c")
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
        let (rows, gains) = (input.values() / width, weight_gradient.part(0, width));
        let moments = spare.part(0, 2 * rows);
        self.add_columns(pass, weight_gradient.part(width, width), upstream)?;
        if pass.is_gpu() {
            pass.launch(
                "norm_backward",
                by_rows(rows),
                &[gradient, moments, upstream, input, norm].map(Into::into),
            )?;
            let arguments =
                [gains.into(), upstream.into(), input.into(), moments.into(), rows.into()];
            return pass.launch("add_gain_gradient", by_columns(width), &arguments);
        }
        pass.on_cpu([gradient, moments, gains], [upstream, input, norm], |written, read| {
            cpu::norm_backward(written, read, epsilon)
        })
    }

    /// Adds `bias` to each of `rows`.
    pub fn add_bias(&self, pass: &mut Pass<'_>, rows: Tensor, bias: Tensor) -> Outcome {
        if pass.is_gpu() {
            let arguments = [rows.into(), bias.into(), bias.values().into()];
            return pass.launch("add_bias", by_rows(rows.values() / bias.values()), &arguments);
        }
        pass.on_cpu([rows], [bias], |[rows], [bias]| cpu::add_bias(rows, bias))
    }

    /// Adds all `rows` to `sums`.
    pub fn add_columns(&self, pass: &mut Pass<'_>, sums: Tensor, rows: Tensor) -> Outcome {
        let (columns, count) = (sums.values(), rows.values() / sums.values());
        if pass.is_gpu() {
            let arguments = [sums.into(), rows.into(), columns.into(), count.into()];
            return pass.launch("add_columns", by_columns(columns), &arguments);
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
        self.gelu_either_way::<false>(pass, output, input, bias)
    }

    /// Turns the `gradient` of its output into that of its input.
    pub fn gelu_backward(
        &self,
        pass: &mut Pass<'_>,
        gradient: Tensor,
        input: Tensor,
        bias: Tensor,
    ) -> Outcome {
        self.gelu_either_way::<true>(pass, gradient, input, bias)
    }

    fn gelu_either_way<const BACKWARD: bool>(
        &self,
        pass: &mut Pass<'_>,
        values: Tensor,
        input: Tensor,
        bias: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            let arguments = [
                values.into(),
                input.into(),
                bias.into(),
                bias.values().into(),
                usize::from(BACKWARD).into(),
            ];
            return pass.launch("gelu", by_rows(input.values() / bias.values()), &arguments);
        }
        pass.on_cpu([values], [input, bias], |[values], [input, bias]| {
            cpu::gelu::<BACKWARD>(values, input, bias)
        })
    }

    /// Runs a kernel that has a thread for each row and head.
    fn launch_by_heads(
        &self,
        pass: &mut Pass<'_>,
        name: &str,
        qkv: Tensor,
        others: &[Tensor],
    ) -> Outcome {
        let count = qkv.values() / (3 * self.sizes.width) * self.sizes.heads;
        let tensors = [&[qkv], others].concat().into_iter().map(Into::into);
        let arguments: Vec<_> = tensors.chain([self.window_rows.into(), count.into()]).collect();
        pass.launch(name, Launch::new(count.div_ceil(GROUP_THREADS), GROUP_THREADS), &arguments)
    }

    /// Causal attention within each window.
    pub fn attend(
        &self,
        pass: &mut Pass<'_>,
        output: Tensor,
        softmax_stats: Tensor,
        qkv: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            return self.launch_by_heads(pass, "attend", qkv, &[output, softmax_stats]);
        }
        pass.on_cpu([output], [qkv], |[output], [qkv]| {
            attention::forward(&self.sizes, self.window_rows, output, qkv)
        })
    }

    /// Sets the `gradient` of `qkv` from the `upstream` one of the `output`.
    pub fn attend_backward(
        &self,
        pass: &mut Pass<'_>,
        gradient: Tensor,
        softmax_stats: Tensor,
        qkv: Tensor,
        output: Tensor,
        upstream: Tensor,
    ) -> Outcome {
        if pass.is_gpu() {
            self.launch_by_heads(
                pass,
                "query_gradient",
                qkv,
                &[gradient, upstream, softmax_stats, output],
            )?;
            self.launch_by_heads(pass, "key_gradient", qkv, &[gradient, upstream, softmax_stats])?;
            return self.launch_by_heads(
                pass,
                "value_gradient",
                qkv,
                &[gradient, upstream, softmax_stats],
            );
        }
        pass.on_cpu([gradient], [qkv, upstream], |[gradient], [qkv, upstream]| {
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
