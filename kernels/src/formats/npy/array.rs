//! A mapped file's array seen as a table, of which any rows can be read without the rest.

use std::ops::Range;

use bytemuck::Pod;
use hetrun::Error;

use super::header::Header;
use crate::formats::array::Fields;
use crate::formats::table::Selection;

/// The selected columns of an array of one or two dimensions.
pub struct Array<'a> {
    data: &'a [u8],
    pub rows: usize,
    pub fields: Fields,
}

impl<'a> Array<'a> {
    /// Checks the header against the length of `file`, and reads no value.
    pub fn parse(mut file: &'a [u8], selection: &Selection) -> Result<Self, Error> {
        let Header { shape, is_by_column, .. } = Header::read(&mut file)?;
        shape.check_length(file.len())?;
        let fields = Fields::select(&shape, is_by_column, selection)?;
        Ok(Self { data: file, rows: shape.rows, fields })
    }

    /// All rows without a copy, if the file holds them as `T`, which is `f32` or `f64`.
    pub fn as_floats<T: Pod>(&self) -> Option<&'a [T]> {
        let is_native = self.fields.native_float_bytes() == Some(size_of::<T>());
        is_native.then(|| bytemuck::try_cast_slice(self.data).ok())?
    }

    /// Fills `values` with `rows`, one after the other.
    pub fn read(&self, rows: Range<usize>, values: &mut [f64]) {
        self.fields.read(self.data, rows, values);
    }

    /// Refuses an integer that f64 would round.
    pub fn check_integers(&self) -> Result<(), Error> {
        self.fields.check_integers(self.data, 0..self.rows, false)
    }
}
