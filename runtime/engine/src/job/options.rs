//! The run options, which every app shares.

use std::env;
use std::path::PathBuf;

use clap::ValueEnum;
use hetrun_core::{Error, Partition, Supervision};
use hetrun_device::memory::available_memory_bytes;
use hetrun_device::{CpuSchedule, DeviceRequest};

use super::attempt::Attempt;
use super::offload_options::OffloadOptions;
use super::values::{seconds, size, walltime};
use crate::os::format;

/// The options that say how to run a job. Flatten them into a program's own `clap` parser.
///
/// A release may add to them, so give the program's own options names from its own field.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Run options", about = None, long_about = None)]
pub struct RunOptions {
    /// Each node's devices: auto (CPU and GPUs), cpu, gpu, or a list such as cpu:4,cuda:0,opencl:1
    #[arg(long, global = true, default_value = "auto", value_name = "auto|cpu|gpu|LIST")]
    #[doc(hidden)]
    pub devices: DeviceRequest,

    /// How the work is divided between devices [default: dynamic, or static with --weights]
    #[arg(long, global = true)]
    pub(crate) schedule: Option<ScheduleName>,

    /// Each device's part under the static schedule, in the order of `hetrun devices`
    #[arg(long, global = true, value_name = "W,...", value_delimiter = ',', value_parser = weight)]
    pub(crate) weights: Option<Vec<f64>>,

    /// How a CPU device divides a chunk between its threads
    #[arg(long, global = true, default_value = "guided")]
    cpu_schedule: CpuScheduleName,

    /// Whether devices and threads divide the items or the output
    #[arg(long, global = true, default_value = "auto")]
    partition: PartitionName,

    /// Items per chunk
    #[arg(long, global = true, default_value = "auto", value_name = "auto|N", value_parser = chunk)]
    pub(crate) chunk: ChunkItems,

    /// Give the same bits for any ranks, threads, schedule and devices
    #[arg(long, global = true)]
    reproducible: bool,

    /// How often a device's worker is replaced before the device is retired
    #[arg(long, global = true, default_value = "3", value_name = "N")]
    #[doc(hidden)]
    pub max_restarts: u32,

    /// Seconds between looks at a busy worker
    #[arg(long, global = true, default_value = "0.1", value_name = "S", value_parser = seconds)]
    monitor_interval: f64,

    /// Replace a worker that shows no progress for this long [default: 2 if it is stopped; none for a user's items on a CPU; else 60]
    #[arg(long, global = true, value_name = "S", value_parser = seconds)]
    #[doc(hidden)]
    pub stall_timeout: Option<f64>,

    /// The memory that the job may use on each node, if no cgroup or Slurm says so; off lets workers grow unwatched
    #[arg(long, global = true, default_value = "auto", value_name = "auto|off|SIZE", value_parser = memory_limit)]
    #[doc(hidden)]
    pub memory_limit: MemoryLimit,

    /// End the job when a rank has been silent for this long
    #[arg(long, global = true, default_value = "30", value_name = "S", value_parser = timeout)]
    #[doc(hidden)]
    pub heartbeat_timeout: f64,

    /// Send each worker's stdout and stderr to files in this folder
    #[arg(long, global = true, value_name = "DIR")]
    #[doc(hidden)]
    pub log_dir: Option<PathBuf>,

    /// With --log-dir, show the workers' output as well
    #[arg(long, global = true)]
    pub(crate) tee: bool,

    /// Save progress in this folder, and continue from what is there
    #[arg(long, global = true, value_name = "DIR")]
    #[doc(hidden)]
    pub checkpoint: Option<PathBuf>,

    /// Seconds between saves [default: 60]
    #[arg(long, global = true, value_name = "S", value_parser = seconds)]
    checkpoint_interval: Option<f64>,

    /// Save and exit with 75 before this much time has passed
    #[arg(long, global = true, value_name = "[[HH:]MM:]SS", value_parser = walltime)]
    #[doc(hidden)]
    pub walltime: Option<f64>,

    /// In a chain, the walltime follows the batch job's, less these seconds; --walltime serves where that is unknown
    #[arg(long, global = true, hide = true, value_parser = seconds)]
    #[doc(hidden)]
    pub walltime_reserve: Option<f64>,

    /// What `hetrun launch` tells the job that it starts
    #[arg(long, global = true, hide = true)]
    #[doc(hidden)]
    pub attempt: Option<Attempt>,

    /// In a program under `hetrun launch`, the folder through which the two talk.
    #[arg(skip)]
    #[doc(hidden)]
    pub mailbox: Option<PathBuf>,

    /// The folder of past runs [default: $HETRUN_HISTORY, or ~/.local/state/hetrun/history]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) history: Option<PathBuf>,

    /// Neither read nor add to the history
    #[arg(long, global = true)]
    pub(crate) no_history: bool,

    /// Write a summary of the run, as JSON
    #[arg(long, global = true, value_name = "F.json")]
    pub(crate) report: Option<PathBuf>,

    /// Append what happens, as one JSON object a line
    #[arg(long, global = true, value_name = "F.jsonl")]
    #[doc(hidden)]
    pub events: Option<PathBuf>,

    /// Write a timeline of the run, which Perfetto opens
    #[arg(long, global = true, value_name = "F.json")]
    pub(crate) trace: Option<PathBuf>,

    /// How to show progress; auto is a bar on a terminal and lines elsewhere
    #[arg(long, global = true, default_value = "auto")]
    #[doc(hidden)]
    pub progress: ProgressStyle,

    /// Show only results, warnings and errors
    #[arg(long, global = true)]
    #[doc(hidden)]
    pub quiet: bool,

    #[command(flatten)]
    pub(crate) offload: OffloadOptions,
}

impl RunOptions {
    /// Whether the user wants the same bits from every run, so that the kernel must keep to
    /// correctly rounded operations in a fixed order.
    pub fn is_reproducible(&self) -> bool {
        self.reproducible
    }

    /// Whether the job saves its progress, and continues from what it has saved.
    pub fn has_checkpoint(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Whether a report or a trace is to be written.
    #[doc(hidden)]
    pub fn has_records(&self) -> bool {
        self.report.is_some() || self.trace.is_some()
    }

    /// Refuses options that make no sense together.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Error> {
        if self.walltime.is_some() && self.checkpoint.is_none() {
            return Err(Error::input(
                "--walltime needs --checkpoint DIR, or the work would be lost",
            ));
        }
        if self.checkpoint_interval.is_some() && self.checkpoint.is_none() {
            return Err(Error::input(
                "--checkpoint-interval needs --checkpoint DIR, or nothing would be saved",
            ));
        }
        if self.tee && self.log_dir.is_none() {
            return Err(Error::input("--tee needs --log-dir DIR"));
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn checkpoint_interval_s(&self) -> f64 {
        self.checkpoint_interval.unwrap_or(60.0)
    }

    #[doc(hidden)]
    pub fn supervision(&self) -> Supervision {
        let usual = Supervision::default();
        let interval_s =
            self.checkpoint.as_ref().map_or(f64::MAX, |_| self.checkpoint_interval_s());
        Supervision {
            max_restarts: self.max_restarts,
            monitor_interval_s: self.monitor_interval,
            stall_timeout_s: self.stall_timeout,
            partial_age_max_s: usual.partial_age_max_s.min(interval_s),
            ..usual
        }
    }

    /// Refuses `what` if it needs more `bytes` than this node has free, or than the stated limit.
    #[doc(hidden)]
    pub fn check_memory(&self, what: &str, bytes: usize) -> Result<(), Error> {
        // The job that this one replaces still holds memory, which it is about to free.
        let free = available_memory_bytes().filter(|_| !self.takes_over());
        match free.into_iter().chain(self.memory_limit.stated_bytes()).min() {
            Some(free) if bytes as u64 > free => Err(Error::input(format!(
                "{what} needs {} of memory, and the job has {}",
                format::bytes(bytes as f64),
                format::bytes(free as f64)
            ))),
            _ => Ok(()),
        }
    }

    /// The offload options that the user has given, as a JSON object for a script.
    #[doc(hidden)]
    pub fn given_offload_options(&self) -> serde_json::Value {
        self.offload.given()
    }

    /// Whether this job is to replace one that is still running.
    pub(crate) fn takes_over(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.takes_over)
    }

    /// Whether the schedule is the dynamic one, in which devices may come and go.
    pub(crate) fn is_dynamic(&self) -> bool {
        matches!((self.schedule, &self.weights), (None | Some(ScheduleName::Dynamic), None))
    }

    pub(crate) fn for_sums(&self) -> SumOptions {
        let memory_bytes = self.offload.settings().budget_bytes;
        SumOptions { schedule: self.cpu_schedule(), memory_bytes }
    }

    /// What a worker that is another program must be told of these options, to compute an app's sums.
    pub(crate) fn words_for_worker(&self) -> Vec<String> {
        let schedule = self.cpu_schedule.to_possible_value();
        let words = [
            schedule.map(|it| format!("--cpu-schedule={}", it.get_name())),
            self.for_sums().memory_bytes.map(|bytes| format!("--device-memory={bytes}")),
            // These only make a worker measure. It writes neither file.
            self.report.as_ref().map(|_| "--report=/dev/null".into()),
            self.trace.as_ref().map(|_| "--trace=/dev/null".into()),
        ];
        words.into_iter().flatten().collect()
    }

    pub(crate) fn cpu_schedule(&self) -> CpuSchedule {
        match self.cpu_schedule {
            CpuScheduleName::Static => CpuSchedule::Static,
            CpuScheduleName::Dynamic => CpuSchedule::Dynamic,
            CpuScheduleName::Guided => CpuSchedule::Guided,
        }
    }

    /// The user's choice, if they made one.
    #[doc(hidden)]
    pub fn partition(&self) -> Option<Partition> {
        match self.partition {
            PartitionName::Auto => None,
            PartitionName::Both => Some(Partition::Both),
            PartitionName::Input => Some(Partition::Input),
            PartitionName::Output => Some(Partition::Output),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum ScheduleName {
    Dynamic,
    Static,
    Learned,
}

/// The options with which a device is opened for sums.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct SumOptions {
    pub(crate) schedule: CpuSchedule,
    /// `--device-memory`.
    pub(crate) memory_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum CpuScheduleName {
    Static,
    Dynamic,
    Guided,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum PartitionName {
    Auto,
    Both,
    Input,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum ProgressStyle {
    Auto,
    Bar,
    Lines,
    None,
}

/// The value of `--chunk`: none for `auto`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChunkItems(pub(crate) Option<usize>);

fn chunk(text: &str) -> Result<ChunkItems, &'static str> {
    match text.parse() {
        Ok(items @ 1..) => Ok(ChunkItems(Some(items))),
        _ if text == "auto" => Ok(ChunkItems(None)),
        _ => Err("expected auto or a number of items from 1"),
    }
}

/// The value of `--memory-limit`.
#[derive(Clone, Copy, Debug)]
pub enum MemoryLimit {
    Auto,
    Off,
    Bytes(u64),
}

fn memory_limit(text: &str) -> Result<MemoryLimit, &'static str> {
    match text {
        "auto" => Ok(MemoryLimit::Auto),
        "off" => Ok(MemoryLimit::Off),
        _ => size(text)
            .map(MemoryLimit::Bytes)
            .or(Err("expected auto, off or a size such as 200MiB or 4gb")),
    }
}

fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text.trim().parse().ok().filter(|weight| (0.0..=1e15).contains(weight));
    weight.ok_or("expected a number from 0 to 1e15")
}

fn timeout(text: &str) -> Result<f64, &'static str> {
    seconds(text).ok().filter(|seconds| *seconds >= 1.0).ok_or("expected seconds from 1 to 1e8")
}

impl MemoryLimit {
    /// What the user or Slurm allows the job on this node, whether or not a cgroup enforces it.
    pub(crate) fn stated_bytes(self) -> Option<u64> {
        match self {
            Self::Off => None,
            Self::Bytes(bytes) => Some(bytes),
            Self::Auto => slurm_limit_bytes(|name| env::var(name).ok()),
        }
    }
}

/// Slurm gives it in MiB, for the node or for each CPU. Zero is all that the node has.
pub(crate) fn slurm_limit_bytes(var: impl Fn(&str) -> Option<String>) -> Option<u64> {
    let number = |name| var(name)?.trim().parse::<u64>().ok();
    let by_cpu = || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(by_cpu).filter(|mib| *mib > 0)?.checked_mul(1 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_limit_is_for_the_node_or_for_each_cpu() {
        let limit = |variables: &[(&str, &str)]| {
            slurm_limit_bytes(|name| variables.iter().find(|v| v.0 == name).map(|v| v.1.into()))
        };
        assert_eq!(limit(&[("SLURM_MEM_PER_NODE", "2048")]), Some(2 << 30));
        assert_eq!(
            limit(&[("SLURM_MEM_PER_CPU", "512"), ("SLURM_CPUS_ON_NODE", "6")]),
            Some(3 << 30)
        );
        for value in ["0", "lots", "99999999999999999"] {
            assert_eq!(limit(&[("SLURM_MEM_PER_NODE", value)]), None);
        }
    }
}
