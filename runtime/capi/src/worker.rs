//! `hetrun-worker`: the program in which a shared `libhetrun` runs sums from source.

use std::process::ExitCode;

fn main() -> ExitCode {
    hetrun::serve_if_worker();
    eprintln!("hetrun-worker is started by libhetrun, and does nothing by itself");
    ExitCode::from(2)
}
