//! `gpt2 score` and `train` beside plain PyTorch, at the same precision.

use hetrun_device::Gpu;
use serde_json::Value;

use super::{gpu_with, number, pytorch};
use crate::machine::Machine;
use crate::model;
use crate::outcome::{Outcome, difference, numbers};

const TARGET: f64 = 0.8;
/// With how far the two may differ in a loss or a gradient's norm.
const PRECISIONS: [(&str, f64); 2] = [("f32", 1e-3), ("tf32", 1e-2)];
/// Training amplifies roundings, so only the first steps are compared.
const COMPARED_STEPS: usize = 2;

struct Race<'a> {
    /// hetrun's, for the device and the precision.
    options: String,
    tolerance: f64,
    peer: &'a Value,
}

impl Race<'_> {
    fn compare(&self, name: &str, found: &[f64], expected: &[f64]) -> Outcome {
        let outcome = difference(found, expected, self.tolerance);
        Ok(outcome.map(drop).map_err(|cause| format!("PyTorch's {name} {cause}"))?)
    }

    /// The time that a longer text adds leaves out the start of the device, as PyTorch's time does.
    fn score(&self, machine: &Machine) -> Outcome<String> {
        let [windows, context] = model::step_shape(machine);
        let job = |text: &str| {
            let options = &self.options;
            machine.job(&format!(
                "hetrun gpt2 score --model gpt2 --text {text} --context {context} {options}"
            ))
        };
        let loss = number(&job("steps.txt")?["result"]["loss"])?;
        self.compare("loss", &[loss], &[number(&self.peer["loss"])?])?;
        model::write_text(machine, "more.txt", machine.size(36, 8) * windows * context)?;
        // Each text's first run may compile.
        let [short, long] = [job("steps.txt")?, job("more.txt").and_then(|_| job("more.txt"))?];
        let added = |name: &str| Outcome::Ok(number(&long[name])? - number(&short[name])?);
        let token_s = added("compute_s")? / (added("items")? * context as f64);
        judge(machine, token_s, number(&self.peer["token_s"])?)
    }

    fn train(&self, machine: &Machine) -> Outcome<String> {
        let (report, step_s) = model::time_steps(machine, &self.options)?;
        for name in ["losses", "grad_norms"] {
            let [mut found, mut expected] =
                [&report["result"][name], &self.peer[name]].map(numbers);
            found.truncate(COMPARED_STEPS);
            expected.truncate(COMPARED_STEPS);
            self.compare(name, &found, &expected)?;
        }
        let tokens = model::step_shape(machine).iter().product::<usize>() as f64;
        judge(machine, step_s / tokens, number(&self.peer["step_s"])? / tokens)
    }
}

/// By the times of a token.
fn judge(machine: &Machine, own_s: f64, peer_s: f64) -> Outcome<String> {
    let finding = format!(
        "{:.0} tokens/s, and PyTorch {:.0}: {:.2} times its speed, where the target is {TARGET}",
        1.0 / own_s,
        1.0 / peer_s,
        peer_s / own_s
    );
    machine.judge(finding, peer_s / own_s >= TARGET)
}

fn race(machine: &mut Machine, gpu: &Gpu, precision: &str, tolerance: f64) {
    let mut peer = Value::Null;
    machine.check(&format!("PyTorch in {precision}"), |machine| {
        let ([windows, context], runs) = (model::step_shape(machine), machine.size(7, 1));
        let arguments = format!("{precision} {windows} {context} {runs}");
        peer = pytorch(machine, gpu, include_str!("gpt2.py"), &arguments)?;
        Ok(String::new())
    });
    if let Some(cause) = peer["skipped"].as_str() {
        println!("  skipped: {cause}");
    } else if !peer.is_null() {
        let options = format!("--devices {gpu} --precision {precision}");
        // A tiny model rounds less, and a mistake in it shows less.
        let tolerance = tolerance / machine.size(1.0, 20.0);
        let race = Race { options, tolerance, peer: &peer };
        machine.check(&format!("score in {precision} beside PyTorch"), |it| race.score(it));
        machine.check(&format!("train in {precision} beside PyTorch"), |it| race.train(it));
    }
}

pub fn run(machine: &mut Machine) {
    let Some(gpu) = gpu_with(machine, "torch") else { return };
    machine.check("a model", |machine| model::write_full(machine).map(|()| String::new()));
    for (precision, tolerance) in PRECISIONS {
        race(machine, &gpu, precision, tolerance);
    }
}
