//! A file's array seen as a table, of which any rows can be read without the rest.

use std::ops::Range;

use bytemuck::Pod;
use hetrun::Error;

use super::dtype::Dtype;
use super::header::{Header, Member};
use crate::formats::table::{COLUMNS_MAX, Column, Selection, integers, select};

#[derive(Clone, Copy)]
struct Field {
    dtype: Dtype,
    /// Where the first row's value is, from the start of the data.
    offset: usize,
}

/// The selected columns of an array of one or two dimensions.
pub struct Array<'a> {
    data: &'a [u8],
    fields: Vec<Field>,
    /// From a value to the one below it.
    stride_bytes: usize,
    /// Whether a row's values are of one type and side by side.
    has_plain_rows: bool,
    pub rows: usize,
    pub columns: Vec<Column>,
    pub notes: Vec<String>,
}

impl<'a> Array<'a> {
    /// Checks the header against the length of `file`, and reads no value.
    pub fn parse(file: &'a [u8], selection: &Selection) -> Result<Self, Error> {
        selection.dialect.check_for_array()?;
        let (Header { rows, members, is_by_column }, data) = Header::parse(file)?;
        let row_bytes = check_size(rows, &members, data.len())?;

        let (mut columns, mut fields, mut offset) = (Vec::new(), Vec::new(), 0);
        for Member { name, dtype, count } in members {
            for index in 0..count {
                // A member of a structure without a name is padding.
                if name.as_deref() != Some("") {
                    let name = match name.as_deref() {
                        Some(name) if count > 1 => format!("{name}[{index}]"),
                        name => name.unwrap_or_default().into(),
                    };
                    columns.push(Column { index: columns.len(), name, obstacle: dtype.obstacle() });
                    fields.push(Field { dtype, offset });
                }
                offset += dtype.bytes * if is_by_column { rows } else { 1 };
            }
        }
        let mut notes = Vec::new();
        let columns = select(&columns, selection, &mut notes)?;
        if let Some((column, what)) = columns.iter().find_map(|c| Some((c, c.obstacle.as_ref()?))) {
            return Err(Error::input(format!("column {column} holds {what}")));
        }
        let fields: Vec<_> = columns.iter().map(|column| fields[column.index]).collect();
        let stride_bytes = if is_by_column { fields[0].dtype.bytes } else { row_bytes };
        let has_plain_rows = fields.windows(2).all(|pair| {
            pair[1].dtype == pair[0].dtype && pair[1].offset == pair[0].offset + pair[0].dtype.bytes
        });
        Ok(Self { data, fields, stride_bytes, has_plain_rows, rows, columns, notes })
    }

    /// Whether f32 holds every value exactly.
    pub fn fits_f32(&self) -> bool {
        self.fields.iter().all(|field| field.dtype.fits_f32())
    }

    /// All rows without a copy, if the file holds them as `T`, which is `f32` or `f64`.
    pub fn as_floats<T: Pod>(&self) -> Option<&'a [T]> {
        let is_whole = self.has_plain_rows
            && self.fields[0].dtype.is_native_float(size_of::<T>())
            && self.data.len() == self.rows * self.fields.len() * size_of::<T>();
        is_whole.then(|| bytemuck::try_cast_slice(self.data).ok())?
    }

    /// Fills `values` with `rows`, one after the other.
    pub fn read(&self, rows: Range<usize>, values: &mut [f64]) {
        let width = self.fields.len();
        assert_eq!(values.len(), rows.len() * width);
        let from = |field: &Field, row| &self.data[field.offset + row * self.stride_bytes..];
        if self.has_plain_rows {
            let first = &self.fields[0];
            for (row, values) in rows.zip(values.chunks_exact_mut(width)) {
                first.dtype.convert(from(first, row), first.dtype.bytes, values.iter_mut());
            }
        } else if !rows.is_empty() {
            for (index, field) in self.fields.iter().enumerate() {
                let column = values[index..].iter_mut().step_by(width);
                field.dtype.convert(from(field, rows.start), self.stride_bytes, column);
            }
        }
    }

    /// Refuses an integer that f64, or f32 if `is_f32`, would round. Reads no column of floats.
    pub fn check_integers(&self, is_f32: bool) -> Result<(), Error> {
        let fields = self.fields.iter().zip(&self.columns);
        let wide: Vec<_> = fields.filter(|(field, _)| field.dtype.may_be_rounded(is_f32)).collect();
        for row in 0..if wide.is_empty() { 0 } else { self.rows } {
            for (field, column) in &wide {
                let integer =
                    field.dtype.integer(&self.data[field.offset + row * self.stride_bytes..]);
                integers::check(integer, is_f32)
                    .map_err(|error| error.at(format_args!("row {}, column {column}", row + 1)))?;
            }
        }
        Ok(())
    }

    /// Whether the row of index `row` is to be kept. NaN is a missing value.
    pub fn check_row(&self, row: usize, values: &[f64], drop_missing: bool) -> Result<bool, Error> {
        if values.iter().fold(true, |all, value| all & value.is_finite()) {
            return Ok(true);
        }
        let is_refused = |value: &f64| value.is_infinite() || value.is_nan() && !drop_missing;
        let Some(index) = values.iter().position(is_refused) else { return Ok(false) };
        let cause = if values[index].is_nan() { "missing (NaN)" } else { "infinite" };
        Err(Error::input(format!(
            "row {}, column {}: the value is {cause}",
            row + 1,
            self.columns[index]
        )))
    }
}

/// The bytes in a row, once the data are found to be as long as the header says.
fn check_size(rows: usize, members: &[Member], data_bytes: usize) -> Result<usize, Error> {
    let total = |of: fn(&Member) -> usize| members.iter().map(of).fold(0, usize::saturating_add);
    let columns = total(|member| member.count);
    let row_bytes = total(|member| member.count.saturating_mul(member.dtype.bytes));
    let bytes = rows.saturating_mul(row_bytes);
    if bytes == 0 {
        Err(Error::input(format!("its array is empty, with {rows} rows and {columns} columns")))
    } else if columns > COLUMNS_MAX {
        Err(Error::input(format!("it has {columns} columns, and the most is {COLUMNS_MAX}")))
    } else if bytes > data_bytes {
        let row = data_bytes / row_bytes + 1;
        Err(Error::input(format!(
            "it is cut off in row {row} of the {rows} that its header announces"
        )))
    } else if bytes < data_bytes {
        let extra = data_bytes - bytes;
        Err(Error::input(format!(
            "{extra} bytes follow its {rows} rows; it is damaged or holds several arrays"
        )))
    } else {
        Ok(row_bytes)
    }
}
