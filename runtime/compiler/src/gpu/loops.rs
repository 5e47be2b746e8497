//! The text of `loops.c`, and the threads that it needs.

use hetrun_device::Launch;

pub const LOOPS: &str = include_str!("loops.c");
/// The loops for a function of rows of `real`s.
pub const ROW_LOOPS: &str = concat!(include_str!("rows.h"), include_str!("loops.c"));

/// The threads that share one copy of the output in a scatter.
const SCATTER_THREADS: usize = 256;

pub fn launch(is_scatter: bool, outputs: usize) -> Launch {
    Launch::covering(if is_scatter { SCATTER_THREADS } else { outputs })
}
