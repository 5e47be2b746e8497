//! `hetrun gpt2`: scores and trains GPT-2. An item is a window of the text.

mod adamw;
mod added_tokens;
mod attention;
mod batch;
mod batching;
mod block;
mod common;
mod config;
mod cpu;
mod embedding;
mod folder;
mod head;
mod model;
mod ops;
mod output;
mod score;
mod text;
mod tokenizer;
mod train;
mod weights;

use std::process::ExitCode;

use hetrun::{RunOptions, Session};

use self::score::Score;
use self::train::Train;

/// Scores or trains a GPT-2 model, even on devices too small to hold it
#[derive(clap::Args)]
pub struct Gpt2 {
    #[command(subcommand)]
    task: Task,
}

#[derive(clap::Subcommand)]
enum Task {
    Score(Score),
    Train(Train),
}

impl Gpt2 {
    /// Runs the task that the user named.
    pub fn run(&self, session: Session, options: &RunOptions) -> ExitCode {
        match &self.task {
            Task::Score(app) => session.run(app, options),
            Task::Train(app) => session.run(app, options),
        }
    }
}
