//! Finds the delimiter and the columns' names in the first row of a table.

use std::ffi::OsString;

use hetrun_core::Error;

use super::records::{Record, Records};
use crate::map::options::Dialect;
use crate::map::template::Template;

const DELIMITERS: [(u8, &str); 4] = [(b',', "','"), (b';', "';'"), (b'\t', "tab"), (b'|', "'|'")];

pub(super) struct Header {
    pub(super) delimiter: u8,
    /// As they are written, for the results.
    pub(super) cells: Vec<String>,
    /// As `{NAME}` gives them.
    pub(super) names: Vec<String>,
    /// The first line that may hold a task.
    pub(super) next_line: usize,
}

impl Header {
    /// From the `start` of a file, for the command `words`.
    pub(super) fn find(
        start: &[u8],
        words: &[OsString],
        dialect: &Dialect,
    ) -> Result<(Self, Template), Error> {
        // Excel reads a first line such as `sep=;`.
        let declared = match start {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => Some(*delimiter),
            _ => None,
        };
        let first_line = 1 + usize::from(declared.is_some());
        let read = |delimiter| Self::read(start, delimiter, first_line, dialect);
        let header = match dialect.delimiter.or(declared) {
            Some(delimiter) => read(delimiter)?,
            None => Self::choose(read, words)?,
        };
        let line = header.next_line - usize::from(!dialect.no_header);
        let template = Template::new(words, &header.names);
        let template = template.map_err(|cause| {
            let remedy = "if that line is no header, give --skip-rows or --no-header";
            let remedy = if dialect.no_header { "--no-header numbers them" } else { remedy };
            Error::input(format!("line {line}: {cause}\n  ({remedy})"))
        })?;
        if !dialect.header && !dialect.no_header {
            header.check_for_numbers(&template).map_err(|it| it.at(format!("line {line}")))?;
        }
        let is_guessed = dialect.delimiter.or(declared).is_none() && header.names.len() > 1;
        if dialect.no_header && is_guessed && template.columns().max() == Some(0) {
            let own = DELIMITERS.iter().find(|it| it.0 == header.delimiter).map_or("", |it| it.1);
            let other = if header.delimiter == b'\t' { "'|'" } else { "tab" };
            return Err(Error::input(format!(
                "line {line}: {{1}} may be the whole line, or its part before {own}; give \
                 --delimiter {other} for the whole line, or --delimiter {own} for the part"
            )));
        }
        Ok((header, template))
    }

    fn read(
        start: &[u8],
        delimiter: u8,
        from_line: usize,
        dialect: &Dialect,
    ) -> Result<Self, Error> {
        let mut records = Records::new(start, delimiter, dialect);
        let Record { line, mut cells, .. } = loop {
            let record = records.read()?.ok_or(Error::input("it is empty"))?;
            if record.line >= from_line && !record.is_blank() {
                break record;
            }
        };
        if dialect.no_header {
            cells = (1..=cells.len()).map(|number| number.to_string()).collect();
        }
        let mut names: Vec<String> = cells.iter().map(|cell| cell.trim().into()).collect();
        // NumPy writes its header as a comment.
        if let Some(name) = names[0].strip_prefix("# ") {
            names[0] = name.into();
        }
        Ok(Self { delimiter, cells, names, next_line: line + usize::from(!dialect.no_header) })
    }

    /// Takes the delimiter that splits the first row. Of several, the command's names must choose.
    fn choose(read: impl Fn(u8) -> Result<Self, Error>, words: &[OsString]) -> Result<Self, Error> {
        let readings =
            DELIMITERS.iter().filter_map(|(byte, name)| Some((read(*byte).ok()?, *name)));
        let mut readings: Vec<_> = readings.filter(|(header, _)| header.names.len() > 1).collect();
        let options: Vec<_> = readings.iter().map(|it| format!("--delimiter {}", it.1)).collect();
        if readings.len() > 1 {
            readings.retain(|(header, _)| Template::new(words, &header.names).is_ok());
        }
        match readings.pop() {
            None if options.is_empty() => read(b','),
            Some((header, _)) if readings.is_empty() => Ok(header),
            _ => Err(Error::input(format!(
                "its first row can be split in several ways; give {}",
                options.join(" or ")
            ))),
        }
    }

    /// A word in `{NAME}` shows that the first row is a header. Without one, a number speaks against.
    fn check_for_numbers(&self, template: &Template) -> Result<(), Error> {
        let is_number = |name: &&String| name.parse::<f64>().is_ok_and(f64::is_finite);
        let is_confirmed = template.columns().any(|column| !is_number(&&self.names[column]));
        match self.names.iter().find(is_number) {
            Some(number) if !is_confirmed => Err(Error::input(format!(
                "{number} may be a column's name or the first task's; give --header or --no-header"
            ))),
            _ => Ok(()),
        }
    }
}
