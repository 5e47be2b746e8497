//! Why rows cannot be clustered. The command and the Python package each say it in their own terms.

/// Rows and columns are counted from 0, among those that are clustered.
#[derive(Debug)]
pub enum Refusal {
    /// Only so many rows have no missing value.
    TooFewRows { usable: usize, clusters: usize },
    /// Rows of this width allow only the `most` clusters.
    TooManyCentres { clusters: usize, width: usize, most: usize },
    /// This value is NaN.
    Missing { row: usize, column: usize },
    /// Every row has a NaN.
    AllMissing,
    /// This value's magnitude is above the `most`.
    TooLarge { row: usize, column: usize, value: f64, most: f64 },
    /// The rows differ, but by less than the `least`.
    TooClose { least: f64 },
    /// These columns count the rows, and some other column does not.
    Counters(Vec<usize>),
    /// This value is `reach` from the others, which differ by about `spread`. Exact sums would
    /// round those differences away.
    Outlier { row: usize, column: usize, reach: f64, spread: f64 },
}
