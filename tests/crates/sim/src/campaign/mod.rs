//! A site's jobs from submission to end, under the real planner and without it.
//!
//! Hours on hundreds of devices are too many events for [`crate::Scenario`], so work flows here at
//! the sum of the devices' rates. What the real master and agents lose against that is measured for
//! each job's own devices, and added. `bench/README.md` lists the assumptions.

mod batch;
mod pool;
mod workload;

pub use batch::{Outcome, Strategy, submit_all};
pub use pool::{PoolRun, follow_deadline};
pub use workload::{Job, Spread, workload};

/// The value that this `part` of `values` does not exceed.
pub fn quantile(values: impl IntoIterator<Item = f64>, part: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((part * values.len() as f64).ceil() as usize).max(1) - 1]
}
