//! A round's state: the model's layout, and the tokens to take through it.

use hetrun::{Error, Weights};
use serde::{Deserialize, Serialize};

use super::config::Sizes;

/// What training has yielded so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    pub losses: Vec<f64>,
    pub grad_norms: Vec<f64>,
    /// The latest step's `--lr` and `--clip-grad`.
    pub settings: Option<[f64; 2]>,
}

/// A round's state. Checkpoints hold it, so its encoding must not change.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub sizes: Sizes,
    /// In the order of [`Sizes::tensors`].
    pub tensors: Vec<Weights>,
    pub context: usize,
    /// Consecutive windows, of which the last may be short.
    pub tokens: Vec<u32>,
    /// Only in training.
    pub history: Option<History>,
}

impl Batch {
    pub fn encode(&self) -> Vec<u8> {
        bincode::serde::encode_to_vec(self, bincode::config::standard())
            .expect("bincode has these types")
    }

    pub fn decode(state: &[u8]) -> Result<Self, Error> {
        let decoded = bincode::serde::decode_from_slice(state, bincode::config::standard());
        let (mut batch, _): (Self, _) = decoded
            .map_err(|cause| Error::failure(format!("the round's state is damaged: {cause}")))?;
        batch.sizes.has_own_head = batch.tensors.len() > batch.sizes.tensors_before_head();
        Ok(batch)
    }

    /// A row's own token and the one that it predicts, unless it only fills up. Rows count from the
    /// start of `window`.
    pub fn tokens_of(&self, window: usize, row: usize) -> Option<[usize; 2]> {
        let window_rows = self.context - 1;
        let at = (window + row / window_rows) * self.context + row % window_rows;
        self.tokens.get(at..)?.first_chunk().map(|pair| pair.map(|token| token as usize))
    }
}
