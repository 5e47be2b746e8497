//! The jobs and their nodes as they truly are. Of a job that has not run, the planner sees only its
//! app, its size and its counts of nodes and devices.

use std::f64::consts::TAU;

use hetrun_core::perf_model::{Allocation, Size};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::random::log_uniform;
use crate::{Device, Scenario};

pub(super) const NODES_MAX: usize = 64;
pub(super) const APPS: usize = 20;
const THREADS: usize = 32;
const WORK_S: std::ops::Range<f64> = 600.0..36_000.0;
const FAILURE_INTERVAL_S: f64 = 20.0 * 3600.0;
const REQUEST_SIGMA: f64 = 0.5;
/// How much an app's cost and memory differ from input to input in ways that its size does not show.
const COST_SIGMA: f64 = 0.2;
const MEMORY_SIGMA: f64 = 0.05;
/// A failed worker loses its partial, and its successor must start.
const CPU_OUTAGE_S: f64 = 1.0;
const GPU_OUTAGE_S: f64 = 15.0;
/// The part of its time that a device computes, between chunks and hand-overs.
const DUTY: f64 = 0.98;
/// The length of the job on which the real scheduler's ramp and tail are measured.
const TRIAL_S: f64 = 1.0;

/// How the jobs' node counts are drawn from 1 to 64.
#[derive(Clone, Copy, Debug)]
pub enum Spread {
    /// Each is as likely, so most jobs are wide and short.
    Uniform,
    /// Each doubling is as likely.
    LogUniform,
}

/// One device of a job, in jobs a second.
#[derive(Clone, Debug)]
pub(super) struct Unit {
    /// With its node's slowdown alone.
    pub(super) ideal: Device,
    /// With its failures and its overheads too.
    pub(super) real: Device,
}

/// One job, and a pool of nodes of its kind. A batch job gets the first of them.
#[derive(Clone, Debug)]
pub struct Job {
    pub(super) seed: u64,
    pub(super) app: usize,
    pub(super) size: Size,
    pub(super) allocation: Allocation,
    /// Each node's CPU and GPUs.
    pub(super) pool: Vec<Vec<Unit>>,
    /// What the job takes on the mean of its nodes alone.
    pub work_s: f64,
    pub(super) memory_bytes: f64,
    /// What the real master and agents lose at the start and the end.
    pub(super) scheduling_s: f64,
    /// By what factor the user's requests are off.
    pub(super) time_error: f64,
    pub(super) memory_error: f64,
}

struct App {
    /// On one thread.
    pair_s: f64,
    program_bytes: f64,
    gpu_bytes: f64,
    item_bytes: f64,
}

pub(super) fn log_normal(rng: &mut SmallRng, sigma: f64) -> f64 {
    let radius = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt();
    (sigma * radius * (TAU * rng.random::<f64>()).cos()).exp()
}

/// So many jobs, in the order of their submission.
pub fn workload(seed: u64, jobs: usize, spread: Spread) -> Vec<Job> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let app = |_| App {
        pair_s: log_uniform(rng, 1e-8..1e-6),
        program_bytes: log_uniform(rng, 5e7..2e9),
        gpu_bytes: log_uniform(rng, 1e8..1e9),
        item_bytes: log_uniform(rng, 8.0..200.0),
    };
    let apps: Vec<App> = (0..APPS).map(app).collect();
    (0..jobs).map(|_| Job::draw(rng.random(), &apps, spread)).collect()
}

impl Job {
    fn draw(seed: u64, apps: &[App], spread: Spread) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (index, work_s) = (rng.random_range(0..apps.len()), log_uniform(rng, WORK_S));
        let nodes = match spread {
            Spread::Uniform => rng.random_range(1..=NODES_MAX),
            Spread::LogUniform => log_uniform(rng, 1.0..NODES_MAX as f64 + 1.0) as usize,
        };
        let (app, gpus) = (&apps[index], rng.random_range(0..=4));
        let node = |_| -> Vec<f64> {
            [1.0].into_iter().chain((0..gpus).map(|_| rng.random_range(5.0..=50.0))).collect()
        };
        let speeds: Vec<Vec<f64>> = (0..NODES_MAX).map(node).collect();
        let cpu_s = work_s * speeds[..nodes].iter().flatten().sum::<f64>() / nodes as f64;
        let units = |speeds: &Vec<f64>| {
            // Within the time that the job would take, so that no slowdown misses it.
            let slows_at_s =
                rng.random_bool(0.1).then(|| rng.random_range(0.0..work_s / nodes as f64));
            let unit = |(place, speed): (usize, &f64)| {
                let outage_s = if place == 0 { CPU_OUTAGE_S } else { GPU_OUTAGE_S };
                Unit::draw(rng, speed / cpu_s, slows_at_s, outage_s)
            };
            speeds.iter().enumerate().map(unit).collect()
        };
        let pool = speeds.iter().map(units).collect();

        let pairs = cpu_s * THREADS as f64 / (app.pair_s * log_normal(rng, COST_SIGMA));
        let outputs = pairs.sqrt() * log_uniform(rng, 0.25..4.0);
        let (items, devices) = (pairs / outputs, 1.0 + gpus as f64);
        let copied_bytes = 16.0 * items;
        let memory_bytes = app.program_bytes
            + app.gpu_bytes * gpus as f64
            + app.item_bytes * items
            + devices * (copied_bytes + 24.0 * outputs);
        Self {
            seed,
            app: index,
            size: Size { copied_bytes, is_saved: true, ..Size::new(items, outputs) },
            allocation: Allocation::new(nodes, THREADS, gpus),
            pool,
            work_s,
            memory_bytes: memory_bytes * log_normal(rng, MEMORY_SIGMA),
            scheduling_s: scheduling_s(seed, &speeds[..nodes]),
            time_error: log_normal(rng, REQUEST_SIGMA),
            memory_error: log_normal(rng, REQUEST_SIGMA),
        }
    }

    /// The nodes that its user asks for.
    pub fn nodes(&self) -> usize {
        self.allocation.nodes
    }

    pub(super) fn units(&self) -> impl Iterator<Item = &Unit> + Clone {
        self.pool[..self.nodes()].iter().flatten()
    }

    /// Starting MPI and the workers, and reading the input at 1 GB/s.
    pub(super) fn start_s(&self, nodes: usize) -> f64 {
        1.0 + 0.3 * (nodes as f64).log2() + self.size.copied_bytes / 1e9
    }

    /// A tree over a network of 10 GB/s.
    pub(super) fn reduce_s(&self, nodes: usize) -> f64 {
        8.0 * self.size.outputs * (1.0 + (nodes as f64).log2()) / 1e10
    }

    /// Writing the output, or a checkpoint, at 1 GB/s.
    pub(super) fn write_s(&self) -> f64 {
        8.0 * self.size.outputs / 1e9
    }

    /// All but the computing, which no strategy can avoid.
    pub(super) fn fixed_s(&self) -> f64 {
        self.start_s(self.nodes()) + self.reduce_s(self.nodes()) + self.write_s()
    }

    /// The least time on its nodes: every device computes to the last moment, and none fails.
    pub fn oracle_s(&self) -> f64 {
        self.fixed_s() + finish_together_s(self.units().map(|unit| &unit.ideal), 0.0, 1.0)
    }

    /// The time that it computes if each device takes more whenever it is free.
    pub fn dynamic_s(&self) -> f64 {
        finish_together_s(self.units().map(|unit| &unit.real), 0.0, 1.0) + self.scheduling_s
    }

    /// The same if it is split beforehand, by the devices' true rates at the start.
    pub fn static_s(&self) -> f64 {
        let total: f64 = self.units().map(|unit| unit.ideal.rate).sum();
        self.units()
            .map(|unit| unit.real.finish_s(0.0, unit.ideal.rate / total))
            .fold(0.0, f64::max)
    }

    /// The job for the real master and agents, event by event.
    pub fn scenario(&self) -> Scenario {
        const UNITS: f64 = 1e9;
        let scaled = |Unit { real, .. }: &Unit| Device {
            drift: real.drift.iter().map(|(time_s, rate)| (*time_s, rate * UNITS)).collect(),
            ..Device::steady(real.rate * UNITS)
        };
        let devices = self.units().map(scaled).collect();
        Scenario { seed: self.seed, ..Scenario::new(UNITS as u64, devices) }
    }
}

impl Unit {
    fn draw(rng: &mut SmallRng, rate: f64, slows_at_s: Option<f64>, outage_s: f64) -> Self {
        let rate_at =
            |time_s| if slows_at_s.is_some_and(|at_s| time_s >= at_s) { rate / 4.0 } else { rate };
        let slowdown = slows_at_s.map(|at_s| (at_s, rate_at(at_s)));
        let (mut outages, mut time_s) = (Vec::new(), 0.0);
        // No job takes five times its work.
        while time_s < 5.0 * WORK_S.end {
            time_s -= FAILURE_INTERVAL_S * (1.0 - rng.random::<f64>()).ln();
            outages.push(time_s..time_s + outage_s);
        }
        let mut times: Vec<f64> =
            outages.iter().flat_map(|o| [o.start, o.end]).chain(slows_at_s).collect();
        times.sort_by(f64::total_cmp);
        let real_at = |time_s: f64| {
            let is_out = outages.iter().any(|outage| outage.contains(&time_s));
            (time_s, if is_out { 0.0 } else { DUTY * rate_at(time_s) })
        };
        Self {
            ideal: Device { drift: slowdown.into_iter().collect(), ..Device::steady(rate) },
            real: Device {
                drift: times.into_iter().map(real_at).collect(),
                ..Device::steady(DUTY * rate)
            },
        }
    }
}

/// When `devices` that begin at `from_s` have done `part` of the job between them.
pub(super) fn finish_together_s<'a>(
    devices: impl Iterator<Item = &'a Device> + Clone,
    from_s: f64,
    part: f64,
) -> f64 {
    let (mut early_s, mut late_s) = (from_s, from_s + 10.0 * WORK_S.end);
    while late_s - early_s > 1e-3 {
        let middle_s = (early_s + late_s) / 2.0;
        let done: f64 = devices.clone().map(|device| device.units_in(from_s..middle_s)).sum();
        *(if done < part { &mut early_s } else { &mut late_s }) = middle_s;
    }
    late_s
}

/// Runs the real master and agents on a short job for devices of these speeds, of which they know
/// nothing. Returns how much longer that takes than it must.
fn scheduling_s(seed: u64, speeds: &[Vec<f64>]) -> f64 {
    let device = |speed: &f64| Device {
        chunk_s: 1e-4,
        hand_over_s: 1e-3,
        shows_progress: *speed == 1.0,
        ..Device::steady(1e4 * speed)
    };
    let devices: Vec<Device> = speeds.iter().flatten().map(device).collect();
    let units = TRIAL_S * devices.iter().map(|device| device.rate).sum::<f64>();
    let scenario = Scenario { seed, grain_units: 100, ..Scenario::new(units as u64, devices) };
    scenario.run()[0].time_s - TRIAL_S
}
