//! Makes sure that every rank can get the memory for a library's sum, before any rank begins it.
//!
//! Rust aborts the process where an allocation fails, and so does MPI. A rank therefore maps all that
//! the call can come to need, and gives it back. That fails under `ulimit -v`, `ulimit -d` or strict
//! overcommit just where the allocations would.

use hetrun_core::{Error, Layout, Partition};
use memmap2::MmapOptions;

use crate::cluster::placement::{Cluster, Placed};
use crate::os::format;
use crate::os::isolation::stack_bytes;
use crate::protocol::Comm;
use crate::worker::local_output::item_output_bytes;

const MIB: usize = 1 << 20;
/// A sum with fewer values is not worth a message of its own, and makes do with [`LEAST_BYTES`].
const CHECKED_VALUES_MIN: usize = 1 << 13;
const LEAST_BYTES: usize = MIB;
/// No message is larger. hetrun and MPI hold up to so many buffers of that size at once.
const MESSAGE_BYTES_MAX: usize = 8 * MIB;
const MESSAGE_BUFFERS: usize = 6;
/// For a worker's thread, and for aligning its sums.
const WORKER_BYTES: usize = 8 * MIB;
/// glibc reserves this much for a new thread's heap, but only while as much again is left.
const HEAP_BYTES: usize = 64 * MIB;

/// Whether a sum with so many `values` is checked. All ranks decide alike.
pub fn is_checked(values: usize) -> bool {
    values >= CHECKED_VALUES_MIN
}

fn refusal(what: &str, bytes: usize) -> Error {
    Error::input(format!(
        "the process cannot get the {} of memory for {what}; raise its limit (ulimit -v), or make the \
         sum smaller",
        format::bytes(bytes as f64)
    ))
}

/// Fails unless this process can get so many more `bytes`.
pub fn check_room(what: &str, bytes: usize) -> Result<(), Error> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    map.map(drop).map_err(|_| refusal(what, bytes))
}

/// Fails unless this process has the memory for a small sum. It usually takes no system call.
pub fn check_least() -> Result<(), Error> {
    reserve::<u8>("any sum", LEAST_BYTES).map(|room| drop(std::hint::black_box(room)))
}

/// An empty vector with room for `count` values.
pub fn reserve<T>(what: &str, count: usize) -> Result<Vec<T>, Error> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(count);
    reserved.map(|()| values).map_err(|_| refusal(what, count.saturating_mul(size_of::<T>())))
}

/// The buffers for sending so many `bytes`.
pub fn message_bytes(bytes: usize) -> usize {
    MESSAGE_BUFFERS * bytes.min(MESSAGE_BYTES_MAX)
}

/// Fails, on all ranks alike, if a node lacks the free memory for what its ranks need together.
/// `node_bytes` gives that for a node's index.
pub fn check_nodes(
    cluster: &Cluster,
    what: &str,
    node_bytes: impl Fn(usize) -> f64,
) -> Result<(), Error> {
    cluster.hosts.iter().enumerate().try_for_each(|(index, host)| {
        let free = host.node.memory_bytes.unwrap_or(u64::MAX);
        let limit = cluster.memory_limit_bytes.filter(|limit| *limit < free);
        let (needed, free) = (node_bytes(index), limit.unwrap_or(free) as f64);
        if needed <= free {
            return Ok(());
        }
        let ([needed, free], host) = ([needed, free].map(format::bytes), &host.node.host);
        Err(Error::input(format!(
            "the ranks on {host} need {needed} of memory for {what}, and it had {free} free{}",
            if limit.is_some() { " under --memory-limit" } else { "" }
        )))
    })
}

/// The outputs that a device's threads have to themselves: their sums so far, and the chunk that the
/// caller's kernel fills with values of `value_bytes`.
fn thread_bytes(layout: &Layout, device: &Placed, value_bytes: usize) -> usize {
    let threads = if device.spec.gpu.is_none() { device.spec.threads } else { 0 };
    let outputs = layout.shape.outputs;
    let own_sums = if layout.partition == Partition::Input { outputs } else { 0 };
    let chunk = outputs.min(layout.cache_tile_outputs());
    threads.saturating_mul(own_sums * size_of::<f64>() + chunk * value_bytes)
}

/// The least memory that `devices` fill between them, besides the ranks' results.
pub fn filled_bytes<'a>(
    layout: &Layout,
    devices: impl Iterator<Item = &'a Placed>,
    value_bytes: usize,
) -> f64 {
    let copy = if layout.partition == Partition::Output { 0 } else { layout.shape.outputs };
    let of_device = |device| {
        thread_bytes(layout, device, value_bytes) as f64 + (copy * size_of::<f64>()) as f64
    };
    devices.map(of_device).sum()
}

/// The most that this rank maps while it computes a sum and sends it, besides its result.
pub fn working_bytes(
    comm: &Comm,
    cluster: &Cluster,
    layout: &Layout,
    value_bytes: usize,
    has_checkpoint: bool,
) -> usize {
    let (shape, sum_bytes) = (layout.shape, layout.shape.values() * size_of::<f64>());
    let own: Vec<&Placed> = cluster.devices.iter().filter(|it| it.rank == comm.rank()).collect();
    let of_device = |device: &&Placed| {
        // A thread holds the outputs of its items twice, and has a quarter of its part at most.
        let piece_items =
            (shape.items / 4 + device.spec.threads * shape.block_items).min(shape.items);
        let item_bytes = 2 * piece_items * shape.item_outputs * size_of::<f64>();
        [item_output_bytes(layout).end, thread_bytes(layout, device, value_bytes), item_bytes]
    };
    let probe_bytes = stack_bytes() + shape.outputs.min(layout.cache_tile_outputs()) * 16;
    let of_master = [sum_bytes, if has_checkpoint { probe_bytes } else { 0 }];
    let parts =
        own.iter().flat_map(of_device).chain(of_master.into_iter().filter(|_| comm.is_master()));
    let threads = own.len() + if has_checkpoint { own.len() + 2 } else { 0 };
    let bytes =
        parts.fold(message_bytes(sum_bytes) + threads * WORKER_BYTES, usize::saturating_add);
    bytes.saturating_add(if bytes > HEAP_BYTES { threads * HEAP_BYTES } else { 0 })
}
