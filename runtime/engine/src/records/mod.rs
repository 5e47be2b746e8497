//! All that users see of a job: the terminal, the event log, the report, the trace and the history.

pub mod console;
pub mod events;
pub mod history;
pub mod idle;
pub mod metrics;
pub mod perfetto;
pub mod pipe_writer;
pub mod report;
pub mod trace;
