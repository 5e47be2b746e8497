//! The options of `hetrun pbs`.

use std::path::PathBuf;

use hetrun_engine::job::values;

use super::site::SiteSettings;

/// Prints or submits a batch job that continues itself until it is done
#[derive(Debug, clap::Args)]
pub struct PbsOptions {
    /// Submit the script and print the job's ID, in place of the script
    #[arg(long)]
    pub(super) submit: bool,

    /// The nodes [default: by `hetrun plan`, as for --ncpus, --ngpus, --mem and --walltime]
    #[arg(long, value_name = "N", value_parser = values::count::<1>)]
    pub(super) nodes: Option<usize>,

    /// The ranks on each node, and an app's master besides [default: one for each device; 1 for a program]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..4096))]
    pub(super) ranks_per_node: Option<u16>,

    /// The memory of each node, as in 4gb or 200MiB
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub(super) mem: Option<u64>,

    /// The walltime of each job. One that needs more saves, and submits the next
    #[arg(long, value_name = "[[HH:]MM:]SS", value_parser = values::walltime)]
    pub(super) walltime: Option<f64>,

    /// Plan for the cheapest allocation that ends within this time
    #[arg(long, value_name = "[[HH:]MM:]SS", value_parser = values::walltime)]
    pub(super) deadline: Option<f64>,

    /// The site's settings [default: $HETRUN_PBS_CONFIG, or /etc/hetrun/pbs.toml]
    #[arg(long, value_name = "F.toml")]
    pub(super) config: Option<PathBuf>,

    #[command(flatten)]
    pub(super) settings: SiteSettings,
}

fn memory(text: &str) -> Result<u64, &'static str> {
    // A bare number is bytes to PBS, and megabytes to Slurm.
    values::size(text)
        .ok()
        .filter(|bytes| *bytes >= 1 << 20)
        .ok_or("expected a size from 1mb, such as 4gb")
}
