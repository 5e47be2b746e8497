//! Finds and reads the files of this process's cgroups.

use std::fs;
use std::path::{Path, PathBuf};

/// The numbers in a cgroup file. `max` and `-1`, which mean no limit, give none.
pub(crate) fn read_numbers<const N: usize>(path: PathBuf) -> Option<[u64; N]> {
    let text = fs::read_to_string(path).ok()?;
    let numbers: Option<Vec<u64>> = text.split_whitespace().map(|word| word.parse().ok()).collect();
    numbers?.try_into().ok()
}

/// The folders of this process's cgroup and of all above it, version 1 or 2: each may set a limit.
pub(crate) fn cgroup_folders(root: &Path, controller: &str) -> Vec<PathBuf> {
    let membership = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut folders = Vec::new();
    for line in membership.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
            let mount = root.join("sys/fs/cgroup").join(controllers);
            // A container sees its own group at the mount, which is the last of these.
            let groups = Path::new(group.trim_start_matches('/')).ancestors();
            folders.extend(groups.map(|group| mount.join(group)));
        }
    }
    folders
}
