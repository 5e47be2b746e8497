//! The rows that a caller passes.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use hetrun_engine::os::shared_buffer::SharedBuffer;

use crate::call::resident::Registration;
use crate::call::settings::{LocalRows, Place};

/// The items or the targets of a [`Sum`](crate::Sum), and which ranks hold them.
///
/// Any device may be given any item, so every rank gets a copy of items that it does not hold, in
/// each call. An [`Array`](crate::Array) is copied only when it has changed.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a, I> {
    pub(crate) rows: LocalRows<'a>,
    values: PhantomData<&'a [I]>,
}

impl<'a, I: Pod> Input<'a, I> {
    /// Every rank passes all the items.
    pub fn everywhere(values: &'a [I]) -> Self {
        Self::at(Place::Everywhere, values)
    }

    /// Rank 0 passes all the items. What the others pass is not read.
    pub fn on_root(values: &'a [I]) -> Self {
        Self::at(Place::Root, values)
    }

    /// Each rank passes its own items, which may be none. They are numbered in the order of the ranks.
    pub fn spread(values: &'a [I]) -> Self {
        Self::at(Place::Spread, values)
    }

    /// So many consecutive values are one item, as the three coordinates of a point. The default is 1.
    pub fn width(self, width: usize) -> Self {
        Self { rows: LocalRows { width, ..self.rows }, ..self }
    }

    /// For the C interface: the ranks keep a copy of these values until `registration` is marked.
    #[doc(hidden)]
    pub fn registered(self, registration: &'a Registration) -> Self {
        Self { rows: LocalRows { registration: Some(registration), ..self.rows }, ..self }
    }

    /// For Python: every rank has all the rows in `buffer`, where its workers read them.
    #[doc(hidden)]
    pub fn shared(buffer: &'a Arc<SharedBuffer>) -> Self {
        let all = Self::everywhere(bytemuck::cast_slice(buffer.bytes()));
        Self { rows: LocalRows { shared: Some(buffer), ..all.rows }, ..all }
    }

    pub(crate) fn at(place: Place, values: &'a [I]) -> Self {
        let (bytes, value_bytes) = (bytemuck::cast_slice(values), size_of::<I>());
        let rows = LocalRows {
            place,
            bytes,
            value_bytes,
            width: 1,
            indices: None,
            registration: None,
            shared: None,
        };
        Self { rows, values: PhantomData }
    }
}

impl Input<'_, u8> {
    /// The items are just the numbers below `count`. The kernel finds their data itself.
    pub fn indices(count: usize) -> Self {
        let none = Self::everywhere(&[]);
        Self { rows: LocalRows { indices: Some(count), ..none.rows }, ..none }
    }
}
