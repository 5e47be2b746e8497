//! All that lasts from one round to the next, which workers get and checkpoints keep.

use hetrun::Error;
use serde::{Deserialize, Serialize};

use super::sampler::Sampler;
use super::sums::Sums;

/// What a round is for. Each assigns every row to its nearest centre. Checkpoints hold a step's
/// number, so a new step goes last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Sums each cluster's rows.
    Update,
    /// The same again, after a cluster came out empty. Each row also yields its squared distance.
    Refill,
    /// Finds the inertia of the final centres. Each row may yield its label.
    Finish,
    /// Sums the rows of each candidate centre, finds the inertia, and draws further candidates.
    Seed(Seeding),
}

/// How far the [seeding](super::seeding) has come. The state's centres are its candidates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seeding {
    /// How many centres are wanted.
    pub clusters: usize,
    /// The rounds before this one.
    pub rounds: u32,
    /// The first so many candidates are the best centres so far. The others were drawn last.
    pub best_count: usize,
    /// The inertia of those best centres is at most this.
    pub best_inertia: f64,
    /// The rate at which the others were drawn, or 0 if some that were drawn have been lost.
    pub drawn_rate: f64,
    /// This round's draw.
    pub sampler: Sampler,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    pub step: Step,
    /// How often the centres have been updated.
    pub iterations: u32,
    pub has_converged: bool,
    /// Of the labels that gave these centres.
    pub checksum: Option<u64>,
    pub sums: Sums,
    /// See [`Statistics`](super::statistics::Statistics) for these two.
    pub origin: Vec<f64>,
    pub reach: Vec<f64>,
    /// Less the origin, one after the other.
    pub centres: Vec<f64>,
}

impl State {
    pub fn to_bytes(&self) -> Vec<u8> {
        bincode::serde::encode_to_vec(self, bincode::config::standard()).expect("it is plain data")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let decoded = bincode::serde::decode_from_slice(bytes, bincode::config::standard());
        decoded
            .map(|(state, _)| state)
            .map_err(|cause| Error::failure(format!("the round's state: {cause}")))
    }

    /// How many centres the job is to find.
    pub fn final_clusters(&self) -> usize {
        match self.step {
            Step::Seed(seeding) => seeding.clusters,
            _ => self.sums.clusters,
        }
    }

    pub fn sampler(&self) -> Option<&Sampler> {
        match &self.step {
            Step::Seed(seeding) => Some(&seeding.sampler),
            _ => None,
        }
    }

    /// The outputs that the round adds to, which are the first of the job's.
    pub fn outputs(&self) -> usize {
        self.sums.outputs() + self.sampler().map_or(0, |sampler| sampler.outputs(&self.sums))
    }

    /// The sum of the squared distances, from the `sum` of a round that finds it.
    pub fn inertia(&self, sum: &[f64]) -> f64 {
        let digits = &sum[self.sums.inertia_at()..self.sums.outputs()];
        self.sums.value(digits.iter().copied(), self.inertia_factor())
    }

    #[inline(always)]
    pub fn centre(&self, label: usize) -> &[f64] {
        &self.centres[label * self.sums.width..][..self.sums.width]
    }

    /// How far any row or centre is from the origin, in any one column.
    pub fn extent(&self) -> f64 {
        self.reach.iter().chain(&self.centres).fold(0.0, |most, value| value.abs().max(most))
    }

    /// What each coordinate is multiplied by before it is summed.
    pub fn factors(&self) -> Vec<f64> {
        self.reach.iter().map(|&reach| self.sums.factor(reach)).collect()
    }

    /// What a squared distance is multiplied by before it is summed.
    pub fn inertia_factor(&self) -> f64 {
        let span = 2.0 * self.extent();
        // The doubling leaves room for rounding.
        self.sums.factor(2.0 * span * span * self.sums.width as f64)
    }
}
