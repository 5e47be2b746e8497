//! A model of twelve layers, on any device. Each layer doubles a vector and turns it by one place.

use std::ops::Range;
use std::process::ExitCode;

use hetrun::{
    App, Blueprint, Error, Format, Job, Kernel, Model, Pass, RunOptions, Tensor, Weights,
};
use serde_json::{Value, json};

const ITEMS: usize = 1000;
const LAYERS: usize = 12;
const WIDTH: usize = 64;
const PASS_ITEMS: usize = 100;

#[derive(clap::Parser)]
struct Layers {
    #[command(flatten)]
    options: RunOptions,
}

impl App for Layers {
    const NAME: &'static str = "layers";

    type Context = ();

    fn prepare(&self, _: &RunOptions) -> Result<(Job, ()), Error> {
        let weight = |at: usize| 2.0 * f32::from(at % WIDTH == (at / WIDTH + 1) % WIDTH);
        let weights = (0..LAYERS * WIDTH * WIDTH).flat_map(|at| weight(at).to_le_bytes());
        Ok((Job::new(ITEMS, WIDTH, weights.collect()).passes(PASS_ITEMS), ()))
    }

    fn kernel<'a>(&'a self, _input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        let mut blueprint = Blueprint::new(PASS_ITEMS);
        let (all, size) = (Weights::new(0, LAYERS * WIDTH * WIDTH, Format::F32), WIDTH * WIDTH);
        (0..LAYERS).for_each(|layer| _ = blueprint.layer(&[all.part(layer * size, size)]));
        let vectors = [(); 2].map(|()| blueprint.tensor(PASS_ITEMS * WIDTH));
        Ok(hetrun::layered(Network { blueprint, vectors }))
    }

    fn finish(&self, (): (), sum: &[f64]) -> Result<Value, Error> {
        match sum[LAYERS] == (ITEMS << LAYERS) as f64 {
            true => Ok(json!({"sum": sum[LAYERS]})),
            false => Err(Error::failure("the sum is wrong")),
        }
    }
}

struct Network {
    blueprint: Blueprint,
    vectors: [Tensor; 2],
}

impl Model for Network {
    fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    fn pass(&self, items: Range<usize>, pass: &mut Pass<'_>) -> Result<(), String> {
        let [mut input, mut output] = self.vectors.map(|all| all.part(0, items.len() * WIDTH));
        let first: Vec<f32> = (0..input.values()).map(|at| f32::from(at % WIDTH == 0)).collect();
        pass.write(input, &first)?;
        for layer in 0..LAYERS {
            // The next layer is copied while this one computes.
            let mut guard = pass.forward(layer)?;
            let weights = guard.weights();
            guard.multiply(output, input.matrix(WIDTH), weights.matrix(WIDTH))?;
            (input, output) = (output, input);
        }
        pass.read(input)?.chunks(WIDTH).try_for_each(|vector| pass.add(0, vector))
    }
}

fn main() -> ExitCode {
    hetrun::main(|app: Layers, session| session.run(&app, &app.options))
}
