//! Writes a table as `.npy` or CSV.

use std::io::Write;
use std::path::{Path, PathBuf};

use hetrun::{Error, OutputFile};

use super::encode::{write_encoded, write_rows};
use super::npy;
use super::table::names;
use crate::arguments::{cannot_write, is_among, output_format};

/// The type that values are written as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// float32.
    F32,
    /// float64.
    F64,
    /// int32.
    I32,
    /// int64.
    I64,
    /// complex64, from each two values.
    C64,
    /// complex128, from each two values.
    C128,
}

impl Number {
    fn values(self) -> usize {
        if matches!(self, Self::C64 | Self::C128) { 2 } else { 1 }
    }
}

/// A file that was found writable before the work began.
#[derive(Debug)]
pub struct Output {
    file: OutputFile,
    is_npy: bool,
    /// The path, with the links in it followed as far as they exist.
    place: Option<PathBuf>,
}

impl Output {
    /// Refuses a path that is unwritable, is one of `inputs`, or ends in neither .npy nor .csv.
    pub fn new(path: &Path, inputs: &[&Path]) -> Result<Self, Error> {
        let is_npy = output_format(path, &[("csv", false), ("npy", true)])?;
        if is_among(path, inputs) {
            return Err(cannot_write(path, "it is an input"));
        }
        let in_folder = || {
            let path = std::path::absolute(path).ok()?;
            Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
        };
        let place = path.canonicalize().ok().or_else(in_folder);
        Ok(Self { file: OutputFile::new(path)?, is_npy, place })
    }

    /// Whether both would write one file.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.place.is_some() && self.place == other.place
    }

    /// Writes `values` in one or two dimensions. CSV has no header, and the shortest digits that
    /// read back as the same number.
    pub fn write(&self, shape: &[usize], values: &[f64], number: Number) -> Result<(), Error> {
        self.write_with_names(&[], shape, values, number)
    }

    /// As [`Self::write`], but CSV starts with a line `# a,b` unless all `names` are empty.
    pub fn write_with_names(
        &self,
        names: &[&str],
        shape: &[usize],
        values: &[f64],
        number: Number,
    ) -> Result<(), Error> {
        let count = shape.iter().product::<usize>() * number.values();
        assert!(matches!(shape.len(), 1 | 2) && count == values.len());
        self.file.write(|file| {
            if !self.is_npy {
                let columns = shape.get(1).map_or(1, |&columns| columns.max(1)) * number.values();
                if names.iter().any(|name| !name.is_empty()) {
                    writeln!(file, "{}", names::comment_line(names))?;
                }
                return write_rows(file, values, columns, |row, text| print(row, number, text));
            }
            let descr = match number {
                Number::F32 => "<f4",
                Number::F64 => "<f8",
                Number::I32 => "<i4",
                Number::I64 => "<i8",
                Number::C64 => "<c8",
                Number::C128 => "<c16",
            };
            npy::write_header(file, descr, shape)?;
            write_encoded(file, values, |piece, bytes| {
                let piece = piece.iter();
                match number {
                    Number::F32 | Number::C64 => {
                        bytes.extend(piece.flat_map(|&v| (v as f32).to_le_bytes()))
                    }
                    Number::F64 | Number::C128 => {
                        bytes.extend(piece.flat_map(|&v| v.to_le_bytes()))
                    }
                    Number::I32 => bytes.extend(piece.flat_map(|&v| (v as i32).to_le_bytes())),
                    Number::I64 => bytes.extend(piece.flat_map(|&v| (v as i64).to_le_bytes())),
                }
            })
        })
    }
}

/// A whole float keeps its `.0`, so that no reader takes a first row for the names `0,1,2`.
fn print(row: &[f64], number: Number, text: &mut Vec<u8>) {
    for parts in row.chunks(number.values()) {
        let value = parts[0];
        // Writing to a vector cannot fail.
        let _ = match number {
            Number::F32 => write!(text, "{:?},", value as f32),
            Number::F64 => write!(text, "{value:?},"),
            Number::I32 | Number::I64 => write!(text, "{},", value as i64),
            Number::C64 => write!(text, "{:?}{}j,", value as f32, signed(parts[1] as f32)),
            Number::C128 => write!(text, "{value:?}{}j,", signed(parts[1])),
        };
    }
    text.pop();
    text.push(b'\n');
}

/// Rust's `{:+?}` gives NaN no sign.
fn signed(value: impl std::fmt::Debug) -> String {
    let text = format!("{value:?}");
    if text.starts_with('-') { text } else { format!("+{text}") }
}
