//! One GPU as a driver shows it, and how to tell it from others.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The vendors' numbers on the PCI bus.
pub(crate) const NVIDIA: u32 = 0x10de;
pub(crate) const AMD: u32 = 0x1002;
pub(crate) const INTEL: u32 = 0x8086;

/// The interface through which a device is driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Api {
    /// NVIDIA's driver API.
    Cuda,
    /// Any vendor's OpenCL.
    OpenCl,
}

impl Api {
    /// Its name in `--devices` and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::OpenCl => "opencl",
        }
    }
}

/// A device as one API shows it. An OpenCL device may really be the CPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// The API.
    pub api: Api,
    /// Its number in `--devices`: its place among the API's visible devices on the node.
    pub index: usize,
    /// The driver's number for it, in a process that has `visible_devices`.
    pub ordinal: usize,
    /// The value of `CUDA_VISIBLE_DEVICES` under which it was found.
    pub visible_devices: Option<String>,
    /// The driver's name for it.
    pub name: String,
    /// The name of its OpenCL platform. One card may be on several.
    pub platform: String,
    /// Whether this is OpenCL on the host's own cores.
    pub is_cpu: bool,
    /// The PCI vendor number.
    pub vendor: u32,
    /// The UUID, if the driver tells it.
    pub uuid: Option<[u8; 16]>,
    /// The PCI domain, bus and device, if the driver tells them.
    pub pci: Option<[u32; 3]>,
    /// Identifies it where the driver tells neither: a hash of the settings that chose it, and its place.
    pub origin: u64,
    /// The largest buffer that it allows.
    pub buffer_bytes: u64,
    /// The CPUs nearest to it; empty if unknown.
    pub local_cpus: Vec<u32>,
    /// Why it cannot be used.
    pub problem: Option<String>,
}

impl Gpu {
    pub(crate) fn new(api: Api, ordinal: usize, name: String) -> Self {
        Self {
            api,
            index: ordinal,
            ordinal,
            visible_devices: None,
            name,
            platform: String::new(),
            is_cpu: false,
            vendor: NVIDIA,
            uuid: None,
            pci: None,
            origin: ordinal as u64,
            buffer_bytes: 0,
            local_cpus: Vec::new(),
            problem: None,
        }
    }

    /// What a plan reckons with where the driver has yet to list its GPUs: a small card.
    pub fn unlisted() -> Self {
        Self { buffer_bytes: 4 << 30, ..Self::new(Api::Cuda, 0, String::new()) }
    }

    /// The most sums to keep on the device. The rest is left for items, the driver and displays.
    pub fn sum_capacity(&self) -> usize {
        (self.buffer_bytes / 2) as usize / size_of::<f64>()
    }

    /// Whether both are known to be one piece of hardware, or cannot be told apart.
    pub(crate) fn may_be(&self, other: &Self) -> bool {
        match (self.uuid.zip(other.uuid), self.pci.zip(other.pci)) {
            (Some((own, others)), _) if own == others => true,
            // NVIDIA's MIG instances and Intel's tiles share their card's PCI address.
            (Some(_), _) if self.has_driver_of(other) => false,
            (_, Some((own, others))) => own == others,
            _ if self.api == other.api => self.has_driver_of(other) && self.origin == other.origin,
            _ => self.vendor == other.vendor,
        }
    }

    fn has_driver_of(&self, other: &Self) -> bool {
        self.api == other.api && self.platform == other.platform
    }

    /// Whether one driver shows the same hardware as both, perhaps to two processes.
    pub fn is_entry_of(&self, other: &Self) -> bool {
        self.has_driver_of(other) && self.may_be(other)
    }

    /// The UUID as `CUDA_VISIBLE_DEVICES` takes it.
    pub fn uuid_text(&self) -> Option<String> {
        let digits = format!("{:032x}", u128::from_be_bytes(self.uuid?));
        Some(format!(
            "GPU-{}",
            [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
        ))
    }

    pub(super) fn has_uuid_prefix(&self, token: &str) -> bool {
        let digits = token.strip_prefix("GPU-").or(token.strip_prefix("MIG-"));
        self.uuid.zip(digits).is_some_and(|(uuid, digits)| {
            let own = format!("{:032x}", u128::from_be_bytes(uuid));
            !digits.is_empty() && own.starts_with(&digits.replace('-', "").to_lowercase())
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.api.name(), self.index)
    }
}
