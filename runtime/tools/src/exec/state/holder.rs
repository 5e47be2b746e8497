//! A rank's side of one worker's state: it answers the worker, and writes the worker's copies.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Instant;

use hetrun_engine::job::options::RunOptions;

use super::folder::{FilePart, Inheritance, StoredSegment};
use super::messages::{Answer, Call, Copied, INHERITED, Order, Report, Request, Segment};
use super::slots::Slots;
use crate::exec::worker_socket::Caller;

/// What happens to the worker's next step.
#[derive(Clone, Copy, Default)]
enum Gate {
    #[default]
    Open,
    Held,
    Ordered {
        after: Option<u64>,
        slot: usize,
    },
    Copying {
        call: Call,
        slot: usize,
        since: Instant,
    },
    Stopped,
}

/// What is known of one start of the worker.
#[derive(Default)]
struct Attempt {
    resumes_from: Option<usize>,
    /// The process that has restored the state.
    caller: Option<Caller>,
    gate: Gate,
    /// A step that has not been answered.
    waiting: Option<Call>,
    passed: Option<Call>,
    waits_after_copy: bool,
    is_waiting_after_copy: bool,
    answered: Option<Instant>,
    longest_step_s: f64,
}

pub(crate) struct Holder<'a> {
    slots: Slots<'a>,
    inherited: Option<(PathBuf, Inheritance)>,
    attempt: Attempt,
    writing: Option<JoinHandle<io::Result<Vec<StoredSegment>>>>,
    reports: Vec<Report>,
}

impl<'a> Holder<'a> {
    /// For one of so many workers on its node.
    pub(crate) fn new(options: &'a RunOptions, node_workers: usize) -> Self {
        Self {
            slots: Slots::new(options, node_workers),
            inherited: None,
            attempt: Attempt::default(),
            writing: None,
            reports: Vec::new(),
        }
    }

    /// Whether the worker has saved, and has been told to exit.
    pub(crate) fn has_stopped(&self) -> bool {
        matches!(self.attempt.gate, Gate::Stopped)
    }

    pub(crate) fn take_reports(&mut self) -> Vec<Report> {
        if let Some(thread) = self.writing.take_if(|thread| thread.is_finished()) {
            let written = thread.join().expect("a panic aborts the job");
            self.reports.push(Report::Written(written.map_err(|cause| cause.to_string())));
        }
        std::mem::take(&mut self.reports)
    }

    pub(crate) fn handle_order(&mut self, order: Order) {
        match order {
            Order::Inherit(folder, state) => self.inherited = Some((folder.into(), state)),
            Order::Resume(slot) => {
                self.attempt = Attempt { resumes_from: slot, ..Attempt::default() }
            }
            Order::Hold => {
                self.attempt.gate = Gate::Held;
                let passed = self.attempt.passed.filter(|call| call.is_in_step);
                self.reports.push(Report::Passed(passed.map(|call| call.step)));
            }
            Order::Copy { after, slot } => {
                self.attempt.gate = Gate::Ordered { after, slot };
                self.decide();
            }
            Order::WaitAfterCopy => self.attempt.waits_after_copy = true,
            Order::Release => self.release(Answer::GoOn),
            Order::Stop => {
                self.attempt.gate = Gate::Stopped;
                self.release(Answer::Stop);
            }
            Order::Write { slot, folder } => {
                if let Err(cause) = self.start_write(slot, folder.into()) {
                    self.reports.push(Report::Written(Err(cause.to_string())));
                }
            }
        }
    }

    pub(in crate::exec) fn handle_request(&mut self, caller: Caller, request: Request) {
        let refuse = |why: &str| caller.answer(&Answer::Error(why.into()), None);
        match (request, self.attempt.gate) {
            (Request::Restore, _) if self.attempt.caller.is_some() => {
                refuse("a worker can have only one Checkpoint, and can restore it only once")
            }
            (Request::Restore, _) => {
                self.restore(&caller);
                (self.attempt.caller, self.attempt.answered) = (Some(caller), Some(Instant::now()));
                self.reports.push(Report::Joined);
            }
            (Request::Refuse(why), _) => {
                self.reports.push(Report::Refused(why));
                caller.answer(&Answer::GoOn, None);
            }
            _ if self.attempt.caller.as_ref() != Some(&caller) => {
                refuse("only the process that has restored a Checkpoint can save it")
            }
            (Request::Prepare(bytes), _) => {
                // If this fails, so does the copy, which then says why.
                let _ = self.slots.prepare(bytes);
                self.answer(Answer::GoOn);
            }
            (Request::Step(call), Gate::Copying { slot, .. }) => {
                // The script has caught an interrupt that came in mid-copy.
                self.end_copy(slot, Err("it was interrupted".into()));
                self.handle_step(call);
            }
            (Request::Step(call), _) => self.handle_step(call),
            (Request::Begin(bytes), Gate::Copying { slot, .. }) => {
                self.reports.push(Report::Begun);
                match self.slots.open(slot, bytes) {
                    Ok(slot) => caller.answer(&Answer::Copy, Some(&slot.file)),
                    Err(cause) => refuse(&cause.to_string()),
                }
            }
            (Request::End(segments), Gate::Copying { slot, .. }) => {
                self.attempt.is_waiting_after_copy = self.attempt.waits_after_copy;
                self.end_copy(slot, segments);
                if !self.attempt.is_waiting_after_copy {
                    self.answer(Answer::GoOn);
                }
            }
            (Request::Begin(_) | Request::End(_), _) => refuse("no copy is under way"),
        }
    }

    fn restore(&self, caller: &Caller) {
        let index = self.attempt.resumes_from;
        let slot = index.and_then(|index| self.slots.both.get(index)?.as_ref());
        match (slot, self.inherited.as_ref().filter(|_| index == Some(INHERITED))) {
            (Some(slot), _) => {
                let answer = Answer::InMemory { step: slot.step, segments: &slot.segments };
                caller.answer(&answer, Some(&slot.file));
            }
            (None, Some((folder, state))) => match File::open(folder) {
                Ok(folder) => caller.answer(&Answer::OnDisk(state), Some(&folder)),
                Err(cause) => {
                    let why = format!("cannot read {}: {cause}", folder.display());
                    caller.answer(&Answer::Error(why), None);
                }
            },
            (None, None) => caller.answer(&Answer::GoOn, None),
        }
    }

    fn handle_step(&mut self, call: Call) {
        let step_s = self.attempt.answered.map_or(0.0, |since| since.elapsed().as_secs_f64());
        if step_s >= 1.1 * self.attempt.longest_step_s {
            self.attempt.longest_step_s = step_s;
            self.reports.push(Report::Pace(step_s));
        }
        self.attempt.waiting = Some(call);
        self.decide();
    }

    /// Answers the step that waits, if the gate allows.
    fn decide(&mut self) {
        let Some(call) = self.attempt.waiting else { return };
        match self.attempt.gate {
            Gate::Held | Gate::Copying { .. } => {}
            Gate::Open if call.is_forced => self.reports.push(Report::Wanted),
            Gate::Ordered { after, slot } if !call.is_in_step || Some(call.step) > after => {
                self.attempt.gate = Gate::Copying { call, slot, since: Instant::now() };
                self.release(Answer::Copy);
            }
            Gate::Open | Gate::Ordered { .. } => self.release(Answer::GoOn),
            Gate::Stopped => self.release(Answer::Stop),
        }
    }

    fn release(&mut self, answer: Answer<'_>) {
        let call = self.attempt.waiting.take();
        self.attempt.passed = call.or(self.attempt.passed);
        if std::mem::take(&mut self.attempt.is_waiting_after_copy) || call.is_some() {
            self.answer(answer);
        }
    }

    fn answer(&mut self, answer: Answer<'_>) {
        self.attempt.caller.iter().for_each(|caller| caller.answer(&answer, None));
        self.attempt.answered = Some(Instant::now());
    }

    fn end_copy(&mut self, index: usize, segments: Result<Vec<Segment>, String>) {
        let Gate::Copying { call, since, .. } = std::mem::take(&mut self.attempt.gate) else {
            return;
        };
        let copied = segments.and_then(|segments| {
            let slot = self.slots.both[index].as_mut().ok_or("it has no slot")?;
            let bytes = segments.iter().fold(0, |sum, it| it.bytes.saturating_add(sum));
            (slot.step, slot.segments) = (call.step, segments);
            let is_waiting = self.attempt.is_waiting_after_copy;
            Ok(Copied { call, bytes, duration_s: since.elapsed().as_secs_f64(), is_waiting })
        });
        self.reports.push(Report::Copied(copied));
    }

    fn start_write(&mut self, index: usize, folder: PathBuf) -> io::Result<()> {
        let slot = self.slots.both.get(index).cloned().flatten();
        let inherited = self.inherited.clone();
        let write = move || match (slot, inherited) {
            (Some(slot), _) => {
                let store = |Segment { name, offset, bytes }: Segment| {
                    FilePart { file: &slot.file, offset, bytes }.store(&name, &folder)
                };
                slot.segments.iter().cloned().map(store).collect()
            }
            (None, Some((source, state))) => store_again(&source, &state, &folder),
            (None, None) => Err(ErrorKind::NotFound.into()),
        };
        self.writing = Some(std::thread::Builder::new().spawn(write)?);
        Ok(())
    }
}

/// For a worker that has ended without a step, while others go on.
fn store_again(
    source: &Path,
    state: &Inheritance,
    folder: &Path,
) -> io::Result<Vec<StoredSegment>> {
    let store = |StoredSegment { name, file, bytes }: &StoredSegment| {
        FilePart { file: &File::open(source.join(file))?, offset: 0, bytes: *bytes }
            .store(name, folder)
    };
    state.segments.iter().map(store).collect()
}
