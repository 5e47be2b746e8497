//! Python's `hetrun.map`: calls one function for many arguments, in worker processes that last.
//!
//! ```text
//! master: the queue of rows, and what has become of each                  master
//!            │ rows               ▲ which rows have ended                 MPI
//! rank:   a backlog; keeps its workers' results, and saves them           local, saved
//!            │ a batch of rows    ▲ results, in a file in memory          worker, claims
//! worker: claims one row after another, and calls the function            server
//! ```
//!
//! The function, the arguments and the results are only bytes here. Every rank has all arguments, in
//! files that its workers map, so a task travels as its row number. A result stays on the rank that
//! computed it until the call is over, when all ranks exchange theirs.

mod claims;
mod local;
mod master;
mod messages;
mod record;
mod request;
mod saved;
mod server;
mod worker;

use std::time::Instant;

use hetrun_core::Error;
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::Deadline;
use hetrun_engine::protocol::Comm;
use hetrun_engine::records::events::EventLog;

use self::local::LocalWorkers;
use self::master::{Master, Setup};
pub use self::record::{Kind, Record, Records};
pub use self::request::{Fingerprints, Request};
use self::saved::{Folder, ResultsFiles, failure_tag};
pub use self::server::{Instruction, Server};
pub use self::worker::{PARENT_VARIABLE, Workers};
use super::journal::Keys;
use super::slots::Slots;
use super::summary::Summary;

/// The runtime in which a call is made.
pub struct Context<'a> {
    /// Its ranks.
    pub comm: &'a mut Comm,
    /// Its options.
    pub options: &'a RunOptions,
    /// The devices of all ranks.
    pub cluster: &'a Cluster,
    /// Its event log.
    pub log: &'a mut EventLog,
    /// When the runtime was opened, from which a stated walltime counts.
    pub opened: Instant,
}

/// What a call gives every rank.
pub struct Answer {
    /// One for each task, in no order. Those after one that has raised may be missing.
    pub records: Records,
    /// What has gone wrong without failing the call.
    pub warnings: Vec<String>,
}

/// Runs the tasks of `request` on the `workers` of all ranks, which all call this together.
pub fn map(
    workers: &mut Workers,
    context: Context<'_>,
    mut request: Request,
) -> Result<Answer, Error> {
    let Context { comm, options, cluster, log, opened } = context;
    let started = Instant::now();
    request.take_first_ranks(comm)?;
    let slots = Slots::new(cluster, comm.size(), request.threads_per_task, "threads_per_task")?;
    let mut warnings = slots.warnings.clone();
    workers.prepare(&request, &slots, comm.rank(), options);

    let (mut records, mut folder, mut file) = (Records::default(), None, None);
    if let Some((root, fingerprints)) = options.checkpoint.as_ref().zip(request.fingerprints.take())
    {
        let (keys, tag) = (Keys::new(&fingerprints.arguments), failure_tag(&request, options));
        let claim =
            || Folder::claim(root, &fingerprints.function, (&keys, tag), &mut records, options);
        folder = comm.agree(comm.is_master().then(claim).transpose())?;
        let place = comm.announce(folder.as_ref().map(Folder::place))?;
        file = Some(ResultsFiles::new(place, comm.rank(), keys, tag));
    }

    let mut master = comm.is_master().then(|| {
        let share = records.iter().count() as f64 / request.count.max(1) as f64;
        let summary = Summary::new(cluster, &slots.by_device, request.count, share);
        let deadline = Deadline::new(options, opened, 0.0);
        let setup = Setup { request: &request, options, log, summary, folder, deadline, started };
        Master::new(setup, &slots.counts(), &records)
    });
    let mut local = LocalWorkers::new(workers, &request, records, file);
    let ended = match &mut master {
        Some(master) => master.lead(comm, &mut local),
        None => local.follow(comm),
    };
    let (records, saving) = local.finish();
    ended?;
    let saving = comm.agree(saving);
    let (outcome, others) = comm.announce(master.map(|master| master.close(saving)))?;
    outcome?;
    warnings.extend(others);
    Ok(Answer { records: records.join_those_of_all_ranks(comm)?, warnings })
}
