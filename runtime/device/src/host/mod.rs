//! What Linux tells of this machine: its cores, its memory and its cards.

pub(crate) mod cgroup;
#[cfg(test)]
pub(crate) mod fixture;
pub mod mappings;
pub mod memory;
pub(crate) mod sysfs;
pub(crate) mod topology;
