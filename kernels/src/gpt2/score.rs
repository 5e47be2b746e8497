//! `hetrun gpt2 score`: the one output is the sum of all tokens' losses.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use hetrun::{App, Error, Job, Kernel, Round, RunOptions, SlowTier, layered};
use serde_json::{Value, json};

use super::batch::Batch;
use super::common::Common;
use super::folder::{Folder, open_regular};
use super::model::Transformer;
use crate::arguments::in_file;

/// No usable model comes near this mean loss: guessing at random gives 11.
const LOSS_MAX: f64 = 1000.0;
/// Begins a job's input that lists shards, with a NUL between their paths. No safetensors file begins so.
const SHARDS: &[u8] = b"shards of weights\0";

/// Gives a model's loss and perplexity on a text
#[derive(clap::Args)]
pub struct Score {
    #[command(flatten)]
    common: Common,
}

/// A job whose input is the model's one file of weights, or else the list of its shards.
fn job_on(folder: &Folder, windows: usize) -> Result<Job, Error> {
    if let [whole] = &folder.shards[..] {
        return Ok(Job::from_file(windows, 1, whole));
    }
    let mut paths = Vec::new();
    for shard in &folder.shards {
        paths.push(shard.canonicalize().map_err(in_file(shard))?.as_os_str().as_bytes().to_vec());
    }
    // The paths are no part of the job, so that a checkpoint outlasts a move of the folder.
    let job = Job::new(windows, 1, [SHARDS, &paths.join(&0)].concat())
        .fingerprint(folder.sizes.to_string().as_bytes());
    Ok(folder.shards.iter().fold(job, |job, shard| job.watch(shard)))
}

fn open_shards(paths: &[u8]) -> Result<SlowTier, Error> {
    let open = |path| open_regular(OsStr::from_bytes(path).as_ref());
    let files = paths.split(|byte| *byte == 0).map(open).collect::<Result<_, _>>();
    let advice = "put a sharded model on a file system that every node sees";
    let files = files.map_err(|error| Error::input(format!("{error}; {advice}")))?;
    SlowTier::new(files).map_err(|cause| Error::failure(format!("cannot read the shards: {cause}")))
}

impl App for Score {
    const NAME: &'static str = "gpt2 score";
    /// The tokens that are predicted.
    type Context = usize;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, usize), Error> {
        let (folder, mut tokens, warning) = self.common.read()?;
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
        let job = job_on(&folder, windows)?
            .first_round(Round::new(batch.encode()).last())
            .bound(LOSS_MAX * predicted as f64)
            .note(note);
        let job = warning.into_iter().fold(job, Job::warning);
        Ok((self.common.describe(job, &folder, windows, options)?, predicted))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        let shards = input.strip_prefix(SHARDS).map(open_shards).transpose()?;
        Transformer::new(&self.common, shards).map(layered)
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
