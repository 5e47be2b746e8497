//! Drives hetrun's real master and agents on a virtual clock.
//!
//! Only the network and the workers are simulated. Every run checks that each unit is committed
//! exactly once in each round, and that the job ends; a failure prints the seed that replays it.

mod scenario;
mod simulation;

pub use scenario::{Device, Scenario};
pub use simulation::Round;
