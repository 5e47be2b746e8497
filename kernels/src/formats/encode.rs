//! Turns a long array into bytes on all threads, while the bytes before it are being written.

use std::io::{self, Write};

use rayon::prelude::*;

/// Values in one thread's piece: a multiple of any small line length, and under 1 MB as text.
const PIECE_VALUES: usize = 60_000;

/// Writes what `encode` appends to its buffer for each piece of `values`, in order.
pub fn write_encoded(
    file: &mut (impl Write + Send),
    values: &[f64],
    encode: impl Fn(&[f64], &mut Vec<u8>) + Sync,
) -> io::Result<()> {
    write_pieces(file, values, PIECE_VALUES, encode)
}

/// As [`write_encoded`], with one call of `encode` for each row of `columns` values.
pub fn write_rows(
    file: &mut (impl Write + Send),
    values: &[f64],
    columns: usize,
    encode: impl Fn(&[f64], &mut Vec<u8>) + Sync,
) -> io::Result<()> {
    write_pieces(file, values, PIECE_VALUES.next_multiple_of(columns), |piece, bytes| {
        piece.chunks(columns).for_each(|row| encode(row, bytes));
    })
}

fn write_pieces(
    file: &mut (impl Write + Send),
    values: &[f64],
    piece_values: usize,
    encode: impl Fn(&[f64], &mut Vec<u8>) + Sync,
) -> io::Result<()> {
    let pieces = (2 * rayon::current_num_threads()).clamp(8, 32);
    let (mut ready, mut next) = (vec![Vec::new(); pieces], vec![Vec::new(); pieces]);
    // The empty batch at the end gives the last real one its turn to be written.
    for batch in values.chunks(pieces * piece_values).chain([&[][..]]) {
        next.iter_mut().for_each(Vec::clear);
        let work = batch.par_chunks(piece_values).zip(&mut next);
        let (written, ()) = rayon::join(
            || ready.iter().try_for_each(|bytes| file.write_all(bytes)),
            || work.for_each(|(piece, bytes)| encode(piece, bytes)),
        );
        written?;
        std::mem::swap(&mut ready, &mut next);
    }
    Ok(())
}
