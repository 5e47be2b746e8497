//! A short trial of a job, which measures it and writes nothing.
//!
//! The app is never given a sum, so it has no occasion to write one.

use std::sync::Arc;
use std::time::Instant;

use hetrun_core::{Error, Layout, Schedule};

use super::coordinator::{Coordinator, Setup};
use super::ending::{Deadline, Stop};
use super::profile::Moments;
use super::setup::{self, JobPlan};
use crate::checkpoint::generation::JobWork;
use crate::cluster::placement::Cluster;
use crate::job::description::Job;
use crate::job::options::RunOptions;
use crate::job::round::Round;
use crate::job::store::Store;
use crate::os::halt::Halt;
use crate::rank::session::Rank;
use crate::records::console::Console;
use crate::records::events::EventLog;
use crate::records::history::profile::{Profile, Subject};

/// Each device is timed for this long.
const BUSY_S: f64 = 1.5;
/// In training, the first pass is far slower than the rest, and only later ones touch all the sums.
const TRAINING_BUSY_S: f64 = 15.0;
/// Short rounds are repeated for this long.
const REPEAT_S: f64 = 0.5;
/// A device that has shown nothing by then is passed over.
const PATIENCE_S: f64 = 60.0;

/// Computes the first round of `job` for a moment. `options` must name no file to write.
pub fn run(
    Rank { comm, hellos, started, .. }: &mut Rank,
    job: &mut Job,
    store: Option<Arc<Store>>,
    subject: Subject,
    cluster: &Cluster,
    layout: Layout,
    options: &RunOptions,
) -> Result<Profile, Halt> {
    let offer = job.input.offer()?;
    let (mut local, footprints) = setup::assign(
        comm,
        hellos,
        job,
        JobPlan { cluster, layout, offer, gpus: Default::default(), guest: None },
        store.as_deref(),
        options,
    )?;
    let first_round = Arc::new(job.first_round.clone());
    let work =
        JobWork { layout, first_round: &first_round, rounds: job.rounds, store: store.as_ref() };
    let (mut log, mut console) = (EventLog::open(None)?, Console::new(options, 0.0));
    let setup = Setup {
        comm,
        local: &mut local,
        cluster,
        schedule: Schedule::Dynamic,
        options,
        log: &mut log,
        console: &mut console,
    };
    let mut coordinator = Coordinator::new(setup, work);
    coordinator.footprints = footprints;
    coordinator.announce_round()?;
    let reduced = repeat(&mut coordinator, job, &Deadline::new(options, *started, 0.0));
    // As for a failed job, so that no chunk is waited for.
    let dismissed = coordinator.dismiss(&Err(Error::failure("the probe is over")));
    let moments = Moments { started: *started, reduced: reduced? };
    dismissed?;
    let mut profile = Profile::measure(subject, &coordinator, moments, &Ok(Some(Stop::Pause)));
    // The optimiser has taken no step.
    let untouched_bytes = store.as_deref().map_or(0, Store::untouched_bytes);
    profile.peak_memory_bytes =
        Some(coordinator.footprints.peak_bytes(|rank| &hellos[rank].host) + untouched_bytes);
    Ok(profile)
}

/// Tells when the last reduce was over, unless the probe ended within a round.
fn repeat(
    coordinator: &mut Coordinator<'_, '_>,
    job: &Job,
    deadline: &Deadline,
) -> Result<Option<Instant>, Halt> {
    let busy_s = if job.store.is_some() { TRAINING_BUSY_S } else { BUSY_S };
    // Part of a model's pass shows neither its rate nor its memory, since its layers differ.
    let pass = job.shape.pass_items as f64 / job.shape.items as f64;
    let rounds = if job.shape.pass_items > 1 { 0.999 * pass } else { 0.0 };
    let is_enough = |coordinator: &Coordinator<'_, '_>| {
        let is_timed =
            |id| coordinator.busy_s(id) >= busy_s && coordinator.computed_rounds(id) > rounds;
        (0..coordinator.records.len()).all(|id| is_timed(id) || coordinator.is_retired(id))
            || coordinator.started.elapsed().as_secs_f64() > PATIENCE_S
    };
    loop {
        if coordinator.run_round_until(deadline, is_enough)?.is_some() {
            return Ok(None);
        }
        if coordinator.round.header.is_last {
            coordinator.dismiss(&Ok(None))?;
        }
        match job.store {
            Some(_) => drop(coordinator.collect_parts()?),
            None => drop(coordinator.collect(coordinator.round.header.is_last)?),
        }
        let is_long =
            coordinator.first_ready().is_none_or(|at| at.elapsed().as_secs_f64() >= REPEAT_S);
        if is_long
            || coordinator.round.header.is_last
            || coordinator.round.header.number >= job.rounds
        {
            return Ok(Some(Instant::now()));
        }
        coordinator.begin_next(Round::clone(&job.first_round))?;
    }
}
