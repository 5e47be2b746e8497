//! A short sum, divided in advance by the devices' rates. It costs one reduction and no master.

use std::io;
use std::thread::Builder;
use std::time::{Duration, Instant};

use hetrun_core::{DeviceId, Error, Join, Schedule, apportion, cannot};
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::isolation;
use hetrun_engine::rank::pool::PooledDevice;
use hetrun_engine::worker::lasting::PartInFlight;
use hetrun_engine::worker::part::{Part, Timed};
use hetrun_engine::worker::source_kernel::SourceKernel;

use super::context::{Call, CallContext, Computation, Speed};

/// A longer sum repays the millisecond that a master costs.
const SPLIT_S: f64 = 0.05;
/// A part that takes this long was misjudged, and is given up: it needs balance and checkpoints.
const GIVE_UP: Duration = Duration::from_millis(500);
/// A CPU's threads lose no worker by giving up, so they do after so many times the expected time,
/// or after `SPLIT_S` if that is longer.
const GIVE_UP_FACTOR: f64 = 10.0;
/// Every rank holds and reduces the whole result.
const VALUES_MAX: usize = 1 << 20;

/// The part of one of this rank's devices.
struct DevicePart<'a> {
    id: DeviceId,
    device: &'a PooledDevice,
    part: Part,
}

/// Takes the result of a share, and the time that it took.
type Take<'a> = &'a mut dyn FnMut(&DevicePart<'_>, &[f64], Duration);

/// The result, unless the sum is not known to be short, or has failed or proved long on some rank.
pub(crate) fn run(
    context: &mut CallContext,
    call: &Call<'_>,
    speed: &mut Speed,
) -> Result<Option<Vec<f64>>, Error> {
    let (layout, rates) = (call.layout, &mut speed.rates);
    let (values, join) = (layout.shape.values(), layout.shape.fold.join());
    let expected_s = layout.shape.items as f64 / rates.iter().fold(0.0, |sum, rate| sum + rate);
    // Only a master can write a report.
    let is_short = expected_s <= SPLIT_S && !context.options.has_records();
    if !is_short || values > VALUES_MAX || matches!(call.schedule, Schedule::Static { .. }) {
        return Ok(None);
    }
    let (mut shares, mut next) = (Vec::new(), 0);
    for (id, count) in apportion(layout.units(), rates).into_iter().enumerate() {
        if let Some(device) = context.pool.find(call.cluster, id).filter(|_| count > 0) {
            shares.push(DevicePart {
                id,
                device,
                part: Part { layout, units: next..next + count },
            });
        }
        next += count;
    }
    // Each device's rate, and a flag for failure, travel behind the result. All others add nothing there.
    let (mut stored, mut missing) = (vec![0.0; values + rates.len() + 1], shares.len());
    let mut take = |share: &DevicePart<'_>, result: &[f64], took: Duration| {
        join.apply(&mut stored, result);
        let items = layout.share(share.part.units.clone()) * layout.shape.items as f64;
        stored[values + share.id] = items / took.as_secs_f64().max(1e-9);
        missing -= 1;
    };
    match call.computation {
        Computation::Callback { kernel, .. } => {
            let patience = match shares.iter().all(|share| share.device.spec.gpu.is_none()) {
                true => Duration::from_secs_f64(SPLIT_S.max(GIVE_UP_FACTOR * expected_s)),
                false => GIVE_UP,
            };
            kernel.usage.set_deadline(Some(Instant::now() + patience));
            on_threads(&shares, kernel, speed.pair_s, &context.options, &mut take);
            kernel.usage.set_deadline(None);
        }
        Computation::Source { kernel, .. } => in_workers(&shares, kernel, &mut take),
    }
    stored[values + rates.len()] = f64::from(missing > 0);
    // They are no records, so a result that has those is reduced apart from them.
    let behind = (join.width() > 1).then(|| stored.split_off(values));
    let mut stored = context.comm.all_reduce(stored, join)?;
    if let Some(behind) = behind {
        stored.extend(context.comm.all_reduce(behind, Join::AddFloats)?);
    }
    if stored.pop().is_some_and(|flag| flag.to_bits() != 0) {
        // The rates may be what was wrong.
        rates.clear();
        return Ok(None);
    }
    // Halfway on a logarithmic scale, so that one call that was held up does little harm. A device
    // that had no part creeps back up, until it gets one.
    for (rate, measured) in rates.iter_mut().zip(stored.drain(values..)) {
        *rate = if measured > 0.0 { (*rate * measured).sqrt() } else { *rate * 1.01 };
    }
    Ok(Some(stored))
}

fn on_threads(
    shares: &[DevicePart<'_>],
    kernel: Timed<'_>,
    pair_s: Option<f64>,
    options: &RunOptions,
    take: Take<'_>,
) {
    let compute = |DevicePart { device, part, .. }: &DevicePart<'_>| {
        let (started, mut result) = (Instant::now(), vec![0.0; part.layout.shape.values()]);
        let pair_s = pair_s.filter(|_| device.spec.gpu.is_none());
        device.with(options, |device| part.compute(device, &kernel, pair_s, &mut result))?;
        Ok((result, started.elapsed()))
    };
    let outcomes: Vec<Result<_, Error>> = match shares {
        [share] if share.device.spec.gpu.is_none() => vec![compute(share)],
        _ => std::thread::scope(|scope| {
            let start = |share| {
                Builder::new().spawn_scoped(scope, move || {
                    let share: &DevicePart<'_> = share;
                    isolation::settle_thread(&share.device.spec.cpus);
                    compute(share)
                })
            };
            let threads: Vec<_> = shares.iter().map(start).collect();
            let join =
                |thread: io::Result<_>| isolation::join(thread.map_err(cannot("start a thread"))?);
            threads.into_iter().map(join).collect()
        }),
    };
    for (share, outcome) in shares.iter().zip(outcomes) {
        outcome.into_iter().for_each(|(result, took)| take(share, &result, took));
    }
}

/// A worker that has not answered when the time is up is killed, as its part is dropped.
fn in_workers(shares: &[DevicePart<'_>], kernel: SourceKernel<'_>, take: Take<'_>) {
    let started = Instant::now();
    let begin = |share| {
        let share: &DevicePart<'_> = share;
        Some((share, share.device.worker.begin_part(kernel, share.part.clone())?))
    };
    let mut busy: Vec<_> = shares.iter().filter_map(begin).collect();
    while !busy.is_empty() && started.elapsed() < GIVE_UP {
        PartInFlight::await_any(busy.iter().map(|(_, part)| part), started + GIVE_UP);
        for (share, mut part) in std::mem::take(&mut busy) {
            match part.poll() {
                None => busy.push((share, part)),
                Some(true) => part.finish(|result| take(share, result, started.elapsed())),
                Some(false) => {}
            }
        }
    }
}
