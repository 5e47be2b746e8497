//! A few rows in f32, turned so that each lane of a vector is one row.
//!
//! With rows in the lanes, the search for the least score needs no step across a vector, and a
//! small k wastes no lanes.

use bytemuck::Pod;

use crate::kmeans::screen::Screen;
use crate::simd::{LANES_MAX, Lanes, prefetch, transposed};

/// So many vectors of rows meet so many centres in registers. With 3 by 4, AVX2 spills a sum.
pub const VECTORS: usize = 2;
pub const GROUP: usize = 6;
pub const ROWS_MAX: usize = VECTORS * LANES_MAX;
/// Rows are read in fours of values, so up to this many beyond the last row.
pub const OVERRUN: usize = 3;
const LINE_BYTES: usize = 64;

/// A type that rows are read as.
pub trait Value: Pod + Into<f64> {
    /// `value` has been chosen to fit.
    fn exactly(value: f64) -> Self;
    /// `(self - origin) * scale`, with one rounding to f32 and none to speak of before it.
    fn scaled(self, origin: Self, scale: Self) -> f32;
}

impl Value for f32 {
    fn exactly(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn scaled(self, origin: Self, scale: Self) -> f32 {
        (self - origin) * scale
    }
}

impl Value for f64 {
    fn exactly(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn scaled(self, origin: Self, scale: Self) -> f32 {
        ((self - origin) * scale) as f32
    }
}

/// What the screen finds for each row of a panel.
pub struct Verdicts {
    labels: [f32; ROWS_MAX],
    /// The best score's lead over the next, less the row's part of the margin.
    leads: [f32; ROWS_MAX],
}

impl Verdicts {
    /// The label, if the screen is sure of it. It is not for a row with a NaN.
    #[inline(always)]
    pub fn label(&self, row: usize, screen: &Screen) -> Option<usize> {
        let label = self.labels[row] as u32 as usize;
        (self.leads[row] > screen.margins[label]).then_some(label)
    }
}

pub struct Panel<T> {
    width: usize,
    origin: Vec<[T; 4]>,
    scale: T,
    /// By column, then row, from `start` on, which is the start of a cache line.
    values: Vec<f32>,
    start: usize,
}

impl<T: Value> Panel<T> {
    pub fn new(origin: &[f64], screen: &Screen, rows: usize) -> Self {
        let four = |values: &[f64]| {
            std::array::from_fn(|index| T::exactly(values.get(index).copied().unwrap_or(0.0)))
        };
        let values = vec![0.0; origin.len().next_multiple_of(4) * rows + LANES_MAX];
        Self {
            width: origin.len(),
            origin: origin.chunks(4).map(four).collect(),
            scale: T::exactly(screen.scale),
            start: values.as_ptr().align_offset(LINE_BYTES).min(LANES_MAX),
            values,
        }
    }

    /// Takes a panel's worth of `rows`, which go on for [`OVERRUN`] more values.
    #[inline(always)]
    pub fn fill<V: Lanes>(&mut self, rows: &[T]) {
        let (count, width, fours) = (VECTORS * V::COUNT, self.width, self.origin.len());
        for first in (0..count).step_by(4) {
            let row = |index: usize| &rows[(first + index) * width..].as_chunks::<4>().0[..fours];
            let (a, b, c, d) = (row(0), row(1), row(2), row(3));
            let (origins, targets) =
                (&self.origin[..fours], &mut self.values[self.start + first..]);
            for index in 0..fours {
                let (from, mut square) = ([a[index], b[index], c[index], d[index]], [[0.0; 4]; 4]);
                for row in 0..4 {
                    for column in 0..4 {
                        square[row][column] =
                            from[row][column].scaled(origins[index][column], self.scale);
                    }
                }
                let (target, square) =
                    (&mut targets[4 * index * count..][..3 * count + 4], transposed(square));
                for column in 0..4 {
                    target[column * count..][..4].copy_from_slice(&square[column]);
                }
            }
        }
    }

    /// Scores every centre for every row, and meanwhile fetches the `upcoming` bytes.
    #[inline(always)]
    pub fn judge<V: Lanes>(&self, screen: &Screen, upcoming: &[u8]) -> Verdicts {
        let count = VECTORS * V::COUNT;
        let (width, groups) = (self.width, screen.starts.len() / GROUP);
        let columns = &self.values[self.start..][..width * count];
        let group_bytes = upcoming.len().div_ceil(groups).next_multiple_of(LINE_BYTES);

        let mut best = [V::splat(f32::INFINITY); VECTORS];
        let (mut second, mut labels, mut label) = (best, [V::splat(0.0); VECTORS], V::splat(0.0));
        for group in 0..groups {
            for line in group * group_bytes / LINE_BYTES..(group + 1) * group_bytes / LINE_BYTES {
                if let Some(byte) = upcoming.get(line * LINE_BYTES) {
                    prefetch(byte);
                }
            }
            let weights = &screen.weights[group * width * GROUP..][..width * GROUP];
            let scores = score::<V>(columns, weights, &screen.starts[group * GROUP..][..GROUP]);
            for centre in 0..GROUP {
                for index in 0..VECTORS {
                    let score = scores[centre][index];
                    labels[index] = score.if_below(best[index], label, labels[index]);
                    second[index] = second[index].min(score.max(best[index]));
                    best[index] = best[index].min(score);
                }
                label = label.add(V::splat(1.0));
            }
        }

        let mut squares = [V::splat(0.0); VECTORS];
        for column in columns.chunks_exact(count) {
            let values = load::<V>(column);
            for index in 0..VECTORS {
                squares[index] = values[index].mul_add(values[index], squares[index]);
            }
        }
        let mut verdicts = Verdicts { labels: [0.0; ROWS_MAX], leads: [0.0; ROWS_MAX] };
        for index in 0..VECTORS {
            // A NaN leaves arbitrary values in a lane's scores, but its square makes the lead NaN too.
            let lead = second[index].sub(best[index]);
            let lead = squares[index].neg_mul_add(V::splat(screen.row_margin), lead);
            lead.store(&mut verdicts.leads[index * V::COUNT..]);
            labels[index].store(&mut verdicts.labels[index * V::COUNT..]);
        }
        verdicts
    }
}

/// One group's scores for all rows. Most of a round's time is spent in this loop.
#[inline(always)]
fn score<V: Lanes>(mut columns: &[f32], weights: &[f32], starts: &[f32]) -> [[V; VECTORS]; GROUP] {
    let mut scores = [[V::splat(0.0); VECTORS]; GROUP];
    for centre in 0..GROUP {
        scores[centre] = [V::splat(starts[centre]); VECTORS];
    }
    for weights in weights.as_chunks::<GROUP>().0 {
        let Some((column, rest)) = columns.split_at_checked(VECTORS * V::COUNT) else { break };
        let values = load::<V>(column);
        for centre in 0..GROUP {
            let weight = V::splat(weights[centre]);
            for index in 0..VECTORS {
                scores[centre][index] = values[index].mul_add(weight, scores[centre][index]);
            }
        }
        columns = rest;
    }
    scores
}

#[inline(always)]
fn load<V: Lanes>(column: &[f32]) -> [V; VECTORS] {
    [V::load(column), V::load(&column[V::COUNT..])]
}
