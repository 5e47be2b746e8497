//! Whole jobs on the GPUs, against the CPU or against sums done here.

use std::fs;

use hetrun_device::Api;
use serde_json::Value;

use crate::machine::Machine;
use crate::outcome::{Outcome, difference};
use crate::{forms, inputs, model, npy};

const DEBYE: &str =
    "kernel debye.c --input few.csv --targets few.csv --outputs 9 --param Q_STEP=0.01 -o out.csv";
const PAIRS: &str = "kernel pair_distances.c --input few.csv --targets few.csv --outputs 40 --param BIN_WIDTH=3.0 -o out.csv";

/// Jobs that write the same `out.npy` on every device.
fn exact_jobs(machine: &Machine) -> [String; 3] {
    let spacing = machine.size(1, 7);
    [
        format!("coulomb atoms.pqr --spacing {spacing} -o out.npy --reproducible"),
        "kmeans points.csv -k 20 --iterations 4 --labels labels.npy -o out.npy --reproducible"
            .into(),
        "kirchhoff line.sgy --velocity 2000 -o out.npy --reproducible".into(),
    ]
}

fn bytes_on(machine: &Machine, job: &str, devices: &str) -> Outcome<Vec<u8>> {
    machine.job(&format!("hetrun {job} --devices {devices}"))?;
    Ok(fs::read(machine.path("out.npy"))?)
}

pub fn conformance(machine: &mut Machine) {
    for device in ["cpu".into()]
        .into_iter()
        .chain(machine.gpus.iter().map(ToString::to_string))
        .collect::<Vec<String>>()
    {
        machine.check(&device, |machine| {
            machine.run(&format!("hetrun-gpu-check conform {device}")).map(|()| String::new())
        });
    }
}

pub fn compare(machine: &mut Machine) {
    for gpu in machine.one_of_each().iter().map(ToString::to_string) {
        for job in exact_jobs(machine) {
            let app = job.split(' ').next().unwrap_or_default();
            machine.check(&format!("{app} --reproducible, {gpu} beside the CPU"), |machine| {
                let is_same = bytes_on(machine, &job, &gpu)? == bytes_on(machine, &job, "cpu")?;
                Ok(is_same.then_some("the same bytes").ok_or("the bytes differ")?.into())
            });
            machine.check(&format!("{app}, {gpu} beside the CPU"), |machine| {
                let values =
                    |devices| bytes_on(machine, &job.replace("--reproducible", ""), devices);
                let (found, expected) = (values(&gpu)?, values("cpu")?);
                // In kmeans, a point that is as near to two centres may go to either.
                difference(
                    &npy::values(&found),
                    &npy::values(&expected),
                    if app == "coulomb" { 1e-4 } else { 1e-3 },
                )
            });
        }
        machine.check(&format!("ep on {gpu}"), |machine| {
            let options = machine.size(
                format!("B --devices {gpu}"),
                format!("S --devices cpu,{gpu} --weights 200,1"),
            );
            let report = machine.job(&format!("hetrun ep --class {options}"))?;
            Ok((report["result"]["verified"] == true)
                .then_some("verified")
                .ok_or("not verified")?
                .into())
        });
        let atoms = inputs::atoms(machine.size(500, 60));
        let (mut curve, mut counts) = ([0.0; 9], [0.0; 40]);
        for (a, b) in atoms.iter().flat_map(|a| atoms.iter().map(move |b| (a, b))) {
            let distance = (0..3).map(|axis| (a[axis] - b[axis]).powi(2)).sum::<f64>().sqrt();
            for (j, sum) in curve.iter_mut().enumerate() {
                let qr = 0.01 * j as f64 * distance;
                *sum += a[3] * b[3] * if qr > 0.0 { qr.sin() / qr } else { 1.0 };
            }
            counts
                .get_mut((distance / 3.0) as usize)
                .filter(|_| distance > 0.0)
                .into_iter()
                .for_each(|count| *count += 0.5);
        }
        for (name, job, expected) in
            [("debye.c", DEBYE, &curve[..]), ("pair_distances.c", PAIRS, &counts)]
        {
            machine.check(&format!("kernel {name} on {gpu}"), |machine| {
                machine.job(&format!("hetrun {job} --devices {gpu}"))?;
                let found: Result<Vec<f64>, _> =
                    fs::read_to_string(machine.path("out.csv"))?.lines().map(str::parse).collect();
                difference(&found?, expected, 1e-9)
            });
        }
    }
}

/// Under `mpirun`, with the CPU and every GPU.
pub fn kill_a_worker(machine: &mut Machine) {
    machine.check("a GPU's worker is killed in mid-job", |machine| {
        fs::write(
            machine.path("many.pqr"),
            inputs::pqr(&inputs::atoms(machine.size(200_000, 12_000))),
        )?;
        let job = format!(
            "coulomb many.pqr --spacing {} -o out.npy --reproducible",
            machine.size(0.4, 4.0)
        );
        let expected = bytes_on(machine, &job, machine.size("gpu", "cpu"))?;
        let gpus = machine.gpus.iter().filter(|gpu| gpu.api == machine.gpus[0].api).count();
        // The CPU would finish before the stand-in had begun.
        let weights = machine.size(String::new(), format!("--weights 9{}", ",1".repeat(gpus)));
        let line = format!(
            "mpirun -np {} hetrun {job} {weights} --events events.jsonl --report report.json",
            gpus + 2
        );
        machine.forget_events();
        let mut is_killed = false;
        machine.finish(machine.start(&line)?, || {
            if is_killed {
                return;
            }
            let events = machine.events();
            let is_computing = |start: &&Value| {
                events
                    .iter()
                    .any(|e| e["event"] == "worker_computing" && e["device"] == start["device"])
            };
            let mut starts = events
                .iter()
                .filter(|event| event["event"] == "worker_started" && event["kind"] != "cpu");
            if let Some(pid) = starts.find(is_computing).and_then(|start| start["pid"].as_i64()) {
                // SAFETY: this touches no memory. The process is a worker of the job started above.
                is_killed = unsafe { libc::kill(pid as i32, libc::SIGKILL) } == 0;
            }
        })?;
        match (
            machine.report()?["metrics"]["restarts"].as_u64(),
            fs::read(machine.path("out.npy"))? == expected,
        ) {
            (Some(1), true) => Ok("one restart, and the same bytes".into()),
            (restarts, is_same) => {
                Err(format!("restarts: {restarts:?}; the same bytes: {is_same}").into())
            }
        }
    });
}

pub fn sanitize(machine: &mut Machine) {
    let cuda = machine.gpus.iter().find(|gpu| gpu.api == Api::Cuda).map(ToString::to_string);
    let is_there = machine.run("compute-sanitizer --version").is_ok();
    let Some(gpu) = cuda.filter(|_| is_there && !machine.is_stand_in) else {
        return println!("  skipped: it needs compute-sanitizer on the PATH, and a CUDA GPU");
    };
    let jobs = [
        "coulomb few.pqr --spacing 5 -o out.npy",
        "kmeans few.csv -k 20 --iterations 2 --labels labels.npy -o out.npy",
        "kirchhoff short.sgy --velocity 2000 -o out.npy",
        "ep --class S --devices cpu,cuda:0 --weights 50,1",
        DEBYE,
        PAIRS,
        "gpt2 train --model model --text short.txt --context 8 --global-batch-size 1 --steps 1 -o trained --overwrite --enable-tensor-offload",
    ];
    machine.check("a model for the sanitizer", |it| model::write_small(it).map(|()| String::new()));
    let forms = forms::all().map(|form| (form.job(), Some(form)));
    let jobs: Vec<_> = jobs.into_iter().map(|job| (job.into(), None)).chain(forms).collect();
    for (tool, (job, form)) in ["memcheck", "racecheck"]
        .into_iter()
        .flat_map(|tool| jobs.iter().map(move |job| (tool, job)))
    {
        let name: Vec<&str> = match form {
            Some(form) => vec!["kernel", form.name],
            None => job.split(' ').take_while(|word| !word.starts_with('-')).collect(),
        };
        let devices =
            if job.contains("--devices") { String::new() } else { format!("--devices {gpu}") };
        let sanitizer =
            format!("compute-sanitizer --tool {tool} --target-processes all --error-exitcode 9");
        machine.check(&format!("{tool}: {}", name.join(" ")), |machine| {
            form.map(|form| form.write(machine, [300, 600])).transpose()?;
            let outcome = machine.job(&format!("{sanitizer} hetrun {job} {devices}"));
            match machine.log() {
                log if log.contains("Device not supported") => {
                    Ok("skipped: it does not support this machine".into())
                }
                log if log.contains("SUMMARY: 0 ") => outcome.map(|_| String::new()),
                log => Err(log.into()),
            }
        });
    }
}
