//! Divides a run's wall time among its causes.
//!
//! While the master is alone, a second costs a second. While the devices compute, a second of one
//! device costs its part of their summed rates: a GPU that idles costs more than a core that does.

use std::collections::HashMap;

use hetrun_core::timeline::Activity;

use super::run::Run;

/// A device is slow if it has less than this of the rate of one like it.
const SLOW: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Computing,
    StartUp,
    WorkerStart,
    SlowDevice,
    Faults,
    Waiting,
    HandOvers,
    LayerWaits,
    HostWaits,
    BusWaits,
    Reduce,
    Step,
    Finish,
    /// The start-up and the finish together, where a report does not tell them apart.
    Outside,
}

/// A device that was slower than its like.
#[derive(Clone, Copy)]
pub(super) struct Laggard {
    pub(super) device: usize,
    pub(super) peer: usize,
    /// Its rate over the peer's.
    pub(super) ratio: f64,
}

pub(super) struct Costs {
    /// They add up to the wall time.
    pub(super) seconds: Vec<(Cause, f64)>,
    /// The one that cost most.
    pub(super) laggard: Option<Laggard>,
}

/// One device's times.
struct Times {
    computing_s: f64,
    /// In shares a second of that.
    rate: f64,
    layer_wait_s: f64,
    host_wait_s: f64,
    bus_wait_s: f64,
    first_start_s: f64,
    faults_s: f64,
}

fn times(run: &Run, id: usize) -> Times {
    let (device, total_s) = (&run.devices[id], |activity| run.total_s(Some(id), activity));
    let is_recorded = run.clock_error_s.is_some();
    let working_s =
        if is_recorded { total_s(Activity::Chunk) } else { device.busy_s.unwrap_or_default().0 };
    let layer_wait_s = device.offload.as_ref().map_or(0.0, |it| it.stall_s.0).min(0.99 * working_s);
    let idle_s = device.idle_threads_s.unwrap_or_default().0;
    // A GPU's waits for layers are among its waits for the bus.
    let bus_wait_s = (device.bus_wait_s.unwrap_or_default().0 - layer_wait_s).max(0.0);
    let bus_wait_s = bus_wait_s.min(0.99 * working_s - layer_wait_s);
    let host_wait_s = device.host_wait_s.unwrap_or_default().0;
    let host_wait_s = host_wait_s.min(0.99 * working_s - layer_wait_s - bus_wait_s).max(0.0);
    let waiting_s = layer_wait_s + bus_wait_s + host_wait_s + idle_s;
    let computing_s = (working_s - waiting_s).max(0.01 * working_s);
    let first = run.track(Some(id), Activity::WorkerStart).first().filter(|_| is_recorded);
    let first_start_s = first.map_or(0.0, |span| span.busy_s / span.count as f64);
    // A GPU whose driver was slow has had no worker for a part of the job.
    let began_s = run.track(None, Activity::StartUp).first().map(|span| span.end_s);
    let late_s = first.zip(began_s).map_or(0.0, |(span, began_s)| span.start_s - began_s).max(0.0);
    let end_s = |device, activity| run.track(device, activity).last().map(|span| span.end_s);
    let last_failure_s = end_s(Some(id), Activity::Failure).filter(|_| device.is_retired());
    let retired_s =
        last_failure_s.zip(end_s(None, Activity::Round)).map(|(at_s, end_s)| end_s - at_s);
    let restarts_s = total_s(Activity::WorkerStart) - first_start_s;
    let faults_s = match is_recorded {
        true => total_s(Activity::Lost) + restarts_s + retired_s.unwrap_or(0.0).max(0.0),
        false => run.metrics.time_lost_s.0 / run.devices.len() as f64,
    };
    let share = device.share.unwrap_or_default().0;
    let rate = if computing_s > 0.0 { share / computing_s } else { 0.0 };
    Times {
        computing_s,
        rate,
        layer_wait_s,
        host_wait_s,
        bus_wait_s,
        first_start_s: first_start_s + late_s,
        faults_s,
    }
}

/// For each device, the fastest of its like, if that is much faster. One that was timed only briefly
/// may just have had cheap items.
fn faster_peers(run: &Run, times: &[Times]) -> Vec<Option<usize>> {
    let longest_s = times.iter().map(|it| it.computing_s).fold(0.0, f64::max);
    let mut fastest = HashMap::new();
    for id in (0..times.len()).filter(|id| times[*id].computing_s >= longest_s / 4.0) {
        let best = fastest.entry(run.devices[id].model()).or_insert(id);
        *best = if times[id].rate > times[*best].rate { id } else { *best };
    }
    let peer = |id: usize| {
        let best = *fastest.get(&run.devices[id].model())?;
        (times[id].rate < SLOW * times[best].rate && !run.is_map()).then_some(best)
    };
    (0..times.len()).map(peer).collect()
}

impl Costs {
    /// None unless the devices' shares are known, and one has computed.
    pub(super) fn of(run: &Run) -> Option<Self> {
        let times: Vec<_> = (0..run.devices.len()).map(|id| times(run, id)).collect();
        let peers = faster_peers(run, &times);
        let full_rate = |id: usize| times[peers[id].unwrap_or(id)].rate;
        let rates = Some((0..times.len()).map(full_rate).sum::<f64>()).filter(|sum| *sum > 0.0)?;
        let cost_s = |id: usize, own_s: f64| own_s * full_rate(id) / rates;
        let of_all = |own_s: &dyn Fn(usize) -> f64| -> f64 {
            (0..times.len()).map(|id| cost_s(id, own_s(id))).sum()
        };
        let ratio = |id: usize| peers[id].map_or(1.0, |peer| times[id].rate / times[peer].rate);
        let lag_s = |id: usize| times[id].computing_s * (1.0 - ratio(id));
        let of_master = |activity| run.total_s(None, activity);
        let outside_s = run.compute_s.filter(|_| run.clock_error_s.is_none());
        let mut seconds = vec![
            (Cause::Computing, of_all(&|id| times[id].computing_s - lag_s(id))),
            (Cause::SlowDevice, of_all(&lag_s)),
            (Cause::Faults, of_all(&|id| times[id].faults_s)),
            (Cause::HandOvers, of_all(&|id| run.total_s(Some(id), Activity::HandOver))),
            (Cause::LayerWaits, of_all(&|id| times[id].layer_wait_s)),
            (Cause::HostWaits, of_all(&|id| times[id].host_wait_s)),
            (Cause::BusWaits, of_all(&|id| times[id].bus_wait_s)),
            (Cause::StartUp, of_master(Activity::StartUp)),
            (Cause::WorkerStart, of_all(&|id| times[id].first_start_s)),
            (Cause::Reduce, of_master(Activity::Reduce)),
            (Cause::Step, of_master(Activity::Step)),
            (Cause::Finish, of_master(Activity::Finish)),
            (Cause::Outside, outside_s.map_or(0.0, |inside_s| run.wall_s.0 - inside_s.0)),
        ];
        seconds.retain(|part| part.1 > 0.0);
        // Some overlap: a worker may start again during a reduce, say.
        let (known_s, wall_s) = (seconds.iter().map(|part| part.1).sum::<f64>(), run.wall_s.0);
        seconds.iter_mut().for_each(|part| part.1 *= (wall_s / known_s).min(1.0));
        seconds.extend((wall_s > known_s).then_some((Cause::Waiting, wall_s - known_s)));
        seconds.sort_by_key(|part| part.0 as u8);
        let laggards = (0..times.len()).filter_map(|device| {
            Some(Laggard { device, peer: peers[device]?, ratio: ratio(device) })
        });
        let lag_cost_s = |it: &Laggard| cost_s(it.device, lag_s(it.device));
        let laggard = laggards.max_by(|a, b| lag_cost_s(a).total_cmp(&lag_cost_s(b)));
        (wall_s > 0.0).then_some(Self { seconds, laggard })
    }

    pub(super) fn of_cause(&self, cause: Cause) -> f64 {
        self.seconds.iter().find(|part| part.0 == cause).map_or(0.0, |part| part.1)
    }

    /// The largest but for computing.
    pub(super) fn largest_loss(&self) -> Option<(Cause, f64)> {
        let losses = self.seconds.iter().filter(|part| part.0 != Cause::Computing);
        losses.max_by(|a, b| a.1.total_cmp(&b.1)).copied()
    }
}
