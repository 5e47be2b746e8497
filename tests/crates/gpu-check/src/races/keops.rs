//! `hetrun kernel` beside KeOps, on the same card and the same rows.

use std::fs;

use hetrun_device::Gpu;

use super::gpu_with;
use crate::forms::{Form, RACED};
use crate::machine::Machine;
use crate::npy;
use crate::outcome::{Outcome, difference, median};

/// Under `--fast-math`, which is the arithmetic that KeOps compiles with.
const TARGET: f64 = 1.0;
const AIM: f64 = 1.3;

fn race(machine: &Machine, gpu: &Gpu, form: &Form) -> Outcome<String> {
    let (rows, runs) = (machine.size(1_000_000, 100), machine.size(3, 1));
    form.write(machine, [rows; 2])?;
    let backend = machine.size("GPU", "CPU");
    machine.run(&format!("python3 keops.py {} {backend} {} {runs}", form.name, gpu.ordinal))?;
    let keops_s: f64 = machine.log().lines().last().unwrap_or_default().parse()?;
    let expected = npy::values(&fs::read(machine.path("keops.npy"))?);
    let ratio = |arithmetic: &str| -> Outcome<f64> {
        let time_s = |_| -> Outcome<f64> {
            let (report, found) = form.run(machine, &format!("--devices {gpu} {arithmetic}"))?;
            difference(&found, &expected, 1e-3)
                .map_err(|cause| format!("KeOps' result {cause}"))?;
            Ok(report["compute_s"].as_f64().ok_or("the report has no time")?)
        };
        // The first run compiles.
        let times_s = (0..=runs).map(time_s).collect::<Outcome<Vec<f64>>>()?;
        Ok(keops_s / median(times_s[1..].into()))
    };
    let (default, fast) = (ratio("")?, ratio("--fast-math")?);
    if machine.is_stand_in {
        return Ok("the same result as KeOps on the CPU".into());
    }
    let finding = format!(
        "KeOps has {:.0}e9 pairs/s; hetrun {default:.2} times that, and {fast:.2} times with \
         --fast-math, where the target is {TARGET} and the aim {AIM}",
        (rows as f64).powi(2) / keops_s / 1e9
    );
    if fast >= TARGET { Ok(finding) } else { Err(finding.into()) }
}

pub fn run(machine: &mut Machine) {
    let Some(gpu) = gpu_with(machine, "pykeops") else { return };
    for form in &RACED {
        machine.check(&format!("{} beside KeOps", form.name), |machine| {
            fs::write(machine.path("keops.py"), include_str!("keops.py"))?;
            race(machine, &gpu, form)
        });
    }
}
