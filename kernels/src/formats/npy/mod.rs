//! NumPy's `.npy` format: versions 1 to 3 are read, and 1.0 is written.

mod array;
mod header;
mod stream;

use std::io::{self, Write};

pub use self::array::Array;
pub use self::header::MAGIC;
pub use self::stream::read;
use crate::formats::encode::write_encoded;

/// Writes what comes before the values of an array of `shape`, in C order.
pub fn write_header(file: &mut impl Write, descr: &str, shape: &[usize]) -> io::Result<()> {
    let lengths: Vec<_> = shape.iter().map(usize::to_string).collect();
    let shape = lengths.join(", ") + if shape.len() == 1 { "," } else { "" };
    let fields = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    let version = [1, 0];
    // The header ends with a newline, and the data start at a multiple of 64.
    let before = MAGIC.len() + version.len() + size_of::<u16>();
    let length = (before + fields.len() + 1).next_multiple_of(64) - before;
    let header = format!("{fields:width$}\n", width = length - 1);
    file.write_all(&[MAGIC, &version, &(length as u16).to_le_bytes(), header.as_bytes()].concat())
}

/// Writes `values` times `scale` as a float32 array of `shape`, in C order.
pub fn write_f32(
    file: &mut (impl Write + Send),
    shape: [usize; 3],
    values: &[f64],
    scale: f64,
) -> io::Result<()> {
    write_header(file, "<f4", &shape)?;
    write_encoded(file, values, |piece, bytes| {
        bytes.extend(piece.iter().flat_map(|value| ((value * scale) as f32).to_le_bytes()));
    })
}
