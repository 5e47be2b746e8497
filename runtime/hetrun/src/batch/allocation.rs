//! The batch job that this process is in: its nodes, what it has on each, and the time that is left.
//!
//! Only the master and `hetrun launch` look here, so the server gets one question and not one from
//! each rank. Ranks that came by ssh could not ask anyway: they have none of the job's variables.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;

use hetrun_device::Node;
use hetrun_device::limits::{self, ThreadLimit};

use super::qstat::Attributes;
use super::{client, slurm, variable};
use crate::comm::launcher;
use crate::launch::hosts;
use crate::view::events::unix_time_s;
use crate::view::format;

/// What the job has on a host, as far as it is known.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) host: String,
    pub(super) cores: Option<usize>,
    pub(super) gpus: Option<usize>,
}

/// What the PBS server says of this job, and when it did.
static ATTRIBUTES: LazyLock<Option<(Attributes, Instant)>> = LazyLock::new(|| {
    let is_pbs = variable("PBS_ENVIRONMENT").is_some() && !is_slurm();
    let id = variable("PBS_JOBID").filter(|_| is_pbs)?;
    let asked = Instant::now();
    Some((Attributes::new(&client::ask("qstat", &["-f", &id])?), asked))
});

/// The time that Slurm says is left, and when it did.
static SLURM_LEFT: LazyLock<Option<(f64, Instant)>> = LazyLock::new(|| {
    let (id, asked) = (variable("SLURM_JOB_ID")?, Instant::now());
    // The ID of one task of an array stands for all of them.
    let answer = client::ask("squeue", &["--noheader", "--jobs", &id, "--format", "%A %L"])?;
    let left = answer.lines().find_map(|line| line.trim().strip_prefix(&id)?.strip_prefix(' '))?;
    // Slurm counts whole seconds.
    Some((slurm::seconds(left)? - 1.0, asked))
});

/// Slurm's PBS front end sets some of PBS's variables too.
pub(super) fn is_slurm() -> bool {
    variable("SLURM_JOB_ID").is_some()
}

pub(crate) fn node_file() -> Option<PathBuf> {
    std::env::var_os("PBS_NODEFILE").filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub(crate) fn slurm_nodes() -> Option<Vec<String>> {
    slurm::node_names(&variable("SLURM_JOB_NODELIST")?)
}

/// How long the job has run at least. PBS writes the node file as it starts the job.
pub(super) fn age_s() -> f64 {
    let age = || fs::metadata(node_file()?).ok()?.modified().ok()?.elapsed().ok();
    age().map_or(0.0, |age| age.as_secs_f64())
}

/// The seconds until the batch system ends this job. The first call may wait for its server.
pub(crate) fn left_s() -> Option<f64> {
    let number = |name| variable(name)?.parse::<f64>().ok().filter(|n| n.is_finite());
    let by_slurm = || SLURM_LEFT.map(|(left_s, asked)| left_s - asked.elapsed().as_secs_f64());
    let by_qstat = || {
        let (attributes, asked) = ATTRIBUTES.as_ref()?;
        let since_s = asked.elapsed().as_secs_f64();
        Some(attributes.left_s(age_s() - since_s)? - since_s)
    };
    let by_torque = || Some(number("PBS_WALLTIME")? - age_s());
    let by_variable = number("SLURM_JOB_END_TIME").map(|end_s| end_s - unix_time_s());
    by_variable.or_else(by_slurm).or_else(by_qstat).or_else(by_torque)
}

/// The job's account and queue, each with its option of `qsub`.
pub(super) fn identity() -> [(&'static str, Option<String>); 2] {
    let by_qstat = || ATTRIBUTES.as_ref()?.0.get("Account_Name").map(String::from);
    let account = variable("SLURM_JOB_ACCOUNT").or_else(by_qstat);
    // `PBS_QUEUE` may be one that takes jobs only from a routing queue.
    [("-A", account), ("-q", variable("SLURM_JOB_PARTITION").or(variable("PBS_O_QUEUE")))]
}

/// A node's name without its domain, as a key. Its interfaces often have domains of their own.
fn key(host: &str) -> String {
    host.split('.').next().unwrap_or_default().to_ascii_lowercase()
}

/// What the job has on each of its hosts.
pub(crate) struct Grants {
    by_host: HashMap<String, Grant>,
    source: &'static str,
    /// Whether they are nearer the truth than what each rank has read in its own variables, which
    /// may be copies of the first node's.
    are_exact: bool,
}

impl Grants {
    /// This may wait for the server.
    pub(crate) fn find() -> Self {
        let by_qstat = || ATTRIBUTES.as_ref()?.0.grants();
        let (grants, source, are_exact) = if is_slurm() {
            // A step of `srun` may have less than its job, and each of its ranks is told so.
            (by_slurm(), limits::SLURM, launcher::local_size().is_some())
        } else if let Some(grants) = by_qstat() {
            (Some(grants), limits::PBS, true)
        } else {
            (by_node_file(), limits::PBS, true)
        };
        let mut by_host: HashMap<String, Grant> = HashMap::new();
        let add = |a: Option<usize>, b: Option<usize>| Some(a?.saturating_add(b?));
        for grant in grants.unwrap_or_default() {
            let join = |own: &mut Grant| {
                (own.cores, own.gpus) = (add(own.cores, grant.cores), add(own.gpus, grant.gpus));
            };
            by_host.entry(key(&grant.host)).and_modify(join).or_insert(grant);
        }
        Self { by_host, source, are_exact }
    }

    /// Keeps `node` to its grant.
    pub(crate) fn confine(&self, node: &mut Node) {
        let Some(grant) = self.by_host.get(&key(&node.host)) else { return };
        if let Some(cores) = grant.cores {
            let granted = ThreadLimit { threads: cores.max(1), source: self.source.into() };
            let own = node.thread_limit.take();
            let own = own.filter(|own| !(self.are_exact && own.source == self.source));
            node.thread_limit = own.into_iter().chain([granted]).min();
        }
        let Some(granted) = grant.gpus else { return };
        // Where no hook names the job's GPUs, their number is all that there is to go by.
        let mut seen = HashMap::new();
        for gpu in node.inventory.gpus.iter_mut().filter(|gpu| !gpu.is_cpu) {
            let count = seen.entry(gpu.api.name()).and_modify(|count| *count += 1).or_insert(1);
            if *count > granted && gpu.visible_devices.is_none() {
                let granted = format::count(granted, "GPU");
                gpu.problem.get_or_insert(format!("PBS has granted {granted} there"));
            }
        }
    }
}

fn by_slurm() -> Option<Vec<Grant>> {
    let (hosts, counts) = (slurm_nodes()?, slurm::counts(&variable("SLURM_JOB_CPUS_PER_NODE")?)?);
    let grant = |(host, cores)| Grant { host, cores: Some(cores), gpus: None };
    (hosts.len() == counts.len()).then(|| hosts.into_iter().zip(counts).map(grant).collect())
}

/// Torque writes a line for each core, unless a site's prologue has left one for each host. OpenPBS
/// writes one for each rank, and `NCPUS` holds the cores of the first chunk.
fn by_node_file() -> Option<Vec<Grant>> {
    variable("PBS_JOBID")?;
    let hosts = hosts::read(&node_file()?).ok()?;
    let number = |name| variable(name)?.trim().parse::<usize>().ok();
    let has_all_lines = hosts.iter().any(|host| host.slots > 1);
    let least = match number("PBS_NUM_PPN") {
        Some(_) if has_all_lines => 0,
        Some(cores) => cores,
        None => number("NCPUS")?,
    };
    let grant = |host: hosts::Host| Grant {
        cores: Some(host.slots.max(least)),
        host: host.name,
        gpus: None,
    };
    Some(hosts.into_iter().map(grant).collect())
}

/// The GPUs that Torque has granted on each host, in the form of `CUDA_VISIBLE_DEVICES`.
pub(crate) struct GpuFile(HashMap<String, Vec<String>>);

impl GpuFile {
    pub(crate) fn read() -> Self {
        let bytes =
            variable("PBS_GPUFILE").and_then(|path| super::read_small(Path::new(&path)).ok());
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
