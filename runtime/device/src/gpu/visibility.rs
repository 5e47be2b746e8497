//! What decides which GPUs a process sees: its variables, and the device files that it may open.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::{env, fs};

use rustix::fs::Access;

use super::identity::{AMD, Gpu, NVIDIA};

/// The variable with which users and schedulers choose GPUs.
pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const HIP_VISIBLE_DEVICES: &str = "HIP_VISIBLE_DEVICES";
const GPU_DEVICE_ORDINAL: &str = "GPU_DEVICE_ORDINAL";

/// How the names of the variables begin that GPU drivers and their loaders read.
const DRIVER_VARIABLES: [&str; 15] = [
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_",
    GPU_DEVICE_ORDINAL,
    "HIP_",
    "HSA_",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NEO",
    "NVIDIA_",
    "OCL_",
    "OPENCL_",
    "POCL_",
    "ROCR_",
    "RUSTICL_",
    "ZE_",
];

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The numbers of the character devices that this process may open. `access` heeds a device cgroup,
/// and unlike `open` it wakes no GPU.
fn device_files() -> BTreeSet<u64> {
    let folders = ["/dev", "/dev/dri", "/dev/nvidia-caps"].into_iter().flat_map(fs::read_dir);
    let number = |entry: fs::DirEntry| {
        let facts = entry.metadata().ok().filter(|facts| facts.file_type().is_char_device())?;
        rustix::fs::access(entry.path(), Access::READ_OK).ok().map(|()| facts.rdev())
    };
    folders.flatten().flatten().filter_map(number).collect()
}

/// A digest of the driver variables and device files of this process. Processes of one node see the
/// same GPUs if they agree in this and in `CUDA_VISIBLE_DEVICES`. This loads no driver.
pub fn gpu_access() -> u64 {
    let is_read = |name: &[u8]| DRIVER_VARIABLES.iter().any(|own| name.starts_with(own.as_bytes()));
    let variables: BTreeSet<_> =
        env::vars_os().filter(|(name, _)| is_read(name.as_encoded_bytes())).collect();
    hash((variables, device_files()))
}

/// A variable that this process's children must not get. Slurm names a task's cards in both of ROCm's
/// lists, and ROCm's OpenCL would apply the second to what the first has left, and so lose cards.
pub fn repeated_gpu_list() -> Option<&'static str> {
    let VisibilityLists { rocr, ordinals, .. } = VisibilityLists::read();
    (rocr.is_some() && rocr == ordinals).then_some(GPU_DEVICE_ORDINAL)
}

/// The entries of a list of GPUs. As in CUDA and ROCm, the list ends at its first invalid entry.
pub(super) fn entries(list: &str) -> Vec<&str> {
    let is_valid = |entry: &&str| {
        entry.parse::<usize>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    list.split(',').map(str::trim).take_while(is_valid).collect()
}

fn is_rocm(gpu: &Gpu) -> bool {
    gpu.vendor == AMD && gpu.platform.starts_with("AMD Accelerated")
}

/// The lists with which a process's GPUs were chosen.
///
/// ROCm applies `rocr` first. Its OpenCL then applies `ordinals`, whereas HIP applies `hip`, or
/// without that `cuda`.
#[derive(Default)]
pub(super) struct VisibilityLists {
    pub(super) cuda: Option<String>,
    hip: Option<String>,
    rocr: Option<String>,
    ordinals: Option<String>,
}

impl VisibilityLists {
    pub(super) fn read() -> Self {
        let [cuda, hip, rocr, ordinals] =
            [VISIBLE_DEVICES, HIP_VISIBLE_DEVICES, "ROCR_VISIBLE_DEVICES", GPU_DEVICE_ORDINAL]
                .map(|name| env::var(name).ok());
        Self { cuda, hip, rocr, ordinals }
    }

    /// The number by which `hip` or `cuda` would name the device at `place` in its platform's list.
    fn number(&self, gpu: &Gpu, place: usize) -> usize {
        let ordinals = self.ordinals.as_deref().filter(|_| is_rocm(gpu));
        ordinals.and_then(|list| entries(list).get(place)?.parse().ok()).unwrap_or(place)
    }

    /// The entry of `rocr` that chose the card with `number`, or that number if there is no such list.
    fn rocr_entry(&self, number: usize) -> String {
        let listed = self.rocr.as_deref().and_then(|list| entries(list).get(number).copied());
        listed.map_or(number.to_string(), String::from)
    }

    /// The [`Gpu::origin`] of the OpenCL device at `place` in its platform's list.
    pub(super) fn origin(&self, gpu: &Gpu, place: usize) -> u64 {
        if gpu.is_cpu {
            hash(place)
        } else if is_rocm(gpu) {
            hash((device_files(), self.rocr_entry(self.number(gpu, place))))
        } else {
            hash((gpu_access(), place))
        }
    }

    /// Why the job may not use the OpenCL device at `place` among its platform's `count`.
    /// `cuda` is what the CUDA driver shows, if there is one.
    pub(super) fn objection(
        &self,
        gpu: &Gpu,
        place: usize,
        count: usize,
        cuda: Option<&[Gpu]>,
    ) -> Option<String> {
        if gpu.is_cpu {
            return None;
        }
        let number = self.number(gpu, place);
        if let Some(list) = self.hip.as_ref().filter(|_| gpu.vendor == AMD) {
            return self.hip_objection(gpu, number, list);
        }
        let list = self.cuda.as_ref()?;
        let listed = entries(list);
        // Some drivers apply the list themselves, and so do device cgroups. A second pass over what
        // is left would drop the job's own GPUs.
        let is_applied = count <= listed.len();
        let is_visible = match cuda.filter(|_| gpu.vendor == NVIDIA) {
            // The CUDA driver has applied the list, and knows every form that it may take.
            Some(cuda) => cuda.iter().any(|visible| visible.may_be(gpu)),
            None => listed.iter().any(|entry| match entry.parse::<usize>() {
                Ok(index) => is_applied || index == number,
                Err(_) => gpu.has_uuid_prefix(entry) || (is_applied && gpu.uuid.is_none()),
            }),
        };
        (!is_visible).then(|| format!("{VISIBLE_DEVICES}={list:?} hides {}", gpu.name))
    }

    fn hip_objection(&self, gpu: &Gpu, number: usize, list: &str) -> Option<String> {
        // A site that sets both lists alike means those cards, and no choice among them.
        if is_rocm(gpu) && self.rocr.as_deref() == Some(list) {
            return None;
        }
        let (listed, rocr_entry) = (entries(list), self.rocr_entry(number));
        let is_uuid = |entry: &&str| entry.starts_with("GPU-");
        let names = |entry: &&str| match is_uuid(entry) {
            true => *entry == rocr_entry,
            false => entry.parse() == Ok(number),
        };
        let remedy = match listed.iter().any(is_uuid) && !is_uuid(&&*rocr_entry) {
            true => ", since OpenCL tells no UUID; list UUIDs in ROCR_VISIBLE_DEVICES instead",
            false => "",
        };
        (!listed.iter().any(names))
            .then(|| format!("{HIP_VISIBLE_DEVICES}={list:?} hides {}{remedy}", gpu.name))
    }
}

#[cfg(test)]
impl VisibilityLists {
    pub(super) fn of_cuda(list: Option<&str>) -> Self {
        Self { cuda: list.map(String::from), ..Self::default() }
    }
}
