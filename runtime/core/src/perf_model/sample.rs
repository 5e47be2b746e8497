//! The words of the model: a job's size, what it runs on, and what a run has shown.

use crate::Partition;

/// How large a job is. All of it is known before the job runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    /// The number of items.
    pub items: f64,
    /// The number of outputs.
    pub outputs: f64,
    /// The rounds to compute. It is a fraction for a job that is partly done.
    pub rounds: f64,
    /// The standard deviation of that, for a job that runs until it converges.
    pub rounds_deviation: f64,
    /// The workers' input, if each rank holds a copy.
    pub copied_bytes: f64,
    /// The workers' input, if it is a file that they map.
    pub mapped_bytes: f64,
    /// How the work is divided, which sets the copies of the output.
    pub partition: Partition,
    /// Whether there is a checkpoint, which takes one more copy for each device.
    pub is_saved: bool,
}

impl Size {
    /// One round, with no input to speak of.
    pub fn new(items: f64, outputs: f64) -> Self {
        Self {
            items,
            outputs,
            rounds: 1.0,
            rounds_deviation: 0.0,
            copied_bytes: 0.0,
            mapped_bytes: 0.0,
            partition: Partition::Both,
            is_saved: false,
        }
    }

    /// The work of one round.
    pub fn pairs(&self) -> f64 {
        self.items * self.outputs
    }
}

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    /// With so many threads.
    Cpu(usize),
    /// Through any API.
    Gpu,
}

impl Processor {
    pub(super) fn threads(self) -> usize {
        if let Self::Cpu(threads) = self { threads.max(1) } else { 1 }
    }
}

/// Some equal nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// How many.
    pub nodes: usize,
    /// The threads that compute on each. With none, its CPU only feeds its GPUs.
    pub cpu_threads: usize,
    /// The devices that those threads form.
    pub cpu_devices: usize,
    /// The GPUs of each.
    pub gpus: usize,
    /// The ranks on the first node, the master included.
    pub ranks: usize,
}

impl Allocation {
    /// With a rank for each device, and one for the master.
    pub fn new(nodes: usize, cpu_threads: usize, gpus: usize) -> Self {
        let cpu_devices = cpu_threads.min(1);
        Self { nodes, cpu_threads, cpu_devices, gpus, ranks: cpu_devices + gpus + 1 }
    }

    /// The cores of each node: one for each thread, and one to feed each GPU.
    pub fn cores(&self) -> usize {
        self.cpu_threads + self.gpus
    }

    /// The devices of each node.
    pub fn devices(&self) -> usize {
        self.cpu_devices + self.gpus
    }

    /// How many devices of each kind there are in all.
    pub fn processors(&self) -> Vec<(Processor, usize)> {
        let cpu = Processor::Cpu(self.cpu_threads / self.cpu_devices.max(1));
        let all = [(cpu, self.nodes * self.cpu_devices), (Processor::Gpu, self.nodes * self.gpus)];
        all.into_iter().filter(|(_, count)| *count > 0).collect()
    }
}

/// What one device did in a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// Its kind.
    pub processor: Processor,
    /// The rounds' worth of work that it computed.
    pub rounds: f64,
    /// The time that this took.
    pub busy_s: f64,
    /// How like the hardware in question it is, from 0 to 1.
    pub weight: f64,
}

/// One past run. A run that did not get to its end has not shown all of this.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// With the rounds that it computed.
    pub size: Size,
    /// What it ran on.
    pub allocation: Allocation,
    /// How like the job in question it is, from 0 to 1.
    pub weight: f64,
    /// Its devices, or a fair choice of them.
    pub timings: Vec<Timing>,
    /// The time until its first worker was up.
    pub start_s: Option<f64>,
    /// The time from there to the end of the last reduce, less the work over the devices' rate.
    pub reduce_s: Option<f64>,
    /// The time after that.
    pub finish_s: Option<f64>,
    /// The peak on its fullest node.
    pub memory_bytes: Option<f64>,
}

impl Sample {
    /// The work over the devices' rate.
    pub(super) fn work_s(&self) -> f64 {
        self.timings.iter().map(|timing| timing.busy_s).fold(0.0, f64::max)
    }
}

/// A predicted quantity, which is not negative.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    /// The best guess.
    pub value: f64,
    /// One standard deviation.
    pub deviation: f64,
}

impl Estimate {
    /// The top of the error bar: two deviations up.
    pub fn high(&self) -> f64 {
        self.value + 2.0 * self.deviation
    }

    /// Its foot: down by the same factor.
    pub fn low(&self) -> f64 {
        if self.value > 0.0 { self.value * (self.value / self.high()) } else { 0.0 }
    }

    /// With an independent error of this `relative` deviation.
    pub(super) fn with_doubt(self, relative: f64) -> Self {
        Self { deviation: self.deviation.hypot(relative * self.value), ..self }
    }
}

impl std::ops::Add for Estimate {
    type Output = Self;

    /// Of independent quantities.
    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, deviation: self.deviation.hypot(other.deviation) }
    }
}
