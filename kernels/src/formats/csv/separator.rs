//! Finds what separates the fields, by trying each candidate on the head of the file.

use std::collections::BTreeMap;

use hetrun::Error;

use super::cell::{Cell, Mark};
use super::records::{Record, SPACES, Source};
use crate::formats::table::{Dialect, excerpt};

/// Of two that do equally well, the earlier is taken.
const CANDIDATES: [u8; 5] = [b'\t', b';', b'|', b',', SPACES];

/// The head of a file, split at one separator.
pub struct Sample {
    pub separator: u8,
    pub records: Vec<Record>,
    /// The commonest number of fields in a record with a number, or 0 if there is none.
    pub width: usize,
    /// Records of that width.
    agreeing: usize,
    /// Digits that ended up in numbers. A wrong separator leaves fields such as `5;2`.
    digits: usize,
    has_header: bool,
    has_words: bool,
}

pub fn has_number(record: &Record) -> bool {
    record.iter().any(|field| Cell::parse_either(field).value().is_some())
}

pub fn name(separator: u8) -> String {
    match separator {
        b'\t' => "tabs".into(),
        b';' => "semicolons".into(),
        b',' => "commas".into(),
        SPACES => "spaces".into(),
        other => format!("{:?}", char::from(other)),
    }
}

impl Sample {
    pub fn best(source: &mut Source, dialect: &Dialect) -> Result<Self, Error> {
        if let Some(separator) = source.declared_separator {
            return Ok(Self::new(source, separator));
        }
        let [first, others @ ..] = CANDIDATES;
        let first = Self::new(source, first);
        let mut best = None;
        for separator in others {
            let next = Self::new(source, separator);
            if first.may_be_cut_by(&next) {
                match (first.sign_of_one_column(&next), dialect.decimal) {
                    (Some(row), None) => return Err(Error::input(next.complaint(row, dialect))),
                    (Some(_), Some(_)) => return Ok(first),
                    (None, Some(Mark::Comma)) if separator == b',' => return Ok(first),
                    (None, _) => {}
                }
            }
            if next.beats(best.as_ref().unwrap_or(&first)) {
                best = Some(next);
            }
        }
        Ok(best.unwrap_or(first))
    }

    fn new(source: &mut Source, separator: u8) -> Self {
        let records = source.sample(separator);
        let plain = || records.iter().filter(|record| !record.is_comment);
        let mut widths = BTreeMap::new();
        for record in plain().filter(|record| has_number(record)) {
            *widths.entry(record.len()).or_insert(0) += 1;
        }
        let votes = |&(width, count): &(usize, usize)| {
            (count, plain().filter(|record| record.len() == width).count())
        };
        let (width, agreeing) = widths.into_iter().max_by_key(votes).unwrap_or_default();
        let (mut digits, mut has_header, mut has_words) = (0, false, false);
        for record in plain().filter(|record| record.len() == width) {
            if !has_number(record) {
                has_header |= digits == 0;
                continue;
            }
            for field in record.iter() {
                match Cell::parse_either(field) {
                    Cell::Word => has_words = true,
                    _ => digits += field.bytes().filter(u8::is_ascii_digit).count(),
                }
            }
        }
        Self { separator, records, width, agreeing, digits, has_header, has_words }
    }

    /// Whether this is one column of numbers, such as `1,5` or `1 200`, which the separator of
    /// `other` splits into columns that no header names.
    fn may_be_cut_by(&self, other: &Self) -> bool {
        let names_columns = |record: &Record| record.is_comment && record.len() == other.width;
        let mut above = other.records.iter().take_while(|r| r.is_comment || !has_number(r));
        (self.width == 1 && other.width > 1 && !other.has_header && !above.any(names_columns))
            && (self.digits, self.agreeing) == (other.digits, other.agreeing)
    }

    /// A row that speaks for one column: any below a single name, or one such as `1,05`, since a
    /// number of its own does not start with 0.
    fn sign_of_one_column(&self, other: &Self) -> Option<&Record> {
        let has_leading_zero = |field: &str| matches!(field.as_bytes(), [b'0', b'0'..=b'9', ..]);
        let is_sign = |row: &&Record| {
            self.has_header || row.get(0) == "-0" || row.iter().skip(1).any(has_leading_zero)
        };
        let line =
            other.records.iter().filter(|r| !r.is_comment && has_number(r)).find(is_sign)?.line;
        self.records.iter().find(|record| record.line == line)
    }

    fn complaint(&self, row: &Record, dialect: &Dialect) -> String {
        let (text, decimal) = (row.get(0), dialect.option("decimal"));
        let readings =
            [(Mark::Comma, ','), (Mark::Point, '.')].into_iter().filter_map(|(mark, sign)| {
                Some(format!("{decimal} '{sign}' to read {}, ", Cell::parse(text, mark).value()?))
            });
        format!(
            "line {}: {} may be one number or several; give {}or {} {} for {} columns",
            row.line,
            excerpt(text),
            readings.collect::<String>(),
            dialect.option("delimiter"),
            if self.separator == SPACES { "space" } else { "','" },
            self.width
        )
    }

    fn beats(&self, other: &Self) -> bool {
        // Spaces also occur within fields, where they would cut a number out of `Room 12`.
        if self.separator == SPACES && other.width > 1 && other.agreeing >= self.agreeing {
            let is_doubtful = self.has_words && (other.has_header || !self.has_header);
            if other.separator != b',' || is_doubtful {
                return false;
            }
        }
        let score = |sample: &Self| {
            (
                sample.digits,
                sample.agreeing,
                sample.has_header && sample.width > 1,
                sample.width > 1,
            )
        };
        score(self) > score(other)
    }
}
