//! Chooses the CPUs of each device along core, cache and NUMA lines.

use std::cmp::Reverse;

use crate::gpu::identity::Gpu;
use crate::host::topology::Cpu;

/// One CPU device's part of the node.
pub(super) struct Share {
    pub(super) threads: usize,
    pub(super) cpus: Vec<u32>,
    /// Whether no other device runs there.
    pub(super) is_exclusive: bool,
}

fn indices(cpus: &[Cpu]) -> Vec<u32> {
    cpus.iter().map(|cpu| cpu.index).collect()
}

/// The CPUs that are local to `gpu`, or all if none is known to be.
pub(super) fn near(cpus: &[Cpu], gpu: &Gpu) -> Vec<u32> {
    let mut local = indices(cpus);
    local.retain(|cpu| gpu.local_cpus.contains(cpu));
    if local.is_empty() { indices(cpus) } else { local }
}

/// A whole core near each GPU, and the CPUs that remain; none if the cores run out.
pub(super) fn set_feeders_aside(cpus: &[Cpu], gpus: &[&Gpu]) -> Option<(Vec<Vec<u32>>, Vec<Cpu>)> {
    let mut pool = cpus.to_vec();
    let mut feeders = Vec::new();
    for gpu in gpus {
        let index = *near(&pool, gpu).last()?;
        let core = pool.iter().find(|cpu| cpu.index == index)?.core;
        feeders.push(pool.extract_if(.., |cpu| cpu.core == core).map(|cpu| cpu.index).collect());
    }
    Some((feeders, pool))
}

/// Divides `pool` among devices in proportion to their `threads`.
///
/// If `is_flexible`, a cut moves to a nearby NUMA, cache or core boundary, and each device gets
/// one thread for each of its CPUs.
pub(super) fn divide(pool: &[Cpu], threads: &[usize], is_flexible: bool) -> Vec<Share> {
    let total: usize = threads.iter().sum();
    if total > pool.len() {
        let share = |&threads| Share { threads, cpus: indices(pool), is_exclusive: false };
        return threads.iter().map(share).collect();
    }
    // Less than half a share, so that two cuts never meet.
    let slack = if is_flexible { pool.len() / threads.len().max(1) / 3 } else { 0 };
    let (mut start, mut threads_before) = (0, 0);
    let share = |&threads: &usize| {
        threads_before += threads;
        let even = pool.len() * threads_before / total;
        let end = if even == pool.len() { even } else { best_cut(pool, even, slack) };
        let cpus = indices(&pool[std::mem::replace(&mut start, end)..end]);
        Share { threads: if is_flexible { cpus.len() } else { threads }, cpus, is_exclusive: true }
    };
    threads.iter().map(share).collect()
}

fn best_cut(pool: &[Cpu], even: usize, slack: usize) -> usize {
    let merit = |cut: &usize| {
        let (a, b) = (pool[cut - 1], pool[*cut]);
        (a.numa != b.numa, a.cache != b.cache, a.core != b.core, Reverse(cut.abs_diff(even)))
    };
    (even - slack..=even + slack).max_by_key(merit).unwrap_or(even)
}
