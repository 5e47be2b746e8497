//! Heartbeats between the master and each other rank. Without them, a node that goes silent
//! would hang the job: MPI waits for it for ever.

use crate::os::clock::Clock;

/// The timeout until the run options are known.
const TIMEOUT_DEFAULT_S: f64 = 30.0;
const BEAT_INTERVAL_MAX_S: f64 = 2.0;
/// The other ranks wait this many times as long as the master, so that it names the cause first.
const FOLLOWER_PATIENCE: f64 = 1.5;

/// When one rank last heard from each of its peers.
pub(crate) struct Heartbeat {
    clock: Clock,
    pub(super) timeout_s: f64,
    /// Whether the link is a library's, on which beats are sent during one sum at most.
    pub(super) is_silent: bool,
    patience: f64,
    beaten_s: f64,
    /// By rank, for the peers from which more is expected.
    heard_s: Vec<Option<f64>>,
}

impl Heartbeat {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let is_peer = |other: usize| (rank == 0) != (other == 0);
        Self {
            clock: Clock::start(),
            timeout_s: TIMEOUT_DEFAULT_S,
            is_silent: false,
            patience: if rank == 0 { 1.0 } else { FOLLOWER_PATIENCE },
            beaten_s: 0.0,
            heard_s: (0..size).map(|other| is_peer(other).then_some(0.0)).collect(),
        }
    }

    /// Expects and sends no beats. A library caller's ranks may be busy with other things for hours.
    pub(super) fn silent(size: usize) -> Self {
        Self { heard_s: vec![None; size], is_silent: true, ..Self::new(0, 0) }
    }

    /// For a library's sum, in which no rank but the master gives up on another.
    pub(super) fn for_one_sum(rank: usize, size: usize, timeout_s: f64) -> Self {
        let patience = if rank == 0 { 1.0 } else { f64::INFINITY };
        Self { timeout_s, patience, is_silent: true, ..Self::new(rank, size) }
    }

    pub(super) fn hear(&mut self, rank: usize) {
        self.heard_s[rank] = self.heard_s[rank].map(|_| self.clock.now_s());
    }

    /// Expects nothing more from `rank`.
    pub(super) fn forget(&mut self, rank: usize) {
        self.heard_s[rank] = None;
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.heard_s.len()).filter(|rank| self.heard_s[*rank].is_some())
    }

    /// If it is time for a beat, returns the peers that have gone silent, and forgets them.
    pub(super) fn tick(&mut self) -> Option<Vec<usize>> {
        let (now_s, timeout_s) = (self.clock.now_s(), self.patience * self.timeout_s);
        if now_s < self.beaten_s + BEAT_INTERVAL_MAX_S.min(self.timeout_s / 10.0) {
            return None;
        }
        self.beaten_s = now_s;
        let silent_for = |time_s: f64| {
            let is_silent =
                |rank: &usize| self.heard_s[*rank].is_some_and(|at| now_s - at > time_s);
            self.peers().filter(is_silent).collect::<Vec<_>>()
        };
        // The ranks of one node fall silent together, but their last packets came a little apart.
        let lost =
            if silent_for(timeout_s).is_empty() { Vec::new() } else { silent_for(0.7 * timeout_s) };
        lost.iter().for_each(|rank| self.forget(*rank));
        Some(lost)
    }
}
