//! Drives hetrun's real master, agents and recovery on a virtual clock.
//!
//! Only the network, the workers and the disk are simulated. Every run checks that each unit is in
//! each round's sum exactly once, and that the job ends; a failure prints the seed that replays it.

pub mod campaign;
mod costs;
mod disk;
mod faults;
mod gpu;
mod queue_worker;
mod random;
mod scenario;
mod simulation;
mod worker;

pub use costs::CostPattern;
pub use faults::{Faults, Injection};
pub use scenario::{Device, Scenario};
pub use simulation::Round;
