//! The run options, which every app shares.

use std::path::PathBuf;

use clap::ValueEnum;
use hetrun_core::Partition;
use hetrun_device::{CpuSchedule, Request};

/// The options that say how to run a job. Flatten them into a program's own `clap` parser.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Run options", about = None, long_about = None)]
pub struct RunOptions {
    /// Each node's devices: auto (CPU and GPUs), cpu, gpu, or a list such as cpu:4,cuda:0,opencl:1
    #[arg(long, global = true, default_value = "auto", value_name = "auto|cpu|gpu|LIST")]
    pub(crate) devices: Request,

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

    /// Write a summary of the run, as JSON
    #[arg(long, global = true, value_name = "F.json")]
    pub(crate) report: Option<PathBuf>,

    /// Append what happens, as one JSON object a line
    #[arg(long, global = true, value_name = "F.jsonl")]
    pub(crate) events: Option<PathBuf>,

    /// How to show progress; auto is a bar on a terminal and lines elsewhere
    #[arg(long, global = true, default_value = "auto")]
    pub(crate) progress: ProgressStyle,

    /// Show only results, warnings and errors
    #[arg(long, global = true)]
    pub(crate) quiet: bool,
}

impl RunOptions {
    /// Whether the user wants the same bits from every run, so that the kernel must keep to
    /// correctly rounded operations in a fixed order.
    pub fn is_reproducible(&self) -> bool {
        self.reproducible
    }

    pub(crate) fn cpu_schedule(&self) -> CpuSchedule {
        match self.cpu_schedule {
            CpuScheduleName::Static => CpuSchedule::Static,
            CpuScheduleName::Dynamic => CpuSchedule::Dynamic,
            CpuScheduleName::Guided => CpuSchedule::Guided,
        }
    }

    /// The user's choice, if they made one.
    pub(crate) fn partition(&self) -> Option<Partition> {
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
pub(crate) enum ProgressStyle {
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

fn weight(text: &str) -> Result<f64, &'static str> {
    let weight = text.trim().parse().ok().filter(|weight| (0.0..=1e15).contains(weight));
    weight.ok_or("expected a number from 0 to 1e15")
}
