//! The job's input as it goes to the workers: the targets, the items, the program, and its length.
//!
//! The rows come first, so that they are aligned.

use bincode::config::standard;
use hetrun::Error;
use hetrun_compiler::{Precision, Program};

use crate::formats::table::Table;

pub struct Input<'a> {
    pub program: Program,
    pub items: &'a [u8],
    pub targets: &'a [u8],
}

/// Appends the values of `table` as `real`s.
pub fn push_rows(bytes: &mut Vec<u8>, table: &Table, precision: Precision) {
    bytes.reserve_exact(table.values.len() * precision.bytes());
    match precision {
        Precision::F32 => {
            bytes.extend(table.values.iter().flat_map(|value| (*value as f32).to_ne_bytes()))
        }
        Precision::F64 => bytes.extend(bytemuck::cast_slice(&table.values)),
    }
}

/// Completes the input, whose rows are in `bytes`.
pub fn push_program(bytes: &mut Vec<u8>, program: &Program) {
    let mut end = bincode::serde::encode_to_vec(program, standard()).expect("it is plain data");
    end.extend(end.len().to_ne_bytes());
    bytes.reserve_exact(end.len());
    bytes.extend(end);
}

impl<'a> Input<'a> {
    pub fn unpack(bytes: &'a [u8]) -> Result<Self, Error> {
        let unpack = || {
            let (rest, length) = bytes.split_last_chunk()?;
            let (rows, program) =
                rest.split_at(rest.len().checked_sub(usize::from_ne_bytes(*length))?);
            let program: Program = bincode::serde::decode_from_slice(program, standard()).ok()?.0;
            let (targets, items) =
                rows.split_at_checked(program.targets() * program.target_bytes())?;
            Some(Self { program, items, targets })
        };
        unpack().ok_or_else(|| Error::failure("the job's input holds no kernel"))
    }
}
