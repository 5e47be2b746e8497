//! The brain: what a job will take, and what to give it.
//!
//! Turn past runs into [`Sample`]s and [`Model::fit`] them. [`Model::offers`] then predicts a job
//! of some [`Size`] on each [`Allocation`], [`choose`] picks one, and that [`Offer`] says what
//! walltime and memory to ask for.

mod choice;
mod fit;
pub mod memory;
mod model;
mod nnls;
mod sample;
pub mod scaling;
#[cfg(test)]
mod tests;

pub use choice::{GPU_COST_CORES, Offer, choose};
pub use model::{Model, Prediction, Stretch};
pub use sample::{Allocation, Estimate, Processor, Sample, Size, Timing};
