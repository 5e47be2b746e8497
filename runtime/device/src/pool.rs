//! The threads of a device.

use hetrun_core::{Error, cannot};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Starts `threads` threads, each of which first calls `bind` with its index.
pub fn start_pool(
    threads: usize,
    stack_bytes: usize,
    bind: impl Fn(usize) + Sync,
) -> Result<ThreadPool, Error> {
    let pool = ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(stack_bytes)
        .thread_name(|index| format!("hetrun-cpu-{index}"))
        .build()
        .map_err(cannot(&format!("start {threads} threads")))?;
    pool.broadcast(|thread| bind(thread.index()));
    Ok(pool)
}
