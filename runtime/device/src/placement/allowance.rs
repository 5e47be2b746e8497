//! How much of a node a job may use, who says so, and how much the node has.

use std::collections::HashMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::limits::{self, LimitSource, ThreadLimit};
use super::request::{DeviceEntry, DeviceRequest};
use crate::gpu::identity::{AMD, INTEL, NVIDIA};
use crate::host::cgroup::cgroup_folders;
use crate::host::sysfs::{self, Card};

/// What a job may use of one node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Allowance {
    /// All caps on its threads.
    pub limits: Vec<ThreadLimit>,
    /// The GPUs that the batch system says it has granted.
    pub granted_gpus: usize,
    /// The CPUs in the job's cpuset, if that can be read.
    pub cpuset_cpus: Option<usize>,
    /// The cores of the whole machine, or 0 if they cannot be counted.
    pub machine_cores: usize,
    /// The GPUs on its PCI bus, whether or not the job can see them.
    pub machine_gpus: usize,
}

impl Allowance {
    /// That of this process, which runs on `host`.
    pub fn find(host: &str) -> Self {
        let root = Path::new("/");
        let in_cpuset = |folder: &std::path::PathBuf| {
            let names = ["cpuset.cpus.effective", "cpuset.effective_cpus"];
            names.into_iter().find_map(|name| count_cpus(&folder.join(name)))
        };
        Self {
            limits: limits::thread_limits(host),
            granted_gpus: 0,
            cpuset_cpus: cgroup_folders(root, "cpuset").iter().find_map(in_cpuset),
            machine_cores: count_cores(root).unwrap_or(0),
            machine_gpus: count_gpus(root),
        }
    }

    /// The tightest cap on its threads.
    pub fn thread_limit(&self) -> Option<ThreadLimit> {
        self.limits.iter().copied().min()
    }

    pub(super) fn has_limit(&self, source: LimitSource) -> bool {
        self.limits.iter().any(|limit| limit.source == source)
    }

    /// Raises the caps that are not firm to the threads that `request` names.
    pub fn yield_to(&mut self, request: &DeviceRequest) {
        let DeviceRequest::List(entries) = request else { return };
        let count = |entry: &DeviceEntry| {
            if let DeviceEntry::Cpu(threads) = entry { Some(*threads) } else { None }
        };
        let counts = || entries.iter().filter_map(count);
        if counts().flatten().next().is_none() {
            return;
        }
        let threads = counts().map(|threads| threads.unwrap_or(1)).sum();
        for limit in &mut self.limits {
            if !limit.source.is_firm() && limit.threads < threads {
                *limit = ThreadLimit { threads, source: LimitSource::Request };
            }
        }
    }
}

fn count_cpus(path: &Path) -> Option<usize> {
    sysfs::read_cpu_list(path).map(|cpus| cpus.len())
}

/// hwloc shows only those in the cpuset.
fn count_cores(root: &Path) -> Option<usize> {
    let folder = root.join("sys/devices/system/cpu");
    let per_core = count_cpus(&folder.join("cpu0/topology/thread_siblings_list"));
    Some(count_cpus(&folder.join("online"))? / per_core.unwrap_or(1))
}

/// Those of the maker with the most, so that a chip for the console does not count beside them.
fn count_gpus(root: &Path) -> usize {
    let mut by_vendor: HashMap<u32, usize> = HashMap::new();
    for Card { vendor, class } in sysfs::cards(root) {
        // Displays of class 0x0380 have no screen.
        let is_gpu = match vendor {
            NVIDIA => true,
            AMD => !class.starts_with("0x0300"),
            INTEL => class.starts_with("0x0380"),
            _ => false,
        };
        *by_vendor.entry(vendor).or_default() += usize::from(is_gpu);
    }
    by_vendor.into_values().max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::tree;

    #[test]
    fn the_machine_is_counted_in_cores_and_cards() {
        let root = tree(&[
            ("sys/devices/system/cpu/online", "0-99,101-128\n"),
            ("sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0,64\n"),
            ("sys/bus/pci/devices/console/vendor", "0x1a03\n"),
            ("sys/bus/pci/devices/console/class", "0x030000\n"),
            ("sys/bus/pci/devices/first/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/first/class", "0x030200\n"),
            ("sys/bus/pci/devices/second/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/second/class", "0x030000\n"),
            ("sys/bus/pci/devices/switch/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/switch/class", "0x068000\n"),
        ]);
        assert_eq!((count_cores(root.path()), count_gpus(root.path())), (Some(64), 2));
    }
}
