//! Splits lines into fields.
//!
//! The `csv` crate would let an unclosed quote swallow the rest of a file without a word, and
//! cannot split at runs of spaces.

use std::io::Read;
use std::ops::{Range, RangeInclusive};

use hetrun::Error;

use crate::formats::table::{COLUMNS_MAX, Dialect};
use crate::formats::text::{self, Lines};

const RECORD_BYTES_MAX: usize = 1 << 25;
/// The layout is found from the head of a file, which ends at whichever limit comes first.
const HEAD_LINES: usize = 1000;
const HEAD_BYTES: usize = 1 << 20;
/// So many lines with text are in the head, however long they are.
const HEAD_LINES_MIN: usize = 8;

/// As a separator, this stands for any run of spaces and tabs.
pub const SPACES: u8 = b' ';

/// The fields of a line, or of several if a quoted field has line breaks.
#[derive(Clone, Default)]
pub struct Record {
    /// The number of its first line.
    pub line: usize,
    /// A comment is split too, without its `#`, since it may name the columns.
    pub is_comment: bool,
    text: String,
    fields: Vec<Range<usize>>,
}

impl Record {
    pub fn len(&self) -> usize {
        self.fields.len()
    }

    /// Without the empty fields at the end.
    pub fn filled_len(&self) -> usize {
        (0..self.len()).rfind(|&index| !self.get(index).is_empty()).map_or(0, |index| index + 1)
    }

    /// A field without the space around it, which is empty if the record is too short.
    #[inline]
    pub fn get(&self, index: usize) -> &str {
        let field = self.fields.get(index).map_or("", |field| &self.text[field.clone()]);
        match field.as_bytes() {
            [b'!'..=b'~', .., b'!'..=b'~'] => field,
            _ => field.trim(),
        }
    }

    pub fn is_quoted(&self, index: usize) -> bool {
        self.fields.get(index).is_some_and(|field| self.text[..field.start].ends_with('"'))
    }

    pub fn is_indented(&self) -> bool {
        self.text.starts_with(' ')
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// pandas writes a missing value that is alone in its row as `""`, which is not blank.
    pub fn is_blank(&self) -> bool {
        self.filled_len() == 0 && !(self.is_quoted(0) && self.len() == 1)
    }
}

/// A file whose head can be read more than once. The lines that the user skips read as blank.
pub struct Source<'a> {
    head: Vec<String>,
    rest: Lines<'a>,
    skipped: Vec<RangeInclusive<usize>>,
    /// The number of the line that was read last.
    line: usize,
    ends_with_head: bool,
    /// What `--delimiter` or Excel's `sep=` line asks for.
    pub declared_separator: Option<u8>,
}

impl<'a> Source<'a> {
    pub fn new(source: impl Read + 'a, dialect: &Dialect) -> Result<Self, Error> {
        let skipped = dialect.skipped().to_vec();
        let mut rest = Lines::new(source).map_err(text::describe)?.limited_to(RECORD_BYTES_MAX);
        let (mut head, mut bytes, mut filled) = (Vec::<String>::new(), 0, 0);
        while filled < HEAD_LINES && (bytes < HEAD_BYTES || filled < HEAD_LINES_MIN) {
            let number = head.len() + 1;
            let line = rest.next_line().map_err(|error| error.at(format_args!("line {number}")))?;
            let Some(line) = line else { break };
            let text = unless_skipped(line.text, number, &skipped);
            if number > HEAD_BYTES || bytes > HEAD_LINES_MIN * RECORD_BYTES_MAX {
                return Err(Error::input(format!(
                    "line {number}: so far there are only blanks and comments"
                )));
            }
            bytes += text.len();
            filled += usize::from(!text.trim().is_empty() && comment(text).is_none());
            head.push(text.into());
        }
        let declared_separator = head.first().and_then(|line| declared_separator(line));
        if declared_separator.is_some() {
            head[0].clear();
        }
        let declared_separator = dialect.delimiter.or(declared_separator);
        Ok(Self { head, rest, skipped, line: 0, ends_with_head: false, declared_separator })
    }

    /// The lines in the file, once [`Self::read`] has found no more.
    pub fn lines_read(&self) -> usize {
        self.line - 1
    }

    /// The head's records that are not blank. A line that cannot be split is left for later.
    pub fn sample(&mut self, separator: u8) -> Vec<Record> {
        (self.line, self.ends_with_head) = (0, true);
        let mut records = Vec::new();
        loop {
            let mut record = Record::default();
            match self.read(separator, &mut record) {
                Ok(true) => records.extend((!record.is_blank()).then_some(record)),
                Ok(false) => break,
                Err(_) => self.line = record.line,
            }
        }
        (self.line, self.ends_with_head) = (0, false);
        records
    }

    /// Fills `record` with the next one, and tells whether there was one.
    pub fn read(&mut self, separator: u8, record: &mut Record) -> Result<bool, Error> {
        record.text.clear();
        record.fields.clear();
        if !self.append_line(&mut record.text)? {
            return Ok(false);
        }
        record.line = self.line;
        let comment_bytes = comment(&record.text).map(str::len);
        record.is_comment = comment_bytes.is_some();
        let start = comment_bytes.map_or(0, |length| record.text.len() - length);
        let split = self.split(separator, start, record);
        split.map(|()| true).map_err(|error| error.at(format_args!("line {}", record.line)))
    }

    fn split(&mut self, separator: u8, mut at: usize, record: &mut Record) -> Result<(), Error> {
        let is_padding = |byte: &&u8| **byte == b' ' || **byte == b'\t' && separator != b'\t';
        let field_end = |text: &str, from: usize| {
            let rest = &text.as_bytes()[from..];
            let also = if separator == SPACES { b'\t' } else { separator };
            from + memchr::memchr2(separator, also, rest).unwrap_or(rest.len())
        };
        while at <= record.text.len() {
            at += record.text.as_bytes()[at..].iter().take_while(is_padding).count();
            let (field, end) = match record.text.as_bytes().get(at) {
                None if separator == SPACES => break,
                // A comment ends with its line, even within a quote.
                Some(b'"')
                    if !record.is_comment || find_closing_quote(&record.text, at + 1).is_some() =>
                {
                    let close = self.closing_quote(at + 1, &mut record.text)?;
                    let end = field_end(&record.text, close + 1);
                    if record.text[close + 1..end].trim().is_empty() {
                        (at + 1..close, end)
                    } else if record.text[at..close].contains('\n') {
                        return Err(Error::input("a quote is not closed"));
                    } else {
                        (at..end, end)
                    }
                }
                _ => {
                    let end = field_end(&record.text, at);
                    (at..end, end)
                }
            };
            if record.fields.len() == COLUMNS_MAX {
                return Err(Error::input(format!("it has more than {COLUMNS_MAX} fields")));
            }
            record.fields.push(field);
            at = end + 1;
        }
        Ok(())
    }

    /// Adds lines to `text` until the quote is closed.
    fn closing_quote(&mut self, mut at: usize, text: &mut String) -> Result<usize, Error> {
        loop {
            if let Some(quote) = find_closing_quote(text, at) {
                return Ok(quote);
            }
            at = text.len();
            text.push('\n');
            if at > RECORD_BYTES_MAX || !self.append_line(text)? {
                return Err(Error::input("a quote is not closed"));
            }
        }
    }

    fn append_line(&mut self, text: &mut String) -> Result<bool, Error> {
        self.line += 1;
        let line = match self.head.get(self.line - 1) {
            Some(line) => Some(line.as_str()),
            None if self.ends_with_head => None,
            None => {
                let line = self.rest.next_line();
                line.map_err(|error| error.at(format_args!("line {}", self.line)))?
                    .map(|line| line.text)
            }
        };
        Ok(line.map(|line| text.push_str(unless_skipped(line, self.line, &self.skipped))).is_some())
    }
}

fn unless_skipped<'a>(line: &'a str, number: usize, skipped: &[RangeInclusive<usize>]) -> &'a str {
    if skipped.iter().any(|lines| lines.contains(&number)) { "" } else { line }
}

/// The first quote from `at` on that is not doubled.
fn find_closing_quote(text: &str, mut at: usize) -> Option<usize> {
    loop {
        let quote = at + memchr::memchr(b'"', &text.as_bytes()[at..])?;
        if text.as_bytes().get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        at = quote + 2;
    }
}

/// What follows the `#` of a comment. `#N/A` and `#ff0000` are values.
fn comment(line: &str) -> Option<&str> {
    let rest = line.trim_start().strip_prefix('#')?;
    (rest.is_empty() || rest.starts_with([' ', '#'])).then(|| rest.trim_start_matches('#'))
}

fn declared_separator(line: &str) -> Option<u8> {
    let (key, value) = line.trim_matches('"').split_once('=')?;
    let separator = value.bytes().next().filter(|byte| byte.is_ascii() && *byte != b'"')?;
    key.eq_ignore_ascii_case("sep").then_some(separator)
}
