use proptest::prelude::*;

use super::allowance::Allowance;
use super::limits::{LimitSource, ThreadLimit};
use super::*;
use crate::host::topology::Cpu;

/// Two hardware threads to a core, four cores to a cache, two caches to a NUMA node.
fn node(cpus: u32, gpus: usize) -> Node {
    let cpu = |index| Cpu { numa: index / 16, cache: index / 8, core: index / 2, index };
    let gpu = |n| Gpu { uuid: Some([n as u8; 16]), ..Gpu::new(Api::Cuda, n, "card".into()) };
    Node {
        host: "n01".into(),
        cpu_name: "cpu".into(),
        cpus: (0..cpus).map(cpu).collect(),
        allowance: Allowance::default(),
        memory_bytes: None,
        inventory: Inventory { gpus: (0..gpus).map(gpu).collect(), ..Inventory::default() },
    }
}

fn limited(mut node: Node, threads: usize) -> Node {
    node.allowance.limits.push(ThreadLimit { threads, source: LimitSource::Quota });
    node
}

/// Each device as `label@first-last`, with `!` if its threads are pinned.
fn placed(node: &Node, request: &str, ranks: usize) -> String {
    let devices = place(node, &request.parse().unwrap(), ranks).unwrap().devices;
    let show = |d: &DeviceSpec| {
        let pinned = if d.pinned { "!" } else { "" };
        format!("{}@{}-{}{pinned}", d.label(), d.cpus[0], d.cpus[d.cpus.len() - 1])
    };
    devices.iter().map(show).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_gpu_gets_a_core_near_it() {
    let mut node = node(32, 2);
    node.inventory.gpus[0].local_cpus = (0..16).collect();
    assert_eq!(placed(&node, "auto", 3), "cpu:28@0-29! cuda:0@14-15 cuda:1@30-31");
    assert_eq!(placed(&node, "gpu", 2), "cuda:0@0-15 cuda:1@0-31");
    assert_eq!(placed(&node, "cpu", 1), "cpu:32@0-31!");
}

#[test]
fn no_core_is_kept_where_there_are_too_few() {
    assert_eq!(placed(&node(4, 2), "auto", 3), "cpu:4@0-3! cuda:0@0-3 cuda:1@0-3");
    assert_eq!(placed(&node(4, 1), "cuda:0,cpu:4", 1), "cuda:0@0-3 cpu:4@0-3!");
}

#[test]
fn extra_ranks_split_the_cores_along_numa_and_cache_lines() {
    assert_eq!(placed(&node(32, 0), "auto", 2), "cpu:16@0-15! cpu:16@16-31!");
    assert_eq!(placed(&node(32, 1), "auto", 3), "cpu:16@0-15! cpu:14@16-29! cuda:0@30-31");
    assert_eq!(placed(&node(32, 0), "cpu", 3), "cpu:8@0-7! cpu:16@8-23! cpu:8@24-31!");
}

#[test]
fn a_job_that_uses_part_of_a_node_is_not_pinned() {
    assert_eq!(placed(&node(16, 0), "cpu:2,cpu:2", 2), "cpu:2@0-7 cpu:2@8-15");
    assert_eq!(placed(&limited(node(16, 1), 4), "auto", 2), "cpu:3@0-13 cuda:0@0-15");
}

#[test]
fn only_a_limit_stops_a_user_from_oversubscribing() {
    assert_eq!(placed(&node(2, 0), "auto", 3), "cpu:1@0-1 cpu:1@0-1 cpu:1@0-1");
    assert_eq!(placed(&node(2, 0), "cpu:3", 1), "cpu:3@0-1");
    assert_eq!(placed(&limited(node(8, 0), 2), "auto", 3), "cpu:1@0-3 cpu:1@4-7");
    let capped = place(&limited(node(8, 0), 2), &"cpu:6".parse().unwrap(), 1).unwrap();
    assert_eq!(capped.devices[0].threads, 2);
    assert_eq!(capped.warnings, ["the cgroup's CPU quota on n01 allows 2 threads"]);
}

#[test]
fn a_quota_holds_where_the_default_of_pbs_gives_way() {
    let threads = |request: &str| {
        let (mut node, request) = (limited(node(32, 0), 8), request.parse().unwrap());
        node.allowance.limits.push(ThreadLimit { threads: 1, source: LimitSource::PbsDefault });
        node.allowance.yield_to(&request);
        place(&node, &request, 1).unwrap().devices.iter().map(|d| d.threads).sum::<usize>()
    };
    assert_eq!(["auto", "cpu", "cpu:4,cpu", "cpu:20"].map(threads), [1, 1, 5, 8]);
}

#[test]
fn idle_cores_are_put_down_to_what_holds_the_job_back() {
    let note = |cpus, cpuset_cpus, quota: Option<usize>| {
        let mut node = quota.into_iter().fold(node(cpus, 0), limited);
        (node.allowance.machine_cores, node.allowance.cpuset_cpus) = (16, Some(cpuset_cpus));
        place(&node, &DeviceRequest::Auto, 1).unwrap().notes.concat()
    };
    assert!(note(32, 32, Some(3)).starts_with("using 3 of the 16 cores of n01: the cgroup's"));
    assert!(note(8, 8, None).starts_with("using 4 of the 16 cores of n01: the job's cpuset"));
    assert!(note(8, 32, Some(20)).contains("4 of the 16 cores of n01: the job was started bound"));
    // One thread for each core, and most of the cores.
    assert_eq!([note(32, 32, Some(16)), note(18, 18, None)], ["", ""]);
}

#[test]
fn a_missing_device_is_named_beside_what_is_there() {
    let error = place(&node(4, 1), &"cuda:1".parse().unwrap(), 1).unwrap_err();
    assert_eq!(error, hetrun_core::Error::input("n01 has no device cuda:1 (cuda:0 is card)"));
}

proptest! {
    #[test]
    fn devices_stay_inside_the_allocation_and_use_all_of_it(
        (cpus, gpus, ranks) in (1..70_u32, 0..5_usize, 0..80_usize),
        limit in prop::option::of(1..80_usize),
        request in prop::sample::select(&["auto", "cpu"]),
    ) {
        let node = limit.into_iter().fold(node(cpus, gpus), limited);
        let devices = place(&node, &request.parse().unwrap(), ranks).unwrap().devices;
        let on_cpu = || devices.iter().filter(|device| device.gpu.is_none());
        let threads: usize = on_cpu().map(|device| device.threads).sum();
        let allowed = limit.unwrap_or(usize::MAX).min(cpus as usize);
        prop_assert!(threads <= limit.unwrap_or(usize::MAX));
        prop_assert!(threads + 2 * gpus >= allowed);
        prop_assert!(devices.iter().all(|d| d.threads > 0 && !d.cpus.is_empty()));
        let mut pinned: Vec<u32> =
            on_cpu().filter(|d| d.pinned).flat_map(|d| d.cpus.clone()).collect();
        pinned.sort();
        prop_assert!(pinned.windows(2).all(|pair| pair[0] != pair[1]));
    }
}
