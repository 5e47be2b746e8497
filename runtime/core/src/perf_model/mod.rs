//! The performance model: a job's time and memory, and the allocation to ask for.
//!
//! Turn past runs into [`Sample`]s and [`Model::fit`] them. [`Model::offers`] then predicts a job
//! of some [`Size`] on each [`Allocation`], [`choose`] picks one, and that [`Offer`] says what
//! walltime and memory to ask for.

mod choice;
mod fit;
mod model;
mod nnls;
mod sample;
#[cfg(test)]
mod tests;

pub use choice::{GPU_COST_CORES, Offer, choose};
pub use model::{Extrapolation, Model, Prediction};
pub use sample::{Allocation, Estimate, Processor, Sample, Size, Timing};
