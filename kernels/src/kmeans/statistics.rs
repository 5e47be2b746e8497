//! One pass over all rows before the first round, which checks them and finds their extent.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::refusal::Refusal;
use super::rows::Rows;
use super::sums::Sums;
use crate::ranges::cut;

/// Below this, no sum of squares can overflow.
pub const MAGNITUDE_MAX: f64 = 1e100;
/// Above this, no squared distance that matters can underflow.
const REACH_MIN: f64 = 1e-100;
/// Values in a block. Blocks are joined in order, so the result does not depend on the threads.
const BLOCK_VALUES: usize = 1 << 18;
/// Values that are converted at once, which stay in the first cache.
const PIECE_VALUES: usize = 1 << 10;
/// Blocks that are in work at once.
const BATCH_BLOCKS: usize = 256;
/// The origin is the median of about so many rows.
const ORIGIN_ROWS: usize = 101;
/// Exact sums may round a value by at most this part of its column's spread.
const QUANTUM_SHARE_MAX: f64 = 1e-6;

pub struct Statistics {
    /// Is taken off every row, so that data far from zero keep their digits. Each coordinate is
    /// one of its column's values: outliers do not move it, and whole numbers stay whole.
    pub origin: Vec<f64>,
    /// How far each column strays from the origin.
    pub reach: Vec<f64>,
    /// The mean of the columns' variances.
    pub variance: f64,
    /// Rows without a missing value.
    pub kept: usize,
    /// Each block, and how many of its rows are kept.
    pub blocks: Vec<(Range<usize>, usize)>,
}

/// For each column, of the rows less the origin.
struct Moments {
    rows: usize,
    sums: Vec<f64>,
    squares: Vec<f64>,
    reach: Vec<f64>,
}

impl Moments {
    fn new(width: usize) -> Self {
        let zeros = vec![0.0; width];
        Self { rows: 0, sums: zeros.clone(), squares: zeros.clone(), reach: zeros }
    }

    fn add(&mut self, row: &[f64], origin: &[f64]) {
        let (width, origin) = (row.len(), &origin[..row.len()]);
        let (sums, squares, reach) =
            (&mut self.sums[..width], &mut self.squares[..width], &mut self.reach[..width]);
        for column in 0..width {
            let value = row[column] - origin[column];
            sums[column] += value;
            squares[column] += value * value;
            reach[column] = if value.abs() > reach[column] { value.abs() } else { reach[column] };
        }
        self.rows += 1;
    }

    fn join(&mut self, other: &Self) {
        self.rows += other.rows;
        for column in 0..self.sums.len() {
            self.sums[column] += other.sums[column];
            self.squares[column] += other.squares[column];
            self.reach[column] = self.reach[column].max(other.reach[column]);
        }
    }
}

struct Scanner<'a> {
    rows: &'a Rows<'a>,
    drop_missing: bool,
    origin: &'a [f64],
}

impl Statistics {
    pub fn new(rows: &Rows, drop_missing: bool) -> Result<Self, Refusal> {
        let origin: Vec<_> = samples(rows).map(|values| median(values).unwrap_or(0.0)).collect();
        let scanner = Scanner { rows, drop_missing, origin: &origin };
        let block_rows = (BLOCK_VALUES / rows.width).max(64);
        let ranges: Vec<_> = cut(0..rows.count, block_rows).collect();
        let (mut all, mut blocks) = (Moments::new(rows.width), Vec::new());
        for batch in ranges.chunks(BATCH_BLOCKS) {
            let found: Vec<_> = batch.par_iter().map(|block| scanner.block(block)).collect();
            for (block, moments) in batch.iter().zip(found) {
                let moments = moments?;
                all.join(&moments);
                blocks.push((block.clone(), moments.rows));
            }
        }
        if all.rows == 0 {
            return Err(Refusal::AllMissing);
        }
        if (f64::from_bits(1)..REACH_MIN).contains(&all.reach.iter().copied().fold(0.0, f64::max)) {
            return Err(Refusal::TooClose { least: REACH_MIN });
        }
        let count = all.rows as f64;
        let variance = |(sum, squares): (&f64, &f64)| squares / count - (sum / count).powi(2);
        let variance = all.sums.iter().zip(&all.squares).map(variance).sum::<f64>().max(0.0);
        let variance = variance / rows.width as f64;
        Ok(Self { origin, reach: all.reach, variance, kept: all.rows, blocks })
    }

    /// Refuses a column in which one value lies so far out that exact sums would lose the others.
    pub fn check_digits(&self, rows: &Rows, sums: &Sums) -> Result<(), Refusal> {
        for (index, values) in samples(rows).enumerate() {
            let (origin, reach) = (self.origin[index], self.reach[index]);
            let distances = values.iter().map(|value| (value - origin).abs());
            // Negated, so that of two middle distances the lesser is taken.
            let spread = median(distances.filter(|d| *d > 0.0).map(|d| -d).collect()).map(f64::abs);
            let Some(spread) = spread.filter(|s| sums.quantum(reach) > QUANTUM_SHARE_MAX * s)
            else {
                continue;
            };
            let is_farthest = |&row: &usize| {
                let values = rows.centred(row, &self.origin);
                values[index].abs() == reach && !values.iter().any(|value| value.is_nan())
            };
            let row = (0..rows.count).into_par_iter().find_first(is_farthest).unwrap_or(0);
            return Err(Refusal::Outlier { row, column: index, reach, spread });
        }
        Ok(())
    }
}

impl Scanner<'_> {
    fn block(&self, block: &Range<usize>) -> Result<Moments, Refusal> {
        hetrun::cancellation_point();
        let moments = self.moments(block, |_, _| Ok(true))?;
        // A NaN or a huge value shows in the squares, so rows are checked one by one only then.
        match moments.squares.iter().all(|squares| *squares < MAGNITUDE_MAX) {
            true => Ok(moments),
            false => self.moments(block, |row, values| self.is_kept(row, values)),
        }
    }

    fn moments(
        &self,
        block: &Range<usize>,
        is_kept: impl Fn(usize, &[f64]) -> Result<bool, Refusal>,
    ) -> Result<Moments, Refusal> {
        let width = self.rows.width;
        let (mut moments, mut values) = (Moments::new(width), Vec::new());
        for piece in cut(block.clone(), PIECE_VALUES.div_ceil(width)) {
            values.resize(piece.len() * width, 0.0);
            self.rows.read(piece.clone(), &mut values);
            for (row, values) in piece.zip(values.chunks_exact(width)) {
                if is_kept(row, values)? {
                    moments.add(values, self.origin);
                }
            }
        }
        Ok(moments)
    }

    fn is_kept(&self, row: usize, values: &[f64]) -> Result<bool, Refusal> {
        for (column, &value) in values.iter().enumerate() {
            if value.is_nan() && !self.drop_missing {
                return Err(Refusal::Missing { row, column });
            } else if value.abs() > MAGNITUDE_MAX {
                return Err(Refusal::TooLarge { row, column, value, most: MAGNITUDE_MAX });
            }
        }
        Ok(!values.iter().any(|value| value.is_nan()))
    }
}

/// How many different rows there are without a missing value, or `enough` if there are more. It
/// stops reading at that number, which nearly every table has among its first rows.
pub fn count_distinct(rows: &Rows, enough: usize) -> usize {
    let all = Mutex::new(HashSet::new());
    let add_block = |block: Range<usize>| {
        hetrun::cancellation_point();
        let (mut hashes, mut values) = (HashSet::new(), vec![0.0; rows.width]);
        let mut last_hash = None;
        for row in block {
            rows.read(row..row + 1, &mut values);
            // Adding zero makes -0 into 0.
            values.iter_mut().for_each(|value| *value += 0.0);
            let hash = xxh3_64(bytemuck::cast_slice(&values));
            let is_new = last_hash.replace(hash) != Some(hash)
                && !values.iter().any(|value| value.is_nan())
                && hashes.insert(hash);
            if is_new && hashes.len() >= enough {
                break;
            }
        }
        let mut all = all.lock().expect("nothing panics while it is locked");
        all.extend(hashes);
        all.len() >= enough
    };
    let blocks: Vec<_> = cut(0..rows.count, BLOCK_VALUES.div_ceil(rows.width)).collect();
    blocks.into_par_iter().any(add_block);
    all.into_inner().expect("nothing panics while it is locked").len().min(enough)
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// For each column, its sound values in some rows.
fn samples(rows: &Rows) -> impl Iterator<Item = Vec<f64>> {
    let zeros = vec![0.0; rows.width];
    let count = ORIGIN_ROWS.min(rows.count).min((BLOCK_VALUES / rows.width).max(5));
    let sample: Vec<_> = (0..count).map(|i| rows.centred(i * rows.count / count, &zeros)).collect();
    (0..rows.width).map(move |column| {
        sample.iter().map(|row| row[column]).filter(|value| value.abs() <= MAGNITUDE_MAX).collect()
    })
}
