//! `coulomb` beside a plain CUDA kernel and the card's limit, and CPU and GPU together beside each alone.

use std::fs;
use std::time::Instant;

use hetrun_device::Api;
use serde_json::Value;

use crate::machine::Machine;
use crate::outcome::{Outcome, median};
use crate::{inputs, npy, peer};

const KT_PER_E: f64 = 560.459_322;
/// Off every atom's position, so that no distance is zero.
const ORIGIN: f64 = -0.000_5;
const RUNS: usize = 3;

fn pairs(report: &Value) -> f64 {
    ["items", "outputs"].iter().filter_map(|name| report[name].as_f64()).product()
}

/// The CPU time of all children that have ended.
fn children_cpu_s() -> f64 {
    // SAFETY: zeros are a valid `rusage`, which the call fills in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6)
        .sum()
}

/// The pairs a second of each contender.
#[derive(Default)]
struct Rates {
    plain: Vec<f64>,
    limit: Vec<f64>,
    /// While the GPU was busy.
    kernel: Vec<f64>,
    /// From the first grant to the end of the reduce.
    cpu: Vec<f64>,
    gpu: Vec<f64>,
    both: Vec<f64>,
    /// Not a rate: the cores that the GPU's job kept busy.
    cores: Vec<f64>,
}

fn measure(machine: &Machine) -> Outcome<Rates> {
    let (gpu, mut rates) = (&machine.gpus[0], Rates::default());
    // About five seconds on a card of 2023.
    let (atoms, points) =
        (inputs::atoms(machine.size(8192, 1) * peer::THREADS), machine.size(256, 16));
    let spacing = 80.0 / points as f64;
    fs::write(machine.path("speed.pqr"), inputs::pqr(&atoms))?;
    fs::write(
        machine.path("less.pqr"),
        inputs::pqr(&atoms[..machine.size(atoms.len() / 32, atoms.len())]),
    )?;
    let grid = format!(
        "--origin={ORIGIN},{ORIGIN},{ORIGIN} --spacing {spacing} --counts {points},{points},{points}"
    );
    let job = |file: &str, devices: &str| {
        machine.job(&format!("hetrun coulomb {file} {grid} -o out.npy --devices {devices}"))
    };
    let rate = |report: &Value| pairs(report) / report["compute_s"].as_f64().unwrap_or(f64::NAN);
    job("less.pqr", &gpu.to_string())?;
    for _ in 0..machine.size(RUNS, 1) {
        rates.cpu.push(rate(&job("less.pqr", "cpu")?));
        rates.both.push(rate(&job("speed.pqr", &format!("cpu,{gpu}"))?));
        let (started, used_s) = (Instant::now(), children_cpu_s());
        let report = job("speed.pqr", &gpu.to_string())?;
        rates.cores.push((children_cpu_s() - used_s) / started.elapsed().as_secs_f64());
        rates.gpu.push(rate(&report));
        rates
            .kernel
            .push(pairs(&report) / report["devices"][0]["busy_s"].as_f64().unwrap_or(f64::NAN));
        if gpu.api == Api::Cuda {
            let packed = atoms.iter().map(|[x, y, z, q]| {
                [x - ORIGIN, y - ORIGIN, z - ORIGIN, q * KT_PER_E].map(|v| v as f32)
            });
            let timing =
                peer::run(gpu.ordinal, &packed.collect::<Vec<_>>(), points, spacing as f32)?;
            rates.plain.push(pairs(&report) / timing.map_s);
            rates.limit.push(pairs(&report) / timing.limit_s);
            // hetrun caps the potential within 0.1 Å of an atom, so the two are compared by their typical point.
            let own = npy::values(&fs::read(machine.path("out.npy"))?);
            let errors = own
                .iter()
                .zip(&timing.map)
                .map(|(own, plain)| (f64::from(*plain) / own - 1.0).abs());
            Some(median(errors.collect()))
                .filter(|error| *error < 1e-3)
                .ok_or("the plain kernel gives another map")?;
        }
    }
    Ok(rates)
}

pub fn run(machine: &mut Machine) {
    let mut found = None;
    machine.check("coulomb, in turns with the plain kernel", |machine| {
        found = Some(measure(machine)?);
        Ok(machine.size(
            format!("medians of {RUNS} runs"),
            "the stand-in's figures say nothing about a GPU".into(),
        ))
    });
    let Some(Rates { plain, limit, kernel, cpu, gpu, both, cores }) = found else {
        return;
    };
    let middle = |values: Vec<f64>| (!values.is_empty()).then(|| median(values));
    let [plain, limit, kernel, cpu, gpu, both, cores] =
        [plain, limit, kernel, cpu, gpu, both, cores].map(middle);
    let figures = [
        ("hetrun's kernel", kernel),
        ("the plain CUDA kernel", plain),
        ("the card's reciprocal square roots", limit),
        ("the whole job on the CPU", cpu),
        ("the whole job on the GPU", gpu),
        ("the whole job on both", both),
    ];
    for (name, rate) in figures.iter().filter_map(|(name, rate)| Some((name, (*rate)?))) {
        println!("          {name:44} {:9.3}e9 pairs/s", rate / 1e9);
    }
    println!(
        "          {:44} {:9.3}",
        "cores that the GPU's job kept busy",
        cores.unwrap_or_default()
    );
    let targets = [
        ("hetrun over the plain kernel", kernel.zip(plain), 0.95),
        ("hetrun over the card's limit", kernel.zip(limit), 0.8),
        ("CPU and GPU over the GPU alone", both.zip(gpu), 1.0),
    ];
    for (name, pair, least) in targets {
        if let Some((own, other)) = pair.filter(|_| !machine.is_stand_in) {
            let finding = format!("{:.3}; the target is {least}", own / other);
            machine.check(name, |_| {
                if own / other >= least { Ok(finding) } else { Err(finding.into()) }
            });
        }
    }
}
