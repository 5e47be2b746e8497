//! Finds the state that a job of `hetrun exec` has saved.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

use crate::errors::to_exception;

/// The folder of the newest intact state, what `worker` has saved there as JSON, and warnings.
#[pyfunction]
pub(crate) fn find_saved_state(
    py: Python<'_>,
    root: PathBuf,
    worker: usize,
) -> PyResult<(OsString, String, Vec<String>)> {
    let found = py.detach(|| hetrun_tools::find_saved_state(&root, worker));
    found.map(|(folder, state, warnings)| (folder.into(), state, warnings)).map_err(to_exception)
}
