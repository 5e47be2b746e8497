//! The rate of `kirchhoff` on a GPU. No peer for a GPU can be installed, so the CPU stands beside it.

use std::fs;

use hetrun_device::Gpu;

use super::number;
use crate::inputs;
use crate::machine::Machine;
use crate::outcome::Outcome;

/// What a job may upload, over the size of its file.
const UPLOADS_MAX: f64 = 1.2;

fn measure(machine: &Machine, gpu: &Gpu) -> Outcome<String> {
    let side = machine.size(160, 5);
    let survey = inputs::segy([side; 2], machine.size(1000, 100));
    fs::write(machine.path("cube.sgy"), &survey)?;
    let run = |options: &str| -> Outcome<_> {
        let report = machine
            .job(&format!("hetrun kirchhoff cube.sgy --velocity 3000 -o out.npy {options}"))?;
        let pairs = number(&report["items"])? * number(&report["outputs"])?;
        Ok((pairs / number(&report["compute_s"])?, report))
    };
    // The first run compiles.
    let on_gpu = format!("--devices {gpu}");
    let (rate, report) = run(&on_gpu).and_then(|_| run(&on_gpu))?;
    // The CPU images one in 64 of the columns, spread over the same area.
    let count = (side / 8).max(1);
    let cpu_rate = run(&format!("--devices cpu --spacing 200,200 --counts {count},{count}"))?.0;
    let uploads = number(&report["devices"][0]["uploaded_bytes"])? / survey.len() as f64;
    let finding = format!(
        "{:.1}e9 pairs/s, {:.1} times the CPU's; uploads are {uploads:.2} times the file, where \
         the most is {UPLOADS_MAX}",
        rate / 1e9,
        rate / cpu_rate
    );
    machine.judge(finding, uploads <= UPLOADS_MAX)
}

pub fn run(machine: &mut Machine) {
    for gpu in machine.one_of_each() {
        machine.check(&format!("a stacked cube on {gpu}"), |machine| measure(machine, &gpu));
    }
}
