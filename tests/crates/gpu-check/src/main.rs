//! Proves and times hetrun on this machine's GPUs. `scripts/gpu-check.sh` packs it with all it needs.
//!
//! ```text
//! hetrun-gpu-check [PART]...             those of `PARTS`, or else all
//! hetrun-gpu-check conform DEVICE [CASE] the conformance suite on cpu, cuda:N or opencl:N
//! ```

mod apps;
mod conformance;
mod forms;
mod inputs;
mod machine;
mod model;
mod npy;
mod offload;
mod outcome;
mod peer;
mod races;
mod speed;

use std::process::ExitCode;

use self::machine::Machine;
use self::outcome::Outcome;

type Part = fn(&mut Machine);

const PARTS: [(&str, Part); 12] = [
    ("conformance", apps::conformance),
    ("apps", apps::compare),
    ("forms", forms::compare),
    ("kill", apps::kill_a_worker),
    ("speed", speed::run),
    ("keops", races::keops::run),
    ("kmeans", races::kmeans::run),
    ("gpt2", races::gpt2::run),
    ("kirchhoff", races::kirchhoff::run),
    ("offload", offload::run),
    ("torch", races::torch_offload::run),
    ("sanitizer", apps::sanitize),
];

fn run(words: &[&str]) -> Outcome {
    if let ["conform", device, case @ ..] = words {
        return conformance::run(device, case.first().copied());
    }
    if let Some(unknown) = words.iter().find(|word| PARTS.iter().all(|part| part.0 != **word)) {
        return Err(format!(
            "there is no part '{unknown}'; choose from {:?}",
            PARTS.map(|part| part.0)
        )
        .into());
    }
    let mut machine = Machine::find()?;
    inputs::write_all(&machine)?;
    for (name, part) in PARTS.iter().filter(|part| words.is_empty() || words.contains(&part.0)) {
        println!("{name}");
        part(&mut machine);
    }
    machine.conclude()
}

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match run(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("error: {cause}");
            ExitCode::FAILURE
        }
    }
}
