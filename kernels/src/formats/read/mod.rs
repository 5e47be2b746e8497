//! Reads a table from a file in any of the formats.

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hetrun::Error;

use super::table::{Selection, Table, count, reserve};
use super::{csv, npy, text};
use crate::arguments::cannot_read;

/// Reads a CSV or `.npy` file, whatever its name. An error names the file, the row and the cause.
pub fn read_table(path: &Path, selection: &Selection) -> Result<Table, Error> {
    let name = path.display();
    if path.is_dir() {
        return Err(Error::input(format!("{name} is a folder, not a table")));
    }
    let file = File::open(path).map_err(cannot_read(path))?;
    let mut table = parse(file, selection).map_err(|error| error.at(&name))?;
    for note in &mut table.notes {
        *note = format!("{name}: {note}");
    }
    Ok(table)
}

fn parse(source: impl Read, selection: &Selection) -> Result<Table, Error> {
    let mut source = text::decompressed(source).map_err(text::describe)?;
    let mut bytes = Vec::new();
    source.by_ref().take(8).read_to_end(&mut bytes).map_err(text::describe)?;
    if let Some(format) = foreign_format(&bytes) {
        return Err(Error::input(format!(
            "this is {format}; save the table as CSV or with numpy.save"
        )));
    }
    let mut table = if bytes.starts_with(npy::MAGIC) {
        source.read_to_end(&mut bytes).map_err(text::describe)?;
        load(npy::Array::parse(&bytes, selection)?, selection)?
    } else {
        csv::read(bytes.as_slice().chain(source), selection)?
    };
    if table.values.is_empty() {
        return Err(Error::input("every row has a missing value"));
    }
    if !table.dropped.is_empty() {
        table
            .notes
            .push(format!("dropped {} with missing values", count(table.dropped.len(), "row")));
    }
    Ok(table)
}

fn foreign_format(start: &[u8]) -> Option<&'static str> {
    match start {
        [b'P', b'K', 3, 4, ..] => Some("a zip archive, such as .npz, .xlsx or .ods"),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => Some("an Excel workbook"),
        [b'P', b'A', b'R', b'1', 0x15, ..] => Some("a Parquet file"),
        [0x89, b'H', b'D', b'F', ..] => Some("an HDF5 file"),
        [0x80, 2..=5, ..] => Some("a Python pickle"),
        _ => None,
    }
}

fn load(array: npy::Array, selection: &Selection) -> Result<Table, Error> {
    array.check_integers(selection.is_f32)?;
    let columns = array.columns.len();
    let mut table = Table { columns, ..Table::default() };
    reserve(&mut table.values, array.rows * columns)?;
    let mut values = vec![0.0; columns];
    for row in 0..array.rows {
        array.read(row..row + 1, &mut values);
        match array.check_row(row, &values, selection.drop_missing)? {
            true => table.values.extend(&values),
            false => table.dropped.push(row),
        }
    }
    Ok(Table { notes: array.notes, sources: array.columns, ..table })
}
