//! Each app beside its peer, on the same card and the same input, one after the other.

pub mod gpt2;
pub mod keops;
pub mod kirchhoff;
pub mod kmeans;
pub mod torch_offload;

use std::fs;

use hetrun_device::{Api, Gpu};
use serde_json::Value;

use crate::machine::Machine;
use crate::outcome::Outcome;

/// The first CUDA GPU, if the machine's Python has `package`. Otherwise this says why not.
fn gpu_with(machine: &Machine, package: &str) -> Option<Gpu> {
    let cuda = machine.gpus.iter().find(|gpu| gpu.api == Api::Cuda);
    let gpu = cuda.filter(|_| machine.run(&format!("python3 -c __import__('{package}')")).is_ok());
    if gpu.is_none() {
        println!("  skipped: it needs a python3 with {package} on the PATH, and a CUDA GPU");
    }
    gpu.cloned()
}

/// Runs a PyTorch `script` on `gpu`, or on the CPU beside the stand-in, and returns its findings.
fn pytorch(machine: &Machine, gpu: &Gpu, script: &str, arguments: &str) -> Outcome<Value> {
    fs::write(machine.path("timing.py"), include_str!("timing.py"))?;
    fs::write(machine.path("peer.py"), script)?;
    let device = machine.size(format!("cuda:{}", gpu.ordinal), "cpu".into());
    machine.run(&format!("python3 peer.py {device} {arguments}"))?;
    Ok(serde_json::from_slice(&fs::read(machine.path("peer.json"))?)?)
}

fn number(value: &Value) -> Outcome<f64> {
    Ok(value.as_f64().ok_or("a figure is missing")?)
}
