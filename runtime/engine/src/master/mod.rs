//! What only rank 0 does: it reads the input, hands out the work and writes the result.

pub mod bus_errors;
pub mod closing;
pub mod coordinator;
pub mod ending;
pub mod failures;
pub mod guest;
mod keeping;
pub mod late_gpus;
pub mod library;
mod library_records;
pub mod memory;
pub mod pace;
pub mod plan;
pub mod probe;
pub mod profile;
pub mod rounds;
pub mod run;
pub mod setup;
pub mod start;
pub mod step;
pub mod survey;
mod training;
