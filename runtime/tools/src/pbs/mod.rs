//! `hetrun pbs`: writes a job script, and prints or submits it.

mod environment;
mod options;
mod resources;
mod script;
mod site;
mod submission;

pub use options::PbsOptions;
pub(crate) use submission::Submission;
