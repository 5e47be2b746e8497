//! The node's cores, caches and NUMA nodes through hwloc, and binding to them.

use std::fs;

use hetrun_core::Error;
use hwloc2::{CpuBindFlags, CpuSet, ObjectType};
use serde::{Deserialize, Serialize};

/// One hardware thread. CPUs sort so that those which share a core or a cache are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cpu {
    /// Its NUMA node.
    pub numa: u32,
    /// Its L3 cache.
    pub cache: u32,
    /// Its core.
    pub core: u32,
    /// The operating system's number for it.
    pub index: u32,
}

/// The part of this machine that its cpuset leaves to the process.
pub struct Topology(hwloc2::Topology);

/// Keeps hwloc, here and inside MPI, from looking for GPUs. Its plug-ins for them load whole
/// drivers, which takes time and displaces signal handlers.
///
/// # Safety
///
/// No other thread may be running, since this changes the environment.
pub unsafe fn skip_io_devices() {
    let plugins = "hwloc_opencl,hwloc_cuda,hwloc_nvml,hwloc_rsmi,hwloc_levelzero,hwloc_gl";
    if std::env::var_os("HWLOC_PLUGINS_BLACKLIST").is_none() {
        // SAFETY: the caller has no other thread.
        unsafe { std::env::set_var("HWLOC_PLUGINS_BLACKLIST", plugins) };
    }
}

impl Topology {
    /// Reads the machine.
    pub fn load() -> Result<Self, Error> {
        hwloc2::Topology::new()
            .map(Self)
            .ok_or_else(|| Error::failure("hwloc cannot read this machine's topology"))
    }

    /// The CPUs on which process `pid` may run, in order.
    pub fn cpus_of(&self, pid: u32) -> Vec<Cpu> {
        // Asked as a process, hwloc would join the masks of all its threads.
        let mask = self.0.get_cpubind_for_process(pid as i32, CpuBindFlags::CPUBIND_THREAD);
        let objects = |kind| self.0.objects_with_type(&kind).unwrap_or_default();
        let sets = |kind| objects(kind).iter().filter_map(|o| o.cpuset()).collect::<Vec<_>>();
        let (cores, caches) = (sets(ObjectType::Core), sets(ObjectType::L3Cache));
        let describe = |unit: &&hwloc2::TopologyObject| {
            let index = unit.os_index();
            let among = |sets: &[CpuSet]| sets.iter().position(|set| set.is_set(index));
            Cpu {
                // This hwloc2 cannot list NUMA nodes, but it does give each object's node set.
                numa: unit.nodeset().map_or(0, |nodes| nodes.first().max(0) as u32),
                cache: among(&caches).unwrap_or(0) as u32,
                core: among(&cores).map_or(unit.logical_index(), |core| core as u32),
                index,
            }
        };
        let mut cpus: Vec<Cpu> = objects(ObjectType::PU).iter().map(describe).collect();
        cpus.retain(|cpu| mask.as_ref().is_none_or(|mask| mask.is_set(cpu.index)));
        cpus.sort();
        cpus
    }
}

/// Binds the calling thread, and so the threads and processes that it starts later. It does without
/// hwloc, since reading the topology would be most of a worker's start.
///
/// A refusal is passed over: a job that cannot bind is slower, not wrong.
pub fn bind_thread(cpus: &[u32]) {
    bind_task(0, cpus);
}

/// The same for the thread with this `id`, such as the only one of a new process.
pub fn bind_task(id: u32, cpus: &[u32]) {
    const BITS: u32 = libc::c_ulong::BITS;
    let words = cpus.iter().max().map_or(0, |last| last / BITS + 1);
    let mut mask: Vec<libc::c_ulong> = vec![0; words as usize];
    cpus.iter().for_each(|cpu| mask[(cpu / BITS) as usize] |= 1 << (cpu % BITS));
    // SAFETY: the kernel reads no more than the mask's length, whatever that of a `cpu_set_t`.
    unsafe {
        libc::sched_setaffinity(id.cast_signed(), size_of_val(&mask[..]), mask.as_ptr().cast())
    };
}

/// The processor's model, for reports.
pub fn cpu_name() -> String {
    use std::io::{BufRead, BufReader};

    // The file is long and slow to read on a large node, so stop at the first processor.
    let model = fs::File::open("/proc/cpuinfo").ok().and_then(|file| {
        let mut lines = BufReader::new(file).lines().map_while(Result::ok);
        let line = lines.find(|line| line.starts_with("model name") || line.is_empty())?;
        Some(line.split_once(':')?.1.trim().to_owned())
    });
    model.unwrap_or(std::env::consts::ARCH.into())
}
