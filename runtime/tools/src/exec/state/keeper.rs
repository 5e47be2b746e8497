//! The master's side of the workers' state: when it is copied, when written, and what is resumed.

use std::path::Path;

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::stdio;
use hetrun_engine::records::events::EventLog;
use serde_json::json;

use super::folder::Found;
use super::messages::{Copied, INHERITED, Order, Report};
use super::writes::{Part, WholeCopy, Writes};

/// The time between copies, in units of a copy's own time: as a rule, and at the least.
const COPY_SPACING: f64 = 50.0;
const COPY_SPACING_MIN: f64 = 10.0;
const COPY_INTERVAL_MIN_S: f64 = 1.0;
/// What a write is taken to need until one has been timed.
const WRITE_S_PER_BYTE: f64 = 10e-9;
/// How long a worker may take to reach its next step, beyond what its steps have taken so far.
const PATIENCE_S: f64 = 10.0;

/// What is known of one start of a worker.
#[derive(Clone, Default)]
struct Worker {
    /// Whether it must take part in a copy, since a worker of its role has a checkpoint.
    is_member: bool,
    has_stepped: bool,
    wants_copy: bool,
    has_ended: bool,
    is_told_to_stop: bool,
    /// Its last part of a whole copy, which serves again once it has ended.
    part: Option<Part>,
}

enum Progress {
    Asked,
    Held(Option<u64>),
    Ordered,
    Copied(Copied),
    Failed,
    /// It is no member, or has ended without copying.
    Absent,
}

/// A copy that is being made.
struct Round {
    progress: Vec<Progress>,
    slots: Vec<usize>,
    /// The kept copy, if that is not the latest. It becomes the latest when that is overwritten.
    fallback: Option<WholeCopy>,
    first_copied_s: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The next copy is the last.
    Stopping,
    /// No copy is to begin.
    Over,
}

pub(crate) struct Keeper {
    roles: Vec<String>,
    workers: Vec<Worker>,
    is_resized: bool,
    interval_s: f64,
    phase: Phase,
    latest: WholeCopy,
    copies: u64,
    round: Option<Round>,
    copy_due_s: f64,
    /// None without `--checkpoint`.
    writes: Option<Writes>,
    longest_step_s: f64,
    copy_s: f64,
    copy_bytes: u64,
    write_s: Option<f64>,
    orders: Vec<(usize, Order)>,
    refusal: Option<String>,
    /// Why a copy has failed, until a later one is whole.
    copy_failure: Option<String>,
    warned: Vec<String>,
}

impl Keeper {
    /// For workers of these `roles`. `folder` is the checkpoint's, with this job's generation.
    pub(crate) fn new(
        roles: Vec<String>,
        folder: Option<(&Path, u64)>,
        found: Option<Found>,
        options: &RunOptions,
    ) -> Self {
        let count = roles.len();
        let (mut latest, mut orders) =
            (WholeCopy { number: 0, parts: vec![None; count] }, Vec::new());
        for (worker, part) in latest.parts.iter_mut().enumerate() {
            let Some((found, (root, _))) = found.as_ref().zip(folder) else { break };
            if let Some(state) = found.inheritance(worker, count) {
                *part = Some(Part { slot: INHERITED, step: state.step });
                orders.push((worker, Order::Inherit(found.name.folder(root).into(), state)));
            }
        }
        let inherited = found.as_ref().map(|found| found.name);
        let writes = |(root, generation): (&Path, u64)| {
            Writes::new(root.into(), generation, inherited, latest.clone())
        };
        Self {
            workers: vec![Worker::default(); count],
            roles,
            is_resized: found.is_some_and(|found| found.workers.len() != count),
            interval_s: options.checkpoint_interval_s(),
            phase: Phase::Running,
            writes: folder.map(writes),
            latest,
            copies: 0,
            round: None,
            copy_due_s: 0.0,
            longest_step_s: 0.0,
            copy_s: 0.0,
            copy_bytes: 0,
            write_s: None,
            orders,
            refusal: None,
            copy_failure: None,
            warned: Vec::new(),
        }
    }

    pub(crate) fn take_orders(&mut self) -> Vec<(usize, Order)> {
        std::mem::take(&mut self.orders)
    }

    /// The step that workers would resume from.
    pub(crate) fn step(&self) -> Option<u64> {
        self.latest.step()
    }

    /// The step that is on disk, or 0 if there is none yet. None unless the workers are known to save.
    pub(crate) fn saved_step(&self) -> Option<u64> {
        let has_members = self.workers.iter().any(|it| it.is_member);
        self.writes.as_ref()?.on_disk.step().or(has_members.then_some(0))
    }

    /// The workers are about to start, and none runs.
    pub(crate) fn begin_attempt(&mut self) {
        self.round = None;
        for (worker, part) in self.latest.parts.iter().enumerate() {
            self.workers[worker] = Worker { part: *part, ..Worker::default() };
            self.orders.push((worker, Order::Resume(part.map(|part| part.slot))));
        }
    }

    pub(crate) fn handle_report(&mut self, now_s: f64, worker: usize, report: Report) {
        match (report, &mut self.round) {
            (Report::Joined, _) => {
                let all = self.workers.iter_mut().zip(&self.roles);
                all.for_each(|(it, role)| it.is_member |= *role == self.roles[worker]);
            }
            (Report::Pace(step_s), _) => {
                self.workers[worker].has_stepped = true;
                self.longest_step_s = self.longest_step_s.max(step_s);
            }
            (Report::Wanted, _) => self.workers[worker].wants_copy = true,
            (Report::Refused(why), _) => self.refusal = Some(why),
            (Report::Written(files), _) => {
                if let Some(writes) = &mut self.writes {
                    writes.handle_written(worker, files);
                }
            }
            (Report::Passed(step), Some(round)) => {
                round.progress[worker] = Progress::Held(step);
                self.workers[worker].wants_copy = false;
            }
            (Report::Begun, Some(round)) => {
                if let Some(kept) = round.fallback.take() {
                    self.latest = kept;
                }
            }
            (Report::Copied(Ok(copied)), Some(round)) => {
                round.progress[worker] = Progress::Copied(copied);
                round.first_copied_s.get_or_insert(now_s);
            }
            (Report::Copied(Err(cause)), Some(round)) => {
                round.progress[worker] = Progress::Failed;
                let failure = format!("worker {worker} could not copy its state: {cause}");
                self.copy_failure = Some(failure.clone());
                self.warn_once(failure);
            }
            (Report::Passed(_) | Report::Begun | Report::Copied(_), None) => {}
        }
    }

    /// A worker has exited without a failure.
    pub(crate) fn handle_end(&mut self, worker: usize) {
        self.workers[worker].has_ended = true;
    }

    /// Does all that is due. Fails if a worker has refused the state.
    pub(crate) fn handle_time(&mut self, now_s: f64, log: &mut EventLog) -> Result<(), Error> {
        self.advance_round(now_s, log);
        let is_wanted = self.running().any(|worker| self.workers[worker].wants_copy);
        // A round that may overwrite the latest copy keeps that from being written until the workers'
        // next step, which a script that has gone on to other work never takes.
        let writing = self.writes.as_ref().and_then(Writes::current);
        let awaits_write = writing.is_some_and(|copy| copy.number != self.latest.number);
        let is_due = is_wanted
            || (now_s >= self.copy_due_s && !awaits_write)
            || self.phase == Phase::Stopping;
        if is_due && self.phase != Phase::Over && self.round.is_none() {
            self.begin_round();
        }
        if let Some(Err(why)) = self.poll_write(now_s, log) {
            self.warn_once(why);
        }
        if self.writes.as_ref().is_some_and(|writes| now_s >= writes.ended_s + self.interval_s) {
            self.write(now_s);
        }
        self.refusal.take().map_or(Ok(()), |why| Err(Error::input(why)))
    }

    /// The members that have not ended.
    fn running(&self) -> impl Iterator<Item = usize> + use<'_> {
        let all = self.workers.iter().enumerate();
        all.filter(|(_, it)| it.is_member && !it.has_ended).map(|(worker, _)| worker)
    }

    fn begin_round(&mut self) {
        let running: Vec<usize> = self.running().collect();
        if running.is_empty() {
            return;
        }
        let kept = self.writes.as_ref().and_then(Writes::current).unwrap_or(&self.latest);
        let free = |part: &Option<Part>| usize::from(part.is_some_and(|part| part.slot == 0));
        let mut round = Round {
            progress: self.workers.iter().map(|_| Progress::Absent).collect(),
            slots: kept.parts.iter().map(free).collect(),
            fallback: (kept.number != self.latest.number).then(|| kept.clone()),
            first_copied_s: None,
        };
        for worker in running {
            round.progress[worker] = Progress::Asked;
            self.orders.push((worker, Order::Hold));
        }
        self.round = Some(round);
    }

    fn advance_round(&mut self, now_s: f64, log: &mut EventLog) {
        let patience_s = self.patience_s();
        let Some(round) = &mut self.round else { return };
        if round.progress.iter().any(|it| matches!(it, Progress::Asked)) {
            return;
        }
        let passed = |it: &Progress| if let Progress::Held(step) = it { *step } else { None };
        let after = round.progress.iter().filter_map(passed).max();
        for (worker, progress) in round.progress.iter_mut().enumerate() {
            match progress {
                Progress::Held(_) => {
                    *progress = Progress::Ordered;
                    self.orders.push((worker, Order::Copy { after, slot: round.slots[worker] }));
                }
                Progress::Ordered if self.workers[worker].has_ended => *progress = Progress::Absent,
                _ => {}
            }
        }
        let is_missing = |worker: &usize| matches!(round.progress[*worker], Progress::Ordered);
        let missing: Vec<usize> = (0..self.workers.len()).filter(is_missing).collect();
        let is_overdue = round.first_copied_s.is_some_and(|since_s| now_s > since_s + patience_s);
        let silent =
            missing.iter().find(|worker| is_overdue && !self.workers[**worker].has_stepped);
        if let Some(round) = self.round.take_if(|_| missing.is_empty()) {
            self.end_round(&round, now_s, log);
        } else if let Some(silent) = silent {
            self.warn_once(format!(
                "worker {silent} has not called save(); nothing is saved unless every worker does"
            ));
            // The silent worker may need these in a collective.
            for (worker, it) in self.workers.iter_mut().enumerate() {
                if std::mem::take(&mut it.wants_copy) {
                    self.orders.push((worker, Order::Release));
                }
            }
        }
    }

    fn end_round(&mut self, round: &Round, now_s: f64, log: &mut EventLog) {
        let (mut copied, mut parts, mut steps) = (Vec::new(), Vec::new(), Vec::new());
        for (worker, (progress, it)) in round.progress.iter().zip(&self.workers).enumerate() {
            let part = match progress {
                Progress::Copied(copy) => {
                    copied.push((worker, copy));
                    Some(Part { slot: round.slots[worker], step: copy.call.step })
                }
                // What it has inherited was then some member's.
                _ if self.is_resized && !it.is_member => None,
                _ => it.part,
            };
            if !matches!(progress, Progress::Absent) || it.has_ended && it.is_member {
                steps.push(part.map(|part| part.step));
            }
            parts.push(part);
        }
        let is_in_step = copied.iter().any(|(_, copy)| copy.call.is_in_step);
        let is_askew = is_in_step && steps.iter().any(|step| *step != steps[0]);
        let has_failed = round.progress.iter().any(|it| matches!(it, Progress::Failed));
        if is_askew && !has_failed {
            self.warn_once(
                "the workers call save() with different steps, which are not saved".into(),
            );
        }
        self.copy_s = copied.iter().map(|(_, copy)| copy.duration_s).fold(0.0, f64::max);
        let usual_s = (COPY_SPACING * self.copy_s).max(COPY_INTERVAL_MIN_S).min(self.interval_s);
        self.copy_due_s = now_s + usual_s.max(COPY_SPACING_MIN * self.copy_s);
        if !(copied.is_empty() || is_askew || has_failed) {
            (self.copies, self.copy_failure) = (self.copies + 1, None);
            self.latest = WholeCopy { number: self.copies, parts };
            self.copy_bytes = copied.iter().map(|(_, copy)| copy.bytes).sum();
            let (step, bytes) = (self.step(), self.copy_bytes);
            log.record(
                "state_copied",
                json!({"step": step, "bytes": bytes, "duration_s": self.copy_s}),
            );
        }
        // If a worker had gone on before it heard of the stop, it takes one more round.
        let is_last = self.phase == Phase::Stopping && copied.iter().all(|(_, it)| it.is_waiting);
        for (worker, it) in self.workers.iter_mut().enumerate() {
            match &round.progress[worker] {
                Progress::Copied(_) | Progress::Failed if is_last => {
                    it.is_told_to_stop = true;
                    self.orders.push((worker, Order::Stop));
                }
                Progress::Copied(Copied { is_waiting: true, .. }) | Progress::Failed => {
                    it.wants_copy = false;
                    self.orders.push((worker, Order::Release));
                }
                _ => {}
            }
            // The slot that a failed round has overwritten may have been that of the worker's part.
            it.part = self.latest.parts[worker];
        }
        if is_last {
            self.phase = Phase::Over;
            self.write(now_s);
        }
    }

    /// Begins to write the latest copy, unless it is on disk or has to wait.
    pub(crate) fn write(&mut self, now_s: f64) {
        let may_be_overwritten = self.round.as_ref().is_some_and(|round| round.fallback.is_some());
        let is_due = !self.is_on_disk() && !may_be_overwritten;
        if let Some(writes) = self.writes.as_mut().filter(|it| is_due && it.current().is_none()) {
            self.orders.extend(writes.begin(self.latest.clone(), now_s));
        }
    }

    /// How a write has ended, if it just has.
    pub(crate) fn poll_write(
        &mut self,
        now_s: f64,
        log: &mut EventLog,
    ) -> Option<Result<(), String>> {
        let writes = self.writes.as_mut()?;
        Some(writes.poll(now_s)?.map(|it| {
            self.write_s = Some(it.duration_s);
            let step = writes.on_disk.step();
            log.record(
                "state_written",
                json!({"step": step, "bytes": it.bytes, "duration_s": it.duration_s}),
            );
        }))
    }

    /// Whether nothing is left to write.
    pub(crate) fn is_on_disk(&self) -> bool {
        self.writes.as_ref().is_none_or(|writes| writes.on_disk.number == self.latest.number)
    }

    /// Fails if the checkpoint of a job that is done lacks the job's last state.
    pub(crate) fn check_last_copy(&self) -> Result<(), Error> {
        let Some(failure) = self.copy_failure.as_ref().filter(|_| self.writes.is_some()) else {
            return Ok(());
        };
        let kept = self.step().map_or("nothing".into(), |step| format!("step {step}"));
        Err(Error::failure(format!("{failure}; the checkpoint has {kept}")))
    }

    /// What to tell the user if the latest copy is given up for this `cause`.
    pub(crate) fn failure(&self, cause: &str) -> String {
        self.writes.as_ref().map(|writes| writes.failure(&self.latest, cause)).unwrap_or_default()
    }

    /// Has the workers copy their next step and exit, if that can be saved.
    pub(crate) fn begin_stop(&mut self) {
        self.phase = Phase::Over;
        if self.writes.is_some() && self.running().next().is_some() {
            self.phase = Phase::Stopping;
            self.orders.extend((0..self.workers.len()).map(|it| (it, Order::WaitAfterCopy)));
        }
    }

    pub(crate) fn awaits_last_copy(&self) -> bool {
        self.phase == Phase::Stopping && self.running().next().is_some()
    }

    /// Whether workers have been told to exit, so that their ends are no success.
    pub(crate) fn has_stopped_workers(&self) -> bool {
        self.workers.iter().any(|it| it.is_told_to_stop)
    }

    pub(crate) fn awaits_exits(&self) -> bool {
        self.workers.iter().any(|it| it.is_told_to_stop && !it.has_ended)
    }

    /// No worker runs any more. A copy that they have completed meanwhile still counts.
    pub(crate) fn end_attempt(&mut self, now_s: f64, log: &mut EventLog) {
        let is_whole = |it: &Progress| matches!(it, Progress::Copied(_) | Progress::Absent);
        if let Some(round) = self.round.take().filter(|it| it.progress.iter().all(is_whole)) {
            self.end_round(&round, now_s, log);
        }
    }

    /// How long the workers may take to reach their next step and to copy it.
    pub(crate) fn patience_s(&self) -> f64 {
        PATIENCE_S + self.last_copy_s()
    }

    /// How long the last copy is expected to take, with the steps before it.
    pub(crate) fn last_copy_s(&self) -> f64 {
        2.0 * (self.longest_step_s + self.copy_s)
    }

    /// How long the last write is expected to take, with one that is under way before it.
    pub(crate) fn last_write_s(&self) -> f64 {
        self.write_s.map_or(WRITE_S_PER_BYTE * self.copy_bytes as f64, |write_s| 3.0 * write_s)
    }

    fn warn_once(&mut self, warning: String) {
        if !self.warned.contains(&warning) {
            stdio::warning(&warning);
            self.warned.push(warning);
        }
    }
}
