//! What the master and a GPU's worker tell each other about training on the device.

use serde::{Deserialize, Serialize};

/// Has a GPU compute a whole round, and keep the store and the gradient to itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Keep {
    /// Whether it has kept the round before, and begins with that round's step. Otherwise it begins
    /// with the master's store.
    pub follows_on: bool,
    /// What it gives the host at the round's end.
    pub returns: Returns,
}

/// See [`Keep::returns`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Returns {
    /// Only a [`Summary`].
    Summary,
    /// Also the store that the round began with.
    Store,
    /// The store and the gradient, so that the master can take the step.
    All,
}

/// What the master needs of a round whose gradient stays on the device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The length of the gradient.
    pub norm: f64,
    /// The outputs after the gradient, such as the loss.
    pub rest: Vec<f64>,
}

/// What a model's hand-over has put into the partial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Handed {
    /// Its sums, as any device does.
    Sums,
    /// Nothing, since the device keeps them. It has only a part of the round, or has lost the store.
    Nothing,
    /// Nothing, and the device has the whole round.
    Summary(Summary),
    /// The sums of a whole round that the device had kept.
    KeptSums,
}

/// What a GPU that has room for the store says of each hand-over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// What the partial has got.
    pub handed: Handed,
    /// How long it would take to compute a whole round, by its passes in this one.
    pub round_s: Option<f64>,
}
