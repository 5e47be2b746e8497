//! What a table loses when `real` is `float`.

use crate::formats::table::Column;

/// A column's spread is judged from so many rows, or from fewer if they are wide.
const SAMPLE_ROWS: std::ops::RangeInclusive<usize> = 32..=2048;
const SAMPLE_VALUES: usize = 1 << 19;
/// The part of a column's spread that rounding may take without a warning. A column that lies
/// around zero loses less than a thousandth of this.
const ROUNDING_MAX: f64 = 1e-4;

/// Evenly spaced rows of a table whose length is not known beforehand.
#[derive(Default)]
pub struct Sample {
    rows: Vec<Vec<f64>>,
    /// The sample has been halved so many times.
    halvings: u32,
}

impl Sample {
    /// Takes the next rows, of which the first has the index `first`.
    pub fn add(&mut self, first: usize, values: &[f64], columns: usize) {
        let most = (SAMPLE_VALUES / columns).clamp(*SAMPLE_ROWS.start(), *SAMPLE_ROWS.end());
        while let Some(row) = values.chunks(columns).nth((self.rows.len() << self.halvings) - first)
        {
            self.rows.push(row.to_vec());
            if self.rows.len() > most {
                self.rows = std::mem::take(&mut self.rows).into_iter().step_by(2).collect();
                self.halvings += 1;
            }
        }
    }

    /// Warns of a column whose values lie so far from zero that `float` blurs their differences.
    pub fn rounding_warning(&self, columns: &[Column]) -> Option<String> {
        let mut places = columns.iter().enumerate();
        let (column, (rounding, spread)) =
            places.find_map(|(place, column)| Some((column, self.lost_spread(place)?)))?;
        Some(format!(
            "--precision f32 rounds column {column} by up to {rounding:.1e}, and its values spread \
             over only {spread:.1e}; subtract their offset, or use --precision f64"
        ))
    }

    /// The greatest rounding in a column and its spread, if the first is too much of the second.
    fn lost_spread(&self, column: usize) -> Option<(f64, f64)> {
        let mut sample: Vec<f64> = self.rows.iter().map(|row| row[column]).collect();
        sample.sort_by(f64::total_cmp);
        // A few stray values, such as zeros for missing ones, would hide the loss.
        let usual = &sample[sample.len() / 10..sample.len() - sample.len() / 10];
        let spread = usual.last()? - usual.first()?;
        let rounding =
            usual.iter().map(|value| (f64::from(*value as f32) - value).abs()).fold(0.0, f64::max);
        (spread > 0.0 && rounding > ROUNDING_MAX * spread).then_some((rounding, spread))
    }
}
