//! The engine's errors as Python's exceptions.

use hetrun::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};

pyo3::import_exception!(hetrun._errors, Error);
pyo3::import_exception!(hetrun._errors, Stopped);

pub(crate) fn to_exception(error: hetrun::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Input => PyValueError::new_err(message),
        ErrorKind::Stopped => Stopped::new_err(message),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(message),
        _ => Error::new_err(message),
    }
}
