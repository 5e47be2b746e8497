//! What an app asks of a file.

use super::dialect::Dialect;

/// The widest table that is read.
pub const COLUMNS_MAX: usize = 1 << 20;

/// The part of a file to read.
#[derive(Clone, Default)]
pub struct Selection<'a> {
    /// Names, or numbers from 1. The default is every column of numbers.
    pub columns: Option<&'a [String]>,
    /// Leaves out rows with a missing value, which are otherwise refused.
    pub drop_missing: bool,
    /// What the user has said about a CSV file.
    pub dialect: Dialect,
    /// How the app tells the columns apart, which decides what may be passed over.
    pub access: Access,
    /// The app computes in f32, so an integer that f32 would round is refused. One that f64 would
    /// round always is.
    pub is_f32: bool,
    /// A complex column, which is otherwise refused, gives its real and its imaginary part.
    pub splits_complex: bool,
    /// The app writes a result for each row, so a row without any value is not passed over.
    pub has_result_per_row: bool,
}

/// How an app tells a table's columns apart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Access {
    /// It treats them all alike, as `kmeans` does.
    #[default]
    Alike,
    /// By their places, as `item[k]` does, so none between them may be passed over.
    ByPlace,
}
