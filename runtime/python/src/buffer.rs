//! Memory that NumPy fills and the workers read, so that an array is copied only once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hetrun::Error;
use hetrun_engine::os::shared_buffer::SharedBuffer;
use hetrun_engine::rank::room;
use numpy::PyArray1;
use numpy::ndarray::ArrayView1;
use pyo3::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::errors::to_exception;
use crate::runtime::Runtime;

/// A file in memory, of a fixed size. Python writes to it only between calls.
#[pyclass(frozen, module = "hetrun._native")]
pub(crate) struct Buffer(Mutex<Arc<SharedBuffer>>);

impl Buffer {
    fn lock(&self) -> MutexGuard<'_, Arc<SharedBuffer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The memory, for the length of one call.
    pub(crate) fn share(&self) -> Arc<SharedBuffer> {
        Arc::clone(&self.lock())
    }
}

#[pymethods]
impl Buffer {
    /// So many zeros. Fails if a node lacks the memory for a copy on each of its ranks. Messages call them `name`.
    #[new]
    fn new(py: Python<'_>, runtime: &Runtime, name: &str, bytes: usize) -> PyResult<Self> {
        let buffer = runtime.with(py, |runtime| {
            let cluster = &runtime.context().pool.all;
            room::check_nodes(cluster, name, |node| {
                bytes as f64 * cluster.hosts[node].ranks.len() as f64
            })?;
            room::check_room(name, bytes.max(1))?;
            let refusal = |cause| Error::failure(format!("cannot hold {name} in memory: {cause}"));
            SharedBuffer::new(bytes).map_err(refusal)
        });
        Ok(Self(Arc::new(buffer.map_err(to_exception)?).into()))
    }

    /// The bytes, as an array that can be written.
    fn array(this: Bound<'_, Self>) -> Bound<'_, PyArray1<u8>> {
        let buffer = this.get().share();
        // SAFETY: the array holds on to `this`, whose mapping never moves or changes its size.
        unsafe { PyArray1::borrow_from_array(&ArrayView1::from(buffer.bytes()), this.into_any()) }
    }

    /// Gives the contents a new version, by which a GPU knows its copy. Call it after each change.
    fn seal(&self) -> PyResult<()> {
        let sealed = Arc::get_mut(&mut self.lock()).map(SharedBuffer::seal);
        sealed.ok_or_else(|| to_exception(Error::failure("the array is in use by another call")))
    }

    /// A hash of the contents.
    fn digest(&self, py: Python<'_>) -> u64 {
        let buffer = self.share();
        py.detach(|| xxh3_64(buffer.bytes()))
    }
}
