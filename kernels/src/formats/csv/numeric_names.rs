//! Notices a first row of numbers that may be a header, such as `2019,2020` or pandas' `0,1,2`.

use super::cell::Cell;
use super::records::Record;

/// With fewer rows below it, a first row of small numbers may well stand out by chance.
const TELLING_ROWS: usize = 8;
/// So many values are in order by chance in one row of 2,520.
const TELLING_COLUMNS: usize = 7;
/// Whole numbers from this size on rarely fall into a pattern by chance.
const TELLING_SIZE: f64 = 100.0;
/// A name is a round number, where a computed value has many digits.
const NAME_BYTES_MAX: usize = 8;

pub enum Verdict {
    /// The row cannot be a row of values.
    Header,
    Doubtful,
    Row,
}

/// `numeric` are the columns of numbers. `is_named` says that a comment may name them already.
pub fn judge(first: &Record, rows: &[&Record], numeric: &[usize], is_named: bool) -> Verdict {
    let columns: Vec<_> = numeric.iter().copied().filter(|&i| value(first, i).is_some()).collect();
    let Some(second) = rows.first().filter(|_| !columns.is_empty()) else { return Verdict::Row };
    let top = Top { names: values(first, &columns), first, rows, columns };

    // R quotes names and not values. A spreadsheet quotes what holds the separator.
    let is_quoted_name =
        |&i: &usize| first.is_quoted(i) && !first.get(i).contains(',') && !second.is_quoted(i);
    let has_word = numeric.iter().any(|&i| Cell::parse_either(first.get(i)) == Cell::Word);
    let has_index = first.get(0).is_empty() && rows.iter().all(|row| !row.get(0).is_empty());
    let is_suspect = match is_named {
        true => top.is_whole() && top.stands_out(),
        false => top.is_pandas_default() || top.stands_out(),
    };
    match () {
        () if top.columns.iter().all(is_quoted_name) => Verdict::Header,
        () if has_index && counts_rows(rows) => Verdict::Header,
        () if is_suspect && (has_word || has_index) => Verdict::Header,
        () if is_suspect || has_index && numeric[0] > 0 && !is_named => Verdict::Doubtful,
        () => Verdict::Row,
    }
}

/// Whether the first column numbers three rows or more, from 0 or from 1.
pub fn counts_rows(rows: &[&Record]) -> bool {
    let counts_from =
        |start: usize| rows.iter().zip(start..).all(|(r, n)| r.get(0).parse() == Ok(n));
    rows.len() > 2 && (counts_from(0) || counts_from(1))
}

/// A first row, in the columns where it has numbers, above at least one other row.
struct Top<'a> {
    first: &'a Record,
    rows: &'a [&'a Record],
    columns: Vec<usize>,
    names: Vec<f64>,
}

impl Top<'_> {
    fn is_whole(&self) -> bool {
        self.columns.iter().all(|&index| is_whole(self.first, index))
    }

    fn tops_fractions(&self, index: usize) -> bool {
        !self.rows.iter().any(|row| is_whole(row, index))
    }

    /// Whether the row is `0,1,2,...`, and is not the start of a count down each column.
    fn is_pandas_default(&self) -> bool {
        let starts_count = |(&index, name): (&usize, &f64)| {
            let below: Vec<_> = self.rows.iter().take(3).filter_map(|r| value(r, index)).collect();
            let step = if below.len() > 1 { below[0] - name } else { 1.0 };
            let is_next =
                |(value, n): (&f64, u8)| (name + step * f64::from(n) - value).abs() < 1e-9;
            step != 0.0 && below.iter().zip(1..).all(is_next) && !self.tops_fractions(index)
        };
        self.is_whole()
            && self.names.iter().zip(0..).all(|(&name, n)| name == f64::from(n))
            && !self.columns.iter().zip(&self.names).all(starts_count)
    }

    /// Whether the row could be names, and differs from those below by more than chance.
    fn stands_out(&self) -> bool {
        let (names, rows, width) = (&self.names, self.rows, self.names.len());
        let mut sorted = names.clone();
        sorted.sort_by(f64::total_cmp);
        let is_round = self.columns.iter().all(|&i| self.first.get(i).len() <= NAME_BYTES_MAX);
        if !is_in_order(&sorted) || !is_round && !is_scale(names) {
            return false;
        }
        let is_long = rows.len() >= TELLING_ROWS;
        let is_telling = is_long || width > 1 && sorted[0] >= TELLING_SIZE;
        let is_alone_in = |has: fn(&[f64]) -> bool| {
            has(names) && !rows.iter().any(|row| has(&values(row, &self.columns)))
        };
        let range_of = |columns: &[usize]| Range::of(rows.iter().flat_map(|r| values(r, columns)));
        let each = || self.columns.iter().zip(names);

        let by_spelling = self.is_whole() && {
            let all = self.columns.iter().all(|&index| self.tops_fractions(index));
            let is_apart = |(&index, &name): (&usize, &f64)| {
                name != 0.0 && self.tops_fractions(index) && range_of(&[index]).misses(name, 0.0)
            };
            all && rows.len() * width >= TELLING_ROWS || is_telling && each().any(is_apart)
        };
        let by_size = is_in_order(names) && (width > 2 || self.is_whole()) && {
            let table = range_of(&self.columns);
            is_long && each().all(|(&index, &name)| range_of(&[index]).misses(name, 1.0))
                || table.low < table.high && names.iter().all(|&name| table.misses(name, 10.0))
        };
        let by_order = width >= TELLING_COLUMNS && is_alone_in(is_in_order)
            || is_telling && (width > 2 || self.is_whole()) && is_alone_in(is_scale);
        by_spelling || by_size || by_order
    }
}

struct Range {
    low: f64,
    high: f64,
}

impl Range {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(l, h), v| (l.min(v), h.max(v)));
        Self { low, high }
    }

    /// Whether `value` lies outside by more than `widths` times the range's width.
    fn misses(&self, value: f64, widths: f64) -> bool {
        let Self { low, high } = *self;
        low <= high && (low - value).max(value - high) > widths * (high - low)
    }
}

fn value(record: &Record, index: usize) -> Option<f64> {
    Cell::parse_either(record.get(index)).value()
}

fn values(record: &Record, columns: &[usize]) -> Vec<f64> {
    columns.iter().filter_map(|&index| value(record, index)).collect()
}

fn is_whole(record: &Record, index: usize) -> bool {
    record.get(index).parse::<i64>().is_ok()
}

fn is_in_order(values: &[f64]) -> bool {
    values.is_sorted_by(|a, b| a < b) || values.is_sorted_by(|a, b| a > b)
}

/// Whether the values are spaced like the marks on an axis.
fn is_scale(values: &[f64]) -> bool {
    match values {
        [] | [_] => false,
        [a, b] => (a - b).abs() == 1.0,
        _ => values.windows(3).all(|v| ((v[2] - v[1]) / (v[1] - v[0]) - 1.0).abs() < 1e-9),
    }
}
