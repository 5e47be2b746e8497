//! Reads a table from a file in any of the formats.

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

use std::fs::{File, Metadata};
use std::io::Read;
use std::path::Path;

use hetrun::{Error, file_and_part};

use super::stored::Stored;
use super::table::{Selection, Sink, Table, count};
use super::{csv, hdf5, npy, npz, text};
use crate::arguments::cannot_read;

/// The file of `FILE`, `FILE.npz:NAME` or `FILE.h5:/PATH`.
pub fn file_of(table: &Path) -> &Path {
    file_and_part(table).0
}

/// Reads all of a table into memory, whatever the format and the name of its file. An error names
/// the file, the row and the cause.
pub fn read_table(table: &Path, selection: &Selection) -> Result<Table, Error> {
    let mut values = Vec::new();
    let mut found = stream_table(table, selection, &mut values)?;
    for note in &mut found.notes {
        *note = format!("{}: {note}", table.display());
    }
    Ok(Table { values, ..found })
}

/// As [`read_table`], but the values go to `sink`, and the notes do not name the file.
pub fn stream_table(
    table: &Path,
    selection: &Selection,
    sink: &mut dyn Sink,
) -> Result<Table, Error> {
    let (path, part) = file_and_part(table);
    if path.is_dir() {
        return Err(Error::input(format!("{} is a folder, not a table", path.display())));
    }
    let file = File::open(path).map_err(cannot_read(path))?;
    let stamp = || {
        let metadata = file.metadata().ok().filter(Metadata::is_file)?;
        Some((metadata.len() as usize, metadata.modified().ok()))
    };
    let before = stamp();
    // A file that has lost its name, such as a shell's here-document, cannot be watched.
    let name = path.canonicalize().is_ok().then(|| path.into());
    let whole = before.zip(file.try_clone().ok());
    let whole = whole.map(|((bytes, _), file)| Stored::of_file(file, name, bytes));
    let part = part.map(|part| part.to_string_lossy());
    let found = parse(&file, whole, part.as_deref(), selection, sink);
    if stamp() != before {
        return Err(Error::failure(format!(
            "the input file {} changed while the job was reading it",
            path.display()
        )));
    }
    found.map_err(|error| error.at(table.display()))
}

/// `whole` has the bytes of `source`, unless that can be read only once.
fn parse(
    source: impl Read,
    whole: Option<Stored>,
    part: Option<&str>,
    selection: &Selection,
    sink: &mut dyn Sink,
) -> Result<Table, Error> {
    let mut source = text::decompressed(source).map_err(text::describe)?;
    let mut start = Vec::new();
    source.by_ref().take(8).read_to_end(&mut start).map_err(text::describe)?;
    if let Some(format) = foreign_format(&start) {
        return Err(Error::input(format!(
            "this is {format}; save the table as CSV or with numpy.save"
        )));
    }
    // A gzipped file starts with other bytes than its contents.
    let whole = whole.filter(|whole| {
        let mut own = start.clone();
        whole.read_at(0, &mut own).is_ok() && own == start
    });
    let stream = start.as_slice().chain(source);
    let mut table = if npz::is_start(&start) {
        npz::read(&whole.map_or_else(|| Stored::copy_of(stream), Ok)?, part, selection, sink)?
    } else if start.starts_with(npy::MAGIC) {
        check_no_part(part)?;
        npy::read(stream, whole, selection, sink)?
    } else if start == hdf5::MAGIC || whole.as_ref().is_some_and(hdf5::follows_user_block) {
        hdf5::read(&whole.map_or_else(|| Stored::copy_of(stream), Ok)?, part, selection, sink)?
    } else {
        check_no_part(part)?;
        csv::read(stream, selection, sink)?
    };
    if table.rows == 0 {
        return Err(Error::input("every row has a missing value"));
    }
    if !table.dropped.is_empty() {
        table
            .notes
            .push(format!("dropped {} with missing values", count(table.dropped.len(), "row")));
    }
    Ok(table)
}

fn check_no_part(part: Option<&str>) -> Result<(), Error> {
    part.map_or(Ok(()), |part| {
        Err(Error::input(format!("only .npz and HDF5 files have named parts; leave out :{part}")))
    })
}

fn foreign_format(start: &[u8]) -> Option<&'static str> {
    match start {
        [0xd0, 0xcf, 0x11, 0xe0, ..] => Some("an Excel workbook"),
        [b'P', b'A', b'R', b'1', 0x15, ..] => Some("a Parquet file"),
        [0x0e, 0x03, 0x13, 0x01, ..] => Some("an HDF4 file"),
        [0x80, 2..=5, ..] => Some("a Python pickle"),
        _ => None,
    }
}
