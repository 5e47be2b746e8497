//! Refuses a row at either end of a table that sums up the others, as spreadsheets and pivot tables add.

use std::ops::Range;

use super::cell::Cell;
use super::kept::Kept;
use super::records::Record;
use crate::formats::table::{Column, Obstacle, Table, excerpt};

/// What such a row is called, even where it holds no sums.
const NAMES: &str = "total totals subtotal sum summe mean average avg median stdev std";
/// The rows that go with those. Alone, these names may as well be labels.
const COMPANIONS: &str = "min max minimum maximum count n sd se sem var variance range";
/// A value is the sum of so many others, all of its sign, by design and not by chance.
const TELLING_TERMS: usize = 5;
/// The most, as a share of a total, that is put down to the rounding of the values shown.
const ROUNDING_MAX: f64 = 2e-3;

/// A row at or near one end of a table.
pub struct End<'a> {
    pub record: &'a Record,
    /// Its index in the table.
    pub row: usize,
    /// The rows that it would be the total of.
    pub others: Range<usize>,
    /// Rows lie beyond it, or the user has left some out, so a match that chance explains is no total.
    pub is_trimmed: bool,
}

impl End<'_> {
    /// Whether the label is one of `names`, perhaps with more, as in `Mean (n=3)` and `Grand total`.
    fn is_among(&self, names: &str, columns: &[Column]) -> bool {
        let label = self.label(columns).unwrap_or_default().to_lowercase();
        let name =
            label.trim_start_matches("grand ").split([':', '(', '.']).next().unwrap_or_default();
        names.split(' ').any(|known| known == name.trim())
    }

    pub fn is_named_as_summary(&self, columns: &[Column]) -> bool {
        self.is_among(NAMES, columns)
    }

    pub fn is_statistic(&self, columns: &[Column]) -> bool {
        self.is_named_as_summary(columns) || self.is_among(COMPANIONS, columns)
    }

    /// Whether the row equals the sums of the others. `columns` are all of the file's.
    pub fn is_total(&self, table: &Table, columns: &[Column], kept: &Kept) -> bool {
        let is_labelled = self.label(columns).is_some();
        (is_labelled || self.others.len() + 1 == table.rows)
            && self.holds_sums(table, kept, is_labelled)
    }

    /// As in `line 5 ("Total")`.
    pub fn mention(&self, columns: &[Column]) -> String {
        match (self.label(columns), self.record.line) {
            (None | Some(""), line) => format!("line {line}"),
            (Some(label), line) => format!("line {line} (\"{}\")", excerpt(label)),
        }
    }

    /// The row's first word, or else an empty field in a column that other rows fill.
    fn label(&self, columns: &[Column]) -> Option<&str> {
        let field = |column: &Column| self.record.get(column.index);
        let is_gap = |column: &&Column| {
            field(column).is_empty()
                && !matches!(column.obstacle, Some(Obstacle::Blank | Obstacle::Missing))
        };
        let word = columns.iter().find(|column| Cell::parse_either(field(column)) == Cell::Word);
        word.or(columns.iter().find(is_gap)).map(field)
    }

    /// A total may have other things beside its sums, such as a mean price. Without a label, only
    /// sums in every column, beyond chance, make a row suspect.
    fn holds_sums(&self, table: &Table, kept: &Kept, is_labelled: bool) -> bool {
        let others = self.others.len() + table.dropped.len();
        if others < 2 {
            return false;
        }
        let (own, sums) = (kept.row(self.row), kept.sums(&self.others));
        let (mut filled, mut equal, mut is_beyond_chance) = (0, 0, false);
        for ((sum, &total), column) in sums.iter().zip(own).zip(&table.sources) {
            let rounding =
                half_unit(self.record.get(column.index)) * (1.0 + (others as f64).sqrt());
            let slack = rounding.min(ROUNDING_MAX * total.abs()) + 1e-12 * sum.size;
            let is_equal = total != 0.0 && (sum.sum - total).abs() <= slack;
            is_beyond_chance |=
                is_equal && sum.terms >= TELLING_TERMS && sum.size <= total.abs() + slack;
            filled += usize::from(total != 0.0);
            equal += usize::from(is_equal);
        }
        match equal {
            _ if is_beyond_chance => is_labelled || equal == filled,
            _ if !is_labelled => false,
            0 => false,
            1 => filled == 1 && !self.is_trimmed,
            _ => 2 * equal >= filled,
        }
    }
}

/// Half a unit in the last digit of a number as it is written.
fn half_unit(field: &str) -> f64 {
    let (digits, exponent) = field.split_once(['e', 'E']).unwrap_or((field, "0"));
    let decimals = digits.rfind(['.', ',']).map_or(0, |at| digits.len() - at - 1);
    0.5 * 10_f64.powf(exponent.parse().unwrap_or(0.0) - decimals as f64)
}
