//! The options of `hetrun plan`: the constraints within which it chooses.

use hetrun_core::perf_model::GPU_COST_CORES;
use hetrun_engine::job::values::{count, walltime};

const NODES_MAX_DEFAULT: usize = 64;

/// Predicts a job's time and memory, and proposes resources
#[derive(Clone, Debug, clap::Args)]
pub struct PlanOptions {
    /// Pick the cheapest allocation that ends within this time
    #[arg(long, value_name = "[[HH:]MM:]SS", value_parser = walltime)]
    pub(crate) deadline: Option<f64>,

    /// Consider only this many nodes
    #[arg(long, value_name = "N", value_parser = count::<1>)]
    pub(crate) nodes: Option<usize>,

    /// Consider at most this many nodes
    #[arg(long, value_name = "N", default_value_t = NODES_MAX_DEFAULT, value_parser = count::<1>)]
    #[arg(conflicts_with = "nodes")]
    pub(crate) max_nodes: usize,

    /// Consider only nodes with this many cores [default: up to those of earlier runs]
    #[arg(long, value_name = "N", value_parser = count::<1>)]
    pub(crate) ncpus: Option<usize>,

    /// Consider only nodes with this many GPUs [default: likewise]
    #[arg(long, value_name = "N", value_parser = count::<0>)]
    pub(crate) ngpus: Option<usize>,

    /// What a GPU costs, in cores
    #[arg(long, value_name = "CORES", default_value_t = GPU_COST_CORES, value_parser = cost)]
    pub(crate) gpu_cost: f64,

    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self {
            deadline: None,
            nodes: None,
            max_nodes: NODES_MAX_DEFAULT,
            ncpus: None,
            ngpus: None,
            gpu_cost: GPU_COST_CORES,
            json: false,
        }
    }
}

fn cost(text: &str) -> Result<f64, &'static str> {
    let cost = text.parse().ok().filter(|cost| (0.0..=1e6).contains(cost));
    cost.ok_or("expected a number from 0 to 1e6")
}
