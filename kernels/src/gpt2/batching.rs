//! How many windows a device takes at once, and whether it keeps their activations.

use hetrun::Room;

/// A micro-batch has about this many tokens on a CPU: enough for a fast product.
const MICRO_BATCH_TOKENS: usize = 512;
/// The tokens that share one trip through the layers.
const PASS_TOKENS: usize = 4096;
/// A GPU with the room takes so many in a pass, and as one micro-batch.
const GPU_TOKENS: usize = 16384;
/// Each pass hands over a whole gradient. On a CPU, that costs a shorter pass more than keeping saves.
const CPU_KEPT_TOKENS_MIN: usize = 1024;

/// One way to take a round's windows through the layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batching {
    /// The windows that go through a layer at once.
    pub micro_batch: usize,
    /// The windows in a pass: whole micro-batches.
    pub pass: usize,
    /// If not, the backward pass computes each block's activations and the logits again.
    pub keeps_activations: bool,
    /// With two, one layer's gradient can leave a GPU while the next is computed.
    pub weight_gradients: usize,
}

/// What the choice depends on, beside the device.
#[derive(Clone, Copy)]
pub struct Windows {
    pub count: usize,
    pub context: usize,
    /// `--micro-batch-size`.
    pub stated_micro_batch: Option<usize>,
}

impl Windows {
    fn batching(self, micro_batch_tokens: usize, pass_tokens: usize) -> Batching {
        let usual = micro_batch_tokens.div_ceil(self.context);
        let micro_batch = self.stated_micro_batch.unwrap_or(usual).min(self.count);
        let most = pass_tokens / self.context / micro_batch;
        let pass = most.clamp(1, self.count.div_ceil(micro_batch)) * micro_batch;
        Batching { micro_batch, pass, keeps_activations: false, weight_gradients: 1 }
    }

    /// The way that every device can fall back on. A reproducible job keeps to its micro-batch, which
    /// its checkpoints record.
    pub fn least(self) -> Batching {
        self.batching(MICRO_BATCH_TOKENS, PASS_TOKENS)
    }

    fn on_gpu(self, tokens: usize, pass_tokens: usize, is_reproducible: bool) -> Batching {
        let tokens = if is_reproducible { MICRO_BATCH_TOKENS } else { tokens };
        Batching { weight_gradients: 2, ..self.batching(tokens, pass_tokens) }
    }

    /// The most windows in a GPU's pass.
    pub fn gpu_pass(self, is_reproducible: bool) -> usize {
        self.on_gpu(GPU_TOKENS, GPU_TOKENS, is_reproducible).pass
    }

    /// The ways that may be faster than the least on a device, the fastest first.
    pub fn faster(self, room: &Room<'_>, trains: bool) -> Vec<Batching> {
        let halving = |most: usize, least: usize| {
            (0..).map(move |halves| most >> halves).take_while(move |tokens| *tokens >= least)
        };
        let on_gpu = |tokens, pass_tokens| self.on_gpu(tokens, pass_tokens, room.is_reproducible());
        let mut ways = Vec::new();
        if trains && !room.is_offloaded() {
            match room.is_gpu() {
                true => ways.extend(halving(GPU_TOKENS, PASS_TOKENS).map(|it| on_gpu(it, it))),
                false => {
                    let passes = halving(PASS_TOKENS, CPU_KEPT_TOKENS_MIN);
                    ways.extend(passes.map(|tokens| self.batching(MICRO_BATCH_TOKENS, tokens)));
                }
            }
            ways.iter_mut().for_each(|way| way.keeps_activations = true);
        }
        if room.is_gpu() {
            // A pass takes less memory for a token than a micro-batch does, so it may be longer.
            let pass_tokens = |tokens: usize| (4 * tokens).clamp(PASS_TOKENS, GPU_TOKENS);
            ways.extend(
                halving(GPU_TOKENS, MICRO_BATCH_TOKENS).map(|it| on_gpu(it, pass_tokens(it))),
            );
        }
        ways.dedup();
        ways
    }
}
