//! What the batch job has on each of its hosts.
//!
//! Only rank 0 looks here, so the server gets one question and not one from each rank. Ranks that
//! came by ssh could not ask anyway: they have none of the job's variables.

use std::collections::HashMap;
use std::sync::OnceLock;

use hetrun_device::{Allowance, LimitSource, Node, ThreadLimit};
use serde::{Deserialize, Serialize};

use super::allocation::{listed_hosts, slurm_nodes};
use super::environment::{is_slurm, key, variable};
use super::grant::{HostGrant, by_host};
use super::qstat::{self, Attributes};
use super::{client, slurm};
use crate::cluster::host_file::ListedHost;
use crate::comm::launcher;
use crate::os::format;

/// `pbsnodes` is asked about no more hosts than this, which then stand for the others.
const SAMPLE_HOSTS: usize = 16;
/// A job that may have more communicators than this would swamp the server if each asked.
const COMMUNICATORS_MAX: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Grants {
    by_host: HashMap<String, HostGrant>,
    /// Whether they are nearer the truth than what each rank has read in its own variables, which
    /// may be copies of the first node's.
    are_exact: bool,
}

impl Grants {
    /// The first call may wait for the server.
    pub(crate) fn find() -> Self {
        static FOUND: OnceLock<Grants> = OnceLock::new();
        let find = || {
            let (chunks, are_exact) = match is_slurm() {
                // A step of `srun` may have less than its job, and each of its ranks is told so.
                true => (by_slurm(), launcher::local_size().is_some()),
                false => (by_qstat().or_else(by_node_file), true),
            };
            Self { by_host: by_host(chunks.unwrap_or_default()), are_exact }
        };
        FOUND.get_or_init(find).clone()
    }

    /// The same for a library call on so many `ranks`.
    pub(crate) fn for_library(ranks: usize) -> Self {
        let hosts = listed_hosts().unwrap_or_default();
        let all_ranks: usize = hosts.iter().map(|host| host.slots).sum();
        // A program that runs alone is one communicator, however many ranks the job could have.
        match all_ranks > COMMUNICATORS_MAX * ranks && launcher::rank().is_some() {
            true => Self::default(),
            false => Self::find(),
        }
    }

    /// Keeps the threads on `host` to its grant.
    pub(crate) fn cap_threads(&self, host: &str, allowance: &mut Allowance) {
        let Some(&HostGrant { cores, source, is_exclusive, .. }) = self.by_host.get(&key(host))
        else {
            return;
        };
        let is_same = |own: LimitSource| own == source || (own.is_pbs() && source.is_pbs());
        allowance.limits.retain(|own| !(self.are_exact && is_same(own.source)));
        let limit = ThreadLimit { threads: cores.max(1), source };
        allowance.limits.extend((!is_exclusive).then_some(limit));
    }

    /// Keeps `node` to its grant.
    pub(crate) fn confine(&self, node: &mut Node) {
        self.cap_threads(&node.host, &mut node.allowance);
        let Some(grant) = self.by_host.get(&key(&node.host)) else { return };
        node.allowance.granted_gpus = grant.gpus.unwrap_or(0);
        let Some(granted) = grant.gpus.filter(|_| !grant.is_exclusive) else { return };
        // Where no hook names the job's GPUs, their number is all that there is to go by.
        let mut seen = HashMap::new();
        for gpu in node.inventory.gpus.iter_mut().filter(|gpu| !gpu.is_cpu) {
            let count = seen.entry(gpu.api.name()).and_modify(|count| *count += 1).or_insert(1);
            if *count > granted && gpu.visible_devices.is_none() {
                let granted = format::count(granted, "GPU");
                gpu.problem.get_or_insert(format!("PBS has granted {granted} there; raise ngpus"));
            }
        }
    }
}

fn by_slurm() -> Option<Vec<HostGrant>> {
    let (hosts, counts) = (slurm_nodes()?, slurm::counts(&variable("SLURM_JOB_CPUS_PER_NODE")?)?);
    let grant = |(host, cores)| HostGrant::new(host, cores, LimitSource::Slurm);
    (hosts.len() == counts.len()).then(|| hosts.into_iter().zip(counts).map(grant).collect())
}

/// A site may give out only whole hosts, and then nothing in the job's attributes says so.
fn by_qstat() -> Option<Vec<HostGrant>> {
    let mut chunks = qstat::this_job()?.grants()?;
    let mut names: Vec<&str> = Vec::new();
    for chunk in chunks.iter().filter(|chunk| !chunk.is_exclusive) {
        let is_new = names.len() < SAMPLE_HOSTS && !names.contains(&&*chunk.host);
        names.extend(is_new.then_some(&*chunk.host));
    }
    let answer = (!names.is_empty()).then(|| client::ask("pbsnodes", &names)).flatten();
    let (exclusive, asked) = (exclusive_hosts(&answer.unwrap_or_default()), names.len());
    for chunk in &mut chunks {
        chunk.is_exclusive |= exclusive.len() == asked || exclusive.contains(&key(&chunk.host));
    }
    Some(chunks)
}

/// `pbsnodes` prints each host's name, its attributes, and an empty line.
fn exclusive_hosts(answer: &str) -> Vec<String> {
    let own = variable("PBS_JOBID").unwrap_or_default();
    let is_own = |job: &str| job.trim().split(['.', '/']).next() == own.split('.').next();
    let exclusive = |block: &str| {
        let host = Attributes::new(block);
        let is_held = host.get("state").is_some_and(|state| state.contains("job-exclusive"));
        // Each of its vnodes may be exclusive to another job.
        let is_alone = host.get("jobs").is_some_and(|jobs| jobs.split(',').all(is_own));
        let is_whole = (is_held && is_alone) || host.get("sharing") == Some("force_exclhost");
        block.split_whitespace().next().filter(|_| is_whole).map(key)
    };
    answer.split("\n\n").filter_map(exclusive).collect()
}

/// Torque writes a line for each core, unless a site's prologue has left one for each host. OpenPBS
/// writes one for each rank, and its `NCPUS` may be fewer than the cores of the first chunk.
fn by_node_file() -> Option<Vec<HostGrant>> {
    variable("PBS_JOBID")?;
    let hosts = listed_hosts()?;
    let number = |name| variable(name)?.trim().parse::<usize>().ok();
    let has_all_lines = hosts.iter().any(|host| host.slots > 1);
    let (least, source) = match number("PBS_NUM_PPN") {
        Some(_) if has_all_lines => (0, LimitSource::Pbs),
        Some(cores) => (cores, LimitSource::Pbs),
        None => (number("NCPUS")?, LimitSource::PbsVariables),
    };
    let is_exclusive = qstat::this_job().is_some_and(Attributes::has_whole_hosts);
    let grant = |host: ListedHost| HostGrant {
        is_exclusive,
        ..HostGrant::new(host.name, host.slots.max(least), source)
    };
    Some(hosts.into_iter().map(grant).collect())
}
