//! The simulated machine, as the environment describes it.

use std::env;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::str::FromStr;

use crate::hold::Holds;
use crate::status::{Outcome, Status};

pub const SHARED_BYTES_MAX: usize = 48 << 10;
pub const GRID_MAX: [u32; 3] = [i32::MAX as u32, 65535, 65535];

pub struct Settings {
    pub gpus: usize,
    /// Whether those are the MIG instances of one card.
    is_mig: bool,
    /// A GPU exists only if this path with its number can be opened.
    device_files: Option<String>,
    pub memory_bytes: usize,
    pub driver_version: i32,
    pub capability: i32,
    pub threads_max: u32,
    pub multiprocessors: Option<i32>,
    /// Whether work is only checked and logged.
    pub is_dry: bool,
    pub leak_bytes: usize,
    pub exclusive: Option<PathBuf>,
    pub fault: Option<Fault>,
    pub holds: Holds,
    pub log: Option<PathBuf>,
    pub skip_wait: Option<usize>,
    host_hash: u64,
}

fn variable<T: FromStr>(name: &str) -> Outcome<Option<T>> {
    let text = env::var(name).ok().filter(|text| !text.is_empty());
    let invalid = |text| Status::InvalidValue.because(format!("cannot read {name}={text}"));
    text.map(|text| text.parse().map_err(|_| invalid(text))).transpose()
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Settings {
    pub fn read() -> Outcome<Self> {
        let mut host = [0_u8; 256];
        // SAFETY: the length is that of the buffer.
        unsafe { libc::gethostname(host.as_mut_ptr().cast(), host.len()) };
        Ok(Self {
            gpus: variable("STAND_IN_GPUS")?.unwrap_or(1),
            is_mig: variable::<u8>("STAND_IN_MIG")?.is_some_and(|flag| flag > 0),
            device_files: variable("STAND_IN_DEVICE_FILES")?,
            memory_bytes: variable("STAND_IN_MEMORY")?.unwrap_or(1 << 30),
            driver_version: variable("STAND_IN_DRIVER_VERSION")?.unwrap_or(13000),
            capability: variable("STAND_IN_CAPABILITY")?.unwrap_or(80),
            threads_max: variable("STAND_IN_THREADS_MAX")?.unwrap_or(1024),
            multiprocessors: variable("STAND_IN_MULTIPROCESSORS")?,
            is_dry: variable::<u8>("STAND_IN_DRY")?.is_some_and(|flag| flag > 0),
            leak_bytes: variable("STAND_IN_LEAK")?.unwrap_or(0),
            exclusive: variable("STAND_IN_EXCLUSIVE")?,
            fault: variable("STAND_IN_FAULT")?,
            holds: variable("STAND_IN_HOLD")?.unwrap_or_default(),
            log: variable("STAND_IN_LOG")?,
            skip_wait: variable("STAND_IN_SKIP_WAIT")?,
            host_hash: hash(host),
        })
    }

    pub fn block_max(&self) -> [u32; 3] {
        [self.threads_max, self.threads_max, self.threads_max.min(64)]
    }

    pub fn uuid(&self, gpu: usize) -> [u8; 16] {
        let half = |half: u8| u128::from(hash((self.host_hash, gpu, half)));
        (half(0) << 64 | half(1)).to_be_bytes()
    }

    /// As `nvidia-smi` writes it.
    pub fn uuid_text(&self, gpu: usize) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid(gpu)));
        let kind = if self.is_mig { "MIG" } else { "GPU" };
        format!("{kind}-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))
    }

    pub fn pci_bus(&self, gpu: usize) -> i32 {
        (self.host_hash % 64) as i32 + 128 + if self.is_mig { 0 } else { gpu as i32 }
    }

    /// A file with no driver behind it counts: only a missing or a forbidden one hides its GPU.
    fn may_open(&self, gpu: usize) -> bool {
        let opened = self.device_files.as_ref().map(|stem| File::open(format!("{stem}{gpu}")));
        let error = opened.and_then(Result::err).map(|error| error.kind());
        !matches!(error, Some(ErrorKind::NotFound | ErrorKind::PermissionDenied))
    }

    /// The physical GPUs that a `CUDA_VISIBLE_DEVICES` leaves. Its numbers count the GPUs that may be
    /// opened. The list ends at its first invalid entry, and one that names a GPU twice is refused.
    pub fn visible(&self, list: Option<&str>) -> Outcome<Vec<usize>> {
        let allowed: Vec<usize> = (0..self.gpus).filter(|&gpu| self.may_open(gpu)).collect();
        let find = |entry: &str| {
            if !entry.starts_with("GPU-") && !entry.starts_with("MIG-") {
                return allowed.get(entry.parse::<usize>().ok()?).copied();
            }
            let mut matches = allowed.iter().filter(|&&gpu| self.uuid_text(gpu).starts_with(entry));
            matches.next().filter(|_| matches.next().is_none()).copied()
        };
        let listed = |list: &str| list.split(',').map_while(|entry| find(entry.trim())).collect();
        let mut gpus: Vec<usize> = list.map_or(allowed.clone(), listed);
        // Driver 570 came with CUDA 12.8.
        if self.is_mig && self.driver_version < 12080 {
            gpus.truncate(1);
        }
        let repeats = (0..gpus.len()).any(|index| gpus[..index].contains(&gpus[index]));
        if repeats { Err(Status::InvalidDevice) } else { Ok(gpus) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum FaultKind {
    Sticky,
    OutOfMemory,
    OutOfPinnedMemory,
}

pub struct Fault {
    kind: FaultKind,
    gpu: usize,
    number: u64,
    token: String,
}

impl FromStr for Fault {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [kind, gpu, number, token] = text.splitn(4, ':').collect::<Vec<_>>()[..] else {
            return Err(());
        };
        let kind = match kind {
            "sticky" => FaultKind::Sticky,
            "oom" => FaultKind::OutOfMemory,
            "pin" => FaultKind::OutOfPinnedMemory,
            _ => return Err(()),
        };
        let (gpu, number) = (gpu.parse().map_err(drop)?, number.parse().map_err(drop)?);
        Ok(Self { kind, gpu, number, token: token.into() })
    }
}

impl Fault {
    /// Whether this launch or allocation fails. Uses up the token.
    pub fn strikes(&self, kind: FaultKind, gpu: usize, number: u64) -> bool {
        (kind, gpu, number) == (self.kind, self.gpu, self.number)
            && (self.token.is_empty() || std::fs::remove_file(&self.token).is_ok())
    }
}
