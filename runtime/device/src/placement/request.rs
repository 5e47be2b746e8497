//! The value of `--devices`.

use std::str::FromStr;

use hetrun_core::Error;

use crate::gpu::identity::Api;
use crate::gpu::inventory::DriverScope;

/// The most threads that one list may ask for.
const THREADS_MAX: usize = 4096;

/// Which devices the user wants on each node.
#[derive(Clone, Debug, PartialEq)]
pub enum DeviceRequest {
    /// The CPU and every usable GPU.
    Auto,
    /// Every usable GPU, and no CPU device.
    Gpu,
    /// These devices, in this order.
    List(Vec<DeviceEntry>),
}

/// One device of a list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceEntry {
    /// A CPU device with this many threads, or else with all that the others leave.
    Cpu(Option<usize>),
    /// The API's device with this index.
    Gpu(Api, usize),
}

impl DeviceRequest {
    /// The fewest GPUs with which a node can meet it. An OpenCL device may be the CPU.
    pub fn gpus_needed(&self) -> usize {
        let needs = |entry: &DeviceEntry| match entry {
            DeviceEntry::Gpu(Api::Cuda, index) => index.saturating_add(1),
            _ => 0,
        };
        match self {
            Self::Auto => 0,
            Self::Gpu => 1,
            Self::List(entries) => entries.iter().map(needs).max().unwrap_or(0),
        }
    }

    /// Which GPU drivers must be asked, if any.
    pub fn scope(&self) -> Option<DriverScope> {
        let Self::List(entries) = self else {
            return Some(DriverScope::Gpus);
        };
        let names =
            |api| entries.iter().any(|e| matches!(e, DeviceEntry::Gpu(own, _) if *own == api));
        names(Api::OpenCl)
            .then_some(DriverScope::All)
            .or(names(Api::Cuda).then_some(DriverScope::Gpus))
    }
}

impl FromStr for DeviceRequest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let entries: Vec<DeviceEntry> = match text {
            "auto" => return Ok(Self::Auto),
            "gpu" => return Ok(Self::Gpu),
            list => list.split(',').map(|word| word.trim().parse()).collect::<Result<_, _>>()?,
        };
        let threads = entries.iter().map(|entry| match entry {
            DeviceEntry::Cpu(Some(threads)) => *threads,
            _ => 1,
        });
        if threads.fold(0, usize::saturating_add) > THREADS_MAX {
            return Err(Error::input(format!("the limit is {THREADS_MAX} threads on a node")));
        }
        Ok(Self::List(entries))
    }
}

impl FromStr for DeviceEntry {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        let (kind, number) = word.split_once(':').map_or((word, None), |(k, n)| (k, Some(n)));
        match (kind, number.map(str::parse).transpose()) {
            ("cpu", Ok(Some(0)) | Err(_)) => {
                Err(Error::input(format!("'{word}' needs a thread count from 1")))
            }
            ("cpu", Ok(threads)) => Ok(Self::Cpu(threads)),
            ("cuda", Ok(Some(index))) => Ok(Self::Gpu(Api::Cuda, index)),
            ("opencl", Ok(Some(index))) => Ok(Self::Gpu(Api::OpenCl, index)),
            ("cuda" | "opencl", _) => {
                Err(Error::input(format!("'{word}' needs an index, as in {kind}:0")))
            }
            _ => Err(Error::input(format!(
                "unknown device '{word}'; use auto, cpu, gpu, or a list such as \
                 cpu:4,cuda:0,opencl:1"
            ))),
        }
    }
}
