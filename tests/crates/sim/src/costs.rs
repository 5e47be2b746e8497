//! Items that differ in cost, in the ways that users' items do.

use rand::Rng;
use rand::rngs::SmallRng;

use crate::random::log_uniform;

/// How the costs of a job's items are arranged.
#[derive(Clone, Copy, Debug)]
pub enum CostPattern {
    /// Free items on one side of a point, and costly ones on the other.
    Cliff,
    /// Costs that grow or fall steadily.
    Ramp,
    /// A few runs of costly items among cheap ones.
    Clusters,
    /// A Pareto law of shape 1.1.
    HeavyTail,
}

impl CostPattern {
    /// Every pattern.
    pub const ALL: [Self; 4] = [Self::Cliff, Self::Ramp, Self::Clusters, Self::HeavyTail];

    /// The costs of so many `items`, which add up to `total`.
    pub(crate) fn draw(self, rng: &mut SmallRng, items: usize, total: f64) -> Vec<f64> {
        let cheap = log_uniform(rng, 1e-7..1e-2);
        let mut costs = vec![cheap; items];
        match self {
            Self::Cliff => costs[..log_uniform(rng, 1.0..items as f64) as usize].fill(1.0),
            Self::Ramp => {
                let power = rng.random_range(1..5);
                let cost = |item: usize| cheap + (item as f64 / items as f64).powi(power);
                costs = (0..items).map(cost).collect();
            }
            Self::Clusters => {
                for _ in 0..rng.random_range(1..5) {
                    let length = log_uniform(rng, 1.0..2.0 + items as f64 / 10.0) as usize;
                    let first = rng.random_range(0..=items - length);
                    costs[first..][..length].fill(log_uniform(rng, 0.1..1.0));
                }
            }
            Self::HeavyTail => costs.fill_with(|| (1.0 - rng.random::<f64>()).powf(-1.0 / 1.1)),
        }
        if rng.random() {
            costs.reverse();
        }
        let scale = total / costs.iter().sum::<f64>();
        costs.into_iter().map(|cost| cost * scale).collect()
    }
}
