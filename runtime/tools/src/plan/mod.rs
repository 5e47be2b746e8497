//! `hetrun plan`: predicts a job's time and memory, and proposes what to ask a batch system for.

mod candidates;
#[cfg(test)]
mod fuzz;
mod options;
mod past_runs;
mod planner;
mod proposal;
mod show;

pub use options::PlanOptions;
pub(crate) use planner::{Plan, make};
pub(crate) use proposal::Proposal;
pub(crate) use show::print;
