//! The master's part of Lloyd's algorithm: from one round's sums to the next round's state.
//!
//! When to stop, what counts as an iteration and where an empty cluster goes all follow
//! scikit-learn, so that the same start gives the same result.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::metric::{distance, nearest};
use super::rows::Rows;
use super::state::{State, Step};

/// A row whose squared distance is this small beside its own square is on its centre, but for
/// the rounding of the mean.
const COINCIDENCE: f64 = 1e-26;

pub struct Lloyd {
    pub iterations_max: u32,
    /// The centres have converged once their squared moves add up to no more than this.
    pub shift_max: f64,
}

/// Each cluster's rows, less the origin, added up.
pub struct Clusters {
    pub totals: Vec<f64>,
    pub sizes: Vec<f64>,
}

impl Lloyd {
    /// `distances` are the item outputs of a [`Step::Refill`].
    pub fn advance(&self, state: State, sum: &[f64], distances: &[f64], rows: &Rows) -> State {
        let mut clusters = Clusters::new(&state, sum);
        let has_empty = clusters.sizes.contains(&0.0);
        if has_empty && state.step == Step::Update {
            return State { step: Step::Refill, ..state };
        }
        let has_refilled = has_empty && clusters.refill(&state, distances, rows);

        let (width, mut centres) = (state.sums.width, state.centres.clone());
        let totals = clusters.totals.chunks(width).zip(&clusters.sizes);
        for (centre, (totals, &size)) in centres.chunks_mut(width).zip(totals) {
            if size > 0.0 {
                centre.iter_mut().zip(totals).for_each(|(value, total)| *value = total / size);
            }
        }
        // Sums in another order move the centres in their last bits although no label changes.
        let checksum = (!has_refilled).then_some(sum[state.sums.checksum_at()] as u64);
        let has_converged = checksum.is_some() && checksum == state.checksum
            || distance(&centres, &state.centres) <= self.shift_max;
        let iterations = state.iterations + 1;
        let is_last = has_converged || iterations >= self.iterations_max;
        let step = if is_last { Step::Finish } else { Step::Update };
        State { step, iterations, has_converged, checksum, centres, ..state }
    }
}

impl Clusters {
    pub fn new(state: &State, sum: &[f64]) -> Self {
        let (sums, factors) = (&state.sums, state.factors());
        let mut totals = Vec::with_capacity(state.centres.len());
        for cluster in sum[..sums.sizes_at()].chunks(sums.stride()) {
            if !sums.is_exact {
                totals.extend_from_slice(cluster);
                continue;
            }
            totals.extend(factors.iter().enumerate().map(|(column, &factor)| {
                sums.value(cluster[column..].iter().copied().step_by(sums.width), factor)
            }));
        }
        Self { totals, sizes: sum[sums.sizes_at()..][..sums.clusters].to_vec() }
    }

    /// Moves the rows that are farthest from their centres into the empty clusters, one into
    /// each, and tells whether any could be moved. A cluster keeps its last row.
    fn refill(&mut self, state: &State, distances: &[f64], rows: &Rows) -> bool {
        let (width, clusters) = (state.sums.width, state.sums.clusters);
        let mut empty: Vec<_> = (0..clusters).rev().filter(|&c| self.sizes[c] == 0.0).collect();
        let wanted = empty.len();
        // Each cluster takes one row or withholds one, so that many candidates are enough.
        for row in farthest(distances, clusters) {
            hetrun::cancellation_point();
            let values = rows.centred(row, &state.origin);
            let square: f64 = values.iter().map(|value| value * value).sum();
            let Some(from) = nearest(&values, &state.centres) else { continue };
            if self.sizes[from] < 2.0 || distances[row] <= COINCIDENCE * square {
                continue;
            }
            let Some(to) = empty.pop() else { break };
            for (column, value) in values.iter().enumerate() {
                self.totals[from * width + column] -= value;
                self.totals[to * width + column] = *value;
            }
            self.sizes[from] -= 1.0;
            self.sizes[to] = 1.0;
        }
        empty.len() < wanted
    }
}

/// The `count` rows of the greatest distances, the farthest first, and of equals the earliest.
fn farthest(distances: &[f64], count: usize) -> impl Iterator<Item = usize> {
    let mut heap = BinaryHeap::with_capacity(count);
    for (row, distance) in distances.iter().enumerate().filter(|(_, distance)| **distance > 0.0) {
        // Positive numbers sort as their bit patterns do.
        let entry = (Reverse(distance.to_bits()), row);
        if heap.len() < count {
            heap.push(entry);
        } else if let Some(mut nearest) = heap.peek_mut().filter(|nearest| entry < **nearest) {
            *nearest = entry;
        }
    }
    heap.into_sorted_vec().into_iter().map(|(_, row)| row)
}
