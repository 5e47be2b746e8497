//! `hetrun gpt2 score`: the one output is the sum of all tokens' losses.

use hetrun::{App, Error, Job, Kernel, Round, RunOptions, layered};
use serde_json::{Value, json};

use super::Common;
use super::model::{Batch, Transformer};

/// No usable model comes near this mean loss: guessing at random gives 11.
const LOSS_MAX: f64 = 1000.0;

/// Gives a model's loss and perplexity on a text
#[derive(clap::Args)]
pub struct Score {
    #[command(flatten)]
    common: Common,
}

impl App for Score {
    const NAME: &'static str = "gpt2 score";
    /// The tokens that are predicted.
    type Context = usize;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, usize), Error> {
        let (folder, mut tokens) = self.common.read()?;
        let context = tokens.len().min(self.common.context as usize);
        // A last window of one token has nothing to predict.
        tokens.truncate(tokens.len() - usize::from(tokens.len() % context == 1));
        let windows = tokens.len().div_ceil(context);
        let predicted = tokens.len() - windows;
        let note = format!("{}; {} tokens in {windows} windows", folder.sizes, tokens.len());
        let batch = Batch {
            sizes: folder.sizes,
            tensors: folder.tensors.clone(),
            context,
            tokens,
            history: None,
        };
        let job = Job::from_file(windows, 1, &folder.weights_path())
            .first_round(Round::new(batch.encode()).last())
            .bound(LOSS_MAX * predicted as f64)
            .note(note);
        Ok((self.common.describe(job, &folder, windows, options), predicted))
    }

    fn kernel<'a>(&'a self, _: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Transformer::new(&self.common).map(layered)
    }

    fn finish(&self, tokens: usize, sum: &[f64]) -> Result<Value, Error> {
        let loss = sum[0] / tokens as f64;
        if !loss.is_finite() {
            let model = self.common.model.display();
            return Err(Error::failure(format!(
                "the loss is {loss}: the weights in {model} are damaged"
            )));
        }
        Ok(json!({"loss": loss, "perplexity": loss.exp(), "tokens": tokens}))
    }
}
