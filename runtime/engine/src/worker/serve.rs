//! A worker's loop, the same in a process and in a thread.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::timeline::{Activity, Span};
use hetrun_core::{Chunk, Error, ErrorKind, Layout, Partition, Unfinished};
use hetrun_device::{
    CpuDevice, Device, DeviceSpec, GpuAllowance, LayerDevice, Model, OffloadSettings, Partial,
    Progress, Queue, SlowTier, ThreadPool, Workload, bind_thread, journal, meter, open_gpu,
    start_pool,
};

use super::channel::Channel;
use super::orders::{Order, Reply};
use super::sums::Sums;
use crate::job::options::{RunOptions, SumOptions};
use crate::os::clock;
use crate::os::isolation::stack_bytes;

pub(crate) fn failed(cause: impl ToString) -> Error {
    Error::failure(cause.to_string())
}

/// Opens a device whose threads run where `spec` says. The calling thread must be bound there too.
pub(crate) fn open(spec: &DeviceSpec, options: SumOptions) -> Result<Box<dyn Device>, Error> {
    let SumOptions { schedule, memory_bytes } = options;
    match &spec.gpu {
        Some(gpu) => {
            open_gpu(gpu, GpuAllowance { packing_threads: spec.packing_threads, memory_bytes })
        }
        None => Ok(Box::new(CpuDevice::new(schedule, start_threads(spec)?))),
    }
}

/// The same for a model. Its weights lie in its own files, else in the job's `store`, else in `input`.
pub(crate) fn open_for_model(
    spec: &DeviceSpec,
    options: &RunOptions,
    model: &dyn Model,
    input: &File,
    store: Option<&File>,
) -> Result<LayerDevice, Error> {
    let of_job = || SlowTier::new(vec![store.unwrap_or(input).try_clone()?]);
    let weights = model.slow_tier().map_or_else(of_job, Ok).map_err(failed)?;
    let soft_limit_bytes = spec.memory_budget_bytes.map(|bytes| bytes as usize);
    let settings = OffloadSettings { soft_limit_bytes, ..options.offload.settings() };
    let pool = match &spec.helpers {
        Some((threads, cpus)) => start_pool(*threads, stack_bytes(), |_| bind_thread(cpus)),
        None => start_threads(spec),
    };
    LayerDevice::open(pool?, spec.gpu.as_ref(), weights, store.is_some(), settings)
}

fn start_threads(spec: &DeviceSpec) -> Result<ThreadPool, Error> {
    let pin = |thread: usize| {
        if spec.pinned {
            bind_thread(&spec.cpus[thread..=thread]);
        }
    };
    start_pool(spec.threads, stack_bytes(), pin)
}

/// Carries out the orders that follow the start, until one fails or the rank has gone.
pub fn serve(
    channel: &Channel,
    mut workload: Workload<'_>,
    progress: &Progress,
) -> Result<Infallible, Error> {
    serve_rounds(channel, channel.receive().map_err(failed)?, &mut workload, progress)?;
    Err(failed("it was told to compute outside a round"))
}

/// Carries out the rounds of one sum, from `message` on. Returns the first order that is not for them.
pub(super) fn serve_rounds(
    channel: &Channel,
    mut message: Message,
    workload: &mut Workload<'_>,
    progress: &Progress,
) -> Result<Message, Error> {
    let mut earlier = None;
    while let (Order::Round(layout, keep), [state, file]) = (&message.0, &message.1[..]) {
        let is_first = earlier.is_none();
        let sums = earlier.take().filter(|sums: &Sums| sums.is_of(file));
        let sums =
            earlier.insert(sums.map_or_else(|| Sums::new(file, *layout), Ok).map_err(failed)?);
        // SAFETY: the rank wrote the state before it sent the order, and never again.
        let state = unsafe { memmap2::Mmap::map(state) }.map_err(failed)?;
        workload.layers().into_iter().for_each(|device| device.keep(*keep));
        workload.begin(&state, *layout).map_err(|error| match (&workload, error.kind()) {
            // Smaller chunks would not make a model's buffers fit.
            (Workload::Model(..), ErrorKind::OutOfMemory) => {
                error.with_kind(ErrorKind::Unsupported)
            }
            _ => error,
        })?;
        drop(state);
        let first = if is_first { reply(channel) } else { channel.receive() };
        let first = first.map_err(failed)?;
        message = match workload.is_queued() {
            true => workload.with_queue(*layout, is_first, progress, |queue| {
                serve_queue(channel, first, workload, queue, sums)
            }),
            false => serve_round(channel, first, workload, sums, layout, progress),
        }?;
    }
    Ok(message)
}

pub(super) type Message = (Order, Vec<File>);

/// Returns the first order that is not for this round.
fn serve_round(
    channel: &Channel,
    mut message: Message,
    workload: &mut Workload<'_>,
    sums: &mut Sums,
    layout: &Layout,
    progress: &Progress,
) -> Result<Message, Error> {
    // Each pass is one partial.
    while let Order::Compute(order, Some(slots)) = &message.0 {
        let outputs = layout.span(order.units.clone()).outputs;
        let mut partial = sums.partial(*slots, outputs, workload).map_err(failed)?;
        while let Order::Compute(order, _) = &message.0 {
            let returned = compute(order.units.clone(), workload, &mut partial, layout, progress)?;
            // A crash must show whether suspect units were to blame.
            if order.is_suspect || order.is_trial {
                workload.finish(&mut partial, progress)?;
            }
            let units = |items| layout.units_in(&Chunk { items, outputs: 0..0 });
            let under_way = workload.items_under_way().map(units).into_iter().collect();
            message = reply_with(channel, Unfinished { returned, under_way, is_full: false })?;
            if let Order::Compute(_, Some(_)) = message.0 {
                workload.discard();
                break;
            }
        }
        if let Order::HandOver = message.0 {
            message = match workload.hand_over(&mut partial, progress)? {
                None => reply_with(channel, Unfinished::default())?,
                Some(receipt) => {
                    let has_store = workload.layers().is_some_and(|it| it.owes_store())
                        && return_store(workload, sums)?;
                    answer(
                        channel,
                        &Reply::Receipt { receipt, has_store, journal: journal::take() },
                    )?
                }
            };
        }
    }
    if let Order::ReturnStore(round) = message.0 {
        message = answer(channel, &Reply::Store(return_store(workload, sums)?.then_some(round)))?;
    }
    Ok(message)
}

/// Tells whether the device had the store.
fn return_store(workload: &mut Workload<'_>, sums: &mut Sums) -> Result<bool, Error> {
    if !workload.layers().is_some_and(|device| device.has_store()) {
        return Ok(false);
    }
    sums.back_store(workload);
    let fill = |values: &mut [f32]| workload.layers().map_or(Ok(()), |it| it.return_store(values));
    sums.fill_store(fill).map(|()| true)
}

/// Adds `units` to `partial`, and returns those that are left if the order ends early.
fn compute(
    units: Range<u64>,
    workload: &mut Workload<'_>,
    partial: &mut Partial<'_>,
    layout: &Layout,
    progress: &Progress,
) -> Result<Range<u64>, Error> {
    let cutting =
        Layout { chunk_items: layout.chunk_items.filter(|_| !workload.cuts_chunks()), ..*layout };
    for chunk in cutting.chunks(units.clone()).take_while(|_| !progress.is_cancelled.load(Relaxed))
    {
        let start_s = journal::now_s();
        let added = meter::in_chunk(|| workload.add(&chunk, partial, progress))?;
        if let Some(start_s) = start_s {
            // A trace shows when each chunk has ended.
            workload.finish(partial, progress)?;
            let end_s = journal::now_s().unwrap_or(start_s);
            let span = Span::new(start_s, end_s, added.pairs() as f64);
            journal::record(Activity::Chunk, Span { range: range_of(&added, layout), ..span });
        }
        if added != chunk || progress.should_end() {
            return Ok(layout.units_in(&added).end..units.end);
        }
    }
    Ok(0..0)
}

/// As [`serve_round`], while the device's threads go on by themselves.
fn serve_queue(
    channel: &Channel,
    mut message: Message,
    workload: &Workload<'_>,
    queue: &Queue<'_, '_>,
    sums: &mut Sums,
) -> Result<Message, Error> {
    let mut partial_slots = None;
    loop {
        let unfinished = match (&message.0, partial_slots) {
            (Order::Compute(order, slots), _) => {
                partial_slots = slots.or(partial_slots);
                if order.is_first && order.under_way_units == 0 {
                    queue.discard();
                }
                queue.compute(order.units.clone(), order.is_suspect)?
            }
            (Order::HandOver, Some(slots)) => {
                queue.hand_over(&mut sums.partial(slots, 0..0, workload).map_err(failed)?)
            }
            _ => return Ok(message),
        };
        message = reply_with(channel, unfinished)?;
    }
}

/// Reports the last order done, and waits for the next.
pub(super) fn reply(channel: &Channel) -> io::Result<Message> {
    let spans = journal::take();
    let traced = |spans| Reply::Worked(Unfinished::default(), spans);
    channel.send(&if spans.is_empty() { Reply::Done } else { traced(spans) }, &[])?;
    channel.receive()
}

/// The same for an order that may have left something `unfinished`.
fn reply_with(channel: &Channel, unfinished: Unfinished) -> Result<Message, Error> {
    answer(channel, &Reply::Worked(unfinished, journal::take()))
}

fn answer(channel: &Channel, reply: &Reply) -> Result<Message, Error> {
    channel.send(reply, &[]).map_err(failed)?;
    channel.receive().map_err(failed)
}

/// Has this worker process count what its GPU does, and under `--trace` record its chunks and copies.
pub(crate) fn open_records(options: &RunOptions, progress: &'static Progress) {
    meter::open(&progress.gpu, options.trace.is_some() || options.report.is_some());
    if options.trace.is_some() {
        hetrun_device::journal::open(clock::now_s);
    }
}

/// What tells `chunk` from the others of its round.
pub(crate) fn range_of(chunk: &Chunk, layout: &Layout) -> [u64; 2] {
    let range = if layout.partition == Partition::Output { &chunk.outputs } else { &chunk.items };
    [range.start as u64, range.end as u64]
}
