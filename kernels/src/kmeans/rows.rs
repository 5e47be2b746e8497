//! The rows to cluster, as the master and every worker see them.

use std::ops::Range;

use hetrun::Error;

use crate::formats::npy::{self, Array};
use crate::formats::table::{Selection, Table};

/// A view of the job's input. A row with a NaN has a missing value, and is in no cluster.
pub struct Rows<'a> {
    pub count: usize,
    pub width: usize,
    pub(super) values: Values<'a>,
}

pub(super) enum Values<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
    /// Of another type or order, and so converted piece by piece.
    Foreign(Array<'a>),
}

impl<'a> Rows<'a> {
    /// `input` is a `.npy` file, or what [`pack`] has made. It is aligned for f64.
    pub(super) fn new(input: &'a [u8], selection: &Selection) -> Result<Self, Error> {
        if !input.starts_with(npy::MAGIC) {
            let words = bytemuck::try_cast_slice::<_, f64>(input).ok();
            let (&width, values) =
                words.and_then(<[_]>::split_first).ok_or_else(|| Error::input("it has changed"))?;
            let (width, count) = (width as usize, values.len() / width as usize);
            return Ok(Self { count, width, values: Values::F64(values) });
        }
        let array = Array::parse(input, selection)?;
        let (count, width) = (array.rows, array.fields.columns.len());
        let values = array.as_floats().map(Values::F32).or(array.as_floats().map(Values::F64));
        Ok(Self { count, width, values: values.unwrap_or(Values::Foreign(array)) })
    }

    /// All columns of a `.npy` file.
    pub fn of_npy(file: &'a [u8]) -> Result<Self, Error> {
        Self::new(file, &Selection::default())
    }

    /// What the kernel computes on, which sets its speed.
    pub fn number_name(&self) -> &'static str {
        match self.values {
            Values::F32(_) => "f32",
            Values::F64(_) => "f64",
            Values::Foreign(_) => "converted",
        }
    }

    /// Fills `values` with `rows`, one after the other.
    pub fn read(&self, rows: Range<usize>, values: &mut [f64]) {
        let places = rows.start * self.width..rows.end * self.width;
        match &self.values {
            Values::F32(all) => {
                values.iter_mut().zip(&all[places]).for_each(|(to, from)| *to = f64::from(*from));
            }
            Values::F64(all) => values.copy_from_slice(&all[places]),
            Values::Foreign(array) => array.read(rows, values),
        }
    }

    /// One row, less `origin`.
    pub fn centred(&self, row: usize, origin: &[f64]) -> Vec<f64> {
        let mut values = vec![0.0; self.width];
        self.read(row..row + 1, &mut values);
        values.iter_mut().zip(origin).for_each(|(value, origin)| *value -= origin);
        values
    }
}

/// A table's width, then its rows. Dropped ones are put back as NaN, so that labels line up.
pub fn pack(table: &Table) -> Vec<f64> {
    let (width, mut kept) = (table.columns, &table.values[..]);
    let mut words = Vec::with_capacity(1 + kept.len() + table.dropped.len() * width);
    words.push(width as f64);
    for &row in &table.dropped {
        let before;
        (before, kept) = kept.split_at(1 + row * width - words.len());
        words.extend(before);
        words.resize(words.len() + width, f64::NAN);
    }
    words.extend(kept);
    words
}
