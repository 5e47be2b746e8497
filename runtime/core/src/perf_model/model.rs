//! A job's time and memory as functions of its size and its allocation.
//!
//! Each phase of a run is timed by itself and has a fit of its own. Five runs then determine a few
//! coefficients four times over, and not twenty at once.

use super::fit::{Fit, Observation, Term};
use super::{Allocation, Estimate, Processor, Sample, Size, Timing};
use crate::Partition;

/// The usual relative deviation between equal runs.
const TIME_NOISE: f64 = 0.03;
const PHASE_NOISE: f64 = 0.1;
const MEMORY_NOISE: f64 = 0.015;
/// Each doubling beyond the history adds this relative deviation, for what no term describes.
const DOUBT_PER_DOUBLING: f64 = 0.025;
const MB: f64 = 1e6;

/// Seconds until the first worker is up.
const START: [Term; 6] = [
    Term::near(0.01, 0.1).or_part(1.0),  // the program
    Term::near(0.0, 0.2),                // MPI
    Term::near(0.2, 0.2),                // each doubling of the nodes
    Term::near(1e-9, 3e-9).or_part(0.3), // reading a byte
    Term::part(0.1),                     // preparing an item
    Term::part(0.1),                     // preparing an output
];

fn start(size: &Size, on: &Allocation) -> [f64; 6] {
    let has_mpi = f64::from(on.ranks > 1 || on.nodes > 1);
    let input_bytes = size.copied_bytes + size.mapped_bytes;
    [1.0, has_mpi, doublings(on.nodes), input_bytes, size.items, size.outputs]
}

/// Seconds for which one device is busy.
const WORK: [Term; 5] = [
    Term::part(0.03), // warming up
    Term::part(3.0),  // a pair, on one thread
    Term::part(0.1),  // an item, whatever the outputs
    Term::part(0.03), // an output, whatever the items
    Term::part(0.04), // a pair, for each doubling of the threads that contend
];

fn work(size: &Size, threads: usize, rounds: f64) -> [f64; 5] {
    let (part, pairs) = (rounds / threads as f64, size.pairs());
    [1.0, part * pairs, part * size.items, part * size.outputs, part * pairs * doublings(threads)]
}

/// Seconds in which the devices wait.
const REDUCE: [Term; 6] = [
    Term::near(2e-4, 1e-3).or_part(0.5), // a round
    Term::near(1e-9, 3e-9).or_part(0.3), // joining an output of one of a node's devices
    Term::near(1e-3, 1e-3),              // a round, for each doubling of the nodes
    Term::near(8e-9, 8e-9),              // sending an output, likewise
    Term::near(0.0, 0.01),               // the uneven end, for each second of work
    Term::part(0.2),                     // devices that start late
];

fn reduce(size: &Size, on: &Allocation, work_s: f64) -> [f64; 6] {
    let (rounds, hops) = (size.rounds, doublings(on.nodes));
    let values = rounds * size.outputs;
    let uneven_s = if on.nodes * on.devices() > 1 { work_s } else { 0.0 };
    [rounds, values * on.devices() as f64, rounds * hops, values * hops, uneven_s, 1.0]
}

/// Seconds from the last reduce to the end.
const FINISH: [Term; 3] = [
    Term::near(2e-3, 5e-3).or_part(0.2), // a file
    Term::near(1e-8, 2e-8).or_part(1.0), // writing an output
    Term::part(0.1),                     // writing an item's own
];

fn finish(size: &Size) -> [f64; 3] {
    [1.0, size.outputs, size.items]
}

/// Bytes on the first node, which holds the most.
const MEMORY: [Term; 9] = [
    Term::part(1.0),                       // the program, and what all workers share
    Term::near(MB, 2.0 * MB).or_part(0.3), // a worker
    Term::near(0.0, 5.0 * MB),             // a rank
    Term::near(200.0 * MB, 200.0 * MB),    // a GPU's driver
    Term::near(1.0, 0.2),                  // a byte of the sums
    Term::near(0.0, 2.0),                  // an output, beyond that
    Term::near(1.0, 0.5),                  // a byte of a rank's copy of the input
    Term::near(1.0, 0.2),                  // a byte of a mapped input
    Term::part(0.03),                      // an item
];

fn memory(size: &Size, on: &Allocation) -> [f64; 9] {
    let slots = if size.is_saved { 3 } else { 2 };
    let copies = size.partition.sum_copies(on.devices(), on.cpu_threads, slots);
    // The master's result lies beside the workers' sums only while they stay.
    let is_apart = size.rounds > 1.0 && size.partition != Partition::Output;
    let sum_bytes = (copies + usize::from(is_apart)) as f64 * 8.0 * size.outputs;
    let holders = on.ranks.saturating_sub(1).clamp(1, on.devices().max(1));
    [
        1.0,
        on.devices() as f64,
        on.ranks.saturating_sub(1) as f64,
        on.gpus as f64,
        sum_bytes,
        size.outputs,
        size.copied_bytes * holders as f64,
        size.mapped_bytes,
        size.items,
    ]
}

fn doublings(count: usize) -> f64 {
    (count.max(1) as f64).log2()
}

/// What a job is expected to take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Prediction {
    /// From the start of rank 0 until the output is written: the four phases below.
    pub wall_s: Estimate,
    /// Starting up and reading the input.
    pub start_s: f64,
    /// The work over the devices' rate.
    pub work_s: f64,
    /// Reducing, and waiting for it.
    pub reduce_s: f64,
    /// Writing the output.
    pub finish_s: f64,
    /// The peak on the fullest node.
    pub memory_bytes: Estimate,
}

/// How far one dimension of a job lies outside the runs that a model was fitted to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extrapolation {
    /// `work`, `items`, `outputs`, `nodes` or `threads`.
    pub dimension: &'static str,
    /// Over the greatest of those runs if above 1, and over the least if below.
    pub factor: f64,
}

impl Extrapolation {
    /// Whether the user should be told.
    pub fn is_far(&self) -> bool {
        self.doublings() > 3.0
    }

    fn doublings(&self) -> f64 {
        self.factor.log2().abs()
    }
}

const DIMENSIONS: [&str; 5] = ["work", "items", "outputs", "nodes", "threads"];

fn dimensions(size: &Size, on: &Allocation) -> [f64; 5] {
    let threads = on.cpu_threads.max(1) as f64;
    [size.pairs() * size.rounds, size.items, size.outputs, on.nodes as f64, threads]
}

/// The fits for one kind of job.
#[derive(Clone, Debug)]
pub struct Model {
    start: Fit<6>,
    cpu: Option<Fit<5>>,
    gpu: Option<Fit<5>>,
    reduce: Fit<6>,
    finish: Fit<3>,
    memory: Fit<9>,
    /// The least and the greatest of each of the [`DIMENSIONS`].
    ranges: [(f64, f64); 5],
}

impl Model {
    /// Takes about a millisecond for 50 samples.
    pub fn fit(samples: &[Sample]) -> Self {
        let busy = |is_gpu: bool| {
            let of_sample = |sample: &Sample| {
                let is_wanted = |timing: &&Timing| {
                    (timing.processor == Processor::Gpu) == is_gpu
                        && timing.rounds > 0.0
                        && timing.busy_s > 0.0
                };
                let timings: Vec<_> = sample.timings.iter().filter(is_wanted).collect();
                // The devices of one run share its luck, so together they count once.
                let observe = |timing: &&Timing| Observation {
                    amounts: work(&sample.size, timing.processor.threads(), timing.rounds),
                    value: timing.busy_s,
                    floor: 0.01,
                    weight: sample.weight * timing.weight / timings.len() as f64,
                };
                timings.iter().map(observe).collect::<Vec<_>>()
            };
            let runs: Vec<_> = samples.iter().flat_map(of_sample).collect();
            (!runs.is_empty()).then(|| Fit::new(&WORK, TIME_NOISE, &runs))
        };
        let starts = observe(samples, 0.005, |s| Some((start(&s.size, &s.allocation), s.start_s?)));
        let reduces = observe(samples, 0.005, |s| {
            Some((reduce(&s.size, &s.allocation, s.work_s()), s.reduce_s?))
        });
        let finishes = observe(samples, 0.005, |s| Some((finish(&s.size), s.finish_s?)));
        let peaks =
            observe(samples, MB, |s| Some((memory(&s.size, &s.allocation), s.memory_bytes?)));
        let range = |k: usize| {
            let values = samples.iter().map(|s| dimensions(&s.size, &s.allocation)[k]);
            values.fold((f64::INFINITY, 0.0_f64), |(low, high), v| (low.min(v), high.max(v)))
        };
        Self {
            start: Fit::new(&START, PHASE_NOISE, &starts),
            cpu: busy(false),
            gpu: busy(true),
            reduce: Fit::new(&REDUCE, PHASE_NOISE, &reduces),
            finish: Fit::new(&FINISH, PHASE_NOISE, &finishes),
            memory: Fit::new(&MEMORY, MEMORY_NOISE, &peaks),
            ranges: std::array::from_fn(range),
        }
    }

    /// The rounds a second of one device, if one of its kind has been timed.
    pub fn rate(&self, size: &Size, processor: Processor) -> Option<f64> {
        let mut amounts = work(size, processor.threads(), 1.0);
        amounts[0] = 0.0;
        Some(1.0 / self.work_fit(processor)?.value(&amounts)).filter(|rate| rate.is_finite())
    }

    /// None if the allocation has a kind of device that has never been timed.
    pub fn predict(&self, size: &Size, on: &Allocation) -> Option<Prediction> {
        self.predict_for(size, on, &on.processors())
    }

    /// For unlike nodes: `on` describes the first, and there are so many of each of `processors` in all.
    pub fn predict_for(
        &self,
        size: &Size,
        on: &Allocation,
        processors: &[(Processor, usize)],
    ) -> Option<Prediction> {
        let rates = processors.iter().map(|(processor, _)| self.rate(size, *processor));
        let rates: Vec<f64> = rates.collect::<Option<_>>()?;
        let parts = || processors.iter().zip(&rates);
        let total: f64 = parts().map(|((_, count), rate)| *count as f64 * rate).sum();
        let mut work_s = Estimate::default();
        // All finish together, so each kind bears on the time as it does on the rate.
        for ((processor, count), rate) in parts() {
            let amounts = work(size, processor.threads(), size.rounds * rate / total);
            let own = self.work_fit(*processor)?.predict(&amounts);
            work_s.value += own.value * *count as f64 * rate / total;
            work_s.deviation += own.deviation * *count as f64 * rate / total;
        }
        (total > 0.0).then(|| self.complete(size, on, work_s))
    }

    /// For devices that have been measured to do so many `rounds_per_s` together.
    pub fn predict_at_rate(&self, size: &Size, on: &Allocation, rounds_per_s: f64) -> Prediction {
        let value = size.rounds / rounds_per_s;
        self.complete(size, on, Estimate { value, deviation: TIME_NOISE * value })
    }

    /// The dimension in which the job is furthest from all samples. Its factor is 1 if it is among them.
    pub fn extrapolation(&self, size: &Size, on: &Allocation) -> Extrapolation {
        let extrapolation = |(k, own): (usize, f64)| {
            let (low, high) = self.ranges[k];
            let factor = if low <= high { own / own.clamp(low, high) } else { 1.0 };
            Extrapolation { dimension: DIMENSIONS[k], factor }
        };
        let all = dimensions(size, on).into_iter().enumerate().map(extrapolation);
        all.reduce(|far, next| if next.doublings() > far.doublings() { next } else { far })
            .expect("there are dimensions")
    }

    fn work_fit(&self, processor: Processor) -> Option<&Fit<5>> {
        if processor == Processor::Gpu { self.gpu.as_ref() } else { self.cpu.as_ref() }
    }

    fn complete(&self, size: &Size, on: &Allocation, work_s: Estimate) -> Prediction {
        let start_s = self.start.predict(&start(size, on));
        let reduce_s = self.reduce.predict(&reduce(size, on, work_s.value));
        let finish_s = self.finish.predict(&finish(size));
        let doubt = DOUBT_PER_DOUBLING * self.extrapolation(size, on).doublings();
        let rounds_s = (work_s + reduce_s).with_doubt(size.rounds_deviation / size.rounds);
        Prediction {
            wall_s: (start_s + rounds_s + finish_s).with_doubt(doubt),
            start_s: start_s.value,
            work_s: work_s.value,
            reduce_s: reduce_s.value,
            finish_s: finish_s.value,
            memory_bytes: self.memory.predict(&memory(size, on)).with_doubt(doubt / 2.0),
        }
    }
}

fn observe<const N: usize>(
    samples: &[Sample],
    floor: f64,
    pick: impl Fn(&Sample) -> Option<([f64; N], f64)>,
) -> Vec<Observation<N>> {
    let one = |sample: &Sample| {
        let (amounts, value) = pick(sample)?;
        Some(Observation { amounts, value, floor, weight: sample.weight })
    };
    samples.iter().filter_map(one).collect()
}
