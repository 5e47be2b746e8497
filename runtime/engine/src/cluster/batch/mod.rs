//! What OpenPBS, PBS Pro, Torque and Slurm say of the batch job that this process is in.

pub mod allocation;
pub mod client;
pub mod environment;
#[cfg(test)]
mod fuzz;
pub mod grant;
pub mod grants;
pub mod qstat;
pub mod slurm;
pub mod walltime;
