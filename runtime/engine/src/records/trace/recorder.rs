//! An agent's record of its device, which it sends to the master bit by bit.

use hetrun_core::DeviceId;
use hetrun_core::timeline::{Activity, Span, Tracks};

use super::activity;
use crate::checkpoint::saver::CompletedSave;
use crate::job::options::RunOptions;
use crate::os::clock::now_s;
use crate::protocol::{Comm, Up};

/// MPI sends a packet of this many at once. A longer one would keep the master waiting for a sender
/// that has gone to sleep.
const PACKET_SPANS: usize = 48;
/// The master has all but this much of a rank that it loses.
const SEND_INTERVAL_S: f64 = 1.0;
/// The most spans of one partial, and of one interval, for a trace and for a report alone.
const SPANS_MAX: [usize; 2] = [10_000, 3 * PACKET_SPANS];

pub(crate) struct Recorder {
    device: DeviceId,
    round: u32,
    /// The order that the worker is carrying out.
    order: Option<(Activity, Span)>,
    /// When the latest orders began, if the worker has replied to them with nothing finished.
    unfinished_since_s: Option<f64>,
    /// The chunks of the partial, which may yet be lost.
    uncommitted: Tracks,
    unsent: Tracks,
    keeps_all: bool,
    sent_s: f64,
    save_started_s: Option<f64>,
    reduce_started_s: f64,
}

impl Recorder {
    /// None if nobody wants a timeline.
    pub(crate) fn new(device: DeviceId, options: &RunOptions) -> Option<Self> {
        let keeps_all = options.trace.is_some();
        let tracks = || Tracks::new(SPANS_MAX[usize::from(!keeps_all)]);
        activity::is_wanted(options).then(|| Self {
            device,
            round: 0,
            order: None,
            unfinished_since_s: None,
            uncommitted: tracks(),
            unsent: tracks(),
            keeps_all,
            sent_s: now_s(),
            save_started_s: None,
            reduce_started_s: 0.0,
        })
    }

    pub(crate) fn begin_round(&mut self, number: u32) {
        self.round = number;
    }

    /// A new worker is being started, in place of any old one.
    pub(crate) fn start_worker(&mut self) {
        self.lose_work();
        self.begin(Activity::WorkerStart, 0, [0; 2]);
    }

    /// The worker has been given an order, for so many pairs.
    pub(crate) fn begin(&mut self, activity: Activity, pairs: u64, range: [u64; 2]) {
        let earlier_s = self.unfinished_since_s.take().filter(|_| activity == Activity::Chunk);
        let start_s = earlier_s.unwrap_or_else(now_s);
        self.order = Some((activity, Span { range, ..Span::new(start_s, start_s, pairs as f64) }));
    }

    /// The worker has replied to its order, and has `finished` these ranges of so many pairs. If it
    /// has timed the chunks in its `journal`, those times count.
    pub(crate) fn end(&mut self, journal: Vec<(Activity, Span)>, finished: &[(u64, [u64; 2])]) {
        let Some((activity, order)) = self.take_order() else {
            return journal.into_iter().for_each(|(activity, span)| self.push(activity, span));
        };
        let is_recalled = activity == Activity::Lost;
        let has_chunks = journal.iter().any(|(activity, _)| *activity == Activity::Chunk);
        let is_kept = |entry: &(Activity, Span)| !(is_recalled && entry.0 == Activity::Chunk);
        journal.into_iter().filter(is_kept).for_each(|(activity, span)| self.push(activity, span));
        if activity != Activity::Chunk {
            self.push(activity, order);
        } else if finished.is_empty() {
            self.unfinished_since_s = Some(order.start_s);
        }
        // Threads finish several ranges side by side, which are shown one after another.
        let mut start_s = if activity == Activity::Chunk { order.start_s } else { order.end_s };
        let pair_s = (order.end_s - start_s) / finished.iter().map(|it| it.0 as f64).sum::<f64>();
        for &(pairs, range) in finished.iter().filter(|_| !has_chunks) {
            let end_s = order.end_s.min(start_s + pair_s * pairs as f64);
            let span = Span::new(std::mem::replace(&mut start_s, end_s), end_s, pairs as f64);
            self.push(Activity::Chunk, Span { range, ..span });
        }
    }

    pub(crate) fn commit(&mut self) {
        self.unsent.extend(self.uncommitted.take());
    }

    /// The master has taken the partial and the order back. The worker may go on for a while.
    pub(crate) fn recall(&mut self) {
        self.lose_partial();
        self.mark(Activity::Recall);
    }

    /// The worker has failed.
    pub(crate) fn fail(&mut self) {
        self.lose_work();
        self.mark(Activity::Failure);
    }

    /// The worker is gone, and with it all that was not committed.
    pub(crate) fn lose_work(&mut self) {
        self.lose_partial();
        self.take_order().into_iter().for_each(|(activity, span)| self.push(activity, span));
    }

    /// Call it after each look at the saver, with whether a write is in flight.
    pub(crate) fn watch_save(&mut self, is_saving: bool) {
        self.save_started_s = is_saving.then(|| self.save_started_s.unwrap_or_else(now_s));
    }

    /// That write has ended, and is on disk unless it failed.
    pub(crate) fn end_save(&mut self, saved: Option<&CompletedSave>) {
        if let Some(start_s) = self.save_started_s.take() {
            let (duration_s, bytes) =
                saved.map_or((now_s() - start_s, 0), |it| (it.duration_s, it.bytes));
            self.push(Activity::Checkpoint, Span::new(start_s, start_s + duration_s, bytes as f64));
        }
    }

    pub(crate) fn begin_reduce(&mut self) {
        self.reduce_started_s = now_s();
    }

    pub(crate) fn end_reduce(&mut self) {
        self.push(Activity::Reduce, Span::new(self.reduce_started_s, now_s(), 0.0));
    }

    pub(crate) fn send_if_due(&mut self, comm: &mut Comm) {
        let is_full = self.keeps_all && self.unsent.len() >= PACKET_SPANS;
        if is_full || (!self.unsent.is_empty() && now_s() >= self.sent_s + SEND_INTERVAL_S) {
            self.send(comm);
        }
    }

    pub(crate) fn send(&mut self, comm: &mut Comm) {
        self.sent_s = now_s();
        for spans in self.unsent.take().chunks(PACKET_SPANS) {
            comm.send_up(Up::Trace(self.device, spans.into()));
        }
    }

    fn take_order(&mut self) -> Option<(Activity, Span)> {
        let (activity, Span { start_s, amount, range, .. }) = self.order.take()?;
        Some((activity, Span { range, ..Span::new(start_s, now_s(), amount) }))
    }

    fn lose_partial(&mut self) {
        self.unsent.extend(self.uncommitted.take().into_iter().map(|it| (Activity::Lost, it.1)));
        if let Some((activity @ Activity::Chunk, _)) = &mut self.order {
            *activity = Activity::Lost;
        }
    }

    fn mark(&mut self, activity: Activity) {
        let at_s = now_s();
        self.push(activity, Span::new(at_s, at_s, 0.0));
        // The rank may be next.
        self.sent_s = f64::MIN;
    }

    fn push(&mut self, activity: Activity, span: Span) {
        let tracks =
            if activity == Activity::Chunk { &mut self.uncommitted } else { &mut self.unsent };
        tracks.push(activity, Span { round: self.round, ..span });
    }
}
