//! The limits that the kernel sets on a node's memory, and how much of each is in use.

use std::fs;
use std::path::{Path, PathBuf};

use crate::limits::{cgroup_folders, read_numbers};

/// A cgroup's files for its limit and its use, and the keys in `memory.stat` of what gives way.
type Names = (&'static str, &'static str, &'static [&'static str]);

const VERSIONS: [Names; 2] = [
    ("memory.max", "memory.current", &["active_file", "inactive_file", "slab_reclaimable"]),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        &["total_active_file", "total_inactive_file"],
    ),
];
/// Version 1 writes no limit as a number near 2^63.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// One limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    /// The limit.
    pub limit_bytes: u64,
    /// What counts against it, less the cached files, which give way.
    pub used_bytes: u64,
    /// Whether it is all the machine's memory, so that no larger allocation would raise it.
    pub is_machine: bool,
}

impl Usage {
    /// What can still be taken.
    pub fn headroom_bytes(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }
}

/// The machine, and those of this process's cgroups that have a limit.
#[derive(Debug)]
pub struct Limits {
    meminfo: PathBuf,
    groups: Vec<(PathBuf, Names)>,
}

impl Limits {
    /// Looks in the file system at `root`.
    pub fn find(root: &Path) -> Self {
        let limited = |folder: PathBuf| {
            let is_set = |names: &Names| {
                read_numbers(folder.join(names.0)).is_some_and(|[limit]| limit < UNLIMITED_BYTES)
            };
            VERSIONS.into_iter().find(is_set).map(|names| (folder, names))
        };
        let groups = cgroup_folders(root, "memory").into_iter().filter_map(limited).collect();
        Self { meminfo: root.join("proc/meminfo"), groups }
    }

    /// The one with the least headroom now, if any can be read.
    pub fn tightest(&self) -> Option<Usage> {
        let group = |(folder, (limit, usage, reclaimable)): &(PathBuf, Names)| {
            let [limit_bytes] = read_numbers(folder.join(limit))?;
            let [usage] = read_numbers(folder.join(usage))?;
            let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
            let cached = reclaimable.iter().filter_map(|key| field(&stat, key));
            let used_bytes = cached.fold(usage, u64::saturating_sub);
            Some(Usage { limit_bytes, used_bytes, is_machine: false })
        };
        self.groups.iter().filter_map(group).chain(self.machine()).min_by_key(Usage::headroom_bytes)
    }

    fn machine(&self) -> Option<Usage> {
        let text = fs::read_to_string(&self.meminfo).ok()?;
        let available = field(&text, "MemAvailable:")? * 1024;
        let limit_bytes = field(&text, "MemTotal:").map_or(0, |kib| kib * 1024).max(available);
        Some(Usage { limit_bytes, used_bytes: limit_bytes - available, is_machine: true })
    }
}

/// The number that follows `key` at the start of a line, as in `/proc/meminfo`.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}
