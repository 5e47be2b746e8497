//! The options of `hetrun launch`.

use std::ffi::OsString;
use std::path::PathBuf;

use hetrun_engine::job::values;

use crate::batch::chain::ChainOptions;

/// Starts mpirun, and starts it again after a loss or a change to the host file
#[derive(Debug, clap::Args)]
pub struct LaunchOptions {
    /// The number of ranks, wherever mpirun puts them [default: on the batch job's nodes, or 2; 1 for a program]
    #[arg(short = 'n', long = "np", value_name = "N", conflicts_with = "hostfile")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) ranks: Option<u32>,

    /// The hosts, one a line as HOST, HOST:N or HOST slots=N; it is watched for changes
    #[arg(long, value_name = "F")]
    pub(super) hostfile: Option<PathBuf>,

    /// So many ranks on each host, and an app's master besides, whatever the host or node file says
    #[arg(long, value_name = "N", conflicts_with = "ranks")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..4096))]
    pub(super) ranks_per_node: Option<u16>,

    /// Run only on this many healthy hosts or more
    #[arg(long, default_value = "1", value_name = "N", conflicts_with = "ranks")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) min_nodes: u32,

    /// Use only as many of the hosts as it takes to be done in this time, and leave slow ones
    #[arg(long, value_name = "[[HH:]MM:]SS", conflicts_with = "ranks")]
    #[arg(value_parser = values::walltime)]
    pub(super) deadline: Option<f64>,

    /// Seconds to wait for the host file to name enough healthy hosts [default: 60]
    #[arg(long, value_name = "S", value_parser = values::seconds)]
    pub(super) node_timeout: Option<f64>,

    /// Seconds that a job may take to start and read its input
    #[arg(long, default_value = "600", value_name = "S", value_parser = values::seconds)]
    pub(super) start_timeout: f64,

    /// The MPI launcher [default: mpirun, or else mpiexec or srun]
    #[arg(long, value_name = "PROGRAM")]
    pub(super) mpirun: Option<PathBuf>,

    /// One more word for mpirun; may be repeated
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    pub(super) mpirun_arg: Vec<OsString>,

    #[command(flatten)]
    pub(super) chain: ChainOptions,
}

impl LaunchOptions {
    /// Whether the job must be one that knows how much of it is done.
    pub fn has_deadline(&self) -> bool {
        self.deadline.is_some()
    }

    pub(super) fn node_timeout_s(&self) -> f64 {
        self.node_timeout.unwrap_or(60.0)
    }
}
