//! A model's sizes, from `config.json`, and the order of its parameters.

use std::fmt;

use hetrun::Error;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// No size may pass this. A token is then exact as an `f32`.
const SIZE_MAX: u64 = 1 << 24;
const BLOCKS_MAX: usize = 4096;
/// The names of the one activation, GELU with the tanh approximation.
const ACTIVATIONS: [&str; 3] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"];

/// Other names of sizes. As in `transformers`, such a name wins over GPT-2's own.
const ALIASES: [(&str, &str); 4] = [
    ("n_embd", "hidden_size"),
    ("n_positions", "max_position_embeddings"),
    ("n_head", "num_attention_heads"),
    ("n_layer", "num_hidden_layers"),
];
/// The key that says whether the embedding also serves as the head.
pub const TIED_KEY: &str = "tie_word_embeddings";
/// The table that turns the last activations into logits, in a model that has its own.
pub const HEAD: &str = "lm_head.weight";

/// The tensors before the blocks, and those of each block.
pub const TABLES: usize = 2;
pub const BLOCK_TENSORS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sizes {
    pub vocabulary: usize,
    pub positions: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub blocks: usize,
    pub epsilon: f32,
    /// Whether [`HEAD`] is a tensor apart from the embedding. Checkpoints show that by the number of
    /// their tensors.
    #[serde(skip)]
    pub has_own_head: bool,
}

impl Sizes {
    /// What is left out has the value that `transformers` gives it.
    pub fn of(config: &Map<String, Value>) -> Result<Self, Error> {
        let given = |name: &str| config.get(name).filter(|value| !value.is_null());
        let key = |name: &'static str| {
            let alias = ALIASES.iter().find(|(own, alias)| *own == name && given(alias).is_some());
            alias.map_or(name, |(_, alias)| *alias)
        };
        match given("model_type") {
            Some(kind) if kind != "gpt2" => {
                return Err(Error::input(format!(
                    "the architecture is {kind}, and hetrun gpt2 runs only \"gpt2\""
                )));
            }
            None if given(key("n_embd")).is_none() => {
                return Err(Error::input("it names no model_type"));
            }
            _ => {}
        }
        let fixed = [
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("add_cross_attention", json!(false)),
            ("is_causal", json!(true)),
            ("per_layer_config", json!({})),
            ("quantization_config", json!({})),
            ("pruned_heads", json!({})),
        ];
        let unusual = fixed
            .iter()
            .find_map(|(name, usual)| Some((*name, given(name).filter(|it| *it != usual)?)));
        let activation =
            given("activation_function").filter(|it| !ACTIVATIONS.iter().any(|name| *it == name));
        if let Some((name, value)) = unusual.or(activation.map(|it| ("activation_function", it))) {
            return Err(Error::input(format!(
                "{name} is {value}, which is another architecture than GPT-2's own"
            )));
        }
        if let Some(class) = given("auto_map").and_then(|map| map.get("AutoModelForCausalLM")) {
            return Err(Error::input(format!(
                "auto_map names {class}, code of the model's own that hetrun cannot run"
            )));
        }
        let is_tied = given(TIED_KEY).map_or(Some(true), Value::as_bool);
        let size = |name: &'static str, usual: usize| match given(key(name)) {
            None => Ok(usual),
            Some(value) => match value.as_u64() {
                Some(size @ 1..=SIZE_MAX) => Ok(size as usize),
                _ => Err(Error::input(format!(
                    "{} is {value}, not a whole number from 1 to {SIZE_MAX}",
                    key(name)
                ))),
            },
        };
        let epsilon = given("layer_norm_epsilon").map_or(Some(1e-5), Value::as_f64);
        let epsilon = epsilon.filter(|it| (0.0..=1.0).contains(it));
        let width = size("n_embd", 768)?;
        let sizes = Self {
            vocabulary: size("vocab_size", 50257)?,
            positions: size("n_positions", 1024)?,
            width,
            hidden: size("n_inner", 4 * width)?,
            heads: size("n_head", 12)?,
            blocks: size("n_layer", 12)?,
            epsilon: epsilon
                .ok_or_else(|| Error::input("layer_norm_epsilon is not a number from 0 to 1"))?
                as f32,
            has_own_head: !is_tied
                .ok_or_else(|| Error::input(format!("{TIED_KEY} is not true or false")))?,
        };
        if !width.is_multiple_of(sizes.heads) {
            return Err(Error::input(format!(
                "{} is {width}, which {} heads cannot share",
                key("n_embd"),
                sizes.heads
            )));
        } else if sizes.blocks > BLOCKS_MAX {
            return Err(Error::input(format!(
                "{} is {}, and the most is {BLOCKS_MAX}",
                key("n_layer"),
                sizes.blocks
            )));
        }
        Ok(sizes)
    }

    /// The name and shape of each tensor of a block, in the order in which they lie.
    pub fn block_tensors(&self) -> [(&'static str, Vec<usize>); BLOCK_TENSORS] {
        let Self { width, hidden, .. } = *self;
        [
            ("ln_1.weight", vec![width]),
            ("ln_1.bias", vec![width]),
            ("attn.c_attn.weight", vec![width, 3 * width]),
            ("attn.c_attn.bias", vec![3 * width]),
            ("attn.c_proj.weight", vec![width, width]),
            ("attn.c_proj.bias", vec![width]),
            ("ln_2.weight", vec![width]),
            ("ln_2.bias", vec![width]),
            ("mlp.c_fc.weight", vec![width, hidden]),
            ("mlp.c_fc.bias", vec![hidden]),
            ("mlp.c_proj.weight", vec![hidden, width]),
            ("mlp.c_proj.bias", vec![width]),
        ]
    }

    /// The same for the whole model. The store and the gradient have this order.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let tables = [("wte", self.vocabulary), ("wpe", self.positions)];
        let tables = tables.map(|(name, rows)| (format!("{name}.weight"), vec![rows, self.width]));
        let block =
            |index| self.block_tensors().map(|(name, shape)| (format!("h.{index}.{name}"), shape));
        let last = ["ln_f.weight", "ln_f.bias"].map(|name| (name.into(), vec![self.width]));
        let head = self.has_own_head.then(|| (HEAD.into(), vec![self.vocabulary, self.width]));
        let blocks = (0..self.blocks).flat_map(block);
        tables.into_iter().chain(blocks).chain(last).chain(head).collect()
    }

    /// How many tensors come before [`HEAD`].
    pub fn tensors_before_head(&self) -> usize {
        TABLES + self.blocks * BLOCK_TENSORS + 2
    }

    pub fn block_values(&self) -> usize {
        self.block_tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// Where a block's parameters start. The final norm counts as the block after the last.
    pub fn block_start(&self, block: usize) -> usize {
        (self.vocabulary + self.positions) * self.width + block * self.block_values()
    }

    /// Where the parameters of the head start, which are the embedding's unless it has its own.
    pub fn head_start(&self) -> usize {
        if self.has_own_head { self.parameters() - self.vocabulary * self.width } else { 0 }
    }

    pub fn parameters(&self) -> usize {
        let head_rows = if self.has_own_head { self.vocabulary } else { 0 };
        self.block_start(self.blocks) + (2 + head_rows) * self.width
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} layers of width {}, {} parameters",
            self.blocks,
            self.width,
            self.parameters()
        )
    }
}
