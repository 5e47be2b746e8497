//! NumPy's `.npy` format, version 1.0.

use std::io::{self, Write};

use crate::encode::write_encoded;

/// Writes `values` times `scale` as a float32 array of `shape`, in C order.
pub fn write_f32(
    file: &mut (impl Write + Send),
    shape: [usize; 3],
    values: &[f64],
    scale: f64,
) -> io::Result<()> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    let [a, b, c] = shape;
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({a}, {b}, {c}), }}");
    // The header ends with a newline, and the data start at a multiple of 64.
    let before = MAGIC.len() + size_of::<u16>();
    let length = (before + fields.len() + 1).next_multiple_of(64) - before;
    let header = format!("{fields:width$}\n", width = length - 1);
    file.write_all(&[MAGIC, &(length as u16).to_le_bytes(), header.as_bytes()].concat())?;
    write_encoded(file, values, |piece, bytes| {
        bytes.extend(piece.iter().flat_map(|value| ((value * scale) as f32).to_le_bytes()));
    })
}
