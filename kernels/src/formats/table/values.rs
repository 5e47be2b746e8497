//! The numbers that a file held, and what it said about them.

use super::columns::Column;

/// What was read.
#[derive(Debug, Default)]
pub struct Table {
    /// Values in a row.
    pub columns: usize,
    /// Those that were kept. There is at least one.
    pub rows: usize,
    /// One row after the other, unless they went to another sink. All are finite.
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
