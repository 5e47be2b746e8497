//! Finds the PTX in what `cuModuleLoadData` is given.

use std::ffi::CStr;

use crate::status::{Outcome, Status};

const SECTION: &[u8] = b".nv_debug_ptx_txt";

/// # Safety
/// `image` is a whole 64-bit ELF file or a C string. The API passes no length.
pub unsafe fn ptx_of(image: *const u8) -> Outcome<String> {
    // SAFETY: a file's header and section table give places inside it.
    let bytes = |at: usize, count| unsafe { std::slice::from_raw_parts(image.add(at), count) };
    // SAFETY: used for PTX text and for section names, which end with a NUL.
    let string = |at: usize| unsafe { CStr::from_ptr(image.add(at).cast()) }.to_bytes();
    let number =
        |at, count| bytes(at, count).iter().rfold(0, |high, &byte| high << 8 | usize::from(byte));

    if !string(0).starts_with(b"\x7fELF\x02") {
        return Ok(String::from_utf8_lossy(string(0)).into());
    }
    let header = |index| number(0x28, 8) + index * number(0x3a, 2);
    let names = number(header(number(0x3e, 2)) + 0x18, 8);
    let mut headers = (0..number(0x3c, 2)).map(header);
    let found = headers.find(|&at| string(names + number(at, 4)).starts_with(SECTION));
    let at = found.ok_or_else(|| {
        Status::InvalidImage.because("the cubin holds no PTX; compile it with -lineinfo")
    })?;
    let lines = bytes(number(at + 0x18, 8), number(at + 0x20, 8));
    Ok(String::from_utf8_lossy(lines).replace('\0', "\n"))
}
