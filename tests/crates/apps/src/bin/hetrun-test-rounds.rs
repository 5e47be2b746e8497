//! An iterative app with exact sums, for the whole-program tests. Its items are a file's bytes.
//!
//! In a round whose state is `x`, the term of byte `b` at place `i` is `(b + x) * (i % 3 + j + 1)`,
//! and the next state is output 1 modulo 1009. The last round also gives each item `b + x`.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use hetrun::{
    App, Error, GpuKernel, Job, Kernel, Launch, Reduction, Round, RoundResult, RunOptions, Tile,
};
use serde_json::{Value, json};

#[derive(clap::Parser)]
struct Chain {
    file: PathBuf,
    #[arg(long)]
    rounds: u32,
    /// Keep the least term in place of the sum
    #[arg(long)]
    min: bool,
    /// Sleep this long for each item, so that a job takes time but no CPU
    #[arg(long, default_value = "0")]
    item_ms: f64,
    /// Have a GPU kernel, which does not sleep
    #[arg(long)]
    gpu: bool,
    /// Watch this file too
    #[arg(long)]
    watch: Option<PathBuf>,
    /// Run this shell command in `prepare`, while the master has the file mapped and half read
    #[arg(long)]
    meanwhile: Option<String>,
    #[command(flatten)]
    options: RunOptions,
}

impl Chain {
    fn round(&self, number: u32, state: f64) -> Round {
        let round = Round::new(state.to_le_bytes().into());
        if number == self.rounds { round.item_outputs(1).last() } else { round }
    }
}

impl App for Chain {
    const NAME: &'static str = "chain";

    type Context = Vec<f64>;

    fn prepare(&self, _: &RunOptions) -> Result<(Job, Vec<f64>), Error> {
        let items = self.file.metadata().map_err(|cause| Error::input(cause.to_string()))?.len();
        if let Some(command) = &self.meanwhile {
            // SAFETY: the tests change the file on purpose, and its bytes are only added up.
            let map = unsafe { memmap2::Mmap::map(&File::open(&self.file).unwrap()) }.unwrap();
            assert!(Command::new("sh").args(["-c", command]).status().unwrap().success());
            std::hint::black_box(map.iter().map(|byte| u64::from(*byte)).sum::<u64>());
        }
        let job = Job::from_file(items as usize, 2, &self.file).whole_output();
        let job = self.watch.as_deref().into_iter().fold(job, Job::watch);
        let job = job
            .first_round(self.round(1, 1.0))
            .rounds(self.rounds)
            .parameter("--rounds", self.rounds);
        Ok((job.reduction(if self.min { Reduction::Min } else { Reduction::Sum }), Vec::new()))
    }

    fn kernel<'a>(&'a self, bytes: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        let item = Duration::from_secs_f64(self.item_ms / 1e3);
        Ok(Terms { bytes, state: f64::NAN, item, has_gpu_kernel: self.gpu })
    }

    fn next_round(
        &self,
        items: &mut Vec<f64>,
        result: RoundResult<'_>,
    ) -> Result<Option<Round>, Error> {
        *items = result.item_outputs.into();
        Ok(Some(self.round(result.number + 1, result.sum[1] % 1009.0)))
    }

    fn finish(&self, items: Vec<f64>, sum: &[f64]) -> Result<Value, Error> {
        Ok(json!({"sum": sum, "items": items}))
    }
}

struct Terms<'a> {
    bytes: &'a [u8],
    state: f64,
    item: Duration,
    has_gpu_kernel: bool,
}

impl Kernel for Terms<'_> {
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        self.state = f64::from_le_bytes(state.try_into().map_err(|_| "the state is not a number")?);
        Ok(())
    }

    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        std::thread::sleep(self.item * items.len() as u32);
        for item in items {
            let value = f64::from(self.bytes[item]) + self.state;
            tile.add(0, &[1, 2].map(|j| value * (item % 3 + j) as f64));
            tile.set_item(item, &[value]);
        }
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        self.has_gpu_kernel.then_some(self)
    }
}

const SOURCE: &str = "
KERNEL void add_items(GLOBAL sum_t *sums, GLOBAL const double *state, GLOBAL const unsigned char *bytes,
                      i64 first_output, i64 output_count, i64 item_count,
                      i64 first_item, i64 copies, GLOBAL term_t *item_outputs) {
    const i64 j = GROUP_INDEX * GROUP_THREADS + THREAD_INDEX;
    for (i64 i = 0; i < item_count && j < output_count; i++) {
        const double value = bytes[i] + *state;
        sums[j] = add_wide_term(sums[j], value * ((first_item + i) % 3 + j + 1));
        if (ITEM_OUTPUTS && j == 0) item_outputs[i] = value;
    }
}";

impl GpuKernel for Terms<'_> {
    fn source(&self) -> String {
        SOURCE.into()
    }

    fn params(&self) -> &[u8] {
        bytemuck::bytes_of(&self.state)
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        &self.bytes[items]
    }

    fn launch(&self, _: usize) -> Launch {
        Launch::new(1, 32)
    }
}

fn main() -> ExitCode {
    hetrun::main(|app: Chain, session| session.run(&app, &app.options))
}
