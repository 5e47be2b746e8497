//! The variables that a batch system sets in its jobs.

/// A variable that is set, and not to nothing.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Slurm's PBS front end sets some of PBS's variables too.
pub fn is_slurm() -> bool {
    variable("SLURM_JOB_ID").is_some()
}

/// A node's name without its domain, as a key. Its interfaces often have domains of their own.
pub(super) fn key(host: &str) -> String {
    host.split('.').next().unwrap_or_default().to_ascii_lowercase()
}

pub fn batch_job_id() -> Option<String> {
    ["PBS_JOBID", "SLURM_JOB_ID", "LSB_JOBID", "JOB_ID"]
        .iter()
        .find_map(|name| std::env::var(name).ok())
}
