//! What a table loses when `real` is `float`.

use std::path::Path;

use hetrun::Error;

use crate::formats::table::Table;

/// The rows from which a column's spread is judged.
const SAMPLE_ROWS: usize = 1024;
/// The part of a column's spread that rounding may take without a warning. A column that lies
/// around zero loses less than a thousandth of this.
const ROUNDING_MAX: f64 = 1e-4;

/// Refuses a table with a value beyond the range of `float`.
pub fn check_range(table: &Table, path: &Path) -> Result<(), Error> {
    match table.values.iter().position(|value| (*value as f32).is_infinite()) {
        Some(index) => Err(Error::input(format!(
            "{}: {:e}, in data row {}, is too large for --precision f32",
            path.display(),
            table.values[index],
            index / table.columns + 1
        ))),
        None => Ok(()),
    }
}

/// Warns of a column whose values lie so far from zero that `float` blurs their differences.
pub fn rounding_warning(table: &Table, path: &Path) -> Option<String> {
    let (column, (rounding, spread)) =
        (0..table.columns).find_map(|column| Some((column, lost_spread(table, column)?)))?;
    Some(format!(
        "{}: --precision f32 rounds column {} by up to {rounding:.1e}, and its values spread over \
         only {spread:.1e}; subtract their offset, or use --precision f64",
        path.display(),
        table.sources[column]
    ))
}

/// The greatest rounding in a column and the column's spread, if the first is too much of the second.
fn lost_spread(table: &Table, column: usize) -> Option<(f64, f64)> {
    let step = table.rows().div_ceil(SAMPLE_ROWS) * table.columns;
    let mut sample: Vec<f64> = table.values[column..].iter().step_by(step).copied().collect();
    sample.sort_by(f64::total_cmp);
    // A few stray values, such as zeros for missing ones, would hide the loss.
    let usual = &sample[sample.len() / 10..sample.len() - sample.len() / 10];
    let spread = usual.last()? - usual.first()?;
    let rounding =
        usual.iter().map(|value| (f64::from(*value as f32) - value).abs()).fold(0.0, f64::max);
    (spread > 0.0 && rounding > ROUNDING_MAX * spread).then_some((rounding, spread))
}
