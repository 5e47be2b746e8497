//! The rounds of an iterative job.

use hetrun_core::{Error, Layout, Shape};
use hetrun_device::Summary;
use serde::{Deserialize, Serialize};

use super::parts::Parts;
use super::store::Store;

/// One pass over all items, with a state that every kernel sees: centres, weights, a geometry.
///
/// A job that continues from a checkpoint begins with the round that was saved. So all that lasts
/// from one round to the next must be in the state.
#[derive(Clone, Debug)]
pub struct Round {
    pub(crate) state: Vec<u8>,
    #[doc(hidden)]
    pub header: RoundHeader,
}

/// All of a round but its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundHeader {
    /// From 1.
    pub(crate) number: u32,
    pub(crate) item_outputs: usize,
    pub(crate) is_last: bool,
    pub(crate) state_bytes: usize,
    /// Ties a checkpoint's sums to the state that they were made with. Empty in the first round,
    /// whose state is part of the job.
    pub(crate) state_fingerprint: String,
}

impl Round {
    /// A round whose `state` goes to [`Kernel::start_round`](hetrun_device::Kernel::start_round).
    pub fn new(state: Vec<u8>) -> Self {
        let (state_bytes, state_fingerprint) = (state.len(), String::new());
        Self {
            state,
            header: RoundHeader {
                number: 1,
                item_outputs: 0,
                is_last: false,
                state_bytes,
                state_fingerprint,
            },
        }
    }

    /// Each item yields so many values of its own in this round, such as a label. The kernel gives
    /// them to [`Tile::set_item`](hetrun_device::Tile::set_item). The job needs [`Job::whole_output`](crate::job::description::Job::whole_output).
    pub fn item_outputs(mut self, per_item: usize) -> Self {
        self.header.item_outputs = per_item;
        self
    }

    /// No round follows this one. The workers can then end before the reduce, which saves memory.
    pub fn last(mut self) -> Self {
        self.header.is_last = true;
        self
    }

    /// As the round after `earlier`.
    pub(crate) fn after(mut self, earlier: &Self) -> Self {
        self.header.number = earlier.header.number + 1;
        self.header.state_fingerprint = fingerprint(&self.state);
        self
    }
}

impl RoundHeader {
    /// The job's layout in this round.
    pub(crate) fn layout(&self, job: &Layout) -> Layout {
        let fold = job.shape.fold_in(self.number);
        Layout { shape: Shape { item_outputs: self.item_outputs, fold, ..job.shape }, ..*job }
    }
}

pub fn fingerprint(bytes: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))
}

/// The latest round in a checkpoint, for [`App::check_saved_round`](crate::job::app::App::check_saved_round).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SavedRound {
    /// The round's number, from 2. The first round is part of the job, and is never saved.
    pub number: u32,
    /// Its state.
    pub state: Vec<u8>,
    /// Whether a job has gone on from this round and ended with [`Error::diverged`].
    pub has_diverged: bool,
}

/// What a round has given, for [`App::next_round`](crate::job::app::App::next_round).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RoundResult<'a> {
    /// The round's number, from 1.
    pub number: u32,
    /// Its state.
    pub state: &'a [u8],
    /// Its outputs. Empty in a job with a store, which uses [`Self::read_sum`].
    pub sum: &'a [f64],
    /// The outputs of its items, in their order. Empty unless the round asked for them.
    pub item_outputs: &'a [f64],
    /// The job's store, if it has one. None also if a GPU keeps the store and the gradient, and so
    /// leaves the step to the model's [`Optimiser`](hetrun_device::Optimiser). That never happens in a
    /// round that is marked as the [last](Round::last).
    pub store: Option<&'a Store>,
    pub(crate) parts: Option<&'a Parts>,
    /// If a GPU keeps the gradient: what it has told of the round, and the gradient's outputs.
    pub(crate) kept: Option<(&'a Summary, usize)>,
}

impl RoundResult<'_> {
    /// Copies the outputs from `first` on. In a job with a store, one that passes the bound is NaN.
    /// A gradient that a GPU keeps cannot be read.
    pub fn read_sum(&self, first: usize, sums: &mut [f64]) -> Result<(), Error> {
        if let Some(parts) = self.parts {
            return parts.read(first, sums);
        }
        let (all, start) = self.kept.map_or((self.sum, 0), |(kept, start)| (&kept.rest, start));
        let own = first.checked_sub(start).and_then(|first| all.get(first..)?.get(..sums.len()));
        own.map(|own| sums.copy_from_slice(own))
            .ok_or(Error::failure("the app reads beyond its outputs"))
    }

    /// In a job with a store, the length of the gradient: the first outputs, one for each weight.
    pub fn gradient_norm(&self) -> Result<f64, Error> {
        match (self.kept, self.parts.zip(self.store)) {
            (Some((kept, _)), _) => Ok(kept.norm),
            (_, Some((parts, store))) => parts.norm(store.size.shared_values),
            _ => Err(Error::failure("the app asks for a gradient, but has no store")),
        }
    }
}
