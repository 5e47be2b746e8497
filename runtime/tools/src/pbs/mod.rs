//! `hetrun pbs`, which writes a job script and submits it, and the chain of jobs that continues it.

pub(crate) mod chain;
pub(crate) mod command;
pub(crate) mod header;
pub(crate) mod qsub;
pub(crate) mod quote;
pub(crate) mod request;
pub(crate) mod script;
pub(crate) mod sequel;
pub(crate) mod site;
