//! Follows a job's store while one GPU keeps it, and takes the steps there.
//!
//! The master's own store then belongs to an earlier round. The GPU returns its store from time to
//! time, into slots that nothing else uses, and the master copies it only once it is whole. If the
//! GPU loses its store, the job goes back to the master's.

mod policy;

use std::sync::Arc;
use std::time::Instant;

use hetrun_core::{DeviceId, Supervision};
use hetrun_device::{Handed, Keep, Receipt, Returns, Summary};

pub(super) use self::policy::SharedRound;
use self::policy::{KeptRound, Policy};
use crate::job::options::RunOptions;
use crate::job::round::Round;
use crate::worker::local_output::Address;

/// What has come of a round of a job with a store.
pub(super) enum Verdict {
    /// The local outputs hold its sums.
    Summed,
    /// The GPU holds them.
    Kept(Summary),
    /// They are lost, and so are the steps since the master's store.
    Lost,
}

/// A round, and when it began.
#[derive(Clone)]
pub(super) struct Begun {
    pub(super) round: Arc<Round>,
    pub(super) at: Instant,
}

pub(super) struct Keeping {
    /// For the current round.
    pub(super) order: Option<(DeviceId, Keep)>,
    /// The round that the master's store belongs to.
    pub(super) stored: Begun,
    /// The latest two rounds. A rank that stops may not have heard of the last.
    latest: [Begun; 2],
    /// The latest of each GPU that has room for the store, in this round.
    receipts: Vec<(DeviceId, Receipt)>,
    /// Whether the keeper has held back any sums in this round.
    has_held_back: bool,
    /// Where a store lies that has come back, and the number of its round.
    returned: Option<(u32, Address)>,
    /// The rounds that have been begun once more.
    pub(super) repeated_rounds: u32,
    /// Set if the master cannot read what a GPU returns.
    pub(super) is_off: bool,
    /// Whether the keeper is to give up the store, so that its worker can be replaced.
    is_recalled: bool,
    policy: Policy,
}

impl Keeping {
    pub(super) fn new(first_round: &Arc<Round>, options: &RunOptions) -> Self {
        let stored = Begun { round: Arc::clone(first_round), at: Instant::now() };
        let longest_s = |supervision: Supervision| supervision.partial_age_max_s;
        Self {
            order: None,
            latest: [stored.clone(), stored.clone()],
            stored,
            receipts: Vec::new(),
            has_held_back: false,
            returned: None,
            repeated_rounds: 0,
            is_off: false,
            is_recalled: false,
            policy: Policy::new(
                longest_s(Supervision::default()),
                longest_s(options.supervision()),
            ),
        }
    }

    /// Whether the master's store is behind the current round.
    pub(super) fn lags(&self) -> bool {
        self.stored.round.header.number != self.latest[1].round.header.number
    }

    /// Whether the round that has been planned last begins with a step on the GPU.
    pub(super) fn follows_on(&self) -> bool {
        self.order.is_some_and(|(_, keep)| keep.follows_on)
    }

    /// Call this as `round` is announced.
    pub(super) fn begin(&mut self, round: &Arc<Round>) {
        let begun = Begun { round: Arc::clone(round), at: Instant::now() };
        if !self.follows_on() {
            (self.stored, self.latest[1]) = (begun.clone(), begun.clone());
            // The master takes the last step.
            self.order = self.order.filter(|_| !round.header.is_last);
        }
        self.latest = [self.latest[1].clone(), begun];
        (self.receipts, self.has_held_back, self.returned) = Default::default();
    }

    /// Has `device` keep the store from the next round on, or no device.
    pub(super) fn entrust(&mut self, device: Option<DeviceId>) {
        let keep = Keep { follows_on: false, returns: Returns::Summary };
        self.order = device.filter(|_| !self.is_off).map(|device| (device, keep));
    }

    /// Takes the store from `device` after this round, if that keeps it.
    pub(super) fn recall(&mut self, device: DeviceId) {
        self.is_recalled |= self.order.is_some_and(|(keeper, _)| keeper == device);
    }

    pub(super) fn note_receipt(&mut self, device: DeviceId, receipt: Receipt) {
        self.has_held_back |= receipt.handed == Handed::Nothing;
        self.receipts.retain(|(other, _)| *other != device);
        self.receipts.push((device, receipt));
    }

    pub(super) fn note_return(&mut self, round: u32, place: Address) {
        self.returned = Some((round, place));
    }

    fn keepers_receipt(&self) -> Option<&Receipt> {
        let (keeper, _) = self.order?;
        self.receipts.iter().find(|(device, _)| *device == keeper).map(|(_, receipt)| receipt)
    }

    /// Of a round whose units are all committed.
    pub(super) fn verdict(&self) -> Verdict {
        match self.keepers_receipt().map(|receipt| &receipt.handed) {
            Some(Handed::Summary(summary)) => Verdict::Kept(summary.clone()),
            Some(Handed::KeptSums) => Verdict::Summed,
            // A new worker had neither the store nor the first part of the gradient.
            _ if self.follows_on() || self.has_held_back => Verdict::Lost,
            _ => Verdict::Summed,
        }
    }

    /// A store that has come back and is newer than the master's, with its round.
    pub(super) fn take_returned(&mut self) -> Option<(Begun, Address)> {
        let (number, place) = self.returned.take()?;
        let begun = self.latest.iter().rfind(|begun| begun.round.header.number == number)?;
        (number > self.stored.round.header.number).then(|| (begun.clone(), place))
    }

    /// Of the GPUs that `may_keep` the store, the one that would have computed this round soonest, and its time.
    pub(super) fn fastest(&self, may_keep: impl Fn(DeviceId) -> bool) -> Option<(DeviceId, f64)> {
        let timed = self.receipts.iter().filter_map(|(device, it)| Some((*device, it.round_s?)));
        timed.filter(|(device, _)| may_keep(*device)).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Plans the round after one whose step the master has taken.
    pub(super) fn after_shared(&mut self, round: SharedRound) {
        // A GPU that has just given up the store has shown nothing about sharing.
        let keeper = if self.follows_on() { None } else { self.policy.after_shared(round) };
        let is_recalled = std::mem::take(&mut self.is_recalled);
        self.entrust(keeper.filter(|_| !is_recalled));
    }

    /// Plans the round after one whose step is left to the GPU. That round may be the `last`.
    pub(super) fn after_kept(&mut self, is_last: bool, has_help: bool) {
        let round = KeptRound {
            computing_s: self.keepers_receipt().and_then(|it| it.round_s).unwrap_or(0.0),
            lag: self.latest[1].round.header.number + 1 - self.stored.round.header.number,
            age_s: self.stored.at.elapsed().as_secs_f64(),
            has_help,
        };
        let returns =
            if is_last || self.is_recalled { Returns::All } else { self.policy.after_kept(round) };
        self.order = self.order.map(|(device, _)| (device, Keep { follows_on: true, returns }));
    }

    /// Plans the return to the master's store, and tells by how many steps that is behind.
    pub(super) fn after_loss(&mut self) -> u32 {
        let lag = self.latest[1].round.header.number - self.stored.round.header.number;
        self.policy.after_loss();
        self.repeated_rounds += lag + 1;
        // This round is shared, so that the job gets on however often workers fail.
        self.order = None;
        lag
    }
}
