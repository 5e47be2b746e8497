//! The output of `hetrun devices`.

use hetrun_device::{DeviceRequest, DriverScope, Gpu, place};
use hetrun_engine::cluster::placement::{Cluster, Host, Placed};
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::survey;
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::{format, stdio};
use hetrun_engine::rank::session::Rank;
use serde_json::{Value, json};

/// One rank for each device, and the master.
fn best_ranks(cluster: &Cluster, request: &DeviceRequest) -> usize {
    let devices = |host: &Host| place(&host.node, request, 1).map_or(0, |p| p.devices.len());
    1 + cluster.hosts.iter().map(devices).sum::<usize>()
}

/// What the host has and the job does not use, as `(device, name, reason)`.
fn unused(cluster: &Cluster, index: usize) -> Vec<(String, String, String)> {
    let inventory = &cluster.hosts[index].node.inventory;
    let used: Vec<_> = cluster.devices.iter().filter(|device| device.host == index).collect();
    let gpus = inventory.gpus.iter();
    let idle = gpus.filter(|gpu| used.iter().all(|device| device.spec.label() != gpu.to_string()));
    let idle = idle.map(|gpu| {
        let reason = inventory.reason_to_skip(gpu).unwrap_or("--devices leaves it out".into());
        (gpu.to_string(), gpu.name.clone(), reason)
    });
    let absent = inventory.absences.iter();
    idle.chain(absent.map(|(api, why)| (api.name().into(), String::new(), why.clone()))).collect()
}

pub(crate) fn describe(cluster: &Cluster, request: &DeviceRequest, as_json: bool) -> String {
    let best = best_ranks(cluster, request);
    if as_json { format!("{:#}\n", to_json(cluster, best)) } else { to_text(cluster, best) }
}

fn cpus_of(host: &Host) -> Vec<u32> {
    host.node.cpus.iter().map(|cpu| cpu.index).collect()
}

fn to_json(cluster: &Cluster, best: usize) -> Value {
    let device = |device: &Placed| {
        let spec = &device.spec;
        json!({
            "rank": device.rank, "host": cluster.host_name(device), "device": spec.label(),
            "kind": spec.kind(), "name": spec.name, "threads": spec.threads, "cpus": spec.cpus,
            "uuid": spec.gpu.as_ref().and_then(Gpu::uuid_text),
        })
    };
    let node = |(index, host): (usize, &Host)| {
        let unused = unused(cluster, index).into_iter();
        let unused = unused.map(|(d, name, why)| json!({"device": d, "name": name, "reason": why}));
        json!({
            "host": host.node.host, "ranks": host.ranks, "cpus": cpus_of(host),
            "threads": host.threads(), "free_memory_bytes": host.node.memory_bytes,
            "thread_limit": host.node.allowance.thread_limit().map(|limit| limit.source.to_string()),
            "unused": unused.collect::<Vec<_>>(),
        })
    };
    json!({
        "version": 1,
        "best_np": best,
        "devices": cluster.devices.iter().map(device).collect::<Vec<_>>(),
        "nodes": cluster.hosts.iter().enumerate().map(node).collect::<Vec<_>>(),
        "warnings": cluster.warnings,
        "notes": cluster.notes,
    })
}

fn to_text(cluster: &Cluster, best: usize) -> String {
    let row = |device: &Placed| {
        let (spec, host) = (&device.spec, cluster.host_name(device).into());
        [
            device.rank.to_string(),
            host,
            spec.label(),
            format::cpu_list(&spec.cpus),
            spec.name.clone(),
        ]
    };
    let header = ["rank", "host", "device", "cores", "name"];
    let mut lines = vec![format::table(header, cluster.devices.iter().map(row)), String::new()];
    for (index, host) in cluster.hosts.iter().enumerate() {
        let node = &host.node;
        let mut facts = vec![format!("cores {}", format::cpu_list(&cpus_of(host)))];
        let limit = node.allowance.thread_limit().into_iter();
        facts.extend(
            limit.map(|l| format!("{} allows {}", l.source, format::count(l.threads, "thread"))),
        );
        facts.extend(node.memory_bytes.map(|free| format!("{} free", format::bytes(free as f64))));
        lines.push(format!("{}: {}", node.host, facts.join(", ")));
        lines.extend(unused(cluster, index).into_iter().map(|(device, name, why)| match &*name {
            "" => format!("  {device}: {why}"),
            _ => format!("  {device} ({name}) is not used: {why}"),
        }));
    }
    lines.extend(cluster.notes.iter().cloned());
    lines.extend(cluster.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.push(format!("best: mpirun -np {best} (a rank for each device, and the master)\n"));
    lines.join("\n")
}

/// `hetrun devices`.
pub(crate) fn list(rank: &mut Rank, options: &RunOptions, as_json: bool) -> Result<(), Halt> {
    survey::start_survey(&mut rank.comm, &rank.hellos, Some(DriverScope::All))?;
    let hosts = survey::collect_hosts(&mut rank.comm, &rank.hellos)?;
    let cluster = Cluster::place(hosts, &options.devices)?;
    Ok(stdio::print(&describe(&cluster, &options.devices, as_json))?)
}
