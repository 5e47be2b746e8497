//! The caps that the job's cgroup and its batch scheduler put on its threads on this node.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use serde::{Deserialize, Serialize};

use crate::host::cgroup::{cgroup_folders, read_numbers};

/// Who has set a [`ThreadLimit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LimitSource {
    /// Slurm.
    Slurm,
    /// OpenPBS, PBS Pro or Torque, as the job asked.
    Pbs,
    /// OpenPBS or PBS Pro, for a job that named no `ncpus`.
    PbsDefault,
    /// The same, for a job that has some of a host's vnodes to itself.
    PbsVnodes,
    /// The least that PBS can have granted, by the job's variables.
    PbsVariables,
    /// LSF.
    Lsf,
    /// Grid Engine.
    GridEngine,
    /// The cgroup's CPU quota.
    Quota,
    /// A library call, whose communicator has only some of the node's ranks.
    Communicator,
    /// A library call in a task of `map` or a worker of `exec`, which has only its share of the node.
    Task,
    /// `--devices`, whose thread count has raised a limit that was not firm.
    Request,
}

impl LimitSource {
    /// Whether one of the dialects of PBS has set it.
    pub fn is_pbs(self) -> bool {
        matches!(self, Self::Pbs | Self::PbsDefault | Self::PbsVnodes | Self::PbsVariables)
    }

    /// Whether it holds even against a thread count in `--devices`.
    pub(super) fn is_firm(self) -> bool {
        !matches!(self, Self::PbsDefault | Self::PbsVnodes | Self::PbsVariables | Self::Task)
    }
}

impl fmt::Display for LimitSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slurm => "the Slurm allocation",
            Self::Pbs | Self::PbsVnodes | Self::PbsVariables => "the PBS allocation",
            Self::PbsDefault => "PBS's default for ncpus",
            Self::Lsf => "the LSF allocation",
            Self::GridEngine => "the Grid Engine allocation",
            Self::Quota => "the cgroup's CPU quota",
            Self::Communicator => "the communicator's part of the node",
            Self::Task => "the task's share of the node",
            Self::Request => "--devices",
        })
    }
}

/// A cap on the threads that compute on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ThreadLimit {
    /// The cap, one at least.
    pub threads: usize,
    /// Who set it.
    pub source: LimitSource,
}

/// The cgroup's CPU quota, and the scheduler's allocation on `host`.
pub(crate) fn thread_limits(host: &str) -> Vec<ThreadLimit> {
    let quota = quota_threads(Path::new("/")).map(|threads| (threads, LimitSource::Quota));
    let allocation = allocated_threads(host, |name| env::var(name).ok());
    let limit = |(threads, source): (usize, _)| ThreadLimit { threads: threads.max(1), source };
    quota.into_iter().chain(allocation).map(limit).collect()
}

fn quota_threads(root: &Path) -> Option<usize> {
    let quota = |folder: &PathBuf| {
        let version_1 = || {
            let [quota] = read_numbers(folder.join("cpu.cfs_quota_us"))?;
            let [period] = read_numbers(folder.join("cpu.cfs_period_us"))?;
            Some([quota, period])
        };
        let [quota, period] = read_numbers(folder.join("cpu.max")).or_else(version_1)?;
        quota.checked_div(period)
    };
    cgroup_folders(root, "cpu").iter().filter_map(quota).min().map(|threads| threads as usize)
}

/// The cores that a batch scheduler gave the job on `host`, and that scheduler.
fn allocated_threads(
    host: &str,
    var: impl Fn(&str) -> Option<String>,
) -> Option<(usize, LimitSource)> {
    let number = |name| var(name)?.trim().parse::<usize>().ok();
    let is_here = |name: &str| name.split('.').next() == host.split('.').next();
    let file = |name| fs::read_to_string(var(name)?).ok();
    // Lists in which a count follows each host's name.
    let count_in = |text: String| {
        let words: Vec<&str> = text.split_whitespace().collect();
        let counts = words.windows(2).filter(|pair| is_here(pair[0]));
        counts.filter_map(|pair| pair[1].parse::<usize>().ok()).reduce(|a, b| a + b)
    };
    let pbs = || {
        var("PBS_JOBID")?;
        // The node file has a line for each rank under OpenPBS and for each core under Torque,
        // and `NCPUS` is the first chunk's `ompthreads`. Each is at most what the job has here.
        let lines = file("PBS_NODEFILE").map(|t| t.lines().filter(|l| is_here(l.trim())).count());
        [number("NCPUS"), number("PBS_NUM_PPN"), lines].into_iter().flatten().max()
    };
    let sources = [
        (number("SLURM_CPUS_ON_NODE"), LimitSource::Slurm),
        (pbs(), number("PBS_NUM_PPN").map_or(LimitSource::PbsVariables, |_| LimitSource::Pbs)),
        (var("LSB_MCPU_HOSTS").and_then(count_in), LimitSource::Lsf),
        (file("PE_HOSTFILE").and_then(count_in), LimitSource::GridEngine),
    ];
    sources.into_iter().find_map(|(threads, name)| Some((threads.filter(|n| *n > 0)?, name)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::tree;
    use crate::host::memory::memory_headroom;

    fn allocation(variables: &[(&str, &str)]) -> Option<usize> {
        let var = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        allocated_threads("n02.site", var).map(|(threads, _)| threads)
    }

    #[test]
    fn version_2_limits_come_from_the_tightest_group_above() {
        let root = tree(&[
            ("proc/self/cgroup", "0::/job/step\n"),
            ("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 800 kB\n"),
            ("sys/fs/cgroup/job/step/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/cpu.max", "350000 100000\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "3000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 1000\nactive_file 500\ninactive_file 1500\n"),
        ]);
        assert_eq!(quota_threads(root.path()), Some(3));
        assert_eq!(memory_headroom(root.path()), Some(4000));
    }

    #[test]
    fn version_1_limits_are_found_from_inside_a_container() {
        let root = tree(&[
            ("proc/self/cgroup", "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n"),
            ("proc/meminfo", "MemAvailable: 2 kB\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n"),
        ]);
        assert_eq!(quota_threads(root.path()), Some(2));
        assert_eq!(memory_headroom(root.path()), Some(2048));
    }

    #[test]
    fn each_scheduler_is_read() {
        let root = tree(&[
            ("nodes", "n01\r\nn02\r\nn02.site\r\nn02\r\n"),
            ("pe", "n01 8 all.q@n01 UNDEFINED\nn02 6 all.q@n02 UNDEFINED\n"),
        ]);
        let [nodes, pe] = ["nodes", "pe"].map(|name| format!("{}/{name}", root.path().display()));
        assert_eq!(allocation(&[("NCPUS", "4")]), None);
        assert_eq!(allocation(&[("SLURM_CPUS_ON_NODE", "12")]), Some(12));
        assert_eq!(allocation(&[("PBS_JOBID", "1"), ("PBS_NODEFILE", &nodes)]), Some(3));
        let open_pbs = [("PBS_JOBID", "1"), ("PBS_NODEFILE", &nodes), ("NCPUS", "8")];
        assert_eq!(allocation(&open_pbs), Some(8));
        assert_eq!(allocation(&[("LSB_MCPU_HOSTS", "n01 4 n02 5")]), Some(5));
        assert_eq!(allocation(&[("PE_HOSTFILE", &pe)]), Some(6));
    }
}
