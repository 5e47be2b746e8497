//! `hetrun map`: runs a program once for each row of a table.
//!
//! ```text
//! master: table ─► queue ─► results ─► journal ─► RESULTS.csv      coordinator, dispatcher
//!            │ tasks, leases    ▲ results, returned tasks          MPI
//! rank:   a short queue for its slots                              local_slots
//!            │ one task         ▲ its result                       socket
//! runner: one for each slot; starts the task and ends all it left  runner
//! ```
//!
//! A task never runs twice at once. Within a job, the `queue` gives a row to one rank, which
//! returns it only unstarted or with all its processes gone. Between jobs on one checkpoint, a task
//! runs only while its rank holds a [lease](messages::LEASE_S) from the master, and a job that
//! follows a crash first waits for those leases to lapse.
//!
//! [`calls`] does the same for Python's `hetrun.map`, with the same `queue`, `backlog` and `slots`.

mod backlog;
pub mod calls;
mod capture;
mod command;
mod coordinator;
mod dispatcher;
mod journal;
mod local_slots;
mod logs;
mod messages;
mod occupancy;
mod options;
mod queue;
mod results;
mod runner;
mod saver;
mod sleep;
mod slots;
mod spawn;
mod spool;
mod strays;
mod summary;
mod table;
mod template;

use std::process::ExitCode;

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::halt::Halt;
use hetrun_engine::os::stdio;
use hetrun_engine::rank::session::{Arguments, Rank};
use hetrun_engine::rank::steps;
use hetrun_engine::session::Session;

use self::local_slots::LocalSlots;
pub use self::options::MapOptions;
use self::table::{Programs, Table};

/// `hetrun map`.
pub fn map(session: Session, map: &MapOptions, options: &RunOptions) -> ExitCode {
    if let Some(channel) = session.channel_to_rank() {
        runner::serve(channel, map, options);
    }
    session.run_on_ranks(options, Arguments::MustAgree, |rank| run(rank, map, options))
}

/// Refuses a table or a command that the job would refuse, before the job waits in a batch queue.
/// A table that is missing gets a warning, since an earlier job may write it. The program is not
/// looked for, since the job may load it as a module.
pub(crate) fn check_ahead(map: &MapOptions) -> Result<(), Error> {
    if !map.table.is_file() {
        let table = map.table.display();
        stdio::warning(&format!("{table} is not a file, and must be one when the job starts"));
        return Ok(());
    }
    let table = Table::open(&map.table, &map.program, &map.dialect, Programs::Unchecked)?;
    results::added_columns(map, &table).map(drop)
}

/// Plays this rank's part.
fn run(rank: &mut Rank, map: &MapOptions, options: &RunOptions) -> Result<(), Halt> {
    let mut local = LocalSlots::new(options);
    if rank.comm.is_master() {
        return coordinator::run(rank, &mut local, map, options);
    }
    steps::answer_survey(&mut rank.comm)?;
    loop {
        rank.comm.pump()?;
        local.step(&mut rank.comm)?;
        local.sleep(&rank.comm, local.patience());
    }
}
