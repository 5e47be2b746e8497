//! `hetrun.torch.offload`: the policy of `hetrun_core::offload`, and the scratch file.

use std::os::fd::{IntoRawFd, RawFd};

use hetrun_core::offload::{self, Direction, Limits, Needs, Place};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Window>()?;
    module.add_function(wrap_pyfunction!(depth_for, module)?)?;
    module.add_function(wrap_pyfunction!(least_window_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(scratch_file, module)?)
}

/// PyTorch allocates the working memory and the activations, so only the weights are counted.
fn needs(layer_bytes: &[usize]) -> Needs<'_> {
    Needs { layer_bytes, working_bytes: 0, saved_bytes: 0 }
}

/// See [`offload::Window`].
#[pyclass(module = "hetrun._native")]
struct Window(offload::Window);

#[pymethods]
impl Window {
    #[new]
    fn new(layer_bytes: Vec<usize>, depth: usize, budget_bytes: Option<usize>) -> PyResult<Self> {
        let needs = needs(&layer_bytes);
        let limits = Limits { is_forced: true, budget_bytes, device_bytes: usize::MAX };
        let lack = |least| PyValueError::new_err(format!("the layers need {least} bytes"));
        Ok(Self(offload::Window::new(&needs, needs.plan(limits, depth).map_err(lack)?)))
    }

    #[getter]
    fn is_resident(&self) -> Vec<bool> {
        self.0.plan().is_resident.clone()
    }

    /// The layers to fetch, in order, each with its slot unless it is resident.
    fn enter(&mut self, layer: usize, is_backward: bool) -> Vec<(usize, Option<usize>)> {
        let direction = if is_backward { Direction::Backward } else { Direction::Forward };
        let (_, fetches) = self.0.enter(layer, direction);
        let slot = |place| if let Place::Slot(slot) = place { Some(slot) } else { None };
        fetches.iter().map(|fetch| (fetch.layer, slot(fetch.place))).collect()
    }

    /// Frees the slot of `layer`, even if it was the last to be entered.
    fn offload(&mut self, layer: usize) {
        self.0.leave();
        self.0.offload(layer);
    }
}

#[pyfunction]
fn depth_for(copy_s: f64, compute_s: f64) -> usize {
    offload::depth_for(copy_s, compute_s)
}

#[pyfunction]
fn least_window_bytes(layer_bytes: Vec<usize>, depth: usize) -> usize {
    let needs = needs(&layer_bytes);
    needs.bytes(&needs.least(depth))
}

/// A size as the command's options take it, such as `200MiB`.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    hetrun_engine::job::values::size(text).map_err(PyValueError::new_err)
}

/// An empty file without a name, on a disk if there is one. The caller closes it.
#[pyfunction]
fn scratch_file() -> PyResult<RawFd> {
    Ok(hetrun_engine::os::spool::spool_file()?.into_raw_fd())
}
