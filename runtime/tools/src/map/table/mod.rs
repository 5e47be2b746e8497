//! The table of tasks. It is read once, checked as a whole, and kept in a temporary file.
//!
//! Cells are text, and none is changed. The apps' reader does not serve here: it reads numbers.

mod header;
mod records;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use hetrun_core::Error;
use hetrun_engine::os::codec::{decode, encode};
use hetrun_engine::os::format::count;
use xxhash_rust::xxh3::Xxh3;

use self::header::Header;
use self::records::{Record, Records};
use super::command;
use super::options::Dialect;
use super::spool::Spool;
use super::template::Template;

/// The header must end within so many bytes.
const START_BYTES: u64 = 1 << 20;

pub(super) struct Table {
    header: Header,
    template: Template,
    rows: Spool,
    /// Where each row starts in the spool, and where the last one ends.
    offsets: Vec<u64>,
    /// For each row, a hash of its cells and its command.
    hashes: Vec<u128>,
    /// The latest program that was found to exist.
    checked_program: Option<OsString>,
    programs: Programs,
}

/// Whether the programs that a table's cells name must be on this node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Programs {
    Required,
    Unchecked,
}

impl Table {
    /// Refuses a table unless the command `words` can be started for each of its rows.
    pub(super) fn open(
        path: &Path,
        words: &[OsString],
        dialect: &Dialect,
        programs: Programs,
    ) -> Result<Self, Error> {
        let file = File::open(path)
            .map_err(|cause| Error::input(format!("cannot read {}: {cause}", path.display())))?;
        Self::read(file, words, dialect, programs).map_err(|cause| cause.at(path.display()))
    }

    fn read(
        source: impl Read,
        words: &[OsString],
        dialect: &Dialect,
        programs: Programs,
    ) -> Result<Self, Error> {
        let mut text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        let mut start = Vec::new();
        let read = (&mut text).take(START_BYTES).read_to_end(&mut start);
        read.map_err(|cause| Error::input(cause.to_string()))?;
        let (header, template) = Header::find(&start, words, dialect)?;
        let mut records = Records::new(start.chain(text), header.delimiter, dialect);
        let (rows, checked_program) = (Spool::new()?, template.program());
        let mut table = Self {
            header,
            template,
            rows,
            offsets: vec![0],
            hashes: Vec::new(),
            checked_program,
            programs,
        };
        // A spreadsheet leaves lines of separators at the foot, and those are no tasks.
        let (mut blank_lines, mut total_line) = (Vec::new(), None);
        while let Some(record) = records.read()? {
            let line = record.line;
            if line < table.header.next_line {
                continue;
            }
            if record.is_blank() {
                blank_lines.extend((record.cells.len() > 1).then_some(line));
                continue;
            }
            for line in blank_lines.drain(..) {
                if !dialect.is_settled() {
                    return Err(doubt(line, "has only empty cells"));
                }
                let cells = vec![String::new(); table.header.cells.len()];
                table.add(cells).map_err(|cause| cause.at(format!("line {line}")))?;
            }
            if !dialect.is_settled() {
                table.check_is_task(&record, dialect)?;
                total_line = is_total(&record.cells).then_some(line);
            }
            table.add(record.cells).map_err(|cause| cause.at(format!("line {line}")))?;
        }
        total_line.map_or(Ok(()), |line| Err(doubt(line, "may be a total")))?;
        table.rows.flush()?;
        Ok(table)
    }

    fn check_is_task(&self, record: &Record, dialect: &Dialect) -> Result<(), Error> {
        if !record.starts_with_quote && record.cells[0].starts_with('#') {
            return Err(doubt(record.line, "may be a comment"));
        }
        // Files that were joined end to end have a byte-order mark at each seam.
        let cells = record.cells.iter().map(|cell| cell.trim_start_matches('\u{feff}'));
        if !dialect.no_header && cells.eq(&self.header.cells) {
            return Err(doubt(record.line, "repeats the header"));
        }
        if !dialect.no_header && self.hashes.is_empty() && is_units(&record.cells) {
            return Err(doubt(record.line, "may hold units or a rule"));
        }
        Ok(())
    }

    fn add(&mut self, mut cells: Vec<String>) -> Result<(), Error> {
        self.fit_to_header(&mut cells)?;
        let row = u32::try_from(self.len()).or(Err(Error::input("there are too many rows")))?;
        let words = self.template.expand(row, &cells);
        command::check_length(&words)?;
        if self.programs == Programs::Required && self.checked_program.as_ref() != Some(&words[0]) {
            command::check_program(&words[0])?;
            self.checked_program = Some(words[0].clone());
        }
        self.hashes.push(hash(&cells, &words));
        self.offsets.push(self.rows.append(&encode(&cells))?.end);
        Ok(())
    }

    fn fit_to_header(&self, cells: &mut Vec<String>) -> Result<(), Error> {
        let width = self.header.cells.len();
        // Separators at the end of a row add nothing.
        while width > 1 && cells.len() > width && cells.pop_if(|cell| cell.is_empty()).is_some() {}
        if cells.len() != width {
            let remedy = match width {
                1 => "give --delimiter tab if each line is one cell, or --skip-rows for a title",
                _ => "correct the line, or leave it out with --skip-rows",
            };
            let found = count(cells.len(), "cell");
            return Err(Error::input(format!(
                "it has {found}, and the first row {width}; {remedy}"
            )));
        }
        let is_padded = |text: &String| text.trim() != text;
        let is_doubtful = |at: &usize| is_padded(&self.header.cells[*at]) && is_padded(&cells[*at]);
        match self.template.columns().find(is_doubtful) {
            Some(at) => Err(Error::input(format!(
                "the spaces around the cell of {:?} may be padding, like those around that name; \
                 remove them from the cells, or from the header to pass them on",
                self.header.names[at]
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.hashes.len()
    }

    /// The first row as it is written, or the columns' numbers if that is no header.
    pub(super) fn header(&self) -> &[String] {
        &self.header.cells
    }

    pub(super) fn names(&self) -> &[String] {
        &self.header.names
    }

    /// The program, if all tasks have the same.
    pub(super) fn program(&self) -> Option<OsString> {
        self.template.program()
    }

    pub(super) fn hashes(&self) -> &[u128] {
        &self.hashes
    }

    pub(super) fn cells(&self, row: u32) -> Result<Vec<String>, Error> {
        decode(&self.rows.read(self.offsets[row as usize]..self.offsets[row as usize + 1])?)
    }

    /// The program and the arguments of a row's task.
    pub(super) fn command(&self, row: u32) -> Result<Vec<OsString>, Error> {
        Ok(self.template.expand(row, &self.cells(row)?))
    }
}

/// Whether a row has nothing but dashes and text in brackets, as in `-,[kg]`.
fn is_units(cells: &[String]) -> bool {
    let is_unit = |cell: &str| {
        let is_bracketed = |(open, close)| cell.starts_with(open) && cell.ends_with(close);
        cell.trim_matches(['-', '=']).is_empty()
            || [('[', ']'), ('(', ')')].into_iter().any(is_bracketed)
    };
    cells.len() > 1 && cells.iter().all(|cell| is_unit(cell.trim()))
}

/// Whether a row is labelled as a spreadsheet labels its totals.
fn is_total(cells: &[String]) -> bool {
    cells.len() > 1 && ["Total", "TOTAL", "Grand Total", "Sum"].contains(&cells[0].trim())
}

fn doubt(line: usize, cause: &str) -> Error {
    Error::input(format!(
        "line {line} {cause}; give --skip-rows {line} to leave it out, or --skip-rows none to run it"
    ))
}

/// Journals store this, so it must stay as it is. Neither a cell nor a word holds a NUL.
fn hash(cells: &[String], words: &[OsString]) -> u128 {
    let mut hasher = Xxh3::new();
    let words = words.iter().map(|word| word.as_encoded_bytes());
    for text in cells.iter().map(String::as_bytes).chain(words) {
        hasher.update(text);
        hasher.update(&[0]);
    }
    hasher.digest128()
}
