//! MPI, and the launcher that started it. Nothing here knows what the messages say.

pub mod backoff;
pub mod collectives;
mod departure;
pub mod frame;
pub mod heartbeat;
pub mod implementation;
pub mod launcher;
pub mod leave;
pub mod link;
mod meeting;
mod operation;
mod watch;
pub mod watchdog;
pub mod world;
