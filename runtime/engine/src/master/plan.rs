//! Chooses how a job is divided, and checks that it fits before any memory is taken.

use hetrun_core::offload::AUTOMATIC_PART;
use hetrun_core::{Error, ItemCosts, Layout, Number, Partition, Schedule, Shape};
use hetrun_device::{CpuSchedule, Gpu};

use crate::checkpoint::identity::Axis;
use crate::cluster::placement::Cluster;
use crate::job::description::{Job, OUTPUTS_MAX};
use crate::job::options::{RunOptions, ScheduleName};
use crate::os::format;

/// From here on, a second copy of the output takes a noticeable time to set up.
const LARGE_OUTPUTS: usize = 1 << 22;
/// With so many slices for each thread, dividing the items is as even as dividing the outputs.
const QUEUED_SLICES: usize = 8;
/// With so many granules for each thread, tiles keep the threads about as busy as a queue does.
const TILED_GRANULES: usize = 64;

/// Whether `job` can begin on a `cluster` of which some hosts have yet to list their GPUs. It cannot
/// if the GPUs may decide how it is split, where its sums lie, or which bits it gives.
pub(super) fn can_begin_without_gpus(job: &Job, options: &RunOptions, cluster: &Cluster) -> bool {
    let foreseen = &cluster.foreseen();
    let shape = job.shape;
    let whole =
        Layout { shape, partition: Partition::Both, reproducible: false, chunk_items: None };
    let has_room = (job.is_whole || shape.outputs <= Gpu::unlisted().sum_capacity())
        && needs_disk(job, options, foreseen) == needs_disk(job, options, cluster)
        && check_memory(&whole, job, options, foreseen, true).is_ok()
        && layout(job, options, foreseen, None).is_ok();
    let keeps_one_kind = job.needs_one_kind && options.is_reproducible();
    // A job that takes over starts all its workers before it stops the old one.
    options.is_dynamic() && has_room && !keeps_one_kind && !options.takes_over()
}

pub fn schedule(options: &RunOptions, cluster: &Cluster) -> Result<Schedule, Error> {
    let devices = cluster.devices.len();
    let weights = match (options.schedule, &options.weights) {
        (None | Some(ScheduleName::Dynamic), None) => return Ok(Schedule::Dynamic),
        (Some(ScheduleName::Learned), None) => return Ok(Schedule::Learned),
        (Some(ScheduleName::Static), None) => vec![1.0; devices],
        (None | Some(ScheduleName::Static), Some(weights)) => weights.clone(),
        (Some(_), Some(_)) => return Err(Error::input("--weights needs --schedule static")),
    };
    if weights.len() != devices {
        let labels: Vec<String> = cluster.devices.iter().map(|d| d.spec.label()).take(16).collect();
        return Err(Error::input(format!(
            "--weights has {}, but the job has {} ({})",
            format::count(weights.len(), "weight"),
            format::count(devices, "device"),
            labels.join(", ")
        )));
    }
    if weights.iter().all(|weight| *weight == 0.0) {
        return Err(Error::input("--weights must not all be zero"));
    }
    Ok(Schedule::Static { weights })
}

/// Whether a job's store and its sums go to disk, which is the slow tier of a CPU device. A GPU's is
/// the node's memory, if that has the room.
pub fn needs_disk(job: &Job, options: &RunOptions, cluster: &Cluster) -> bool {
    let Some(store) = job.store else { return false };
    let settings = options.offload.settings();
    let sum_bytes = job.shape.outputs as f64 * size_of::<f64>() as f64;
    cluster.devices.chunk_by(|a, b| a.host == b.host).any(|on_host| {
        let cpus = on_host.iter().filter(|device| device.spec.gpu.is_none()).count();
        // Each device has two slots and its own copy of the weights, and a reduce needs a result.
        let needed = store.bytes() as f64
            + on_host.len() as f64 * (2.0 * sum_bytes + store.shared_bytes() as f64)
            + if cluster.hosts.len() > 1 { sum_bytes } else { 0.0 };
        let free = within_limit(cluster.hosts[on_host[0].host].node.memory_bytes, options);
        let free = free.map(|bytes| bytes as f64);
        let budget =
            settings.budget_bytes.filter(|_| cpus > 0).map(|bytes| bytes as f64 * cpus as f64);
        let is_tight = free.into_iter().chain(budget).any(|bytes| needed > AUTOMATIC_PART * bytes);
        is_tight || (cpus > 0 && settings.is_forced)
    })
}

/// The less of a node's `free` memory and the job's stated limit.
fn within_limit(free: Option<u64>, options: &RunOptions) -> Option<u64> {
    free.into_iter().chain(options.memory_limit.stated_bytes()).min()
}

/// A checkpoint that has begun along one `axis` must go on along it.
pub fn layout(
    job: &Job,
    options: &RunOptions,
    cluster: &Cluster,
    axis: Option<Axis>,
) -> Result<Layout, Error> {
    job.check()?;
    let reproducible = options.is_reproducible();
    if reproducible && job.shape.bound.is_none() && !job.shape.fold.is_exact() {
        return Err(Error::input("this app cannot run with --reproducible: it declares no bound"));
    }
    let has_static_threads = options.cpu_schedule() == CpuSchedule::Static;
    let shape = Shape { has_static_threads, ..job.shape };
    let with = |partition| {
        let layout = Layout { shape, partition, reproducible, chunk_items: options.chunk.0 };
        check_memory(&layout, job, options, cluster, axis.is_some()).map(|()| layout)
    };
    if job.is_whole {
        return with(Partition::Input);
    }
    let usual = options.partition().unwrap_or_else(|| best_partition(&shape, options, cluster));
    match (axis, usual) {
        (Some(Axis::Outputs), _) => return with(Partition::Output),
        (Some(Axis::Items), Partition::Output) => return with(Partition::Both),
        (Some(Axis::Items), usual) => return with(usual),
        (None, _) => {}
    }
    match options.partition() {
        Some(partition) => with(partition).map_err(|error| match with(Partition::Output) {
            Ok(_) => Error::input(format!("{error}; it would fit with --partition output")),
            Err(_) => error,
        }),
        None => with(usual).or_else(|_| with(Partition::Output)),
    }
}

/// The fastest partition, memory aside.
fn best_partition(shape: &Shape, options: &RunOptions, cluster: &Cluster) -> Partition {
    let specs = || cluster.devices.iter().map(|device| &device.spec);
    let devices = cluster.devices.len();
    let threads = specs().map(|spec| spec.threads).max().unwrap_or(1);
    let granules = shape.outputs.div_ceil(shape.granule_outputs);
    let blocks = shape.items.div_ceil(shape.block_items);
    let overflows_a_gpu =
        specs().flat_map(|s| &s.gpu).any(|gpu| shape.outputs > gpu.sum_capacity());
    // With under a block each, devices would spend longer on their copies than on their terms.
    let has_too_few_items = blocks < devices && granules >= 4 * devices * threads;
    // A lone device has nothing to join, so it can do with one copy of a large output. The limit
    // on items keeps its chunks short, since each reads all of them.
    let is_large = shape.outputs >= LARGE_OUTPUTS && shape.items <= shape.outputs / 64;
    let is_alone = devices == 1 && specs().all(|spec| spec.gpu.is_none());
    // With so few items it is the outputs that may differ in cost, as with one row of settings each.
    let has_uneven_outputs = shape.costs != ItemCosts::Even && blocks == 1;
    let is_better = has_too_few_items
        || (is_alone && (is_large || has_uneven_outputs) && granules >= 4 * threads);
    // Only a queue keeps every thread busy whatever the items cost, if there are enough of them.
    let is_split = shape.costs == ItemCosts::UnevenItems && !options.is_reproducible();
    let slices = if is_split { shape.items } else { blocks };
    let all_threads: usize = specs().map(|spec| spec.threads).sum();
    // But each slice of a queue begins its records anew, which costs little only for one plain sum.
    let is_plain = shape.output_words == 1 && !matches!(shape.fold.number, Number::Stored(_));
    let fills_queue = shape.suits_queue()
        && (is_plain || granules < TILED_GRANULES * threads)
        && slices >= granules.min(QUEUED_SLICES * all_threads);
    if overflows_a_gpu || (is_better && !fills_queue && options.chunk.0.is_none()) {
        Partition::Output
    } else if fills_queue || (threads > 1 && granules < 4 * threads && slices > granules) {
        Partition::Input
    } else {
        Partition::Both
    }
}

fn check_memory(
    layout: &Layout,
    job: &Job,
    options: &RunOptions,
    cluster: &Cluster,
    is_resumed: bool,
) -> Result<(), Error> {
    if job.store.is_some() && layout.shape.outputs <= OUTPUTS_MAX {
        // What does not fit has gone to disk.
        return Ok(());
    }
    let (outputs, input_bytes) = (layout.shape.outputs, job.input.memory_bytes());
    let slots = if options.checkpoint.is_some() { 3 } else { 2 };
    for on_host in cluster.devices.chunk_by(|a, b| a.host == b.host) {
        let host = &cluster.hosts[on_host[0].host];
        let specs = || on_host.iter().map(|device| &device.spec);
        let cpu_threads = specs().filter(|spec| spec.gpu.is_none()).map(|spec| spec.threads).sum();
        let mut needed = layout.node_sum_bytes(on_host.len(), cpu_threads, slots);
        if layout.partition == Partition::Output && on_host[0].host > 0 {
            // Only the master's node ever holds the whole output.
            needed = needed * on_host.len() as u128 / cluster.devices.len() as u128;
        }
        // The master's result needs its own memory while the workers still have theirs.
        let is_apart = !job.first_round.header.is_last
            || (is_resumed && layout.partition != Partition::Output);
        if is_apart && on_host[0].host == 0 {
            needed += outputs as u128 * size_of::<f64>() as u128;
        }
        needed += 2 * (layout.shape.values() - outputs) as u128 * size_of::<f64>() as u128;
        // OpenCL on the CPU keeps its own sums in the node's memory too.
        for gpu in specs().flat_map(|spec| &spec.gpu).filter(|gpu| gpu.is_cpu) {
            needed += (outputs.min(gpu.sum_capacity()) * size_of::<f64>()) as u128;
        }
        let is_busy = |rank: &&usize| on_host.iter().any(|device| device.rank == **rank);
        needed += input_bytes as u128 * host.ranks.iter().filter(is_busy).count() as u128;
        // The job that this one replaces still holds memory, which it will have freed by then.
        let free = host.node.memory_bytes.filter(|_| !options.takes_over());
        let free = within_limit(free, options).unwrap_or(u64::MAX);
        if needed > free.into() || outputs > OUTPUTS_MAX {
            let is_limited = options.memory_limit.stated_bytes() == Some(free);
            return Err(Error::input(format!(
                "{} needs {} of memory on {}, which has {} free{}",
                job.output_description,
                format::bytes(needed as f64),
                host.node.host,
                format::bytes(free as f64),
                if is_limited { " under --memory-limit" } else { "" }
            )));
        }
    }
    Ok(())
}

/// A cautious guess at how fast all ranks together can save.
pub(crate) const SAVE_BYTES_PER_S: f64 = 1e8;

/// How long a last save may take.
pub fn saving_s(layout: &Layout, cluster: &Cluster) -> f64 {
    layout.node_sum_bytes(cluster.foreseen().devices.len(), 0, 1) as f64 / SAVE_BYTES_PER_S
}
