//! The operating system: clocks, files, signals, shared memory and `/proc`.

pub mod caller;
pub mod cancel;
pub mod capture;
pub mod clock;
pub mod codec;
pub mod descendants;
pub mod files;
pub mod format;
pub mod halt;
pub mod isolation;
pub mod proc;
pub mod random;
pub mod shared_buffer;
pub mod shared_memory;
pub mod signals;
pub mod spool;
pub mod stdio;
pub mod stream;
pub mod tee;
pub mod unfinished;
