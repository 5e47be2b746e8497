//! Rows that stay on the ranks from one call to the next.

use bytemuck::Pod;

use crate::call::resident::Registration;
use crate::call::settings::Place;
use crate::input::Input;

/// A registered array: the ranks keep their copies of it until some rank changes it.
///
/// Every rank makes one, in the same way. It serves as the items or the targets of any sum.
///
/// ```
/// use hetrun::{Array, Runtime, Sum};
///
/// let source = "real term(const real *item, long j) { return item[j]; }";
/// let mut runtime = Runtime::new(&[])?;
/// let mut points = Array::spread(vec![1.0, 10.0, 2.0, 20.0]).width(2);
/// assert_eq!(runtime.run(&Sum::from_source(points.input(), 2, source))?.outputs, [3.0, 30.0]);
/// points.values_mut()[0] = 5.0;
/// assert_eq!(runtime.run(&Sum::from_source(points.input(), 2, source))?.outputs, [7.0, 30.0]);
/// # Ok::<(), hetrun::Error>(())
/// ```
#[derive(Debug)]
pub struct Array<I> {
    place: Place,
    values: Vec<I>,
    width: usize,
    registration: Registration,
}

impl<I: Pod> Array<I> {
    /// Every rank passes all the rows.
    pub fn everywhere(values: Vec<I>) -> Self {
        Self { place: Place::Everywhere, values, width: 1, registration: Registration::default() }
    }

    /// Rank 0 passes all the rows. What the others pass is not read.
    pub fn on_root(values: Vec<I>) -> Self {
        Self { place: Place::Root, ..Self::everywhere(values) }
    }

    /// Each rank passes its own rows, which may be none. They are numbered in the order of the ranks.
    pub fn spread(values: Vec<I>) -> Self {
        Self { place: Place::Spread, ..Self::everywhere(values) }
    }

    /// So many consecutive values are one row. The default is 1.
    pub fn width(self, width: usize) -> Self {
        self.registration.mark_changed();
        Self { width, ..self }
    }

    /// This rank's values.
    pub fn values(&self) -> &[I] {
        &self.values
    }

    /// The same, to change or resize. The next sum that reads the array copies it again.
    pub fn values_mut(&mut self) -> &mut Vec<I> {
        self.registration.mark_changed();
        &mut self.values
    }

    /// The array as the items or the targets of a sum.
    pub fn input(&self) -> Input<'_, I> {
        Input::at(self.place, &self.values).width(self.width).registered(&self.registration)
    }
}
