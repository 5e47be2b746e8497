//! `hetrun exec`: one supervised copy of any program for each device, as `torchrun` would run it.
//!
//! The master's side is in `coordinator`, and every rank's in `local_workers`. Between a rank and
//! each program stands a `subreaper` process, which ends all that the program leaves running.
//! A program may also speak to its rank on a `worker_socket`, to have its `state` saved.

mod coordinator;
mod endpoint;
mod gpus;
mod local_workers;
mod messages;
mod options;
mod state;
mod subreaper;
mod worker_socket;

use std::process::ExitCode;

use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::halt::Halt;
use hetrun_engine::rank::session::{Arguments, Rank};
use hetrun_engine::rank::steps;
use hetrun_engine::session::Session;

use self::local_workers::LocalWorkers;
pub use self::options::ExecOptions;
pub use self::state::folder::find_saved_state;

/// `hetrun exec`.
pub fn exec(session: Session, exec: &ExecOptions, options: &RunOptions) -> ExitCode {
    if let Some(channel) = session.channel_to_rank() {
        subreaper::serve(channel);
    }
    // Ranks may run different programs, in different roles.
    session.run_on_ranks(options, Arguments::MayDiffer, |rank| run(rank, exec, options))
}

/// Plays this rank's part.
fn run(rank: &mut Rank, exec: &ExecOptions, options: &RunOptions) -> Result<(), Halt> {
    let mut local = LocalWorkers::new(exec, options);
    if rank.comm.is_master() {
        return coordinator::run(rank, &mut local, exec, options);
    }
    steps::answer_survey(&mut rank.comm)?;
    loop {
        rank.comm.pump()?;
        local.step(&mut rank.comm)?;
        local.sleep(&rank.comm);
    }
}
