//! `hetrun._native`: what the Python package in `../hetrun` needs of the engine.
//!
//! Python checks the arguments and converts the arrays. This module only makes the calls.

mod buffer;
mod errors;
mod kmeans;
mod lobby;
mod map;
mod observer;
mod offload;
mod runtime;
mod saved_state;
mod sum;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<kmeans::RowsFile>()?;
    module.add_class::<runtime::Runtime>()?;
    module.add_function(wrap_pyfunction!(kmeans::run_kmeans, module)?)?;
    module.add_function(wrap_pyfunction!(lobby::leave_lobby, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::await_launcher_reading, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::finish_tee, module)?)?;
    module.add_function(wrap_pyfunction!(runtime::mpi_library, module)?)?;
    module.add_function(wrap_pyfunction!(saved_state::find_saved_state, module)?)?;
    module.add_function(wrap_pyfunction!(sum::kept_terms, module)?)?;
    module.add_function(wrap_pyfunction!(sum::run_sum, module)?)?;
    offload::add_to(module)?;
    map::add_to(module)
}
