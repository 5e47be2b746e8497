//! The `hetrun` command.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use hetrun::RunOptions;
use hetrun_kernels::Coulomb;

/// Makes every CPU core and GPU of a cluster work on one job
#[derive(Parser)]
#[command(name = "hetrun", version, max_term_width = 100)]
#[command(after_help = "Run it alone, or on several nodes as: mpirun -np N hetrun APP ...")]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    options: RunOptions,
}

#[derive(Subcommand)]
enum Command {
    Coulomb(Coulomb),

    /// Shows each rank's devices and cores, and the best -np
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn main() -> ExitCode {
    hetrun::main(|Arguments { command, options }, session| match command {
        Command::Coulomb(app) => session.run(&app, &options),
        Command::Devices { json } => session.list_devices(&options, json),
    })
}
