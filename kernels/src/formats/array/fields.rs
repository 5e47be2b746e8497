//! The selected columns of an array, and their conversion from its bytes.

use std::ops::Range;

use hetrun::Error;

use super::dtype::Dtype;
use super::shape::{Member, Shape};
use crate::formats::table::{Column, Selection, integers, select};

#[derive(Clone, Copy)]
struct Field {
    dtype: Dtype,
    /// Where the first row's value is, from the start of the data.
    offset: usize,
}

pub struct Fields {
    fields: Vec<Field>,
    /// From a value to the one below it.
    stride_bytes: usize,
    /// Whether a row's values are of one type and side by side.
    has_plain_rows: bool,
    /// Whether those rows are all that the data hold.
    is_dense: bool,
    /// One for each field, so a complex column is here twice.
    pub columns: Vec<Column>,
    pub notes: Vec<String>,
}

impl Fields {
    /// If the data are `by_column`, the array is a plain one, and they must have been found whole.
    pub fn select(shape: &Shape, by_column: bool, selection: &Selection) -> Result<Self, Error> {
        selection.dialect.check_for_array()?;
        let split = |dtype: Dtype| dtype.complex_part().filter(|_| selection.splits_complex);
        let (mut columns, mut all) = (Vec::new(), Vec::new());
        for Member { name, dtype, count, offset } in &shape.members {
            let obstacle = split(*dtype).unwrap_or(*dtype).obstacle();
            if let (None, Some(what)) = (name, &obstacle) {
                return Err(Error::input(format!(
                    "it holds {what}; save it as real numbers, such as float64"
                )));
            }
            let column_bytes = dtype.bytes * if by_column { shape.rows } else { 1 };
            for index in 0..*count {
                let name = match name.as_deref() {
                    Some(name) if *count > 1 => format!("{name}[{index}]"),
                    name => name.unwrap_or_default().into(),
                };
                columns.push(Column { index: columns.len(), name, obstacle: obstacle.clone() });
                all.push(Field { dtype: *dtype, offset: offset + index * column_bytes });
            }
        }
        let (mut notes, mut fields, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        for column in select(&columns, selection, &mut notes)? {
            if let Some(what) = &column.obstacle {
                return Err(Error::input(format!("column {column} holds {what}")));
            }
            let field @ Field { dtype, offset } = all[column.index];
            match split(dtype) {
                Some(dtype) => fields
                    .extend([offset, offset + dtype.bytes].map(|offset| Field { dtype, offset })),
                None => fields.push(field),
            }
            taken.resize(fields.len(), column);
        }
        if taken.windows(2).any(|pair| pair[0].index == pair[1].index) {
            notes.push("a complex column is read as its real and its imaginary part".into());
        }
        let stride_bytes = if by_column { all[0].dtype.bytes } else { shape.row_bytes };
        let has_plain_rows = fields.windows(2).all(|pair| {
            pair[1].dtype == pair[0].dtype && pair[1].offset == pair[0].offset + pair[0].dtype.bytes
        });
        let is_dense = has_plain_rows && fields.len() * fields[0].dtype.bytes == shape.row_bytes;
        Ok(Self { fields, stride_bytes, has_plain_rows, is_dense, columns: taken, notes })
    }

    /// Whether f32 holds every value exactly.
    pub fn fits_f32(&self) -> bool {
        self.fields.iter().all(|field| field.dtype.fits_f32())
    }

    /// The size of a value, if the data are the selected rows as the machine's `f32` or `f64`.
    pub fn native_float_bytes(&self) -> Option<usize> {
        [4, 8].into_iter().find(|it| self.is_dense && self.fields[0].dtype.is_native_float(*it))
    }

    /// Fills `values` with these `rows` of `data`, one after the other.
    pub fn read(&self, data: &[u8], rows: Range<usize>, values: &mut [f64]) {
        let (width, first) = (self.fields.len(), &self.fields[0]);
        assert_eq!(values.len(), rows.len() * width);
        let from = |field: &Field, row| &data[field.offset + row * self.stride_bytes..];
        if rows.is_empty() {
        } else if self.is_dense {
            first.dtype.convert(from(first, rows.start), first.dtype.bytes, values, 1);
        } else if self.has_plain_rows {
            for (row, values) in rows.zip(values.chunks_exact_mut(width)) {
                first.dtype.convert(from(first, row), first.dtype.bytes, values, 1);
            }
        } else {
            for (index, field) in self.fields.iter().enumerate() {
                let column = &mut values[index..];
                field.dtype.convert(from(field, rows.start), self.stride_bytes, column, width);
            }
        }
    }

    /// Refuses an integer that f64, or f32 if `is_f32`, would round. Reads no column of floats.
    /// `data` starts with the first of `rows`.
    pub fn check_integers(
        &self,
        data: &[u8],
        rows: Range<usize>,
        is_f32: bool,
    ) -> Result<(), Error> {
        let fields = self.fields.iter().zip(&self.columns);
        let wide: Vec<_> = fields.filter(|(field, _)| field.dtype.may_be_rounded(is_f32)).collect();
        for (index, row) in rows.enumerate().take_while(|_| !wide.is_empty()) {
            for (field, column) in &wide {
                let integer =
                    field.dtype.integer(&data[field.offset + index * self.stride_bytes..]);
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
