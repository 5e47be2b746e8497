//! The options that scoring and training share, and what follows from them.

use std::path::PathBuf;

use hetrun::{Error, ItemCosts, Job, RunOptions};

use super::batching::{Batching, Windows};
use super::folder::Folder;
use super::{text, tokenizer};

/// The most windows in a batch.
pub const BATCH_MAX: i64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Precision {
    F32,
    Tf32,
}

/// What both tasks take.
#[derive(clap::Args)]
pub struct Common {
    /// A Hugging Face GPT-2 folder, with config.json, weights in safetensors, and a tokenizer
    #[arg(long, value_name = "DIR")]
    pub model: PathBuf,

    /// UTF-8 text, which is cut into consecutive windows
    #[arg(long, value_name = "FILE")]
    pub text: PathBuf,

    /// Tokens in a window
    #[arg(long, default_value = "128", value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    pub context: u32,

    /// Windows that go through a layer at once [default: those of about 512 tokens, or on a GPU up to 16,384]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=BATCH_MAX))]
    pub micro_batch_size: Option<u32>,

    /// With tf32, an NVIDIA GPU multiplies matrices on its tensor cores, with 11 significant bits
    #[arg(long, default_value = "f32")]
    precision: Precision,
}

impl Common {
    /// For a round of so many windows.
    pub fn windows(&self, count: usize) -> Windows {
        let stated_micro_batch = self.micro_batch_size.map(|size| size as usize);
        Windows { count, context: self.context as usize, stated_micro_batch }
    }

    pub fn is_tf32(&self) -> bool {
        self.precision == Precision::Tf32
    }

    /// The model, the text's tokens, and any warning about the tokenizer.
    pub fn read(&self) -> Result<(Folder, Vec<u32>, Option<String>), Error> {
        let folder = Folder::open(&self.model)?;
        if self.context as usize > folder.sizes.positions {
            return Err(Error::input(format!(
                "--context is {}, but the model in {} takes {} tokens at most",
                self.context,
                self.model.display(),
                folder.sizes.positions
            )));
        }
        let tokenizer = tokenizer::load(&folder)?;
        let tokens = text::tokenise(&self.text, &tokenizer, &folder)?;
        Ok((folder, tokens, tokenizer.warning))
    }

    /// Adds what both tasks' jobs share.
    pub fn describe(
        &self,
        job: Job,
        folder: &Folder,
        windows: usize,
        options: &RunOptions,
    ) -> Result<Job, Error> {
        if self.is_tf32() && options.is_reproducible() {
            return Err(Error::input(
                "--precision tf32 needs cuBLAS, which --reproducible does not use; leave one of them out",
            ));
        }
        let Batching { micro_batch, pass, .. } = self.windows(windows).least();
        let job = job
            .passes(pass)
            .gpu_passes(self.windows(windows).gpu_pass(options.is_reproducible()))
            .block(micro_batch)
            .costs(ItemCosts::Even)
            .one_kind_of_device();
        // A pipe cannot be watched, and has been read to its end already.
        let watch = if self.text.is_file() { Job::watch_on_master } else { Job::file };
        let job = folder.files().fold(watch(job, &self.text), Job::watch_on_master);
        folder.check_unchanged()?;
        let job = job.parameter("the model", folder.sizes).parameter("--context", self.context);
        let job = job.variant(folder.sizes).variant(format!("--context {}", self.context));
        let stated = self.micro_batch_size.map(|size| format!("--micro-batch-size {size}"));
        let precision = self.is_tf32().then(|| "--precision tf32".into());
        let job = stated.into_iter().chain(precision).fold(job, Job::variant);
        // Only a reproducible job promises bits, which depend on the size of a micro-batch.
        Ok(if options.is_reproducible() {
            job.parameter("--micro-batch-size", micro_batch)
        } else {
            job
        })
    }
}
