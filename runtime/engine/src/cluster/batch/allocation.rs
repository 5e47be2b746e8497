//! The batch job that this process is in, as its variables and files tell.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::environment::{key, variable};
use super::{qstat, slurm};
use crate::cluster::host_file::{self, ListedHost};
use crate::os::files;

pub fn node_file() -> Option<PathBuf> {
    std::env::var_os("PBS_NODEFILE").filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn slurm_nodes() -> Option<Vec<String>> {
    slurm::node_names(&variable("SLURM_JOB_NODELIST")?)
}

/// The hosts in the node file, if there is one that can be read.
pub fn listed_hosts() -> Option<Vec<ListedHost>> {
    host_file::read(&node_file()?).ok()
}

pub fn node_count() -> Option<usize> {
    listed_hosts().map(|hosts| hosts.len()).or_else(|| Some(slurm_nodes()?.len()))
}

/// The job's account and queue, each with its option of `qsub`.
pub fn identity() -> [(&'static str, Option<String>); 2] {
    let by_qstat = || qstat::this_job()?.get("Account_Name").map(String::from);
    let account = variable("SLURM_JOB_ACCOUNT").or_else(by_qstat);
    // `PBS_QUEUE` may be one that takes jobs only from a routing queue.
    [("-A", account), ("-q", variable("SLURM_JOB_PARTITION").or(variable("PBS_O_QUEUE")))]
}

/// The GPUs that Torque has granted on each host, in the form of `CUDA_VISIBLE_DEVICES`.
pub(crate) struct GpuFile(HashMap<String, Vec<String>>);

impl GpuFile {
    pub(crate) fn read() -> Self {
        let bytes =
            variable("PBS_GPUFILE").and_then(|path| files::read_small(Path::new(&path)).ok());
        Self::parse(&String::from_utf8_lossy(&bytes.unwrap_or_default()))
    }

    /// Each line is `HOST-gpuN`.
    pub(super) fn parse(text: &str) -> Self {
        let mut by_host: HashMap<String, Vec<String>> = HashMap::new();
        for (host, number) in text.split_whitespace().filter_map(|line| line.rsplit_once("-gpu")) {
            let numbers = by_host.entry(key(host)).or_default();
            let number = number.parse::<u8>().ok().map(|number| number.to_string());
            numbers.extend(number.filter(|number| !numbers.contains(number)));
        }
        Self(by_host)
    }

    /// None if the job has no such file. A host that is not in it has no GPU.
    pub(crate) fn list(&self, host: &str) -> Option<String> {
        let list = self.0.get(&key(host)).map_or(String::new(), |numbers| numbers.join(","));
        (!self.0.is_empty()).then_some(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gpu_file_gives_each_host_its_own() {
        let file = GpuFile::parse("my-gpu1.site-gpu3\r\nmy-gpu1-gpu0\r\nn2-gpu1\nn2-gpu1\n");
        let lists = ["my-gpu1", "N2.site", "n3"].map(|host| file.list(host).unwrap());
        assert_eq!(lists, ["3,0", "1", ""]);
        assert_eq!(GpuFile::parse("").list("n2"), None);
    }
}
