//! A made-up GPT-2 on the GPUs: its results beside the CPU's, and what offload costs.

use hetrun_device::Gpu;
use serde_json::Value;

use crate::machine::Machine;
use crate::model;
use crate::outcome::{Outcome, difference, numbers};

/// The part of the copies' time that must be hidden, where computing takes longer than they do.
const OVERLAP_MIN: f64 = 0.9;
/// What offload may add to the time of a training step of 16,384 tokens.
const COST_MAX: f64 = 0.1;

/// The loss of scoring, and the losses and gradient norms of two steps.
fn figures(machine: &Machine, options: &str) -> Outcome<Vec<f64>> {
    let context = machine.size(64, 4);
    let common = format!("--model model --text short.txt --context {context} {options}");
    let score = machine.job(&format!("hetrun gpt2 score {common}"))?;
    let steps = "--steps 2 --global-batch-size 2 -o trained --overwrite";
    let train = machine.job(&format!("hetrun gpt2 train {common} {steps}"))?;
    let lists = ["losses", "grad_norms"].map(|name| train["result"][name].as_array());
    let all = lists.into_iter().flatten().flatten().chain([&score["result"]["loss"]]);
    Ok(all.map(|figure| figure.as_f64().unwrap_or(f64::NAN)).collect())
}

fn measure_overlap(machine: &Machine, gpu: &str) -> Outcome<String> {
    let context = machine.size(128, 4);
    let job = format!(
        "hetrun gpt2 score --model model --text long.txt --context {context} --devices {gpu}"
    );
    let resident = machine.job(&job)?;
    let offloaded = machine.job(&format!("{job} --enable-tensor-offload"))?;
    let number = |value: &Value| value.as_f64().ok_or("the report lacks a figure");
    let (device, plain_s) = (&offloaded["devices"][0], number(&resident["devices"][0]["busy_s"])?);
    let [copy_s, stall_s, bytes] =
        ["copy_s", "stall_s", "prefetch_bytes"].map(|name| number(&device["offload"][name]));
    let (copy_s, busy_s) = (copy_s?, number(&device["busy_s"])?);
    let overlap = 1.0 - stall_s? / copy_s;
    let finding = format!(
        "{:.0}% of {copy_s:.2} s of copies hidden, at {:.1} GB/s; {busy_s:.2} s, and {plain_s:.2} s without offload",
        100.0 * overlap,
        bytes? / copy_s / 1e9,
    );
    machine.judge(finding, copy_s >= plain_s || overlap >= OVERLAP_MIN)
}

fn measure_cost(machine: &Machine, gpu: &Gpu) -> Outcome<String> {
    let options = format!("--devices {gpu}");
    let (resident, resident_s) = model::time_steps(machine, &options)?;
    let (offloaded, offloaded_s) =
        model::time_steps(machine, &format!("{options} --enable-tensor-offload"))?;
    let [found, expected] = [&offloaded, &resident].map(|it| numbers(&it["result"]["losses"]));
    difference(&found, &expected, 1e-3).map_err(|cause| format!("the loss {cause}"))?;
    let cost = offloaded_s / resident_s - 1.0;
    let finding = format!(
        "{offloaded_s:.3} s a step, and {resident_s:.3} s without offload: {:.1}% more, where the \
         target is under {:.0}%",
        100.0 * cost,
        100.0 * COST_MAX
    );
    machine.judge(finding, cost < COST_MAX)
}

pub fn run(machine: &mut Machine) {
    let mut expected = Vec::new();
    machine.check("gpt2 on the CPU", |machine| {
        model::write_small(machine)?;
        model::write_full(machine)?;
        figures(machine, "--devices cpu").map(|found| expected = found).map(|()| String::new())
    });
    for gpu in machine.one_of_each().iter().map(ToString::to_string) {
        machine.check(&format!("gpt2, {gpu} beside the CPU"), |machine| {
            let options = format!("--devices {gpu} --reproducible");
            let resident = figures(machine, &options)?;
            if figures(machine, &format!("{options} --enable-tensor-offload"))? != resident {
                return Err("offload changes the result".into());
            }
            difference(&resident, &expected, 1e-3)
        });
        machine.check(&format!("overlap on {gpu}"), |machine| measure_overlap(machine, &gpu));
    }
    let gpu = machine.gpus[0].clone();
    machine.check(&format!("offload's cost in training on {gpu}"), |it| measure_cost(it, &gpu));
}
