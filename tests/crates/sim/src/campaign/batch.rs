//! Jobs under a batch system that kills at the walltime and at the memory limit.

use hetrun_core::memory_guard::{Guard, Reading, Remedy};
use hetrun_core::perf_model::{
    Allocation, GPU_COST_CORES, Model, Offer, Processor, Sample, Size, Timing,
};

use super::workload::{APPS, Job, finish_together_s};

/// The wait in the queue before each submission but the first, which all strategies have alike.
const QUEUE_S: f64 = 300.0;
/// A probe computes for this long on one node.
const PROBE_S: f64 = 5.0;
/// The model is fitted to so many of an app's latest runs.
const HISTORY_RUNS: usize = 40;
/// `hetrun pbs` submits a job again no more often than this.
const RESUBMISSIONS_MAX: u32 = 10;

/// How a job is submitted and run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// The user's requests, and a split by the true rates at the start. After a kill the user at
    /// once submits the whole job again, with twice of what it lacked.
    Static,
    /// The same with the dynamic schedule.
    Dynamic,
    /// The user's requests, but the job saves and submits itself again when they fall short.
    Rescue,
    /// That, with the requests that the model makes from the app's earlier runs.
    Planner,
}

/// What became of a job.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// From its first start, or its probe's, to its end.
    pub time_s: f64,
    /// The same, had its requests been enough.
    pub unhindered_s: f64,
    /// Whether it was killed with all its work, or gave up, so that its user had to step in.
    pub is_lost_to_walltime: bool,
    /// Likewise.
    pub is_lost_to_memory: bool,
    /// After the first.
    pub resubmissions: u32,
    /// Its first request for time, over the oracle's time.
    pub time_asked: f64,
    /// Its first request for memory, over its peak.
    pub memory_asked: f64,
}

#[derive(Clone, Copy)]
struct Request {
    walltime_s: f64,
    memory_bytes: f64,
}

/// Runs the jobs one after the other, beginning with no history.
pub fn submit_all(jobs: &[Job], strategy: Strategy) -> Vec<Outcome> {
    let mut histories = vec![Vec::new(); APPS];
    let submit = |job: &Job| {
        let history = &mut histories[job.app];
        let compute_s = if strategy == Strategy::Static { job.static_s() } else { job.dynamic_s() };
        let (request, probe_s) = match strategy {
            Strategy::Planner => plan(job, history),
            _ => (guess(job, compute_s), 0.0),
        };
        let outcome = match strategy {
            Strategy::Static | Strategy::Dynamic => retry_by_hand(job, request, compute_s),
            Strategy::Rescue | Strategy::Planner => resubmit(job, request, history),
        };
        Outcome {
            time_s: probe_s + outcome.time_s,
            unhindered_s: probe_s + job.fixed_s() + compute_s,
            time_asked: request.walltime_s / job.oracle_s(),
            memory_asked: request.memory_bytes / job.memory_bytes,
            ..outcome
        }
    };
    jobs.iter().map(submit).collect()
}

/// Off from what the job will truly take under its schedule, slow nodes included.
fn guess(job: &Job, compute_s: f64) -> Request {
    let walltime_s = (job.fixed_s() + compute_s) * job.time_error;
    Request { walltime_s, memory_bytes: job.memory_bytes * job.memory_error }
}

/// Also returns the time of the probe, if the history has not timed all kinds of the job's devices.
/// As in `hetrun plan`, the probe is not kept.
fn plan(job: &Job, history: &[Sample]) -> (Request, f64) {
    let predict = |history: &[Sample]| {
        let latest = &history[history.len().saturating_sub(HISTORY_RUNS)..];
        Model::fit(latest).predict(&job.size, &job.allocation)
    };
    let mut probe_s = 0.0;
    let prediction = predict(history).unwrap_or_else(|| {
        probe_s = job.start_s(1) + PROBE_S;
        let probe = record(job, 1, 0.0..PROBE_S, false);
        predict(&[history, &[probe]].concat()).expect("the probe has timed the job's devices")
    });
    let offer = Offer::new(job.allocation, prediction, GPU_COST_CORES);
    (Request { walltime_s: offer.walltime_s(), memory_bytes: offer.memory_bytes() }, probe_s)
}

/// What a run on the job's first `nodes` leaves in the history.
fn record(job: &Job, nodes: usize, span_s: std::ops::Range<f64>, is_done: bool) -> Sample {
    let cpu = Processor::Cpu(job.allocation.cpu_threads);
    let units = job.pool[..nodes].iter().flat_map(|node| node.iter().enumerate());
    let timings = units.map(|(place, unit)| Timing {
        processor: if place == 0 { cpu } else { Processor::Gpu },
        rounds: unit.real.units_in(span_s.clone()),
        busy_s: span_s.end - span_s.start,
        weight: 1.0,
    });
    let timings: Vec<Timing> = timings.collect();
    Sample {
        size: Size { rounds: timings.iter().map(|t| t.rounds).sum::<f64>().min(1.0), ..job.size },
        allocation: Allocation { nodes, ..job.allocation },
        weight: 1.0,
        timings: timings.into_iter().take(16).collect(),
        start_s: Some(job.start_s(nodes)),
        reduce_s: is_done.then(|| job.reduce_s(nodes) + job.scheduling_s),
        finish_s: is_done.then(|| job.write_s()),
        memory_bytes: Some(job.memory_bytes),
    }
}

fn retry_by_hand(job: &Job, mut request: Request, compute_s: f64) -> Outcome {
    let (mut outcome, whole_s) = (Outcome::default(), job.fixed_s() + compute_s);
    loop {
        if request.memory_bytes < job.memory_bytes {
            outcome.time_s += job.start_s(job.nodes());
            (outcome.is_lost_to_memory, request.memory_bytes) = (true, 2.0 * request.memory_bytes);
        } else if request.walltime_s < whole_s {
            outcome.time_s += request.walltime_s;
            (outcome.is_lost_to_walltime, request.walltime_s) = (true, 2.0 * request.walltime_s);
        } else {
            return Outcome { time_s: outcome.time_s + whole_s, ..outcome };
        }
        outcome.time_s += QUEUE_S;
        outcome.resubmissions += 1;
    }
}

fn resubmit(job: &Job, mut request: Request, history: &mut Vec<Sample>) -> Outcome {
    let (nodes, mut outcome) = (job.nodes(), Outcome::default());
    let devices = || job.units().map(|unit| &unit.real);
    // The devices' clock runs only while the job computes.
    let (mut clock_s, end_s) = (0.0, finish_together_s(devices(), 0.0, 1.0));
    loop {
        outcome.time_s += job.start_s(nodes);
        if request.memory_bytes < job.memory_bytes {
            outcome.time_s += job.start_s(nodes);
            request.memory_bytes = ask_guard(job, request.memory_bytes);
            outcome.is_lost_to_memory |= outcome.resubmissions >= RESUBMISSIONS_MAX;
        } else {
            // As `Deadline` in the runtime, which reckons with a disk ten times slower than this one.
            let saving_s = 10.0 * job.write_s() * job.allocation.devices() as f64 * nodes as f64;
            let margin_s = 3.0 + saving_s + (request.walltime_s / 100.0).min(60.0);
            let stop_s = request.walltime_s - margin_s.min(request.walltime_s / 2.0);
            let span_s = (stop_s - job.start_s(nodes) - job.scheduling_s).max(0.0);
            let is_done = clock_s + span_s >= end_s;
            let until_s = end_s.min(clock_s + span_s);
            if span_s > 0.0 {
                history.push(record(job, nodes, clock_s..until_s, is_done));
            }
            let ending_s = job.write_s() + if is_done { job.reduce_s(nodes) } else { 1.0 };
            let took_s = until_s - clock_s + job.scheduling_s + ending_s;
            (outcome.time_s, clock_s) = (outcome.time_s + took_s, until_s);
            let is_killed = job.start_s(nodes) + took_s > request.walltime_s;
            let gives_up =
                !is_done && (span_s == 0.0 || outcome.resubmissions >= RESUBMISSIONS_MAX);
            if is_killed || gives_up {
                (outcome.is_lost_to_walltime, request.walltime_s) =
                    (true, 2.0 * request.walltime_s);
            } else if is_done {
                return outcome;
            }
        }
        outcome.time_s += QUEUE_S;
        outcome.resubmissions += 1;
    }
}

/// Has the kernel kill starting workers until their guard says what to ask for.
fn ask_guard(job: &Job, limit_bytes: f64) -> f64 {
    let mut guard = Guard::new(job.allocation.devices());
    let reading = Reading { limit_bytes, used_bytes: limit_bytes / 2.0, ..Reading::default() };
    let kill = |_| match guard.after_kill(&reading)? {
        Remedy::AskForMore(shortage) => shortage.needed_bytes(f64::INFINITY),
        _ => None,
    };
    (0..2).find_map(kill).expect("two kills have been charged for") as f64
}
