//! Passes rows on to a sink, and keeps what is needed to find a total at either end.

use std::ops::Range;

use hetrun::Error;

use crate::formats::table::Sink;

/// A total may have so many rows of other statistics below it.
pub const FOOT_ROWS: usize = 6;
/// Rows are passed on once they have so many values.
const BLOCK_VALUES: usize = 1 << 15;

/// What some values of a column add up to.
#[derive(Clone, Default)]
pub struct Sum {
    pub sum: f64,
    /// The sum of the terms' magnitudes.
    pub size: f64,
    /// Those that are not zero.
    pub terms: usize,
}

fn add_rows(sums: &mut [Sum], values: &[f64]) {
    for row in values.chunks(sums.len()) {
        for (sum, value) in sums.iter_mut().zip(row) {
            sum.sum += value;
            sum.size += value.abs();
            sum.terms += usize::from(*value != 0.0);
        }
    }
}

/// The rows that have been read: those at the ends themselves, and the others as their sums.
pub struct Kept<'a> {
    sink: &'a mut dyn Sink,
    /// The first row, and then the latest.
    values: Vec<f64>,
    /// The rows between those, which the sink has been given after the first.
    inner_rows: usize,
    inner_sums: Vec<Sum>,
}

impl<'a> Kept<'a> {
    pub fn new(columns: usize, sink: &'a mut dyn Sink) -> Self {
        Self { sink, values: Vec::new(), inner_rows: 0, inner_sums: vec![Sum::default(); columns] }
    }

    fn columns(&self) -> usize {
        self.inner_sums.len()
    }

    /// Where the values start that the sink has not been given.
    fn unsent(&self) -> usize {
        self.inner_rows.min(1) * self.columns()
    }

    pub fn push(&mut self, row: &[f64]) -> Result<(), Error> {
        self.values.extend(row);
        let inner = row.len()..self.values.len().saturating_sub((FOOT_ROWS + 1) * row.len());
        if inner.len() >= BLOCK_VALUES {
            self.sink.add(&self.values[self.unsent()..inner.end])?;
            add_rows(&mut self.inner_sums, &self.values[inner.clone()]);
            self.inner_rows += inner.len() / row.len();
            self.values.drain(inner);
        }
        Ok(())
    }

    /// A dropped row is still a part of a total.
    pub fn count_in_sums(&mut self, row: &[f64]) {
        self.inner_sums.iter_mut().zip(row).for_each(|(sum, value)| sum.sum += value);
    }

    /// Where a row at either end starts in `values`.
    fn place(&self, row: usize) -> usize {
        (if row > 1 { row - self.inner_rows } else { row }) * self.columns()
    }

    /// The first row, or one at the foot.
    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[self.place(row)..][..self.columns()]
    }

    /// Each column's sum over `rows`, which reach from the first or the second to the foot.
    pub fn sums(&self, rows: &Range<usize>) -> Vec<Sum> {
        let mut sums = self.inner_sums.clone();
        add_rows(&mut sums, &self.values[self.place(rows.start)..self.place(rows.end)]);
        sums
    }

    pub fn finish(self) -> Result<(), Error> {
        self.sink.add(&self.values[self.unsent()..])
    }
}
