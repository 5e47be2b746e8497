//! One rank's part in a call: feeds its workers, watches them, and keeps their results.

use std::time::{Duration, Instant};

use hetrun_core::{Error, Fault, cannot};
use hetrun_engine::master::ending::Stop;
use hetrun_engine::os::caller;
use hetrun_engine::os::clock::Clock;
use hetrun_engine::os::halt::into_error;
use hetrun_engine::os::proc;
use hetrun_engine::protocol::{Comm, Down};
use hetrun_engine::worker::death::Death;
use hetrun_engine::worker::handle::Handle;

use super::claims::BATCH_MAX;
use super::messages::{Fate, TaskEnd, ToMaster, ToRank};
use super::record::{Kind, Record, Records};
use super::request::Request;
use super::saved::ResultsFiles;
use super::worker::Workers;
use crate::map::backlog::Backlog;
use crate::map::sleep;
use crate::programs::unpack;

/// A batch has as many tasks as should take this long.
const BATCH_S: f32 = 0.004;
/// After this long, the tasks of a batch that have not begun are taken back.
const BATCH_WAIT_MAX: Duration = Duration::from_millis(16);
/// If a slot loses so many workers in a row outside any task, another would fare no better.
const IDLE_DEATHS_MAX: u32 = 4;
/// The same if the last was killed by another process, which says little about the next.
const IDLE_KILLS_MAX: u32 = 20;

/// A slot's state in this call.
#[derive(Default)]
struct Feed {
    batch: Option<Batch>,
    /// How long its recent tasks took.
    task_s: Option<f32>,
    idle_deaths: u32,
    /// Whether its worker has something to say.
    is_ready: bool,
}

struct Batch {
    /// Each with the time at which it came to the rank.
    rows: Vec<(u32, Instant)>,
    ended: usize,
    sent: Instant,
    /// How many tasks were last seen to be claimed, and since when on the rank's clock.
    claimed: (usize, f64),
    /// Whether the worker is being killed, because its last task has run for too long.
    has_timed_out: bool,
}

pub(super) struct LocalWorkers<'a> {
    workers: &'a mut Workers,
    request: &'a Request,
    feeds: Vec<Feed>,
    backlog: Backlog<u32, TaskEnd>,
    records: Records,
    file: Option<ResultsFiles>,
    clock: Clock,
    has_failed: bool,
    is_over: bool,
}

impl<'a> LocalWorkers<'a> {
    /// Adds to these `records`, and saves to `file`.
    pub(super) fn new(
        workers: &'a mut Workers,
        request: &'a Request,
        records: Records,
        file: Option<ResultsFiles>,
    ) -> Self {
        Self {
            feeds: workers.by_slot.iter().map(|_| Feed::default()).collect(),
            workers,
            request,
            backlog: Backlog::new(),
            records,
            file,
            clock: Clock::start(),
            has_failed: false,
            is_over: false,
        }
    }

    /// Does as the master says, until the call is over.
    pub(super) fn follow(&mut self, comm: &mut Comm) -> Result<(), Error> {
        while !self.is_over {
            let is_waiting =
                self.feeds.is_empty() || self.feeds.iter().any(|it| it.batch.is_none());
            self.sleep(comm, sleep::for_rank(is_waiting.then(|| self.backlog.reported.elapsed())));
            comm.pump().map_err(into_error)?;
            self.step(comm);
        }
        Ok(())
    }

    /// Sleeps until a worker has news, or for `timeout`.
    pub(super) fn sleep(&mut self, comm: &Comm, timeout: Duration) {
        let slots = &self.workers.by_slot;
        let ready = sleep::until_news(comm, slots.iter().flatten().map(|it| &it.process), timeout);
        let watched = self.feeds.iter_mut().zip(slots).filter(|(_, worker)| worker.is_some());
        watched.zip(ready).for_each(|((feed, _), is_ready)| feed.is_ready = is_ready);
    }

    /// Handles all that has happened. A failure goes to the master, which then ends the call.
    pub(super) fn step(&mut self, comm: &mut Comm) {
        let was_over = self.is_over;
        while let Some(packet) = comm.take_down() {
            let Down::Tool(message) = packet else { unreachable!("{packet:?} came under map") };
            match unpack(&message) {
                ToRank::Grant(rows) => self.backlog.handle_grant(rows),
                ToRank::Stop => self.is_over = true,
            }
        }
        if was_over {
            return;
        }
        let outcome = match (self.is_over, self.has_failed) {
            (true, _) => self.cut_off(),
            (false, true) => Ok(()),
            (false, false) => self.tend(),
        };
        if let Some(progress) = self.backlog.poll_report() {
            ToMaster::Progress(progress).send(comm);
        }
        if let Err(error) = outcome {
            self.has_failed = true;
            ToMaster::Failed(error).send(comm);
        }
        if self.is_over {
            ToMaster::Clear.send(comm);
        }
    }

    /// Returns the records, and whether they are on disk if they should be.
    pub(super) fn finish(mut self) -> (Records, Result<(), Error>) {
        // Tasks are left only if the link to another rank has failed.
        let _ = self.cut_off();
        self.workers.by_slot.iter_mut().flatten().for_each(|worker| worker.forget_call());
        (self.records, self.file.map_or(Ok(()), ResultsFiles::close))
    }

    /// On the master: keeps the record of a task that has cost its worker's life.
    pub(super) fn add_record(&mut self, record: Record<'_>) -> Result<(), Error> {
        self.records.push(record);
        self.file.as_mut().map_or(Ok(()), |file| file.add(record))
    }

    fn tend(&mut self) -> Result<(), Error> {
        if caller::is_interrupted() {
            return Err(Stop::Signal(caller::INTERRUPT.into()).to_error());
        }
        let now_s = self.clock.now_s();
        for slot in 0..self.feeds.len() {
            let is_ready = std::mem::take(&mut self.feeds[slot].is_ready);
            let worker = self.workers.by_slot[slot].as_mut().filter(|_| is_ready);
            let death = worker.and_then(|worker| worker.process.poll().err());
            self.collect(slot)?;
            match death {
                Some(death) => self.handle_death(slot, &death, now_s)?,
                None => self.watch(slot, now_s),
            }
        }
        (0..self.feeds.len()).try_for_each(|slot| self.feed(slot, now_s))?;
        self.backlog.return_stale(|row| row);
        self.file.as_mut().map_or(Ok(()), ResultsFiles::flush)
    }

    /// Takes in the results that a slot's worker has written.
    fn collect(&mut self, slot: usize) -> Result<(), Error> {
        let (device, feed) = (self.workers.device(slot), &mut self.feeds[slot]);
        let (Some(worker), Some(batch)) = (&mut self.workers.by_slot[slot], &mut feed.batch) else {
            return Ok(());
        };
        let (before, mut total_s) = (batch.ended, 0.0);
        for record in worker.take_results(&mut self.records).map_err(cannot("keep a result"))? {
            (batch.ended, total_s) = (batch.ended + 1, total_s + record.seconds);
            let end = TaskEnd { seconds: record.seconds, fate: Fate::Recorded(record.kind) };
            self.backlog.handle_end(record.row, device, end);
            self.file.as_mut().map(|file| file.add(record)).transpose()?;
        }
        if batch.ended > before {
            (feed.task_s, feed.idle_deaths) = (Some(total_s / (batch.ended - before) as f32), 0);
        }
        feed.batch.take_if(|batch| batch.ended == batch.rows.len());
        Ok(())
    }

    /// Takes back the tasks that wait behind a long one, and ends a task that runs for too long.
    fn watch(&mut self, slot: usize, now_s: f64) {
        if self.feeds[slot].batch.as_ref().is_some_and(|it| it.sent.elapsed() > BATCH_WAIT_MAX) {
            // A worker that is still starting keeps one, or it would have nothing to do afterwards.
            self.take_back(slot, 1);
        }
        let (Some(worker), Some(batch)) =
            (&self.workers.by_slot[slot], &mut self.feeds[slot].batch)
        else {
            return;
        };
        let claimed = worker.claims.claimed();
        if claimed != batch.claimed.0 {
            batch.claimed = (claimed, now_s);
        }
        let is_late = self.request.timeout_s.is_some_and(|it| now_s - batch.claimed.1 > it);
        // Only the batch's last task may be killed, or the worker could have gone on to another.
        if is_late && claimed > batch.ended && claimed == batch.rows.len() {
            batch.has_timed_out = true;
            worker.process.kill();
        }
    }

    /// Moves the tasks that a worker has not claimed, but for the first `least`, to the backlog.
    fn take_back(&mut self, slot: usize, least: u16) {
        let feed = &mut self.feeds[slot];
        if let (Some(worker), Some(batch)) = (&self.workers.by_slot[slot], &mut feed.batch) {
            let unclaimed = batch.rows.drain(worker.claims.cut_short(least)..);
            unclaimed.rev().for_each(|task| self.backlog.waiting.push_front(task));
            feed.batch.take_if(|batch| batch.ended == batch.rows.len());
        }
    }

    /// Drops a worker whose results have been taken. Tells whether it was in a task, which then
    /// ends with the `fate` that is given for its batch.
    fn drop_worker(&mut self, slot: usize, now_s: f64, fate: impl Fn(&Batch) -> Fate) -> bool {
        self.take_back(slot, 0);
        self.workers.by_slot[slot] = None;
        let Some(batch) = self.feeds[slot].batch.take() else { return false };
        let end = TaskEnd { seconds: (now_s - batch.claimed.1) as f32, fate: fate(&batch) };
        self.backlog.handle_end(batch.rows[batch.ended].0, self.workers.device(slot), end);
        true
    }

    fn handle_death(&mut self, slot: usize, death: &Death, now_s: f64) -> Result<(), Error> {
        let (host, cause, timeout_s) = (proc::host(), &death.cause, self.request.timeout_s);
        let was_in_task = self.drop_worker(slot, now_s, |batch| match (timeout_s, death.fault) {
            (Some(timeout_s), _) if batch.has_timed_out => Fate::Fatal(
                Kind::TimedOut,
                format!("ran past its timeout of {timeout_s} s on {host}"),
            ),
            (_, Fault::Own) => {
                Fate::Fatal(Kind::Died, format!("ended its worker on {host}: {cause}"))
            }
            _ => Fate::Lost(format!("lost its worker on {host}: {cause}")),
        });
        let deaths = &mut self.feeds[slot].idle_deaths;
        *deaths = if was_in_task { 0 } else { *deaths + 1 };
        if *deaths < if death.fault == Fault::Outside { IDLE_KILLS_MAX } else { IDLE_DEATHS_MAX } {
            return Ok(());
        }
        Err(Error::failure(format!(
            "{deaths} workers in a row on {host} died before they had loaded the function; the last: {cause}"
        )))
    }

    /// Gives a free slot its next batch.
    fn feed(&mut self, slot: usize, now_s: f64) -> Result<(), Error> {
        let share = self.backlog.waiting.len().div_ceil(self.feeds.len()).min(BATCH_MAX);
        let feed = &mut self.feeds[slot];
        if share == 0 || feed.batch.is_some() {
            return Ok(());
        }
        let worker = self.workers.get_or_start(slot).map_err(|cause| {
            Error::failure(format!("cannot start a worker on {}: {cause}", proc::host()))
        })?;
        let length = feed.task_s.map_or(1, |task_s| (BATCH_S / task_s) as usize).clamp(1, share);
        let rows: Vec<_> = self.backlog.waiting.drain(..length).collect();
        worker.run(rows.iter().map(|(row, _)| *row).collect(), self.request);
        let (sent, claimed) = (Instant::now(), (0, now_s));
        feed.batch = Some(Batch { rows, ended: 0, sent, claimed, has_timed_out: false });
        Ok(())
    }

    /// Ends the workers that still have tasks, and keeps what they have finished.
    fn cut_off(&mut self) -> Result<(), Error> {
        let busy = (0..self.feeds.len()).filter(|slot| self.feeds[*slot].batch.is_some());
        let (busy, now_s, mut outcome) = (Vec::from_iter(busy), self.clock.now_s(), Ok(()));
        let workers = busy.iter().flat_map(|slot| &self.workers.by_slot[*slot]);
        workers.for_each(|worker| worker.process.kill());
        for slot in busy {
            outcome = outcome.and(self.collect(slot));
            self.drop_worker(slot, now_s, |_| Fate::CutOff);
        }
        self.backlog.return_all(|row| row);
        outcome
    }
}
