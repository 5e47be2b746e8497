//! `hetrun gpt2 train`: a round is a step, and its outputs are the gradient and then the loss.
//!
//! The store holds the weights, and after them AdamW's two moments.

use std::f64::consts::PI;
use std::path::PathBuf;

use hetrun::{
    App, Error, ErrorKind, Format, Job, Kernel, Optimiser, Pass, Round, RoundResult, RunOptions,
    SavedRound, Store, Tensor, Weights, layered,
};
use serde_json::{Value, json};

use super::adamw::{self, Step};
use super::batch::{Batch, History};
use super::common::{BATCH_MAX, Common};
use super::folder::Folder;
use super::model::Transformer;
use super::output::OutputFolder;
use crate::arguments::in_file;
use crate::arguments::number_in;

/// With `--reproducible` a loss or a derivative beyond this counts as NaN. Their sums then have a
/// resolution of 2e-12, far below AdamW's epsilon.
const BOUND: f64 = 4000.0;
const STEPS_MAX: i64 = 1_000_000;
const BATCH_TOKENS_MAX: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Decay {
    Constant,
    Cosine,
}

/// Trains a model on a text with AdamW
#[derive(clap::Args)]
pub struct Train {
    #[command(flatten)]
    common: Common,

    /// Steps of the optimiser
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=STEPS_MAX))]
    steps: u32,

    /// The folder for the trained model
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,

    /// Replace files in that folder which this job did not write
    #[arg(long)]
    overwrite: bool,

    /// Windows in a step, over all devices
    #[arg(long, default_value = "8", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=BATCH_MAX))]
    global_batch_size: u32,

    /// The learning rate after the warm-up
    #[arg(long, default_value = "0.0001", value_name = "RATE", value_parser = amount)]
    lr: f64,

    /// How the rate falls after the warm-up
    #[arg(long, default_value = "constant")]
    lr_decay_style: Decay,

    /// Steps over which the rate rises to --lr
    #[arg(long, default_value = "0", value_name = "N")]
    lr_warmup_iters: u32,

    /// AdamW's decay, for all parameters
    #[arg(long, default_value = "0", value_name = "W", value_parser = amount)]
    weight_decay: f64,

    /// Scale a longer gradient down to this norm; 0 never does
    #[arg(long, default_value = "1", value_name = "NORM", value_parser = amount)]
    clip_grad: f64,

    /// Continue a checkpoint that was made with another --lr or --clip-grad
    #[arg(long)]
    change_optimiser: bool,
}

fn amount(text: &str) -> Result<f64, String> {
    number_in(text, 0.0..=f32::MAX.into()).map_err(|_| "expected a number from 0 to 3e38".into())
}

pub struct Context {
    folder: Folder,
    output: OutputFolder,
    /// Whole windows only.
    tokens: Vec<u32>,
    history: History,
}

impl Train {
    /// The rate of a step, counted from 1.
    fn rate(&self, step: u32) -> f64 {
        let [step, warmup, steps] = [step, self.lr_warmup_iters, self.steps].map(f64::from);
        match self.lr_decay_style {
            _ if step <= warmup => self.lr * step / warmup,
            Decay::Constant => self.lr,
            Decay::Cosine => {
                self.lr * 0.5 * (1.0 + (PI * (step - 1.0 - warmup) / (steps - warmup)).cos())
            }
        }
    }

    /// The step of this `number`, for a gradient of that `norm`.
    fn step_of(&self, number: u32, norm: f64) -> Step {
        Step::new(number, self.rate(number), self.weight_decay, norm, self.clip_grad)
    }

    /// What may change while a job is under way, as in [`History::settings`].
    fn settings(&self) -> [f64; 2] {
        [self.lr, self.clip_grad]
    }

    /// Tells this job from any that trains another model: one with other weights, tokens or options.
    fn fingerprint(&self, checksum: &str, tokens: &[u32]) -> String {
        let whole = [self.common.context, self.steps, self.global_batch_size, self.lr_warmup_iters];
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        hash.update(checksum.as_bytes());
        hash.update(bytemuck::cast_slice(tokens));
        hash.update(bytemuck::cast_slice(&whole));
        hash.update(bytemuck::cast_slice(&[self.lr, self.clip_grad, self.weight_decay]));
        hash.update(&[self.lr_decay_style as u8, self.change_optimiser.into()]);
        format!("{:032x}", hash.digest128())
    }

    /// The step after those in the context's history.
    fn round(&self, Context { folder, tokens, history, .. }: &Context) -> Round {
        let (context, done) = (self.common.context as usize, history.losses.len());
        let batch_tokens = self.global_batch_size as usize * context;
        let tokens = (done * batch_tokens..)
            .take(batch_tokens)
            .map(|at| tokens[at % tokens.len()])
            .collect();
        let all = Weights::new(0, folder.sizes.parameters(), Format::F32);
        let tensors =
            places(folder).map(|(start, tensor)| all.part(start, tensor.values())).collect();
        let batch =
            Batch { sizes: folder.sizes, tensors, context, tokens, history: Some(history.clone()) };
        let round = Round::new(batch.encode());
        if done + 1 == self.steps as usize { round.last() } else { round }
    }
}

/// Each tensor of the model, with its start among the parameters.
fn places(folder: &Folder) -> impl Iterator<Item = (usize, Weights)> {
    folder
        .tensors
        .iter()
        .scan(0, |end, tensor| Some((std::mem::replace(end, *end + tensor.values()), *tensor)))
}

impl Optimiser for Train {
    fn gpu_source(&self) -> String {
        adamw::gpu_source()
    }

    fn step(
        &self,
        state: &[u8],
        pass: &mut Pass<'_>,
        gradient: Tensor,
        store: &[Tensor],
    ) -> Result<(), String> {
        let batch = Batch::decode(state).map_err(|error| error.to_string())?;
        let norms = batch.history.unwrap_or_default().grad_norms;
        let norm = norms.last().ok_or("no round has come before this one")?;
        self.step_of(norms.len() as u32, *norm).take_on_gpu(pass, gradient, store)
    }
}

impl App for Train {
    const NAME: &'static str = "gpt2 train";
    type Context = Context;

    fn prepare(&self, options: &RunOptions) -> Result<(Job, Context), Error> {
        let (windows, window) = (self.global_batch_size as usize, self.common.context as usize);
        if windows * window > BATCH_TOKENS_MAX {
            return Err(Error::input(format!(
                "a batch may have {BATCH_TOKENS_MAX} tokens at most"
            )));
        } else if self.change_optimiser && !options.has_checkpoint() {
            return Err(Error::input("--change-optimiser needs --checkpoint DIR"));
        }
        let (folder, mut tokens, warning) = self.common.read()?;
        if tokens.len() < window {
            let cause =
                format!("its {} tokens do not fill one window of --context {window}", tokens.len());
            return Err(in_file(&self.common.text)(cause));
        }
        tokens.truncate(tokens.len() / window * window);
        let checksum = folder.checksum()?;
        let fingerprint = self.fingerprint(&checksum, &tokens);
        let output = OutputFolder::new(&self.output, &folder, fingerprint, self.overwrite)?;
        let context = Context { folder, output, tokens, history: History::default() };
        let (folder, parameters) = (&context.folder, context.folder.sizes.parameters());
        let job = Job::new(windows, parameters + 1, Vec::new())
            .store(3 * parameters, parameters)
            .first_round(self.round(&context))
            .rounds(self.steps)
            .bound(BOUND)
            .fingerprint(bytemuck::cast_slice(&context.tokens))
            .parameter("the weights' checksum", checksum)
            .parameter("--steps", self.steps)
            .parameter("--lr-decay-style", format!("{:?}", self.lr_decay_style).to_lowercase())
            .parameter("--lr-warmup-iters", self.lr_warmup_iters)
            .parameter("--weight-decay", self.weight_decay)
            .note(format!("{}; {} windows of text", folder.sizes, context.tokens.len() / window));
        let job = context.output.files().fold(job, |job, path| job.file(&path));
        let job = warning.into_iter().fold(job, Job::warning);
        Ok((self.common.describe(job, folder, windows, options)?, context))
    }

    fn check_saved_round(&self, saved: &SavedRound) -> Result<(), Error> {
        let history =
            Batch::decode(&saved.state).map_err(|error| error.with_kind(ErrorKind::Input))?.history;
        let is_free = self.change_optimiser || saved.has_diverged;
        match history.and_then(|it| it.settings).filter(|it| *it != self.settings() && !is_free) {
            None => Ok(()),
            Some([lr, clip]) => Err(Error::input(format!(
                "the checkpoint's steps had --lr {lr} and --clip-grad {clip}, and this job has --lr {} and --clip-grad {}; \
                 add --change-optimiser to go on with these from step {}, or use another --checkpoint folder",
                self.lr, self.clip_grad, saved.number
            ))),
        }
    }

    fn kernel<'a>(&'a self, _: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Transformer::new(&self.common, None).map(|model| layered(model.trained_by(self)))
    }

    fn fill_store(&self, Context { folder, .. }: &Context, store: &Store) -> Result<(), Error> {
        places(folder).try_for_each(|(start, tensor)| {
            store.update([start], tensor.values(), |place, [values]| {
                let part = tensor.part(place, values.len());
                folder.weights.read(&[part], values).map_err(in_file(&folder.path))
            })
        })
    }

    fn next_round(
        &self,
        context: &mut Context,
        result: RoundResult<'_>,
    ) -> Result<Option<Round>, Error> {
        let (number, parameters, mut loss) =
            (result.number, context.folder.sizes.parameters(), [0.0]);
        result.read_sum(parameters, &mut loss)?;
        let ([loss], norm) = (loss, result.gradient_norm()?);
        if !loss.is_finite() || !norm.is_finite() {
            let what = if loss.is_finite() { "gradient" } else { "loss" };
            let advice =
                if number == 1 { "the model's weights are damaged" } else { "try a lower --lr" };
            return Err(Error::diverged(format!(
                "the {what} is NaN or infinite in step {number}; {advice}"
            )));
        }
        context.history = Batch::decode(result.state)?.history.unwrap_or_default();
        let settings = self.settings();
        if let Some([lr, clip]) =
            context.history.settings.replace(settings).filter(|it| *it != settings)
        {
            eprintln!(
                "warning: the checkpoint's steps before step {number} had --lr {lr} and --clip-grad {clip}"
            );
        }
        context.history.losses.push(loss);
        context.history.grad_norms.push(norm);
        let step = self.step_of(number, norm);
        if number < self.steps {
            // Otherwise a GPU keeps the store, and takes this step as the next round begins.
            result.store.map(|_| step.take(&result, parameters)).transpose()?;
            return Ok(Some(self.round(context)));
        }
        // The store is left as it is, so that it can still be saved if this write fails.
        context.output.write(|first, weights| step.foresee(&result, parameters, first, weights))?;
        Ok(None)
    }

    fn finish(&self, Context { history, .. }: Context, _: &[f64]) -> Result<Value, Error> {
        Ok(json!({"losses": history.losses, "grad_norms": history.grad_norms}))
    }
}
