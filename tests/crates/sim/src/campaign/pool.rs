//! Jobs under `hetrun launch --deadline`, on a pool of 64 nodes.

use hetrun_core::scaling::{JobProgress, Reason, Scaler};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::workload::{Job, NODES_MAX, log_normal};

/// How far a device's measured rate is off at each look.
const RATE_SIGMA: f64 = 0.1;

/// What became of a job with a deadline.
#[derive(Clone, Debug, Default)]
pub struct PoolRun {
    /// When it ended, as a part of the deadline.
    pub time_part: f64,
    /// The time of all the nodes that it held, over its work.
    pub node_time: f64,
    /// Why its nodes changed, each time.
    pub changes: Vec<Reason>,
}

/// Gives the job a quarter and a minute more than the oracle takes on the nodes that its user would
/// ask for. The real scaler begins on one node, and knows only what the master measures.
pub fn follow_deadline(job: &Job) -> PoolRun {
    let deadline_s = 1.25 * job.oracle_s() + 60.0;
    let step_s = (deadline_s / 400.0).max(0.5);
    let rng = &mut SmallRng::seed_from_u64(job.seed);
    let pool: Vec<String> = (0..NODES_MAX).map(|node| node.to_string()).collect();
    let work_in = |name: &String, from_s: f64, time_s: f64| -> f64 {
        let node = &job.pool[name.parse::<usize>().expect("it is from the pool")];
        node.iter().map(|unit| unit.real.units_in(from_s..from_s + time_s)).sum()
    };
    let (mut scaler, mut changes) = (Scaler::new(deadline_s, 1), Vec::new());
    let (items, outputs) = (job.size.items, job.size.outputs);
    let mut progress = JobProgress { items, outputs, rounds: 1.0, ..JobProgress::default() };
    let (mut now_s, mut node_s, mut nodes) = (0.0, 0.0, Vec::new());
    loop {
        // The old job computes while the new one starts. Then all wait for its last save.
        let old = std::mem::replace(&mut nodes, scaler.nodes(&pool));
        let start_s = job.start_s(nodes.len());
        progress.rounds_done += old.iter().map(|name| work_in(name, now_s, start_s)).sum::<f64>();
        let took_s =
            start_s + job.scheduling_s + if old.is_empty() { 0.0 } else { 0.5 + job.write_s() };
        let held = nodes.len() + old.iter().filter(|name| !nodes.contains(name)).count();
        (now_s, node_s, progress.time_s) = (now_s + took_s, node_s + took_s * held as f64, 0.0);
        scaler.handle_start(took_s);
        changes.push(loop {
            let parts: Vec<f64> = nodes.iter().map(|name| work_in(name, now_s, step_s)).collect();
            let (all, left) = (parts.iter().sum::<f64>(), 1.0 - progress.rounds_done);
            if all >= left {
                let last_s =
                    (step_s * left / all).max(0.0) + job.reduce_s(nodes.len()) + job.write_s();
                let node_time = (node_s + last_s * nodes.len() as f64) / job.work_s;
                return PoolRun { time_part: (now_s + last_s) / deadline_s, node_time, changes };
            }
            (now_s, node_s) = (now_s + step_s, node_s + step_s * nodes.len() as f64);
            (progress.rounds_done, progress.time_s) =
                (progress.rounds_done + all, progress.time_s + step_s);
            let measure = |part: f64| part / step_s * log_normal(rng, RATE_SIGMA);
            progress.rates = nodes.iter().cloned().zip(parts.into_iter().map(measure)).collect();
            if let Some(change) = scaler.observe(now_s, &progress, &pool) {
                break change.reason;
            }
        });
    }
}
