//! Job scripts and their submission, for `pbs` and for `launch --resubmit`.

pub(crate) mod chain;
pub(crate) mod header;
pub(crate) mod qsub;
pub(crate) mod quote;
mod resubmission;
