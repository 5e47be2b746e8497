//! Takes an app through its rounds, to its result.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use hetrun_core::timeline::Activity;
use hetrun_core::{Error, ErrorKind, Layout, Reduction, cannot};
use rayon::ThreadPool;
use rayon::prelude::*;
use serde_json::json;

use super::closing::Closing;
use super::coordinator::Coordinator;
use super::ending::{Deadline, End};
use super::keeping::Verdict;
use super::step::{SAVE_AFTER_S, Step};
use crate::checkpoint::generation::Checkpoint;
use crate::job::app::PreparedApp;
use crate::job::description::Job;
use crate::job::round::RoundResult;
use crate::job::store::Store;
use crate::os::halt::into_error;
use crate::records::report;

/// Without a `pool` for the app's code, one is started at the first need.
pub(super) fn run(
    coordinator: &mut Coordinator<'_, '_>,
    closing: &mut Closing<'_>,
    job: &Job,
    mut app: Box<dyn PreparedApp + '_>,
    store: Option<&Store>,
    deadline: &Deadline,
    mut pool: Option<ThreadPool>,
) -> Result<End, Error> {
    let mut round_started = Instant::now();
    loop {
        coordinator.enter(Activity::Round);
        // Once the last step has begun to write the result, the store can no longer be saved.
        let is_last_store = store.is_some() && coordinator.round.header.is_last;
        let must_return = coordinator.keeping.lags();
        if is_last_store && !must_return {
            coordinator.poll_state_save(coordinator.saving_s);
        }
        let were_all_up = coordinator.master.has_all_started();
        if let Some(stop) = coordinator.run_round(deadline)? {
            if let Some(store) = store {
                let pool = threads(&mut pool, coordinator)?;
                coordinator.recover_before(&stop, store, pool)?;
            }
            return Ok(End::Stopped(stop));
        }
        coordinator.enter(Activity::Reduce);
        let (pool, computed) = (threads(&mut pool, coordinator)?, Instant::now());
        let is_read = store.map_or(Ok(true), |store| coordinator.take_returned(store, pool))?;
        let is_sound = is_read && !coordinator.master.is_round_lost();
        let kept = match coordinator.keeping.verdict() {
            Verdict::Summed if is_sound => None,
            Verdict::Kept(summary) if is_sound => Some(summary),
            _ => {
                coordinator.go_back()?;
                continue;
            }
        };
        if is_last_store && must_return {
            coordinator.await_state().map_err(into_error)?;
            coordinator.poll_state_save(coordinator.saving_s);
        }
        // What the app may change. The GPU that keeps a store takes the step itself.
        let store = store.filter(|_| kept.is_none());
        let (round, layout) = (coordinator.round.clone(), coordinator.local.layout());
        if round.header.is_last {
            coordinator.dismiss_before_reduce(deadline).map_err(into_error)?;
        }
        let (stored, parts) = match store {
            None if kept.is_some() => (None, None),
            None => (
                Some(Arc::new(coordinator.collect(round.header.is_last).map_err(into_error)?)),
                None,
            ),
            Some(_) => (None, Some(coordinator.collect_parts().map_err(into_error)?)),
        };
        let compute_s = coordinator.started.elapsed().as_secs_f64();
        coordinator.enter(Activity::Step);
        let values = stored.as_ref().map(|stored| stored.values().split_at(layout.shape.outputs));
        let (sum, item_outputs) = values.unwrap_or_default();
        if let Some(store) = store {
            // The app is about to change what that write reads.
            coordinator.await_state().map_err(into_error)?;
            store.take_change();
        }
        coordinator.local.check_input()?;
        let are_sound = &AtomicBool::new(false);
        let step = Step { pool, deadline, sums: stored.as_ref(), are_sound, store };
        let save_after_s =
            if round.header.is_last { SAVE_AFTER_S } else { coordinator.save_interval_s() };
        let stepped = step.run(coordinator, closing, save_after_s, || {
            let sum = decode(&layout, sum)?;
            are_sound.store(true, Ordering::SeqCst);
            let result = RoundResult {
                number: round.header.number,
                state: &round.state,
                sum: &sum,
                item_outputs,
                store,
                parts: parts.as_ref(),
                kept: kept.as_ref().map(|summary| (summary, layout.shape.weight_values)),
            };
            let next = app.next_round(result)?.filter(|_| !round.header.is_last);
            Ok((sum, next))
        });
        // The app may have read its input for the next round's state. After the last round, it may
        // have written a result already.
        let stepped = match stepped {
            Ok((_, None)) => stepped,
            Err(error) if !are_sound.load(Ordering::SeqCst) && has_saved_sums(coordinator) => {
                coordinator.local.check_input().and(Err(Error::failure(format!(
                    "{error}; if the same command fails again, remove its checkpoint, which may hold that sum"
                ))))
            }
            _ => coordinator.local.check_input().and(stepped),
        };
        let (sum, next) =
            stepped.inspect_err(|error| guard_checkpoint(coordinator, error, store))?;
        if next.is_some() || round.header.number > 1 {
            log_round(coordinator, std::mem::replace(&mut round_started, Instant::now()));
        }
        match next {
            Some(next) => {
                job.check_round(&next)?;
                if kept.is_some() {
                    coordinator.plan_after_kept(next.header.is_last);
                } else if store.is_some() {
                    coordinator.plan_after_step(computed.elapsed().as_secs_f64(), were_all_up);
                }
                coordinator.begin_next(next).map_err(into_error)?;
            }
            None => {
                coordinator.enter(Activity::Finish);
                coordinator.show_progress(1.0);
                // The sums are all here, so a rank that is lost by now is not missed.
                let _ = coordinator.dismiss(&Ok(None));
                return step
                    .run(coordinator, closing, SAVE_AFTER_S, || app.finish(&sum))
                    .map(|result| End::Done(result, compute_s));
            }
        }
    }
}

/// The master's threads, which are started at the first need.
fn threads<'a>(
    pool: &'a mut Option<ThreadPool>,
    coordinator: &Coordinator<'_, '_>,
) -> Result<&'a ThreadPool, Error> {
    let start = || {
        let builder =
            rayon::ThreadPoolBuilder::new().thread_name(|index| format!("hetrun-step-{index}"));
        builder.num_threads(coordinator.cluster.hosts[0].threads()).build()
    };
    let started = pool.take().map_or_else(start, Ok).map_err(cannot("start threads"))?;
    Ok(pool.insert(started))
}

fn has_saved_sums(coordinator: &Coordinator<'_, '_>) -> bool {
    coordinator.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.saved() > 0.0)
}

/// Keeps a state that has diverged, or a store that is half changed, out of the checkpoint.
fn guard_checkpoint(coordinator: &mut Coordinator<'_, '_>, error: &Error, store: Option<&Store>) {
    let has_diverged = error.kind() == ErrorKind::Diverged;
    if has_diverged && coordinator.keeping.lags() {
        let _ = coordinator.await_state();
        coordinator.checkpoint.iter_mut().for_each(Checkpoint::note_later_divergence);
    } else if has_diverged || store.is_some_and(Store::take_change) {
        let _ = coordinator.await_state();
        coordinator.checkpoint.iter_mut().for_each(|it| it.pass_over_state(has_diverged));
    }
}

/// The outputs as numbers, checked against the bound.
fn decode<'a>(layout: &Layout, stored: &'a [f64]) -> Result<Cow<'a, [f64]>, Error> {
    let fold = layout.shape.fold;
    if fold.reduction != Reduction::Sum {
        return Ok(stored
            .par_iter()
            .map(|value| f64::from_bits(fold.decode(*value)))
            .collect::<Vec<_>>()
            .into());
    }
    let invalid = layout
        .rounding()
        .and_then(|fixed| stored.par_iter().position_first(|value| !fixed.holds(*value)));
    invalid.map_or(Ok(stored.into()), |output| Err(beyond_bound(layout, output)))
}

pub fn beyond_bound(layout: &Layout, word: usize) -> Error {
    let output = word / layout.shape.output_words;
    Error::failure(format!("output {output} is NaN or beyond the bound that was declared"))
}

fn log_round(coordinator: &mut Coordinator<'_, '_>, started: Instant) {
    let (duration_s, units) =
        (started.elapsed().as_secs_f64(), coordinator.local.layout().units() as f64);
    let statuses = (0..coordinator.records.len()).map(|device| coordinator.master.status(device));
    let parts: Vec<_> = statuses.map(|status| (status.computed / units, status.busy_s)).collect();
    let fields = json!({
        "round": coordinator.round.header.number,
        "duration_s": duration_s,
        "efficiency": report::efficiency(parts.iter().copied(), duration_s),
        "shares": parts.iter().map(|part| part.0).collect::<Vec<_>>(),
    });
    coordinator.log.record("round_finished", fields);
}
