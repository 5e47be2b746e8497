//! Names for pieces of a device's memory.

use std::ops::Range;

/// Some `f32` values on the device. A copy of it names the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub(crate) buffer: usize,
    pub(crate) start: usize,
    pub(crate) values: usize,
}

impl Tensor {
    /// How many values it has.
    pub fn values(self) -> usize {
        self.values
    }

    /// So many of its `values`, from `start` on.
    ///
    /// # Panics
    ///
    /// If it has fewer.
    pub fn part(self, start: usize, values: usize) -> Self {
        assert!(start <= self.values && values <= self.values - start, "a part exceeds its tensor");
        Self { start: self.start + start, values, ..self }
    }

    /// Its values as rows of so many `columns`.
    ///
    /// # Panics
    ///
    /// If they do not make whole rows, one at least.
    pub fn matrix(self, columns: usize) -> Matrix {
        assert!(self.values > 0 && self.values.is_multiple_of(columns), "a matrix has whole rows");
        Matrix { tensor: self, rows: self.values / columns, columns, is_transposed: false }
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.start..self.start + self.values
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        let (own, others) = (self.range(), other.range());
        self.buffer == other.buffer && own.start < others.end && others.start < own.end
    }
}

/// A factor of [`Pass::multiply`](crate::Pass::multiply).
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub(crate) tensor: Tensor,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) is_transposed: bool,
}

impl Matrix {
    /// The same values, with rows for columns.
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, is_transposed: !self.is_transposed, ..self }
    }

    /// The distance between neighbouring rows, and between neighbouring columns.
    pub(crate) fn strides(self) -> [usize; 2] {
        if self.is_transposed { [1, self.rows] } else { [self.columns, 1] }
    }
}

/// An argument of [`Pass::launch`](crate::Pass::launch).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument {
    /// For a parameter `TENSOR(name)`.
    Tensor(Tensor),
    /// For an `i64`.
    Count(usize),
    /// For a `float`.
    Number(f32),
}

impl From<Tensor> for Argument {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Number(number)
    }
}
