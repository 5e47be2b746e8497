//! Ward's method: merges the two clusters whose union adds least to the inertia, again and again.
//!
//! Among many clusters, each looks for a partner only in its own leaves of a few random projection
//! trees. The time therefore grows with the number of clusters, and not with its square.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rayon::prelude::*;

use super::metric::{distance, random};

const TREES: usize = 8;
/// The most clusters in a leaf.
const LEAF_MAX: usize = 64;

/// Clusters, each as the mean and the number of its rows.
pub struct Means {
    pub width: usize,
    /// One after the other.
    pub values: Vec<f64>,
    pub sizes: Vec<f64>,
}

/// One division of the clusters into leaves.
struct Tree {
    leaves: Vec<Vec<usize>>,
    leaf_of: Vec<usize>,
}

/// A cluster's best partner. The bits of costs, which are not negative, are in the costs' order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    cost_bits: u64,
    cluster: usize,
    partner: usize,
    /// The size of their union. If it has changed, one of the two has grown since.
    size: u64,
}

struct Merger<'a> {
    means: &'a mut Means,
    trees: Vec<Tree>,
    /// The cluster that each is now a part of, or one that in turn is a part of that.
    owners: Vec<usize>,
}

impl Means {
    /// Merges until at most `wanted` clusters are left, and returns the inertia that this adds.
    pub fn merge_down_to(&mut self, wanted: usize, seed: u64) -> f64 {
        let mut added = 0.0;
        // A sweep ends early only if whole leaves have become one cluster.
        while self.sizes.len() > wanted {
            let count = self.sizes.len();
            let trees = match count <= TREES * LEAF_MAX {
                true => vec![Tree::new(vec![(0..count).collect()], count)],
                false => (0..TREES)
                    .into_par_iter()
                    .map(|tree| {
                        Tree::new(self.leaves((0..count).collect(), random(seed, tree)), count)
                    })
                    .collect(),
            };
            added +=
                Merger { means: self, trees, owners: (0..count).collect() }.sweep(count - wanted);
            let left = (0..count).filter(|&cluster| self.sizes[cluster] > 0.0);
            self.values = left.flat_map(|cluster| self.mean(cluster)).copied().collect();
            self.sizes.retain(|&size| size > 0.0);
        }
        added
    }

    fn mean(&self, cluster: usize) -> &[f64] {
        &self.values[cluster * self.width..][..self.width]
    }

    /// What merging the two adds to the inertia.
    fn cost(&self, a: usize, b: usize) -> f64 {
        let (m, n) = (self.sizes[a], self.sizes[b]);
        m * n / (m + n) * distance(self.mean(a), self.mean(b))
    }

    /// Halves `clusters` across the line through two of them, until they fit a leaf.
    fn leaves(&self, clusters: Vec<usize>, seed: u64) -> Vec<Vec<usize>> {
        let count = clusters.len();
        if count <= LEAF_MAX {
            return vec![clusters];
        }
        let first = (random(seed, 1) % count as u64) as usize;
        let second = (first + 1 + (random(seed, 2) % (count as u64 - 1)) as usize) % count;
        let [from, to] = [first, second].map(|place| self.mean(clusters[place]));
        let line: Vec<_> = from.iter().zip(to).map(|(from, to)| to - from).collect();
        let along = |cluster| self.mean(cluster).iter().zip(&line).map(|(a, b)| a * b).sum::<f64>();
        let mut places: Vec<_> = clusters.iter().map(|&c| (along(c), c)).collect();
        places.sort_by(|a, b| a.0.total_cmp(&b.0));
        let halves = places.chunks(count.div_ceil(2)).zip(3..);
        halves
            .flat_map(|(half, index)| {
                self.leaves(half.iter().map(|place| place.1).collect(), random(seed, index))
            })
            .collect()
    }
}

impl Tree {
    fn new(leaves: Vec<Vec<usize>>, count: usize) -> Self {
        let mut leaf_of = vec![0; count];
        for (index, leaf) in leaves.iter().enumerate() {
            leaf.iter().for_each(|&cluster| leaf_of[cluster] = index);
        }
        Self { leaves, leaf_of }
    }
}

impl Merger<'_> {
    /// Makes up to so many `merges`. A cluster that has gone into another is left with size 0.
    fn sweep(mut self, mut merges: usize) -> f64 {
        let clusters = (0..self.owners.len()).into_par_iter();
        let offers: Vec<_> = clusters.filter_map(|cluster| self.offer(cluster)).collect();
        let (mut offers, mut added) = (BinaryHeap::from(offers), 0.0);
        // Merging makes no other pair cheaper, so an outdated offer can wait until it comes up.
        while let Some(Reverse(offer)) = offers.pop().filter(|_| merges > 0) {
            let Offer { cost_bits, cluster, partner, size } = offer;
            let (own_size, partner_size) = (self.means.sizes[cluster], self.means.sizes[partner]);
            if own_size == 0.0 {
                continue;
            }
            if partner_size > 0.0 && (own_size + partner_size) as u64 == size {
                self.merge(cluster, partner);
                added += f64::from_bits(cost_bits);
                merges -= 1;
            }
            offers.extend(self.offer(cluster));
        }
        added
    }

    fn offer(&self, cluster: usize) -> Option<Reverse<Offer>> {
        hetrun::cancellation_point();
        let leaves = self.trees.iter().flat_map(|tree| &tree.leaves[tree.leaf_of[cluster]]);
        let partners = leaves.map(|&other| self.owner(other)).filter(|&other| other != cluster);
        let (cost_bits, partner) =
            partners.map(|other| (self.means.cost(cluster, other).to_bits(), other)).min()?;
        let size = (self.means.sizes[cluster] + self.means.sizes[partner]) as u64;
        Some(Reverse(Offer { cost_bits, cluster, partner, size }))
    }

    fn owner(&self, mut cluster: usize) -> usize {
        while self.owners[cluster] != cluster {
            cluster = self.owners[cluster];
        }
        cluster
    }

    fn merge(&mut self, cluster: usize, partner: usize) {
        let Means { width, values, sizes } = &mut *self.means;
        sizes[cluster] += sizes[partner];
        let share = std::mem::take(&mut sizes[partner]) / sizes[cluster];
        for column in 0..*width {
            let (own, other) = (cluster * *width + column, partner * *width + column);
            values[own] += share * (values[other] - values[own]);
        }
        self.owners[partner] = cluster;
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_cheapest_merge_counts_sizes_as_well_as_distances() {
        // Joining 0 and 1 would add 50, and joining 10 and 14 adds 12.
        let (values, sizes) = (vec![0.0, 1.0, 10.0, 14.0], vec![100.0, 100.0, 3.0, 1.0]);
        let mut means = Means { width: 1, values, sizes };
        assert_eq!(means.merge_down_to(3, 0), 12.0);
        assert_eq!((means.values, means.sizes), (vec![0.0, 1.0, 11.0], vec![100.0, 100.0, 4.0]));
    }

    #[test]
    fn the_trees_find_every_close_pair_among_thousands() {
        let (mut random, width, pairs) = (SmallRng::seed_from_u64(1), 24, 1500);
        let first: Vec<f64> = (0..pairs * width).map(|_| random.random_range(-9.0..9.0)).collect();
        let second = first.iter().map(|value| value + random.random_range(-0.5..0.5));
        let values = first.iter().copied().chain(second).collect();
        let mut means = Means { width, values, sizes: vec![1.0; 2 * pairs] };
        means.merge_down_to(pairs, 0);
        assert_eq!(means.sizes, vec![2.0; pairs]);
        means.merge_down_to(2, 0);
        assert_eq!((means.sizes.len(), means.sizes.iter().sum()), (2, 3000.0));
    }
}
