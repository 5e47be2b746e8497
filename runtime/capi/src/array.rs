//! Rows as C describes them, and registered arrays.

use std::ffi::{c_int, c_void};

use hetrun::{Error, Input, Registration, Value};

use crate::pointers::{extent, view};
use crate::status::guard;

/// A place: every rank passes all the rows.
pub const HETRUN_EVERYWHERE: i32 = 0;
/// A place: rank 0 passes all the rows, and the others none.
pub const HETRUN_ON_ROOT: i32 = 1;
/// A place: each rank passes its own. They are numbered in the order of the ranks.
pub const HETRUN_SPREAD: i32 = 2;

/// A registered array: the ranks keep their copies of it until some rank marks it as changed.
pub struct hetrun_array {
    rows: RawRows,
    registration: Registration,
}

/// The items or the targets that one rank passes.
#[derive(Clone, Copy)]
pub(crate) struct RawRows {
    pub(crate) values: *const c_void,
    pub(crate) count: i64,
    pub(crate) row_bytes: i64,
    pub(crate) place: i32,
}

/// The same, with the array that they belong to, if they are registered.
#[derive(Clone, Copy)]
pub(crate) struct GivenRows<'a> {
    /// What messages call them.
    name: &'static str,
    rows: RawRows,
    registration: Option<&'a Registration>,
}

impl<'a> GivenRows<'a> {
    /// The rows of `array` if there is one, and else those that are `given`.
    pub(crate) fn choose(
        name: &'static str,
        array: Option<&'a hetrun_array>,
        given: RawRows,
        is_root: bool,
    ) -> Result<Self, Error> {
        if array.is_some() && !given.values.is_null() {
            return Err(Error::input(format!(
                "{name} is given twice: as a pointer, and as a registered array"
            )));
        }
        let mut rows = array.map_or(given, |array| array.rows);
        if given.place != HETRUN_EVERYWHERE && given.place != rows.place {
            return Err(Error::input(format!(
                "{name} was registered with another place than the sum gives it; pass the place to hetrun_register"
            )));
        }
        if rows.place == HETRUN_ON_ROOT && !is_root {
            rows.count = 0;
        }
        Ok(Self { name, rows, registration: array.map(|array| &array.registration) })
    }

    /// The rows that this rank passes.
    pub(crate) fn count(&self) -> i64 {
        self.rows.count
    }

    /// For a callback, which gets bytes.
    ///
    /// # Safety
    ///
    /// The pointer is null, or valid for so many rows.
    pub(crate) unsafe fn as_bytes(&self) -> Result<Input<'a, u8>, Error> {
        // SAFETY: as the caller promises.
        let bytes = unsafe { self.bytes() }?;
        match (self.rows.place, self.rows.row_bytes) {
            (HETRUN_EVERYWHERE, 0) => Ok(Input::indices(self.rows.count as usize)),
            (HETRUN_ON_ROOT | HETRUN_SPREAD, 0) => {
                Err(Error::input("items that must be sent need item_bytes"))
            }
            (_, row_bytes) => self.input(bytes, row_bytes as usize),
        }
    }

    /// For a source, whose `real` is `T`.
    ///
    /// # Safety
    ///
    /// As for [`Self::as_bytes`].
    pub(crate) unsafe fn as_reals<T: Value>(&self) -> Result<Input<'a, T>, Error> {
        // SAFETY: as the caller promises.
        let bytes = unsafe { self.bytes() }?;
        let (name, row_bytes, real_bytes) =
            (self.name, self.rows.row_bytes as usize, size_of::<T>());
        if row_bytes == 0 || row_bytes % real_bytes != 0 {
            return Err(Error::input(format!(
                "{name} has rows of {row_bytes} bytes, and a source needs a whole number of reals of {real_bytes} bytes"
            )));
        }
        let reals = if bytes.is_empty() { Ok(&[][..]) } else { bytemuck::try_cast_slice(bytes) };
        self.input(
            reals.map_err(|_| Error::input(format!("{name} is not aligned for its type")))?,
            row_bytes / real_bytes,
        )
    }

    unsafe fn bytes(&self) -> Result<&'a [u8], Error> {
        let RawRows { values, count, row_bytes, .. } = self.rows;
        // SAFETY: as the callers' callers promise, and the size has been checked.
        Ok(unsafe { view(values, extent(self.name, values, count, row_bytes)?) })
    }

    fn input<I: bytemuck::Pod>(
        &self,
        values: &'a [I],
        width: usize,
    ) -> Result<Input<'a, I>, Error> {
        let input = match self.rows.place {
            HETRUN_EVERYWHERE => Input::everywhere(values),
            HETRUN_ON_ROOT => Input::on_root(values),
            HETRUN_SPREAD => Input::spread(values),
            other => return Err(Error::input(format!("there is no place {other}"))),
        };
        Ok(self.registration.into_iter().fold(input.width(width), Input::registered))
    }
}

/// Registers this rank's `rows` of `row_bytes` each, which lie at `values` and have this `place`.
///
/// A sum then names the array in place of a pointer, and copies it only if it is new or has been
/// marked. Every rank registers one, also a rank with no rows. This call itself involves no other rank,
/// and reads nothing: mistakes in the sizes show in `hetrun_run`, on all ranks.
///
/// # Safety
///
/// `array` is null or valid. `values` stays valid for as long as sums use the array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_register(
    values: *const c_void,
    rows: i64,
    row_bytes: i64,
    place: i32,
    array: *mut *mut hetrun_array,
) -> c_int {
    guard(|| {
        // SAFETY: as the caller promises.
        let array = unsafe { array.as_mut() }
            .ok_or(Error::input("the place for the array is a null pointer"))?;
        let rows = RawRows { values, count: rows, row_bytes, place };
        *array =
            Box::into_raw(Box::new(hetrun_array { rows, registration: Registration::default() }));
        Ok(())
    })
}

/// Call this after a change to the array's values, on the ranks that changed them. Without it, later
/// sums may still see the old values. Null is passed over.
///
/// # Safety
///
/// `array` is null, or registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_mark_changed(array: *mut hetrun_array) {
    // SAFETY: as the caller promises.
    unsafe { array.as_ref() }.inspect(|array| array.registration.mark_changed());
}

/// Frees this rank's copy of the array, and `array` itself. Null is passed over.
///
/// # Safety
///
/// `array` is null, or registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetrun_unregister(array: *mut hetrun_array) {
    // SAFETY: `hetrun_register` made it with a box, and the caller gives it up.
    drop((!array.is_null()).then(|| unsafe { Box::from_raw(array) }));
}
