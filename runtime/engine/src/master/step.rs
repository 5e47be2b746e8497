//! Runs the app's code on a round's result, which may take long or block on a pipe.
//!
//! Meanwhile the master keeps up the heartbeats, saves the finished sums, and hears requests to stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use hetrun_core::Error;
use rayon::ThreadPool;

use super::closing::Closing;
use super::coordinator::Coordinator;
use super::ending::{Deadline, End, Stop, WRITE_PATIENCE_S};
use crate::comm::backoff::SLEEP_MAX;
use crate::job::store::Store;
use crate::os::halt::into_error;
use crate::rank::reduce::StoredResult;

/// The sums are saved once writing the result has taken this long. Most writes are over by then.
pub(super) const SAVE_AFTER_S: f64 = 0.5;

/// One round's result, and what the app's code needs to work on it.
pub(super) struct Step<'a> {
    pub(super) pool: &'a ThreadPool,
    pub(super) deadline: &'a Deadline,
    /// As they are stored. A job with a store has none that a checkpoint could hold.
    pub(super) sums: Option<&'a Arc<StoredResult>>,
    /// Set once the sums have passed their check. Saving others would make every rerun fail too.
    pub(super) are_sound: &'a AtomicBool,
    pub(super) store: Option<&'a Store>,
}

impl Step<'_> {
    /// Runs `work` on all the threads that the job has here. The sums are saved if `work` fails, or
    /// takes over `save_after_s`. If the job must stop first, `closing` ends the process, or in a
    /// library call cancels `work`.
    pub(super) fn run<T: Send>(
        &self,
        coordinator: &mut Coordinator<'_, '_>,
        closing: &mut Closing<'_>,
        save_after_s: f64,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let (sender, results) = mpsc::channel();
        let started = Instant::now();
        // A thread of its own would take longer to start than a short step takes.
        self.pool.in_place_scope(|scope| {
            scope.spawn(move |_| drop(sender.send(work())));
            let mut save = Save::default();
            let (mut result, mut asked) = (None, None::<(Stop, Instant)>);
            let mut ended = started;
            loop {
                if result.is_none() {
                    (result, ended) = (results.recv_timeout(4 * SLEEP_MAX).ok(), Instant::now());
                } else {
                    thread::sleep(SLEEP_MAX);
                }
                let has_succeeded = matches!(result, Some(Ok(_)));
                if has_succeeded {
                    save.is_needless.store(true, Ordering::SeqCst);
                } else if asked.as_ref().is_none_or(|(stop, _)| *stop == Stop::Walltime)
                    && let Some(stop) = self.request(coordinator)
                {
                    asked = Some((stop, asked.map_or_else(Instant::now, |(_, since)| since)));
                }
                let is_due = match &result {
                    Some(Ok(_)) => false,
                    Some(Err(error)) => error.kind() != hetrun_core::ErrorKind::Diverged,
                    None => asked.is_some() || started.elapsed().as_secs_f64() > save_after_s,
                };
                save.has_begun &= !coordinator.notice_removal();
                let sums = self.sums.filter(|_| is_due && self.are_sound.load(Ordering::SeqCst));
                let is_saving = save.poll(coordinator, sums);
                // A save that is needless only has its temporary file to remove.
                let patience_s =
                    if has_succeeded { WRITE_PATIENCE_S } else { coordinator.save_timeout_s() };
                let is_awaited = is_saving && ended.elapsed().as_secs_f64() < patience_s;
                if let Some(result) = result.take_if(|_| !is_awaited) {
                    return result;
                }
                if let Err(halt) = coordinator.comm.pump() {
                    coordinator.defer(into_error(halt));
                }
                let Some((stop, since)) = asked.as_ref().filter(|_| !has_succeeded) else {
                    continue;
                };
                let waited_s = since.elapsed().as_secs_f64();
                // Near the walltime, the job may as well use the time that it has. A training step
                // ends by itself, and the store cannot be saved before it has.
                let can_wait = *stop == Stop::Walltime
                    || (self.store.is_some() && !coordinator.round.header.is_last);
                let is_time = (self.deadline.is_over() && waited_s > SAVE_AFTER_S)
                    || (!can_wait && waited_s > WRITE_PATIENCE_S);
                if let Some(token) = closing.guest.as_ref().filter(|_| is_time || !can_wait) {
                    token.cancel();
                    closing.cancelled_by = Some(stop.clone());
                } else if is_time && (!is_saving || waited_s > coordinator.save_timeout_s()) {
                    drop(save);
                    self.give_up(coordinator, closing, stop.clone());
                }
            }
        })
    }

    /// A job that is to take over can wait: this one may yet finish.
    fn request(&self, coordinator: &Coordinator<'_, '_>) -> Option<Stop> {
        let other = || self.deadline.check(coordinator.checkpoint.as_ref()).ok()?;
        coordinator
            .comm
            .signal()
            .map(Stop::Signal)
            .or_else(other)
            .filter(|stop| *stop != Stop::HandOver)
    }

    fn give_up(
        &self,
        coordinator: &mut Coordinator<'_, '_>,
        closing: &mut Closing<'_>,
        stop: Stop,
    ) -> ! {
        if self.store.is_some() {
            coordinator
                .checkpoint
                .iter_mut()
                .for_each(|checkpoint| checkpoint.pass_over_state(false));
        }
        let outcome = closing.close(coordinator, self.deadline, Ok(End::Stopped(stop)));
        coordinator.comm.exit(outcome)
    }
}

/// A save of the whole round's sums, in the background. A disk that hangs must not hold up the job,
/// so dropping this only tells the write to give up.
#[derive(Default)]
struct Save {
    has_begun: bool,
    is_needless: Arc<AtomicBool>,
    write: Option<JoinHandle<Result<(), Error>>>,
}

impl Save {
    /// Begins to save `sums`, if they are given. Tells whether the save is under way.
    fn poll(
        &mut self,
        coordinator: &mut Coordinator<'_, '_>,
        sums: Option<&Arc<StoredResult>>,
    ) -> bool {
        if let Some(sums) = sums.filter(|_| !self.has_begun && self.write.is_none()) {
            // Sums count only beside their round's state.
            if coordinator.poll_state_save(0.0) {
                return true;
            }
            let (sums, is_needless) = (Arc::clone(sums), Arc::clone(&self.is_needless));
            let write = coordinator
                .checkpoint
                .as_ref()
                .and_then(|it| it.result_saver(coordinator.local.layout()));
            self.write =
                write.map(|write| thread::spawn(move || write(sums.values(), &is_needless)));
            self.has_begun = true;
        }
        if let Some(write) = self.write.take_if(|write| write.is_finished()) {
            let outcome = write.join().expect("a panic aborts the job");
            // If the folder has been removed meanwhile, the file has gone with it.
            if self.has_begun && (outcome.is_ok() || !self.is_needless.load(Ordering::SeqCst)) {
                coordinator.note_result_save(outcome);
            }
        }
        self.write.is_some()
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        self.is_needless.store(true, Ordering::SeqCst);
    }
}
