//! The first moments of evenly spaced points in 0..1: output `j` is the mean of `x^j`.

use std::ops::Range;
use std::process::ExitCode;

use hetrun::{App, Error, Job, Kernel, RunOptions, Tile};
use serde_json::{Value, json};

const MOMENTS: usize = 4;

#[derive(clap::Parser)]
struct Moments {
    #[arg(long, default_value = "1000000")]
    items: usize,
    #[command(flatten)]
    options: RunOptions,
}

impl App for Moments {
    const NAME: &'static str = "moments";

    type Context = ();

    fn prepare(&self, _: &RunOptions) -> Result<(Job, ()), Error> {
        Ok((Job::new(self.items, MOMENTS, Vec::new()), ()))
    }

    fn kernel<'a>(&'a self, _input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Ok(self)
    }

    fn finish(&self, (): (), sum: &[f64]) -> Result<Value, Error> {
        Ok(json!({"moments": sum}))
    }
}

impl Kernel for &Moments {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        let step = 1.0 / self.items as f64;
        for power in tile.outputs() {
            let terms = items.clone().map(|item| ((item as f64 + 0.5) * step).powi(power as i32));
            tile.add(power, &[step * terms.sum::<f64>()]);
        }
    }
}

fn main() -> ExitCode {
    hetrun::main(|app: Moments, session| session.run(&app, &app.options))
}
