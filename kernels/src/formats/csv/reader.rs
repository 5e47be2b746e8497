//! Turns records into rows of numbers, and holds each to the file's layout.

use std::collections::VecDeque;

use hetrun::Error;

use super::cell::{self, Cell, Mark};
use super::kept::{FOOT_ROWS, Kept};
use super::layout::Layout;
use super::mark::{self, Evidence};
use super::records::Record;
use super::separator::has_number;
use super::totals::End;
use crate::formats::table::{
    Column, Dialect, Obstacle, Selection, Sink, Table, count, excerpt, integers,
};

/// A column that was passed over for what its first rows hold, which the rest must bear out.
struct Watched<'a> {
    column: &'a Column,
    numbers: usize,
    words: usize,
    first_other_line: Option<usize>,
}

/// Passes on the rows that it is given.
pub struct Reader<'a> {
    table: Table,
    layout: &'a Layout<'a>,
    selection: &'a Selection<'a>,
    watched: Vec<Watched<'a>>,
    /// `None` until a number shows it.
    mark: Option<Mark>,
    has_groups: bool,
    /// The first and the last few rows that were kept.
    first: Option<Record>,
    last: VecDeque<Record>,
    kept: Kept<'a>,
    /// The values of the row that is being read.
    row: Vec<f64>,
}

impl<'a> Reader<'a> {
    /// `table` has its columns, and no rows yet.
    pub fn new(
        table: Table,
        layout: &'a Layout,
        selection: &'a Selection,
        mark: Option<Mark>,
        sink: &'a mut dyn Sink,
    ) -> Self {
        let is_watched = |column: &&Column| {
            selection.columns.is_none() && !matches!(column.obstacle, None | Some(Obstacle::Index))
        };
        let watch = |column| Watched { column, numbers: 0, words: 0, first_other_line: None };
        Self {
            mark,
            kept: Kept::new(table.columns, sink),
            row: vec![0.0; table.columns],
            watched: layout.columns.iter().filter(is_watched).map(watch).collect(),
            first: None,
            last: VecDeque::new(),
            has_groups: false,
            table,
            layout,
            selection,
        }
    }

    fn dialect(&self) -> &Dialect {
        &self.selection.dialect
    }

    /// Where labels come first, a line such as `# 1,5` may be a comment or a row.
    pub fn is_comment(&self, record: &Record) -> Result<bool, Error> {
        // A spreadsheet's errors, such as #DIV/0! and #N/A, are in capitals.
        let is_prose = |first: &str| {
            first.starts_with('#') && first.contains(char::is_lowercase) && !has_number(record)
        };
        if !record.is_comment && (record.is_quoted(0) || !is_prose(record.get(0))) {
            return Ok(false);
        }
        let is_value = |column: &Column| Cell::parse_either(record.get(column.index)) != Cell::Word;
        let width = self.layout.columns.len();
        let may_be_row = self.layout.starts_with_text
            && record.len() >= width
            // A spreadsheet pads a comment with separators.
            && (2..=width).contains(&record.filled_len())
            && self.table.sources.iter().all(is_value);
        if may_be_row {
            let cause = format!("line {} starts with #, but has the fields of a row", record.line);
            self.dialect().doubt_row(&cause, record.line)?;
        }
        Ok(!may_be_row)
    }

    fn drop_row(&mut self) {
        self.table.dropped.push(self.table.rows + self.table.dropped.len());
    }

    /// Lines of nothing but separators add nothing to a sum, but may hold a place in a result.
    pub fn add_empty_rows(&mut self, lines: &[usize]) -> Result<(), Error> {
        match lines.first() {
            Some(_) if self.selection.drop_missing => lines.iter().for_each(|_| self.drop_row()),
            Some(line) if self.selection.has_result_per_row && !self.dialect().is_settled() => {
                return Err(Error::input(format!(
                    "line {line} has nothing but separators, so the results would not line up with \
                     the rows; give {} to pass over all such lines",
                    self.dialect().skipping("none")
                )));
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes `record`, and leaves another in its place for the next line.
    pub fn add(&mut self, record: &mut Record) -> Result<(), Error> {
        let (line, width) = (record.line, self.layout.columns.len());
        if record.len() < width || record.filled_len() > width {
            let may_be_header = record.len() + 1 == width;
            let (fields, remedy) = (count(record.len(), "field"), self.remedy(line, may_be_header));
            return Err(Error::input(format!(
                "line {line} has {fields}, but the table has {width}{remedy}"
            )));
        }
        let mut is_whole = true;
        for index in 0..self.table.columns {
            let value =
                self.value(record.get(self.table.sources[index].index), line).map_err(|error| {
                    error.at(format_args!("line {line}, column {}", self.table.sources[index]))
                })?;
            is_whole &= value.is_some();
            self.row[index] = value.unwrap_or(0.0);
        }
        for watched in &mut self.watched {
            let cell = match watched.column.index {
                // The record lacks the `#` that makes this field a word.
                0 if record.is_comment => Cell::Word,
                index => Cell::parse(record.get(index), self.mark.unwrap_or(Mark::Point)),
            };
            watched.words += usize::from(cell == Cell::Word);
            match cell.value() {
                Some(_) => watched.numbers += 1,
                None => _ = watched.first_other_line.get_or_insert(line),
            }
        }
        if is_whole {
            self.kept.push(&self.row)?;
            self.table.rows += 1;
            self.first.get_or_insert_with(|| record.clone());
            let spare = (self.last.len() > FOOT_ROWS).then(|| self.last.pop_front()).flatten();
            self.last.push_back(std::mem::replace(record, spare.unwrap_or_default()));
        } else {
            self.kept.count_in_sums(&self.row);
            self.drop_row();
        }
        Ok(())
    }

    /// A field's number, or `None` for a missing value whose row is to be dropped.
    #[inline]
    fn value(&mut self, field: &str, line: usize) -> Result<Option<f64>, Error> {
        if self.mark.is_none() {
            match mark::evidence(field) {
                Evidence::For(mark) => self.mark = Some(mark),
                Evidence::Ambiguous => {
                    return Err(Error::input(mark::complaint(field, self.dialect())));
                }
                Evidence::Nothing => {}
            }
        }
        let mark = self.mark.unwrap_or(Mark::Point);
        let value = match Cell::parse(field, mark) {
            Cell::Number(value) if value.is_finite() => value,
            Cell::Grouped(value) if value.is_finite() => {
                if !std::mem::replace(&mut self.has_groups, true) {
                    self.table.notes.push(format!("taking {field} on line {line} for {value}"));
                }
                value
            }
            Cell::Missing if self.selection.drop_missing => return Ok(None),
            cell => return Err(Error::input(self.complaint(cell, field, line))),
        };
        if integers::may_be_rounded(value, self.selection.is_f32)
            && let Some(integer) = cell::integer(field, mark)
        {
            integers::check(integer, self.selection.is_f32)?;
        }
        Ok(Some(value))
    }

    #[cold]
    fn complaint(&self, cell: Cell, field: &str, line: usize) -> String {
        let shown = excerpt(field);
        match cell {
            Cell::Missing if field.is_empty() => "the value is missing".into(),
            Cell::Missing => format!("the value is missing ({shown})"),
            Cell::Word if Cell::parse_either(field) != Cell::Word => match self.dialect().decimal {
                Some(_) => format!("{shown} contradicts {}", self.dialect().option("decimal")),
                None => format!("{shown} has another decimal mark than the rest of the file"),
            },
            Cell::Word => format!("\"{shown}\" is not a number{}", self.remedy(line, true)),
            Cell::Number(_) | Cell::Grouped(_) => format!("{shown} is not a finite number"),
        }
    }

    /// What to do about a line that is no row.
    fn remedy(&self, line: usize, may_be_header: bool) -> String {
        let dialect = self.dialect();
        let is_open = !(self.layout.has_header || dialect.header || dialect.no_header);
        match line == self.layout.first_line && is_open && may_be_header {
            true => format!("; if this line names the columns, give {}", dialect.option("header")),
            false => format!("; if this line is no row, give {}", dialect.skipping(line)),
        }
    }

    /// Refuses a total at the top, or at the foot with any rows below it.
    fn check_ends(&self) -> Result<(), Error> {
        let Some((first, last)) = self.first.as_ref().zip(self.last.back()) else { return Ok(()) };
        let (dialect, rows) = (self.dialect(), self.table.rows);
        let is_trimmed = !dialect.skipped().is_empty();
        let foot = self.last.iter().zip(rows - self.last.len()..).filter(|(_, row)| *row > 0);
        let foot = foot.map(|(record, row)| End {
            record,
            row,
            others: 0..row,
            is_trimmed: is_trimmed || row + 1 < rows,
        });
        let (foot, columns): (Vec<_>, _) = (foot.collect(), &self.layout.columns);
        let top = End { record: first, row: 0, others: 1..rows, is_trimmed };
        // The statistics at the very end go together.
        let count = foot.iter().rev().take_while(|end| end.is_statistic(columns)).count();
        let statistics = foot.get(foot.len() - count).map_or(usize::MAX, |end| end.record.line);
        for end in foot.iter().chain([&top]) {
            let (line, is_inner) = (end.record.line, end.row > 0 && end.row + 1 < rows);
            let is_among_statistics = line >= statistics;
            let cause = match end.is_total(&self.table, columns, &self.kept) {
                true if is_inner && !is_among_statistics => {
                    "equals the sums of the rows above it, and the lines below may be no rows either"
                }
                true => "equals the sums of the other rows",
                false
                    if rows > 1
                        && (is_among_statistics || !is_inner)
                        && end.is_named_as_summary(columns) =>
                {
                    "is labelled like a summary of the other rows"
                }
                false => continue,
            };
            let cause = format!("{} {cause}", end.mention(columns));
            match is_among_statistics && count > 1 {
                true => dialect.doubt_row(&cause, format!("{statistics}-{}", last.line))?,
                false => dialect.doubt_row(&cause, line)?,
            }
        }
        Ok(())
    }

    pub fn finish(mut self, lines: usize) -> Result<Table, Error> {
        let dialect = &self.selection.dialect;
        if let Some(line) = dialect.skipped().iter().map(|r| *r.start()).find(|&line| line > lines)
        {
            let (option, lines) = (dialect.option("skip-rows"), count(lines, "line"));
            return Err(Error::input(format!(
                "{option} names line {line}, but the file has {lines}"
            )));
        }
        if let Some(watched) = self.watched.iter().find(|watched| watched.numbers > watched.words) {
            let (line, column) = (watched.first_other_line.unwrap_or(1), watched.column);
            let remedy = format!("; choose the columns to read with {}", dialect.option("columns"));
            return Err(Error::input(format!(
                "line {line}, column {column}: there is no number here, but there are numbers \
                 further down{remedy}"
            )));
        }
        self.check_ends()?;
        if !dialect.skipped().is_empty() {
            self.table
                .notes
                .push(format!("leaving out the lines {}", dialect.skipped_list().join(",")));
        }
        if self.mark == Some(Mark::Comma) {
            self.table.notes.push("numbers have decimal commas".into());
        }
        self.kept.finish()?;
        Ok(self.table)
    }
}
