//! The options of `hetrun exec`.

use std::ffi::OsString;

use hetrun_engine::job::values;

/// Runs one supervised copy of a program for each device, with torchrun's variables
#[derive(Debug, clap::Args)]
pub struct ExecOptions {
    /// The name of what these ranks' workers do
    #[arg(long, default_value = "default", value_name = "R")]
    pub(super) role: String,

    /// Once one worker has succeeded, the others must end within this many seconds [default: no limit]
    #[arg(long, value_name = "S", value_parser = values::seconds)]
    pub(super) exit_timeout: Option<f64>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub(super) program: Vec<OsString>,
}
