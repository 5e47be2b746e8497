//! The worker: what does the risky work, so that its rank survives it.

pub mod channel;
pub mod child;
pub mod death;
pub mod early;
pub mod footprint;
pub mod handle;
pub mod input;
pub mod lasting;
pub mod local_output;
pub mod logs;
pub mod orders;
pub mod part;
pub mod process;
pub mod program;
pub mod serve;
pub mod source_kernel;
pub mod sources;
pub mod stop_signals;
pub mod sums;
pub mod thread;
