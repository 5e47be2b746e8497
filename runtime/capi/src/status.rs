//! How a call tells C what has become of it.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use hetrun::Error;

/// The call succeeded.
pub const HETRUN_OK: c_int = 0;
/// The sum could not be computed: an item kept failing, say.
pub const HETRUN_FAILED: c_int = 1;
/// An argument or an option is bad, on this rank or another.
pub const HETRUN_BAD_INPUT: c_int = 2;
/// The walltime is near. The work is in a checkpoint, and the same call continues it.
pub const HETRUN_STOPPED: c_int = 75;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

pub(crate) fn to_c(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Turns an error or a panic into a code, and keeps its message.
pub(crate) fn guard(work: impl FnOnce() -> Result<(), Error>) -> c_int {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    let Err(error) = outcome.map_err(hetrun::defect).flatten() else {
        return HETRUN_OK;
    };
    let _ = MESSAGE.try_with(|message| message.replace(to_c(&error.to_string())));
    match error {
        _ if error.is_input() => HETRUN_BAD_INPUT,
        _ if error.is_stop() => HETRUN_STOPPED,
        _ => HETRUN_FAILED,
    }
}

pub(crate) fn latest_message() -> String {
    MESSAGE.try_with(|message| message.borrow().to_string_lossy().into_owned()).unwrap_or_default()
}

/// The message of this thread's latest error, which is valid until its next one. Never null.
#[unsafe(no_mangle)]
pub extern "C" fn hetrun_error_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
