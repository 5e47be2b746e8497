//! Refuses a column that counts the rows, such as an id or pandas' index. Its spread is usually the
//! largest by far, so the clusters would be little more than ranges of row numbers.

use super::refusal::Refusal;
use super::rows::Rows;
use super::statistics::Statistics;

/// In fewer rows, equal steps happen by chance.
const ROWS_MIN: usize = 4;
/// In fewer rows, measured whole numbers may all differ by chance and yet lie close together.
const SHUFFLED_ROWS_MIN: usize = 30;
/// A value may be off its place by this part of a step, as a rounded time is.
const STEP_ERROR_MAX: f64 = 0.02;

/// The ways in which one column may still turn out to count the rows.
struct Suspect {
    column: usize,
    /// Equal steps: the first row with its value, and the step from row to row.
    line: Option<(usize, f64, f64)>,
    /// Whole numbers that all differ and fill half of their range or more, as ids do after the rows
    /// were shuffled or some were removed. A bit for each number within the column's reach.
    seen: Option<Vec<u64>>,
    /// Whole numbers under the name of an id, in any order.
    is_named: bool,
    least: f64,
    greatest: f64,
}

/// If every column counts the rows, there is nothing else to cluster, and so no doubt.
pub fn refuse(rows: &Rows, stats: &Statistics, names: &[String]) -> Result<(), Refusal> {
    let counters = find(rows, stats, names);
    if (1..rows.width).contains(&counters.len()) {
        Err(Refusal::Counters(counters))
    } else {
        Ok(())
    }
}

/// The columns that count the rows. Others are ruled out within a few rows, which ends the reading.
fn find(rows: &Rows, stats: &Statistics, names: &[String]) -> Vec<usize> {
    let centred = |row: usize| (row, rows.centred(row, &stats.origin));
    let kept = || (0..rows.count).map(centred).filter(|(_, row)| !row.iter().any(|v| v.is_nan()));
    let ends = kept().next().zip(kept().next_back()).filter(|_| stats.kept >= ROWS_MIN);
    let Some(((first_row, first), (last_row, last))) = ends else { return Vec::new() };

    let suspect = |column: usize| {
        let step = (last[column] - first[column]) / (last_row - first_row) as f64;
        let (reach, count) = (stats.reach[column], stats.kept as f64);
        let is_whole = stats.origin[column].fract() == 0.0;
        let may_be_dense = is_whole
            && stats.kept >= SHUFFLED_ROWS_MIN
            && reach < 2.0 * count
            && count <= 2.0 * reach + 1.0;
        Suspect {
            column,
            line: (step != 0.0).then_some((first_row, first[column], step)),
            seen: may_be_dense.then(|| vec![0; 2 * reach.ceil() as usize / 64 + 1]),
            is_named: is_whole && reach > 0.0 && is_name_of_id(&names[column]),
            least: f64::INFINITY,
            greatest: f64::NEG_INFINITY,
        }
    };
    let mut suspects: Vec<_> = (0..rows.width).map(suspect).collect();
    for (row, values) in kept() {
        hetrun::cancellation_point();
        suspects.retain_mut(|it| it.take(row, values[it.column], stats.reach[it.column]));
        if suspects.is_empty() {
            break;
        }
    }
    let is_dense =
        |it: &Suspect| it.seen.is_some() && it.greatest - it.least < 2.0 * stats.kept as f64;
    suspects.retain(|it| it.line.is_some() || it.is_named || is_dense(it));
    suspects.iter().map(|suspect| suspect.column).collect()
}

impl Suspect {
    /// Takes in the next value, less the origin, and tells whether the column is still a suspect.
    fn take(&mut self, row: usize, value: f64, reach: f64) -> bool {
        self.line.take_if(|&mut (first_row, first, step)| {
            (value - first - step * (row - first_row) as f64).abs() > STEP_ERROR_MAX * step.abs()
        });
        if value.fract() != 0.0 {
            (self.seen, self.is_named) = (None, false);
        }
        self.seen.take_if(|seen| {
            let place = (value + reach.ceil()) as usize;
            let (word, bit) = (&mut seen[place / 64], 1 << (place % 64));
            std::mem::replace(word, *word | bit) & bit != 0
        });
        (self.least, self.greatest) = (self.least.min(value), self.greatest.max(value));
        self.line.is_some() || self.seen.is_some() || self.is_named
    }
}

/// As `id`, `CustomerID` and `row_id` are, and the names that pandas gives an index.
fn is_name_of_id(name: &str) -> bool {
    let lower = name.to_lowercase();
    let last_word = lower.rsplit([' ', '_', '.', '-']).next();
    ["index", "level_0"].contains(&lower.as_str())
        || last_word == Some("id")
        || name.ends_with("Id")
        || name.strip_suffix("ID").is_some_and(|rest| rest.ends_with(char::is_lowercase))
}
