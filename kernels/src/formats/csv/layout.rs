//! Names the columns of a file, and tells which of them hold numbers.

use hetrun::Error;

use super::contents;
use super::head::{FirstRecords, Kind, Top};
use super::records::{Record, SPACES};
use super::separator::Sample;
use crate::formats::table::{Column, Dialect, count, excerpt, names};

pub struct Layout<'a> {
    /// The first line that may be a row: the one after the header, if there is one.
    pub first_line: usize,
    /// Whether a line other than a comment names the columns.
    pub has_header: bool,
    /// The row of units below the header.
    pub units: Option<&'a Record>,
    /// The first column holds text, so a row may start with `#`.
    pub starts_with_text: bool,
    /// Without empty ones at the end, which trailing separators make.
    pub columns: Vec<Column>,
}

/// As in `line 2 ("mm") and 1 more line`.
fn mention<'a>(mut records: impl Iterator<Item = &'a &'a Record>) -> Option<String> {
    let first = records.next()?;
    let line = format!("line {} (\"{}\")", first.line, excerpt(first.get(0)));
    Some(match records.count() {
        0 => line,
        more => format!("{line} and {}", count(more, "more line")),
    })
}

impl<'a> Layout<'a> {
    /// Adds to `notes` what it passes over.
    pub fn find(
        sample: &'a Sample,
        dialect: &'a Dialect,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let head = FirstRecords::new(sample, dialect)?;
        let Top { header, units, start } = head.top()?;
        let (above, rows) = head.records.split_at(start);
        let Some(first_row) = rows.first() else {
            return Err(Error::input("it has no rows below its header"));
        };
        let mut first_line = units.or(header).map_or(first_row.line, |last| last.line + 1);
        let titles = above.iter().filter(|record| record.line < header.unwrap_or(first_row).line);
        notes.extend(mention(titles).map(|lines| format!("passing over {lines} above the rows")));
        notes.extend(mention(units.iter()).map(|line| format!("taking {line} for units")));

        let starts_with_text = contents::Tally::of(rows, 0).words > 0
            && head.numeric[0] > 0
            && sample.separator != SPACES;
        let has_header = header.is_some();
        let mut header = header.or_else(|| head.comment_with_names(first_line));
        // Numbers in a comment above labelled rows may be a row, which the reader asks about.
        let may_be_row =
            |c: &mut &Record| c.is_comment && starts_with_text && head.kind(c) == Kind::Numbers;
        if !dialect.header
            && let Some(comment) = header.take_if(may_be_row)
        {
            first_line = comment.line;
        }

        let shift = usize::from(header.is_some_and(|header| head.lacks_row_names(header)));
        let name = |index: usize| {
            let (Some(header), Some(field)) = (header, index.checked_sub(shift)) else {
                return String::new();
            };
            let name = names::on_one_line(&header.get(field).replace("\"\"", "\""));
            match (header.is_comment, field) {
                (true, _) => names::unguard(&name),
                (false, 0) => name.trim_start_matches('#').trim().into(),
                (false, _) => name,
            }
        };
        let has_names = header.is_some_and(|header| header.get(0) != "#") && head.width > 1;
        let unnamed = (0..head.width).take_while(|&index| name(index).is_empty()).count();
        let column = |index| {
            let name = name(index);
            // pandas leaves each level of an index unnamed, and names one that it has read back.
            let is_index = has_names && (index < unnamed || name.starts_with("Unnamed: 0"));
            let obstacle = match contents::obstacle(rows, index, &name) {
                obstacle if is_index => contents::index_obstacle(rows, index, obstacle, has_header),
                obstacle => obstacle,
            };
            Column { index, name, obstacle }
        };
        let width = head.width.max(header.map_or(0, Record::filled_len));
        let columns = (0..width).map(column).collect();
        Ok(Self { first_line, has_header, units, starts_with_text, columns })
    }
}
