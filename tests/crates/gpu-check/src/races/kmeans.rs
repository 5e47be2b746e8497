//! An iteration of `kmeans` beside one in plain PyTorch, with the rows on the card for both.

use std::fs;

use hetrun_device::Gpu;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{gpu_with, number, pytorch};
use crate::machine::Machine;
use crate::npy;
use crate::outcome::{Outcome, median, numbers};

/// How many times as fast as PyTorch an iteration is to be.
const TARGET: f64 = 2.0;
/// The rows, the columns and the clusters: for a GPU, and for a trial of the check itself.
const CASES: [[[usize; 3]; 2]; 2] =
    [[[10_000_000, 32, 64], [600, 32, 64]], [[1_000_000, 128, 1024], [200, 40, 70]]];

fn race(machine: &Machine, gpu: &Gpu, size: [usize; 3]) -> Outcome<String> {
    let [rows, width, clusters] = size;
    let mut random = SmallRng::seed_from_u64(1);
    let values: Vec<f32> = (0..rows * width).map(|_| random.random()).collect();
    fs::write(machine.path("rows.npy"), npy::table(&values, width))?;
    fs::write(machine.path("start.npy"), npy::table(&values[..clusters * width], width))?;
    drop(values);
    let iterations = machine.size(20, 2);
    let peer = pytorch(machine, gpu, include_str!("kmeans.py"), &iterations.to_string())?;

    let job = format!("hetrun kmeans rows.npy --init start.npy -o out.npy --devices {gpu}");
    machine.job(&format!("{job} --iterations 1"))?;
    // In f32 a few rows go to another centre, so the two are compared by their typical value.
    let (found, expected) = (npy::values(&fs::read(machine.path("out.npy"))?), &peer["centres"]);
    let errors = found.iter().zip(numbers(expected)).map(|(own, other)| (own - other).abs());
    Some(median(errors.collect()))
        .filter(|error| *error < 1e-3)
        .ok_or("PyTorch finds other centres")?;

    let own_s = machine.time_rounds(&format!("{job} --iterations {iterations} --tolerance 0"))?.1;
    let peer_s = number(&peer["seconds"])?;
    let finding = format!(
        "{:.2} ms an iteration, and PyTorch {:.2} ms: {:.2} times its speed, where the target is \
         {TARGET}",
        1e3 * own_s,
        1e3 * peer_s,
        peer_s / own_s
    );
    machine.judge(finding, peer_s / own_s >= TARGET)
}

pub fn run(machine: &mut Machine) {
    let Some(gpu) = gpu_with(machine, "torch") else { return };
    for [real, tiny] in CASES {
        let size @ [rows, width, clusters] = machine.size(real, tiny);
        let name = format!("{rows} x {width}, k {clusters}, beside PyTorch");
        machine.check(&name, |machine| race(machine, &gpu, size));
    }
}
