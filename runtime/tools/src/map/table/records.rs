//! Splits CSV into records, each with the number of its first line.
//!
//! The `csv` crate makes the best of any quotes: after one that is not closed, the rest of the file
//! is one cell. That would lose tasks, so each record is compared with its own bytes.

use std::collections::VecDeque;
use std::io::{self, Read};

use hetrun_core::Error;

use crate::map::options::Dialect;

const RECORD_BYTES_MAX: usize = 32 << 20;

pub(super) struct Record {
    /// From 1, as in an editor.
    pub(super) line: usize,
    pub(super) cells: Vec<String>,
    pub(super) starts_with_quote: bool,
}

impl Record {
    /// Whether it has nothing but separators and spaces.
    pub(super) fn is_blank(&self) -> bool {
        !self.starts_with_quote && self.cells.iter().all(|cell| cell.trim().is_empty())
    }
}

/// Keeps the bytes that have been read through it.
struct Tee<R> {
    source: R,
    kept: VecDeque<u8>,
}

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.kept.len() > RECORD_BYTES_MAX {
            return Err(io::Error::other("a row is longer than 32 MiB, or a quote is not closed"));
        }
        self.source.read(buffer).inspect(|count| self.kept.extend(&buffer[..*count]))
    }
}

pub(super) struct Records<'a, R> {
    reader: csv::Reader<Tee<R>>,
    dialect: &'a Dialect,
    fields: csv::ByteRecord,
    line: usize,
    last_byte: u8,
}

impl<'a, R: Read> Records<'a, R> {
    pub(super) fn new(source: R, delimiter: u8, dialect: &'a Dialect) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(delimiter);
        let reader = builder.from_reader(Tee { source, kept: VecDeque::new() });
        Self { reader, dialect, fields: csv::ByteRecord::new(), line: 1, last_byte: 0 }
    }

    /// The next record that is neither an empty line nor left out by `--skip-rows`.
    pub(super) fn read(&mut self) -> Result<Option<Record>, Error> {
        loop {
            let start = self.reader.position().byte();
            let read = self.reader.read_byte_record(&mut self.fields);
            if !read.map_err(|cause| Error::input(format!("line {}: {cause}", self.line)))? {
                return Ok(None);
            }
            let length = (self.reader.position().byte() - start) as usize;
            let bytes: Vec<u8> = self.reader.get_mut().kept.drain(..length).collect();
            let (ends, own) = bytes.split_at(bytes.iter().take_while(|it| is_end(it)).count());
            self.count_lines(ends);
            let line = self.line;
            self.count_lines(own);
            if !self.dialect.skips(line) {
                let cells = self.cells(own).map_err(|cause| cause.at(format!("line {line}")))?;
                return Ok(Some(Record { line, cells, starts_with_quote: own.starts_with(b"\"") }));
            }
            let last = self.line - usize::from(own.last().is_some_and(is_end));
            if !(line..=last).all(|line| self.dialect.skips(line)) {
                return Err(Error::input(format!(
                    "line {line} opens a quote that runs to line {last}; close the quote, or give \
                     --skip-rows {line}-{last} to leave all those lines out"
                )));
            }
        }
    }

    fn count_lines(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.line += usize::from(is_end(byte) && (self.last_byte, *byte) != (b'\r', b'\n'));
            self.last_byte = *byte;
        }
    }

    /// The fields that were read from these `bytes`, if they are text and rightly quoted.
    fn cells(&self, mut bytes: &[u8]) -> Result<Vec<String>, Error> {
        if bytes.contains(&0) {
            return Err(Error::input("it holds NUL bytes, so this is not CSV; save it as CSV"));
        }
        let mut cells = Vec::with_capacity(self.fields.len());
        for field in &self.fields {
            let cell = str::from_utf8(field).or(Err(Error::input(
                "it is not UTF-8, so its letters are unknown; save the table as CSV in UTF-8",
            )))?;
            let rest = match bytes.starts_with(b"\"") {
                true => bytes.strip_prefix(format!("\"{}\"", cell.replace('"', "\"\"")).as_bytes()),
                false => bytes.strip_prefix(field),
            };
            let rest = rest.ok_or_else(|| {
                Error::input(
                    "a cell starts with a quote, but does not end with it; put the whole cell in \
                     quotes, and double those inside",
                )
            })?;
            bytes = rest.get(1..).unwrap_or_default();
            cells.push(cell.into());
        }
        Ok(cells)
    }
}

fn is_end(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}
