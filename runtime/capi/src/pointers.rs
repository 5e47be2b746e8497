//! Reads what a C caller's pointers point to.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use bytemuck::Pod;
use hetrun::Error;

/// No caller has more options, parameters, settings or arrays than this, so a longer list lacks its end.
const OPTIONS_MAX: usize = 256;

/// # Safety
///
/// `pointer` is null, or a string that ends with a NUL.
pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> Result<Option<&'a str>, Error> {
    // SAFETY: as the caller promises.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.map(|text| text.to_str().map_err(|_| Error::input(format!("{text:?} is not UTF-8"))))
        .transpose()
}

/// Reads strings of the form `NAME=VALUE`.
///
/// # Safety
///
/// `list` is null, or a list of strings that ends with a null pointer.
pub(crate) unsafe fn read_pairs<'a>(
    list: *const *const c_char,
) -> Result<Vec<(&'a str, &'a str)>, Error> {
    let mut options = Vec::new();
    while !list.is_null() && options.len() < OPTIONS_MAX {
        // SAFETY: the list has not ended before this entry.
        let Some(option) = unsafe { text(list.add(options.len()).read()) }? else { break };
        options.push(option.split_once('=').unwrap_or((option, "")));
    }
    Ok(options)
}

/// Reads a list of structs, each with its name.
///
/// # Safety
///
/// `list` is null, or ends with an entry whose name is null. The other names are strings.
pub(crate) unsafe fn read_named<'a, T: Copy>(
    list: *const T,
    name_of: fn(&T) -> *const c_char,
) -> Result<Vec<(&'a str, T)>, Error> {
    let mut entries = Vec::new();
    while !list.is_null() && entries.len() < OPTIONS_MAX {
        // SAFETY: the list has not ended before this entry.
        let entry = unsafe { list.add(entries.len()).read_unaligned() };
        // SAFETY: as the caller promises.
        let Some(name) = unsafe { text(name_of(&entry)) }? else { break };
        entries.push((name, entry));
    }
    Ok(entries)
}

/// A field of the sum that counts something, and is 0 if it is not given.
pub(crate) fn count(field: &str, value: i64) -> Result<Option<usize>, Error> {
    match usize::try_from(value) {
        Ok(count) => Ok(Some(count).filter(|count| *count > 0)),
        Err(_) => Err(Error::input(format!("the sum's {field} cannot be {value}"))),
    }
}

/// The bytes in `count` things of `each`, at `pointer`, all checked.
pub(crate) fn extent(
    name: &str,
    pointer: *const c_void,
    count: i64,
    each: i64,
) -> Result<usize, Error> {
    const BYTES_MAX: i64 = 1 << 47;
    match count.checked_mul(each).filter(|bytes| count >= 0 && each >= 0 && *bytes <= BYTES_MAX) {
        None => Err(Error::input(format!("{name} has a bad size: {count} times {each} bytes"))),
        Some(1..) if pointer.is_null() => Err(Error::input(format!("{name} is a null pointer"))),
        Some(bytes) => Ok(bytes as usize),
    }
}

/// # Safety
///
/// `pointer` has so many `bytes`, if that is any.
pub(crate) unsafe fn view<'a>(pointer: *const c_void, bytes: usize) -> &'a [u8] {
    // SAFETY: as the caller promises.
    if bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer.cast(), bytes) } }
}

/// The values in so many `rows` of `columns` each.
///
/// # Safety
///
/// `pointer` is null, or valid for those.
pub(crate) unsafe fn values<'a, T: Pod>(
    name: &str,
    pointer: *const c_void,
    rows: i64,
    columns: i64,
) -> Result<&'a [T], Error> {
    match extent(name, pointer, rows, columns.saturating_mul(size_of::<T>() as i64))? {
        0 => Ok(&[]),
        // SAFETY: as the caller promises, and the size has been checked.
        bytes => bytemuck::try_cast_slice(unsafe { view(pointer, bytes) })
            .map_err(|_| Error::input(format!("{name} is not aligned for its type"))),
    }
}
