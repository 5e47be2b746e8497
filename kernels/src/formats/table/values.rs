//! The numbers that a file held, and what it said about them.

use hetrun::Error;

use super::columns::Column;

/// What was read.
#[derive(Debug, Default)]
pub struct Table {
    /// Values in a row.
    pub columns: usize,
    /// One row after the other. There is at least one, and all values are finite.
    pub values: Vec<f64>,
    /// What was taken or passed over, for the user. Each note names the file.
    pub notes: Vec<String>,
    /// Where in the file each column came from.
    pub sources: Vec<Column>,
    /// Each column's field in a row of units below the header. Empty if there is no such row.
    pub units: Vec<String>,
    /// The text in the head of the file: titles, comments, any header, and the first row's labels.
    pub comments: Vec<String>,
    /// The rows that were left out for missing values, as ascending indices among all rows.
    pub dropped: Vec<usize>,
}

impl Table {
    /// Rows in `values`.
    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }
}

/// Makes room for `more` values, or refuses the table.
pub fn reserve(values: &mut Vec<f64>, more: usize) -> Result<(), Error> {
    values.try_reserve(more).map_err(|_| Error::input("the table does not fit in memory"))
}
