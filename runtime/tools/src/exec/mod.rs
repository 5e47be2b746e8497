//! `hetrun exec`: one supervised copy of any program for each device, as `torchrun` would run it.
//!
//! The master's side is in `leader`, and every rank's in `team`. Between a rank and each program
//! stands a `keeper` process, which sees to it that nothing the program started is left behind.

pub(crate) mod endpoint;
pub(crate) mod gpus;
pub(crate) mod keeper;
pub(crate) mod leader;
pub(crate) mod messages;
pub(crate) mod team;

use std::ffi::OsString;
use std::process::ExitCode;

use hetrun_engine::job::options::RunOptions;
use hetrun_engine::job::values;
use hetrun_engine::os::halt::Halt;
use hetrun_engine::rank::session::{Arguments, Rank};
use hetrun_engine::rank::steps;
use hetrun_engine::session::Session;

use self::team::Team;

/// Runs one supervised copy of a program for each device, with torchrun's variables
#[derive(Debug, clap::Args)]
pub struct ExecOptions {
    /// The name of what these ranks' workers do
    #[arg(long, default_value = "default", value_name = "R")]
    role: String,

    /// Once one worker has succeeded, the others must end within this many seconds [default: no limit]
    #[arg(long, value_name = "S", value_parser = values::seconds)]
    exit_timeout: Option<f64>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

/// `hetrun exec`.
pub fn exec(session: Session, exec: &ExecOptions, options: &RunOptions) -> ExitCode {
    match session.into_child() {
        Ok(channel) => keeper::keep(&channel),
        // Ranks may run different programs, in different roles.
        Err(session) => {
            session.run_on_ranks(options, Arguments::MayDiffer, |rank| run(rank, exec, options))
        }
    }
}

/// Plays this rank's part.
fn run(rank: &mut Rank, exec: &ExecOptions, options: &RunOptions) -> Result<(), Halt> {
    let mut team = Team::new(exec, options);
    if rank.comm.is_master() {
        return leader::run(rank, &mut team, exec, options);
    }
    steps::answer_survey(&mut rank.comm)?;
    loop {
        rank.comm.pump()?;
        team.step(&mut rank.comm)?;
        team.sleep(&rank.comm);
    }
}
