//! What a simulated job looks like: its work, its devices and its network.

use std::ops::Range;

use hetrun_core::{Fault, PriorRate, Schedule, Supervision, Work};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::random::log_uniform;
use crate::{CostPattern, Faults, Injection};

/// A simulated device.
#[derive(Clone, Debug)]
pub struct Device {
    /// Units per second at the start.
    pub rate: f64,
    /// `(time_s, rate)`, in order of time: the rate from then on.
    pub drift: Vec<(f64, f64)>,
    /// How long its worker takes to start.
    pub start_s: f64,
    /// The fixed cost of a chunk.
    pub chunk_s: f64,
    /// The cost of handing a partial over.
    pub hand_over_s: f64,
    /// Whether progress inside a chunk can be seen, as on a CPU but not on a GPU.
    pub shows_progress: bool,
    /// The threads of a CPU that takes a user's items from a queue. They share the device's rate.
    pub queue_threads: Option<usize>,
    /// For a GPU that keeps its items: the units a second that it uploads.
    pub upload_rate: Option<f64>,
}

impl Device {
    /// A steady device with next to no overheads.
    pub fn steady(rate: f64) -> Self {
        Self {
            rate,
            drift: Vec::new(),
            start_s: 0.0,
            chunk_s: 1e-5,
            hand_over_s: 1e-5,
            shows_progress: true,
            queue_threads: None,
            upload_rate: None,
        }
    }

    /// The same with a queue, and so many `threads` of one rate each.
    pub fn queued(threads: usize, thread_rate: f64) -> Self {
        Self { queue_threads: Some(threads), ..Self::steady(thread_rate * threads as f64) }
    }

    /// The same as a GPU that keeps its items, and replies while its last launch runs.
    pub fn into_gpu(self, upload_rate: f64) -> Self {
        Self { upload_rate: Some(upload_rate), shows_progress: false, queue_threads: None, ..self }
    }

    /// The device's rates as `(from_s, until_s, rate)`.
    fn periods(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        let starts = [(0.0, self.rate)].into_iter().chain(self.drift.iter().copied());
        let ends = self.drift.iter().map(|(time_s, _)| *time_s).chain([f64::INFINITY]);
        starts.zip(ends).map(|((from_s, rate), until_s)| (from_s, until_s, rate))
    }

    /// The units that the device can compute in a span of time.
    pub(crate) fn units_in(&self, span_s: Range<f64>) -> f64 {
        let part = |(from_s, until_s, rate): (f64, f64, f64)| {
            rate * (until_s.min(span_s.end) - from_s.max(span_s.start)).max(0.0)
        };
        self.periods().map(part).sum()
    }

    /// When the device finishes `units` that it starts at `start_s`.
    pub(crate) fn finish_s(&self, start_s: f64, mut units: f64) -> f64 {
        for (from_s, until_s, rate) in self.periods().filter(|period| period.1 > start_s) {
            let from_s = from_s.max(start_s);
            if units <= rate * (until_s - from_s) {
                return from_s + units / rate;
            }
            units -= rate * (until_s - from_s);
        }
        unreachable!("the last period never ends")
    }
}

/// A simulated job.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Draws the delay of each message.
    pub seed: u64,
    /// The schedule under test.
    pub schedule: Schedule,
    /// Units in a round.
    pub units: u64,
    /// How many usual units each one costs on a device with a queue. With none, each costs one.
    pub costs: Vec<f64>,
    /// A unit whose cost is such that the job may be failed for it.
    pub hanging_unit: Option<u64>,
    /// The fewest units worth a chunk.
    pub grain_units: u64,
    /// The units in a chunk, as a user may fix them.
    pub step_units: u64,
    /// The number of rounds.
    pub rounds: usize,
    /// The devices.
    pub devices: Vec<Device>,
    /// For a warm start, the rate and the chunk that each device had in an earlier job.
    pub history: Vec<Option<PriorRate>>,
    /// Each message takes a random time up to this.
    pub delay_max_s: f64,
    /// The master's time for each message that it takes or sends. Others wait meanwhile.
    pub message_s: f64,
    /// How workers are watched.
    pub supervision: Supervision,
    /// The time between checkpoints, if there are any.
    pub checkpoint_s: Option<f64>,
    /// What goes wrong.
    pub faults: Faults,
}

impl Scenario {
    /// One round under the dynamic schedule, with delays like those of a sleeping master.
    pub fn new(units: u64, devices: Vec<Device>) -> Self {
        Self {
            seed: 0,
            schedule: Schedule::Dynamic,
            units,
            costs: Vec::new(),
            hanging_unit: None,
            grain_units: 1,
            step_units: 1,
            rounds: 1,
            devices,
            history: Vec::new(),
            delay_max_s: 0.005,
            message_s: 0.0,
            supervision: Supervision {
                stall_timeout_s: Some(f64::INFINITY),
                ..Supervision::default()
            },
            checkpoint_s: None,
            faults: Faults::default(),
        }
    }

    /// The same for units of these `costs`, which no stall timeout ends.
    pub fn with_costs(costs: Vec<f64>, devices: Vec<Device>) -> Self {
        let (units, supervision) = (costs.len() as u64, Supervision::default());
        Self { costs, supervision, ..Self::new(units, devices) }
    }

    /// A job of 1 to 30 s on up to 16 unequal CPUs, whose items follow `pattern`.
    pub fn random_with_costs(seed: u64, pattern: CostPattern) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let count = log_uniform(rng, 1.0..17.0) as usize;
        let device =
            |_| Device::queued(log_uniform(rng, 1.0..17.0) as usize, log_uniform(rng, 0.5..2.0));
        let devices: Vec<_> = (0..count).map(device).collect();
        let total = log_uniform(rng, 1.0..30.0) * devices.iter().map(|it| it.rate).sum::<f64>();
        let items = log_uniform(rng, 20.0..2e4) as usize;
        let grain_units = [1, 512][rng.random_range(0..2)];
        Self { seed, grain_units, ..Self::with_costs(pattern.draw(rng, items, total), devices) }
    }

    /// As [`Self::random_with_costs`], with checkpoints and a history of faults.
    pub fn random_with_costs_and_faults(seed: u64) -> Self {
        let job = Self::random_with_costs(seed, CostPattern::ALL[seed as usize % 4]);
        let rng = &mut SmallRng::seed_from_u64(!seed);
        Self {
            rounds: rng.random_range(1..3),
            delay_max_s: log_uniform(rng, 1e-6..0.5),
            checkpoint_s: Some(log_uniform(rng, 0.1..2.0)),
            faults: Faults::random(rng, job.units, 5.0),
            ..job
        }
    }

    /// The seeds in `HETRUN_SIM_SEEDS=FIRST..END`, or else `default`.
    pub fn seeds(default: Range<u64>) -> Range<u64> {
        std::env::var("HETRUN_SIM_SEEDS").map_or(default, |text| {
            let (first, end) = text.split_once("..").expect("FIRST..END");
            first.parse().expect("a number")..end.parse().expect("a number")
        })
    }

    /// A job in which the seed picks everything, from the schedule to the network.
    pub fn random(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let units = log_uniform(rng, 1.0..1e9) as u64;
        let count = log_uniform(rng, 1.0..40.0) as usize;
        let length_s = log_uniform(rng, 1e-3..20.0);
        let grain_units = log_uniform(rng, 1.0..1000.0) as u64;
        Self { seed, grain_units, ..Self::random_cluster(rng, units, count, length_s) }
    }

    /// As [`Self::random`], with checkpoints and a history of faults.
    pub fn random_with_faults(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let units = log_uniform(rng, 300.0..1e7) as u64;
        let count = rng.random_range(1..9);
        let length_s = log_uniform(rng, 0.3..10.0);
        let supervision = Supervision {
            max_restarts: rng.random_range(2..6),
            joins_when_ready: seed.is_multiple_of(3),
            ..Default::default()
        };
        Self {
            seed,
            supervision,
            checkpoint_s: Some(length_s * log_uniform(rng, 0.01..0.5)),
            faults: Faults::random(rng, units, length_s),
            ..Self::random_cluster(rng, units, count, length_s)
        }
    }

    /// A job of about `length_s` on so many devices, whose rates spread 100:1 and drift by up to a
    /// quarter. The faster half are like GPUs. If there is a `failure_interval_s`, a worker dies so
    /// often.
    pub fn large(seed: u64, count: usize, length_s: f64, failure_interval_s: Option<f64>) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let devices = (0..count).map(|_| {
            let rate = log_uniform(rng, 1e3..1e5);
            let is_gpu = rate > 1e4;
            Device {
                rate,
                drift: vec![(rng.random_range(0.0..length_s), rate * log_uniform(rng, 0.8..1.25))],
                start_s: rng.random_range(0.01..if is_gpu { 2.0 } else { 0.1 }),
                chunk_s: 2e-4,
                hand_over_s: if is_gpu { 0.03 } else { 1e-4 },
                shows_progress: !is_gpu,
                queue_threads: None,
                upload_rate: None,
            }
        });
        let devices: Vec<Device> = devices.collect();
        let units = devices.iter().map(|device| device.units_in(0.0..length_s)).sum::<f64>() as u64;
        // They go on for as long as any job that is worth measuring.
        let failures = failure_interval_s.map_or(0, |every_s| (2.0 * length_s / every_s) as usize);
        let injections = (1..=failures).map(|number| {
            let (device, fault) =
                (rng.random_range(0..count), [Fault::Own, Fault::Outside][number % 2]);
            (2.0 * length_s * number as f64 / failures as f64, Injection::WorkerDies(device, fault))
        });
        Self {
            seed,
            delay_max_s: 0.008,
            supervision: Supervision::default(),
            faults: Faults { injections: injections.collect(), ..Faults::default() },
            ..Self::new(units, devices)
        }
    }

    /// The same job in more rounds, with GPUs for some of its devices.
    pub fn with_gpus(self) -> Self {
        let rng = &mut SmallRng::seed_from_u64(!self.seed);
        let device = |device: Device| match (rng.random_bool(0.7), log_uniform(rng, 0.02..10.0)) {
            (true, factor) => device.clone().into_gpu(factor * device.rate),
            (false, _) => device,
        };
        let devices = self.devices.into_iter().map(device).collect();
        Self { devices, rounds: 3 * self.rounds, ..self }
    }

    fn random_cluster(rng: &mut SmallRng, units: u64, count: usize, length_s: f64) -> Self {
        let mean_rate = units as f64 / length_s / count as f64;
        let devices = (0..count).map(|_| {
            let rate = mean_rate * log_uniform(rng, 0.1..10.0);
            let mut time_s = 0.0;
            let drift = (0..rng.random_range(0..4)).map(|_| {
                time_s += rng.random_range(0.0..length_s / 2.0);
                (time_s, rate * log_uniform(rng, 0.1..2.0))
            });
            Device {
                rate,
                drift: drift.collect(),
                start_s: log_uniform(rng, 1e-3..2.0),
                chunk_s: log_uniform(rng, 1e-6..1e-2),
                hand_over_s: log_uniform(rng, 1e-6..0.1),
                shows_progress: rng.random(),
                queue_threads: None,
                upload_rate: None,
            }
        });
        let devices = devices.collect();
        // Weights may be zero, but the first never is.
        let weight = |device| rng.random_range(u8::from(device == 0)..9).into();
        let weights = (0..count).map(weight).collect();
        let schedules = [Schedule::Dynamic, Schedule::Learned, Schedule::Static { weights }];
        Self {
            schedule: schedules[rng.random_range(0..3)].clone(),
            rounds: rng.random_range(1..4),
            delay_max_s: log_uniform(rng, 1e-6..0.5),
            ..Self::new(units, devices)
        }
    }

    pub(crate) fn cost_of(&self, unit: u64) -> f64 {
        self.costs.get(unit as usize).copied().unwrap_or(1.0)
    }

    pub(crate) fn work(&self) -> Work {
        Work {
            units: self.units,
            grain_units: self.grain_units,
            least_units: if self.costs.is_empty() {
                Work::STEADY_GRAINS * self.grain_units
            } else {
                1
            },
            step_units: self.step_units,
            pass_units: 1,
            least_s: 0.0,
        }
    }
}
