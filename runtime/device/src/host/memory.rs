//! The limits that the kernel sets on a node's memory, and how much of each is in use.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup::{cgroup_folders, read_numbers};

/// What one version of cgroups calls its memory files.
#[derive(Clone, Copy, Debug)]
struct CgroupFiles {
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` of the memory that the kernel can reclaim.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [CgroupFiles; 2] = [
    CgroupFiles {
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    CgroupFiles {
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];
/// Version 1 writes no limit as a number near 2^63.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// One limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryUsage {
    /// The limit.
    pub limit_bytes: u64,
    /// What counts against it, less the cached files, which the kernel can reclaim.
    pub used_bytes: u64,
    /// Whether it is all the machine's memory, so that no larger allocation would raise it.
    pub is_machine: bool,
}

impl MemoryUsage {
    /// What can still be taken.
    pub fn headroom_bytes(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }
}

/// The machine, and those of this process's cgroups that have a limit.
#[derive(Debug)]
pub struct MemoryLimits {
    meminfo: PathBuf,
    groups: Vec<(PathBuf, CgroupFiles)>,
}

impl MemoryLimits {
    /// Looks in the file system at `root`.
    pub fn find(root: &Path) -> Self {
        let limited = |folder: PathBuf| {
            let is_set = |names: &CgroupFiles| {
                read_numbers(folder.join(names.limit))
                    .is_some_and(|[limit]| limit < UNLIMITED_BYTES)
            };
            VERSIONS.into_iter().find(is_set).map(|names| (folder, names))
        };
        let groups = cgroup_folders(root, "memory").into_iter().filter_map(limited).collect();
        Self { meminfo: root.join("proc/meminfo"), groups }
    }

    /// The one with the least headroom now, if any can be read.
    pub fn tightest(&self) -> Option<MemoryUsage> {
        let group =
            |(folder, CgroupFiles { limit, usage, reclaimable }): &(PathBuf, CgroupFiles)| {
                let [limit_bytes] = read_numbers(folder.join(limit))?;
                let [usage] = read_numbers(folder.join(usage))?;
                let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
                let cached = reclaimable.iter().filter_map(|key| field(&stat, key));
                let used_bytes = cached.fold(usage, u64::saturating_sub);
                Some(MemoryUsage { limit_bytes, used_bytes, is_machine: false })
            };
        self.groups
            .iter()
            .filter_map(group)
            .chain(self.machine())
            .min_by_key(MemoryUsage::headroom_bytes)
    }

    fn machine(&self) -> Option<MemoryUsage> {
        let text = fs::read_to_string(&self.meminfo).ok()?;
        let available = field(&text, "MemAvailable:")? * 1024;
        let limit_bytes = field(&text, "MemTotal:").map_or(0, |kib| kib * 1024).max(available);
        Some(MemoryUsage { limit_bytes, used_bytes: limit_bytes - available, is_machine: true })
    }
}

/// The memory that this process and its children can still take, if that can be told.
pub fn available_memory_bytes() -> Option<u64> {
    memory_headroom(Path::new("/"))
}

/// The number that follows `key` at the start of a line, as in `/proc/meminfo`.
pub fn read_field(path: &Path, key: &str) -> Option<u64> {
    field(&fs::read_to_string(path).ok()?, key)
}

pub(crate) fn memory_headroom(root: &Path) -> Option<u64> {
    MemoryLimits::find(root).tightest().map(|usage| usage.headroom_bytes())
}

fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}
