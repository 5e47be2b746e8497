//! A rank's side of the balancing: the tasks that wait for its slots, and what it owes the master.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The backlog is as many tasks as have ended in this time.
const SPAN: Duration = Duration::from_millis(40);
/// A task that has waited this long goes back to the master, since another rank may be free.
const WAIT_MAX: Duration = Duration::from_millis(80);
/// While tasks are waiting, ends are reported together.
const REPORT_INTERVAL: Duration = Duration::from_millis(10);

/// What a rank tells the master of its tasks, each of which ends with an `E`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Progress<E> {
    /// Each with its row and its device.
    pub(super) ended: Vec<(u32, usize, E)>,
    /// Rows that were not started, and will not be.
    pub(super) returned: Vec<u32>,
    /// How many tasks the rank would like to have waiting.
    pub(super) backlog: usize,
}

pub(super) struct Backlog<T, E> {
    /// Each with the time at which it came.
    pub(super) waiting: VecDeque<(T, Instant)>,
    /// When the latest tasks have ended.
    ends: VecDeque<Instant>,
    ended: Vec<(u32, usize, E)>,
    returned: Vec<u32>,
    pub(super) reported: Instant,
}

impl<T, E> Backlog<T, E> {
    pub(super) fn new() -> Self {
        Self {
            waiting: VecDeque::new(),
            ends: VecDeque::new(),
            ended: Vec::new(),
            returned: Vec::new(),
            reported: Instant::now(),
        }
    }

    pub(super) fn handle_grant(&mut self, tasks: Vec<T>) {
        let now = Instant::now();
        self.waiting.extend(tasks.into_iter().map(|task| (task, now)));
    }

    pub(super) fn handle_end(&mut self, row: u32, device: usize, end: E) {
        self.ended.push((row, device, end));
        self.ends.push_back(Instant::now());
    }

    /// Gives up the tasks that have waited too long.
    pub(super) fn return_stale(&mut self, row: impl Fn(T) -> u32) {
        let stale = self.waiting.iter().take_while(|(_, came)| came.elapsed() > WAIT_MAX).count();
        self.returned.extend(self.waiting.drain(..stale).map(|(task, _)| row(task)));
    }

    pub(super) fn return_all(&mut self, row: impl Fn(T) -> u32) {
        self.returned.extend(self.waiting.drain(..).map(|(task, _)| row(task)));
    }

    /// What to tell the master now, if anything.
    pub(super) fn poll_report(&mut self) -> Option<Progress<E>> {
        let has_news = !self.ended.is_empty() || !self.returned.is_empty();
        if !has_news || (!self.waiting.is_empty() && self.reported.elapsed() <= REPORT_INTERVAL) {
            return None;
        }
        self.reported = Instant::now();
        self.ends.drain(..self.ends.partition_point(|end| self.reported - *end >= SPAN));
        Some(Progress {
            ended: std::mem::take(&mut self.ended),
            returned: std::mem::take(&mut self.returned),
            backlog: self.ends.len(),
        })
    }
}
