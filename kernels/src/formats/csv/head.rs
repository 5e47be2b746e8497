//! Finds the header and the first row in the head of a file.

use hetrun::Error;

use super::cell::Cell;
use super::contents::Tally;
use super::numeric_names::{self, Verdict, counts_rows};
use super::records::{Record, SPACES};
use super::separator::{Sample, has_number};
use super::words;
use crate::formats::table::{Dialect, count, excerpt};

/// What a record holds in the columns of numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Numbers,
    Words,
    Both,
    Neither,
}

/// The records at the start of a file, from which its layout is judged.
pub struct FirstRecords<'a> {
    sample: &'a Sample,
    dialect: &'a Dialect,
    /// All but the comments.
    pub records: Vec<&'a Record>,
    /// The columns that hold mostly numbers.
    pub numeric: Vec<usize>,
    pub width: usize,
    /// The first column numbers the rows.
    is_counted: bool,
}

/// Where the rows start, and what stands above them.
pub struct Top<'a> {
    pub header: Option<&'a Record>,
    pub units: Option<&'a Record>,
    /// The index of the first row among the records.
    pub start: usize,
}

/// As in `1` and `1-4`.
fn lines_above(line: usize) -> String {
    if line > 2 { format!("1-{}", line - 1) } else { "1".into() }
}

impl<'a> FirstRecords<'a> {
    pub fn new(sample: &'a Sample, dialect: &'a Dialect) -> Result<Self, Error> {
        let records: Vec<_> = sample.records.iter().filter(|record| !record.is_comment).collect();
        let is_typical = |record: &&Record| record.len() == sample.width && has_number(record);
        let typical: Vec<_> = records.iter().copied().filter(is_typical).collect();
        let width = typical.iter().map(|record| record.filled_len()).max().unwrap_or(0);
        let numeric: Vec<_> =
            (0..width).filter(|&i| Tally::of(&typical, i).holds_numbers()).collect();
        match records.last() {
            None => Err(Error::input("it has no rows")),
            Some(last) if numeric.is_empty() => Err(Error::input(format!(
                "it has no column of numbers; line {} starts with \"{}\"",
                last.line,
                excerpt(last.get(0))
            ))),
            Some(_) => Ok(Self {
                sample,
                dialect,
                records,
                numeric,
                width,
                is_counted: counts_rows(&typical),
            }),
        }
    }

    pub fn top(&self) -> Result<Top<'a>, Error> {
        self.header_of_words()?.map_or_else(|| self.top_without_words(), Ok)
    }

    pub fn kind(&self, record: &Record) -> Kind {
        let cells = || self.numeric.iter().map(|&index| Cell::parse_either(record.get(index)));
        match (cells().any(|cell| cell.value().is_some()), cells().any(|cell| cell == Cell::Word)) {
            (true, false) => Kind::Numbers,
            (false, true) => Kind::Words,
            (true, true) => Kind::Both,
            (false, false) => Kind::Neither,
        }
    }

    fn fits(&self, record: &Record) -> bool {
        record.len() >= self.width && record.filled_len() <= self.sample.width
    }

    /// R's `write.table` and pandas' `to_string` give the row names no place in the header.
    pub fn lacks_row_names(&self, header: &Record) -> bool {
        self.lacks_text_names(header) || self.lacks_row_numbers(header)
    }

    fn lacks_row_numbers(&self, header: &Record) -> bool {
        let is_short = header.len() + 1 == self.width && header.filled_len() > 1;
        let is_spaced = self.sample.separator == SPACES;
        let is_aligned = is_spaced && header.is_indented() && self.numeric[0] == 0;
        // Words between spaces are more likely a title above the header that the user means.
        let is_declared = self.dialect.header && (!is_spaced || has_number(header));
        (self.is_counted || is_aligned || is_declared) && is_short && !header.is_comment
    }

    /// Whether `test` holds for any of the record's fields in the columns of numbers.
    fn has(&self, record: &Record, test: fn(&str) -> bool) -> bool {
        self.fits(record) && self.numeric.iter().any(|&index| test(record.get(index)))
    }

    fn lacks_text_names(&self, header: &Record) -> bool {
        let are_names = |row: &&Record| row.is_quoted(0) || self.numeric[0] > 0;
        header.len() + 1 == self.width
            && (header.is_quoted(0) || header.len() > 1 && self.sample.separator != SPACES)
            && self.records.last().is_some_and(are_names)
            && header.is_quoted(0) == self.records.last().is_some_and(|row| row.is_quoted(0))
    }

    fn could_be_header(&self, record: &Record) -> bool {
        // A spreadsheet pads a title with separators.
        let is_padded_title = self.width > 1 && record.filled_len() == 1;
        self.kind(record) == Kind::Words
            && self.fits(record)
            && !is_padded_title
            && !self.has(record, words::is_failure)
            || !has_number(record) && self.lacks_row_names(record)
    }

    /// The index of the first record that is surely meant as a row.
    fn first_sound(&self) -> usize {
        let first_of =
            |kind| self.records.iter().position(|r| self.fits(r) && self.kind(r) == kind);
        first_of(Kind::Numbers).or_else(|| first_of(Kind::Both)).unwrap_or(0)
    }

    /// Whether words below a header may be a faulty row, such as `error,error` or `Ann,low,high`.
    fn may_be_row_of_words(&self, record: &Record) -> bool {
        let first = record.get(self.numeric[0]);
        let has_label =
            self.numeric[0] > 0 && !record.get(0).is_empty() && self.sample.separator != SPACES;
        match self.width {
            _ if has_label || self.has(record, words::is_value) => true,
            1 => words::has_numeral(first),
            _ => self.numeric.iter().all(|&index| record.get(index) == first),
        }
    }

    /// Finds a header that has words above the numbers. Whatever may be a row is taken for one,
    /// so that a fault in it is reported.
    fn header_of_words(&self) -> Result<Option<Top<'a>>, Error> {
        let (records, dialect) = (&self.records, self.dialect);
        let last = records[..self.first_sound()].iter().rposition(|r| self.could_be_header(r));
        let Some(last) = last.filter(|_| !dialect.no_header) else { return Ok(None) };
        let lower = records[last];
        let upper = records[..last].last().copied().filter(|upper| {
            upper.line + 1 == lower.line
                && self.could_be_header(upper)
                && upper.filled_len() >= lower.filled_len()
        });
        // A title above one column, or above fields separated by spaces, often fits the table.
        let has_separators = self.width > 1 && self.sample.separator != SPACES;
        let has_unit = self.has(lower, words::is_unit) || self.has(lower, words::is_rule);
        let top = match upper {
            Some(_) if !has_unit && self.may_be_row_of_words(lower) => {
                Top { header: upper, units: None, start: last }
            }
            Some(_) if has_unit || has_separators => {
                Top { header: upper, units: Some(lower), start: last + 1 }
            }
            _ => Top { header: Some(lower), units: None, start: last + 1 },
        };
        if self.lacks_row_numbers(lower) && !self.lacks_text_names(lower) && !dialect.header {
            return Err(Error::input(format!(
                "line {} may be a title, or a header that leaves an index in column 1 unnamed; give \
                 {} to pass over that column, or {} to read it",
                lower.line,
                dialect.option("header"),
                dialect.skipping(lines_above(lower.line + 1))
            )));
        }
        if top.units.is_none()
            && top.start > last
            && self.may_have_second_level(lower, &records[last + 1..])
        {
            let line = records[last + 1].line;
            let cause =
                format!("line {line} may be a second row of names, since those above it repeat");
            dialect.doubt_row(&cause, line)?;
        }
        Ok(Some(top))
    }

    /// A pivot table writes each name above several columns, and then a number for each column.
    fn may_have_second_level(&self, header: &Record, rows: &[&Record]) -> bool {
        let names: Vec<_> = self.numeric.iter().map(|&index| header.get(index)).collect();
        let repeats = names.windows(2).any(|pair| pair[0] == pair[1] && !pair[0].is_empty());
        let is_names = |(first, rest): (&&Record, _)| {
            let is_whole = self.numeric.iter().all(|&i| first.get(i).parse::<i64>().is_ok());
            is_whole
                || !matches!(numeric_names::judge(first, rest, &self.numeric, false), Verdict::Row)
        };
        repeats && self.dialect.skipped().is_empty() && rows.split_first().is_some_and(is_names)
    }

    /// Finds the first line below the titles, and whether its numbers are names.
    fn top_without_words(&self) -> Result<Top<'a>, Error> {
        let (records, dialect, sound) = (&self.records, self.dialect, self.first_sound());
        let is_row = |record: &&Record| {
            let is_wordless = record.iter().all(|field| Cell::parse_either(field) != Cell::Word);
            let is_marked = |&i: &usize| {
                !record.get(i).is_empty() && Cell::parse_either(record.get(i)) == Cell::Missing
            };
            is_wordless
                || self.has(record, words::is_failure)
                || self.kind(record) == Kind::Numbers && self.sample.separator != SPACES
                || self.fits(record)
                    && (self.kind(record) == Kind::Both
                        || self.numeric.iter().all(is_marked)
                        || self.could_be_header(record))
        };
        let start = records[..sound].iter().position(is_row).unwrap_or(sound);
        let (first, title) = (records[start], records[..start].last());
        if let Some(title) = title.filter(|title| title.filled_len() > 1)
            && self.sample.separator != SPACES
        {
            let as_header = match title.len() + 1 == self.width {
                true => {
                    format!(", or {} if column 1 is an unnamed index", dialect.option("header"))
                }
                false => String::new(),
            };
            return Err(Error::input(format!(
                "line {} has {}, but the rows below it have {}; give {} if it is a title{as_header}",
                title.line,
                count(title.filled_len(), "field"),
                self.width,
                dialect.skipping(title.line)
            )));
        }
        let comment = self.comment_with_names(first.line);
        let verdict = match self.fits(first) {
            true => {
                numeric_names::judge(first, &records[start + 1..], &self.numeric, comment.is_some())
            }
            false => Verdict::Row,
        };
        let [header, no_header] = ["header", "no-header"].map(|name| dialect.option(name));
        let is_header = match (verdict, comment.or(title.copied())) {
            _ if dialect.no_header => false,
            _ if !self.fits(first) && !self.lacks_row_names(first) => false,
            (Verdict::Header, _) => true,
            (Verdict::Doubtful, _) if !dialect.header => {
                return Err(Error::input(format!(
                    "line {} ({}) may be a header or a row; give {header} if those numbers name \
                     the columns, or {no_header} if they are values",
                    first.line,
                    excerpt(&first.iter().collect::<Vec<_>>().join(" "))
                )));
            }
            // The user may mean the line above, and would then lose a row.
            (Verdict::Row, Some(above)) if dialect.header && self.kind(first) == Kind::Numbers => {
                if comment.is_none() || self.width == 1 || self.sample.separator == SPACES {
                    return Err(Error::input(format!(
                        "{header} may mean line {} or line {}; leave it off for the first, or add \
                         {} for the second",
                        above.line,
                        first.line,
                        dialect.skipping(lines_above(first.line))
                    )));
                }
                false
            }
            _ => dialect.header,
        };
        Ok(Top {
            header: is_header.then_some(first),
            units: None,
            start: start + usize::from(is_header),
        })
    }

    /// `numpy.savetxt` writes its header as a comment.
    pub fn comment_with_names(&self, first_line: usize) -> Option<&'a Record> {
        let above = self.sample.records.iter().rfind(|record| record.line < first_line)?;
        let has_width = above.filled_len() == self.width
            || above.len() == self.width && above.is_quoted(self.width - 1);
        (above.is_comment && has_width).then_some(above)
    }
}
