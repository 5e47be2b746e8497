//! What `/proc` tells about this node and its processes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, iter};

use serde::{Deserialize, Serialize};

/// This process's parent, its parent, and so on.
pub(crate) fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| status(*pid, "PPid:")?.parse().ok();
    iter::successors(Some(std::os::unix::process::parent_id()), parent).take_while(|pid| *pid > 0)
}

fn status(pid: u32, field: &str) -> Option<String> {
    let text = fs::read(format!("/proc/{pid}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}

fn entries(pid: u32, file: &str) -> Vec<Vec<u8>> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    bytes.split(|byte| *byte == 0).map(Vec::from).collect()
}

pub(crate) fn variable(pid: u32, name: &str) -> Option<String> {
    entries(pid, "environ").iter().find_map(|entry| {
        let value = entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
        Some(String::from_utf8_lossy(value).into())
    })
}

pub(crate) fn arguments(pid: u32) -> impl Iterator<Item = OsString> {
    entries(pid, "cmdline").into_iter().skip(1).map(OsString::from_vec)
}

/// The nearest ancestor that a user may have started as `mpirun`.
pub(crate) fn mpirun() -> Option<u32> {
    ancestors().find(|pid| {
        let name = status(*pid, "Name:").unwrap_or_default();
        ["mpirun", "mpiexec", "orterun", "prterun"].iter().any(|known| name.starts_with(known))
    })
}

/// A shell with job control is known by ignoring Ctrl-Z.
pub(crate) fn is_interactive_shell(pid: u32) -> bool {
    let ignored = status(pid, "SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (libc::SIGTSTP - 1) != 0)
}

/// Those of all its threads. None if the kernel does not list them.
pub fn children(pid: u32) -> Option<Vec<u32>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    // A thread may end while the others are read.
    let lists: Vec<String> =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    (!lists.is_empty()).then(|| {
        lists.iter().flat_map(|list| list.split_whitespace()).flat_map(str::parse).collect()
    })
}

/// This machine's name. `HOSTNAME` will not do: `mpirun` copies it from the first node.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// One process's resident bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ResidentBytes {
    pub(crate) private: u64,
    /// The program, its libraries and any mapped input.
    pub(crate) files: u64,
    pub(crate) shared: u64,
    /// The most of all three together so far.
    pub(crate) peak: u64,
}

impl ResidentBytes {
    pub(crate) fn of(pid: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let bytes = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key));
            1024 * line.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0)
        };
        let [private, files, shared, peak] =
            ["RssAnon:", "RssFile:", "RssShmem:", "VmHWM:"].map(bytes);
        Self { private, files, shared, peak }
    }

    /// What it has held and given back.
    pub(crate) fn freed(&self) -> u64 {
        self.peak.saturating_sub(self.private + self.files + self.shared)
    }
}

/// The pages of those processes' `memfd` files, whether or not anything has them mapped.
pub(crate) fn memory_file_bytes(pids: &[u32]) -> u64 {
    let is_in_memory = |link: &std::path::PathBuf| {
        fs::read_link(link)
            .is_ok_and(|to| to.as_os_str().as_encoded_bytes().starts_with(b"/memfd:"))
    };
    let links =
        pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    let files = links.map(|link| link.path()).filter(is_in_memory).flat_map(fs::metadata);
    files.map(|file| (file.ino(), 512 * file.blocks())).collect::<HashMap<_, _>>().values().sum()
}

/// How many processes the kernel has killed on this node for want of memory, in any cgroup.
pub fn memory_kills() -> u64 {
    hetrun_device::memory::read_field(Path::new("/proc/vmstat"), "oom_kill").unwrap_or(0)
}

/// The letter for a process's state: `T` if a signal has stopped it, `Z` if it has died.
pub fn state_of(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}
