//! Reads what a C caller's pointers point to.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use hetrun::Error;

/// No caller has more options or parameters than this, so a longer list lacks its end.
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
