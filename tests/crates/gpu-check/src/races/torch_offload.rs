//! A PyTorch model under `hetrun.torch.offload`, beside the same model without it.

use serde_json::Value;

use super::{gpu_with, number, pytorch};
use crate::machine::Machine;
use crate::outcome::Outcome;

/// What offload may add to the time of a step of 16,384 tokens.
const COST_MAX: f64 = 0.1;
/// With how far a tensor may differ, over its norm. A weight's change is a difference of near values.
const RESULTS: [(&str, &str, f64); 2] =
    [("gradients", "gradient_error", 1e-5), ("weights after three steps", "weight_error", 1e-3)];
/// In the order of the script's times.
const TIMED: [&str; 2] = ["the forward and backward passes", "a whole step with AdamW"];

fn cost(machine: &Machine, found: &Value, index: usize) -> Outcome<String> {
    let plain_s = number(&found["plain_s"][index])?;
    let offloaded_s = number(&found["offloaded_s"][index])?;
    let cost = offloaded_s / plain_s - 1.0;
    let finding = format!(
        "{offloaded_s:.3} s, and {plain_s:.3} s without offload: {:.1}% more, where the target is \
         at most {:.0}%",
        100.0 * cost,
        100.0 * COST_MAX
    );
    machine.judge(finding, cost <= COST_MAX)
}

pub fn run(machine: &mut Machine) {
    let Some(gpu) = gpu_with(machine, "torch") else { return };
    let mut found = Value::Null;
    machine.check("a transformer with and without offload", |machine| {
        let arguments = machine.size("2048 1024 5", "32 8 1");
        found = pytorch(machine, &gpu, include_str!("torch_offload.py"), arguments)?;
        Ok(format!("of width {}", found["width"]))
    });
    if found.is_null() {
        return;
    }
    for (name, key, tolerance) in RESULTS {
        machine.check(name, |_| {
            let error = number(&found[key])?;
            let finding = format!("differ by {error:.1e}");
            if error <= tolerance { Ok(finding) } else { Err(finding.into()) }
        });
    }
    for (index, name) in TIMED.iter().enumerate() {
        machine.check(name, |machine| cost(machine, &found, index));
    }
}
