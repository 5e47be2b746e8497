//! Says why a job uses half of a node's cores or GPUs at most, and what to change.
//!
//! Nothing is said of what `--devices` has left out.

use std::collections::HashSet;

use super::limits::LimitSource;
use super::node::Node;
use super::request::{DeviceEntry, DeviceRequest};
use crate::gpu::visibility::VISIBLE_DEVICES;

/// One reason for idle hardware.
pub(super) struct Idle {
    /// What is idle, why, and the remedy.
    pub(super) text: String,
    /// Whether the user is unlikely to have meant it.
    pub(super) is_surprise: bool,
}

pub(super) fn cores(node: &Node, request: &DeviceRequest) -> Option<Idle> {
    let takes_all = match request {
        DeviceRequest::Auto => true,
        DeviceRequest::Gpu => false,
        DeviceRequest::List(entries) => entries.contains(&DeviceEntry::Cpu(None)),
    };
    let (allowance, cpus) = (&node.allowance, node.cpus.len());
    let is_shared =
        allowance.has_limit(LimitSource::Communicator) || allowance.has_limit(LimitSource::Task);
    let limit = allowance.thread_limit().filter(|limit| limit.threads <= cpus);
    // A job that leaves out each core's second thread has lost little.
    let within_reach = node.cpus.iter().map(|cpu| cpu.core).collect::<HashSet<_>>().len();
    let used = limit.map_or(within_reach, |limit| limit.threads.min(within_reach));
    let all = allowance.machine_cores.max(within_reach);
    if !takes_all || is_shared || 2 * used > all {
        return None;
    }
    let or_name_them = match used < within_reach {
        true => format!(", or give --devices cpu:{cpus} if the node is all yours"),
        false => String::new(),
    };
    let source = limit.map(|limit| limit.source);
    let why = match source {
        Some(LimitSource::Communicator | LimitSource::Task | LimitSource::Request) => return None,
        Some(LimitSource::PbsDefault) => format!(
            "the job names no ncpus, and that is PBS's default; \
             ask for select=N:ncpus={all} or place=exclhost{or_name_them}"
        ),
        Some(LimitSource::PbsVariables) => format!(
            "qstat did not tell the grant, and NCPUS shows no more; \
             ask for more ncpus and put qstat on the PATH{or_name_them}"
        ),
        Some(LimitSource::PbsVnodes) => {
            "PBS has granted only some of its vnodes; ask for more ncpus or place=exclhost".into()
        }
        Some(LimitSource::Pbs) => {
            "PBS has granted no more; raise ncpus, or ppn under Torque".into()
        }
        Some(LimitSource::Slurm) => {
            "Slurm has granted no more; raise --cpus-per-task, for the job and for srun".into()
        }
        Some(LimitSource::Lsf) => "LSF has granted no more; raise -n".into(),
        Some(LimitSource::GridEngine) => "Grid Engine has granted no more; raise -pe".into(),
        Some(LimitSource::Quota) => {
            "the cgroup's CPU quota allows no more; raise it, as with Docker's --cpus".into()
        }
        None if allowance.cpuset_cpus.is_some_and(|in_cpuset| in_cpuset <= cpus) => {
            "the job's cpuset has no more; ask the batch system or the container for more".into()
        }
        None => "the job was started bound to no more, by taskset or its launcher; \
                 start it unbound, or with more ranks"
            .into(),
    };
    Some(Idle {
        text: format!("using {used} of the {all} cores of {}: {why}", node.host),
        is_surprise: matches!(source, Some(LimitSource::PbsDefault | LimitSource::PbsVariables)),
    })
}

/// For a job that asks for all GPUs and gets `used` of them, where no warning has said why yet.
pub(super) fn gpus(node: &Node, used: usize) -> Option<Idle> {
    let Node { allowance, inventory, host, .. } = node;
    let is_surprise = used < allowance.granted_gpus;
    let (all, whose) = match is_surprise {
        true => (allowance.granted_gpus, "granted on"),
        false => (allowance.machine_gpus, "of"),
    };
    if allowance.has_limit(LimitSource::Task) || (!is_surprise && (all == 0 || 2 * used > all)) {
        return None;
    }
    let why = match inventory.gpus.iter().find(|gpu| !gpu.is_cpu) {
        None => {
            let absences =
                inventory.absences.iter().map(|(api, why)| format!("{}: {why}", api.name()));
            absences.collect::<Vec<_>>().join("; ")
        }
        Some(gpu) if gpu.visible_devices.is_some() => format!(
            "{VISIBLE_DEVICES} hides the others; add them to it, or ask the batch system for more"
        ),
        Some(_) => {
            "the driver shows no others; ask the batch system or the container for more".into()
        }
    };
    let noun = if all == 1 { "GPU" } else { "GPUs" };
    Some(Idle {
        text: format!("using {used} of the {all} {noun} {whose} {host}: {why}"),
        is_surprise,
    })
}
