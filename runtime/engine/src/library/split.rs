//! A short sum, divided in advance by the devices' rates. It costs one reduction and no master.

use std::io;
use std::ops::Range;
use std::thread::Builder;
use std::time::{Duration, Instant};

use hetrun_core::{Error, Layout, Partition, Schedule, apportion};
use hetrun_device::{Kernel, Partial, Progress, add_on_this_thread};

use super::devices::Own;
use super::{Call, Pace, Runtime, isolation};
use crate::job::options::RunOptions;
use crate::worker::serve;

/// A longer sum repays the millisecond that a master costs.
const SPLIT_S: f64 = 0.05;
/// A part that takes this long was misjudged, and is given up: it needs balance and checkpoints.
const GIVE_UP: Duration = Duration::from_millis(500);
/// A part that is done in one piece shows its pace on one in so many of its units first.
const SAMPLE_PARTS: u32 = 32;
/// Every rank holds and reduces the whole result.
const VALUES_MAX: usize = 1 << 20;
/// Less work than this is done sooner than a pool is woken.
const INLINE_S: f64 = 1e-4;

/// One device's result, and its items a second.
type Part = Result<(Vec<f64>, f64), Error>;

/// The result, unless the sum is not known to be short, or has failed or proved long on some rank.
pub(super) fn run(
    runtime: &mut Runtime,
    call: &Call<'_>,
    pace: &mut Pace,
) -> Result<Option<Vec<f64>>, Error> {
    let (layout, kernel, rates) = (&call.layout, call.kernel, &mut pace.rates);
    let (values, join) = (layout.shape.values(), layout.shape.fold.join());
    let is_short = layout.shape.items as f64 <= SPLIT_S * rates.iter().sum::<f64>();
    if !is_short || values > VALUES_MAX || matches!(call.schedule, Schedule::Static { .. }) {
        return Ok(None);
    }
    let (mut own, mut next) = (Vec::new(), 0);
    for (id, count) in
        apportion(layout.units(), rates).into_iter().enumerate().filter(|part| part.1 > 0)
    {
        own.extend(
            runtime.devices.find(call.cluster, id).map(|device| (id, device, next..next + count)),
        );
        next += count;
    }
    let (options, pair_s) = (&runtime.options, pace.pair_s);
    call.usage.set_deadline(Some(Instant::now() + GIVE_UP));
    let parts: Vec<Part> = match &own[..] {
        [(_, pool, units)] if pool.spec.gpu.is_none() => {
            vec![compute(pool, options, kernel, layout, units.clone(), pair_s)]
        }
        _ => std::thread::scope(|scope| {
            let threads = own.iter().map(|(_, device, units)| {
                Builder::new().spawn_scoped(scope, move || {
                    isolation::settle_thread(&device.spec.cpus);
                    compute(device, options, kernel, layout, units.clone(), pair_s)
                })
            });
            let threads: Vec<_> = threads.collect();
            let join = |thread: io::Result<_>| isolation::join(thread.map_err(serve::failed)?);
            threads.into_iter().map(join).collect()
        }),
    };
    call.usage.set_deadline(None);
    // Each device's rate, and a flag for failure, travel behind the result. All others add nothing there.
    let mut stored = vec![0.0; values + rates.len() + 1];
    for ((id, ..), part) in own.iter().zip(parts) {
        match part {
            Ok((result, rate)) => {
                join.apply(&mut stored, &result);
                stored[values + id] = rate;
            }
            Err(_) => stored[values + rates.len()] = 1.0,
        }
    }
    let mut stored = runtime.comm.all_reduce(stored, join)?;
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

fn compute(
    own: &Own,
    options: &RunOptions,
    kernel: &dyn Kernel,
    layout: &Layout,
    units: Range<u64>,
    pair_s: Option<f64>,
) -> Part {
    let (started, chunk) = (Instant::now(), layout.span(units.clone()));
    let is_inline = own.spec.gpu.is_none()
        && layout.partition != Partition::Output
        && pair_s.is_some_and(|pair_s| pair_s * (chunk.pairs() as f64) < INLINE_S);
    let mut result = vec![0.0; layout.shape.values()];
    let (sums, item_outputs) = result.split_at_mut(layout.shape.outputs);
    let mut partial = Partial::new(sums, None).with_item_outputs(item_outputs);
    own.with(options, |device| {
        if is_inline {
            let middle = units.start + (units.end - units.start).div_ceil(SAMPLE_PARTS.into());
            add_on_this_thread(
                kernel,
                layout,
                layout.span(units.start..middle).items,
                &mut partial,
            )?;
            return match layout.span(middle..units.end).items {
                rest if rest.is_empty() => Ok(()),
                _ if started.elapsed() > GIVE_UP / SAMPLE_PARTS => {
                    Err(Error::failure("the sum is too long to split"))
                }
                rest => add_on_this_thread(kernel, layout, rest, &mut partial),
            };
        }
        device.begin(kernel, *layout)?;
        device.add(kernel, &chunk, &mut partial, &Progress::default())?;
        device.hand_over(&mut partial)
    })?;
    Ok((
        result,
        layout.share(units) * layout.shape.items as f64 / started.elapsed().as_secs_f64().max(1e-9),
    ))
}
