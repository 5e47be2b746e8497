//! `hetrun.map`: the caller's side and the worker's, over `hetrun_tools::calls`.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::{Mutex, PoisonError};

use hetrun_engine::os::shared_memory::memory_file;
use hetrun_tools::calls::{
    self, Context, Fingerprints, Instruction, Kind, Request, Server, Workers,
};
use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::to_exception;
use crate::runtime::Runtime;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<MapFiles>()?;
    module.add_class::<MapWorker>()?;
    module.add_class::<MapWorkers>()?;
    module.add_function(wrap_pyfunction!(has_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(hash_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(run_map, module)?)
}

/// This rank's workers, which end with this object.
#[pyclass(frozen, module = "hetrun._native")]
struct MapWorkers(Mutex<Workers>);

#[pymethods]
impl MapWorkers {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }
}

/// The files in memory that Python fills with one call's function and arguments.
#[pyclass(frozen, module = "hetrun._native")]
struct MapFiles([File; 2]);

#[pymethods]
impl MapFiles {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self([memory_file("hetrun-function", 0)?, memory_file("hetrun-arguments", 0)?]))
    }

    /// They are open for as long as this object lives.
    fn descriptors(&self) -> (RawFd, RawFd) {
        self.0.each_ref().map(File::as_raw_fd).into()
    }
}

/// See [`Request`].
#[derive(FromPyObject)]
struct Call {
    count: u32,
    files: Py<MapFiles>,
    command: Vec<OsString>,
    threads_per_task: Option<usize>,
    timeout: Option<f64>,
    raises: bool,
    fingerprints: Option<(String, Vec<[u8; 16]>)>,
}

/// Each task's bytes, which are None if it has no result, and the number and kind of each that failed.
type Ends = (Vec<Option<Py<PyBytes>>>, Vec<(u32, u8)>);

/// Runs the tasks of `call`. All ranks call this together.
#[pyfunction]
fn run_map(
    py: Python<'_>,
    runtime: &Runtime,
    progress: Py<PyAny>,
    workers: &MapWorkers,
    call: Call,
) -> PyResult<Ends> {
    let [function, arguments] = &call.files.get().0;
    let request = Request {
        count: call.count as usize,
        files: [function.try_clone()?, arguments.try_clone()?],
        command: call.command,
        threads_per_task: call.threads_per_task,
        timeout_s: call.timeout,
        raises: call.raises,
        fingerprints: call.fingerprints.map(|(function, arguments)| Fingerprints {
            function,
            arguments: arguments.into_iter().map(u128::from_le_bytes).collect(),
        }),
    };
    let records = runtime.call(py, progress, |open| {
        let it = open.context();
        let (comm, log, opened) = (&mut it.comm, &mut it.log, it.opened);
        let context = Context { comm, options: &it.options, cluster: &it.pool.all, log, opened };
        let mut workers = workers.0.lock().unwrap_or_else(PoisonError::into_inner);
        let answer = calls::map(&mut workers, context, request)?;
        it.warn(answer.warnings);
        Ok(answer.records)
    })?;
    let mut ends: Ends = ((0..call.count).map(|_| None).collect(), Vec::new());
    for record in records.iter() {
        ends.0[record.row as usize] = Some(PyBytes::new(py, record.bytes).unbind());
        ends.1.extend((record.kind != Kind::Returned).then_some((record.row, record.kind as u8)));
    }
    Ok(ends)
}

#[pyfunction]
fn has_checkpoint(py: Python<'_>, runtime: &Runtime) -> PyResult<bool> {
    runtime.with(py, |open| Ok(open.context().options.checkpoint.is_some())).map_err(to_exception)
}

/// The XXH3-128 of these `bytes`.
#[pyfunction]
fn hash_bytes(bytes: PyReadonlyArray1<'_, u8>) -> PyResult<u128> {
    Ok(xxhash_rust::xxh3::xxh3_128(bytes.as_slice()?))
}

/// A worker's link to its rank. See [`Server`].
#[pyclass(module = "hetrun._native")]
struct MapWorker(Server);

#[pymethods]
impl MapWorker {
    #[classattr]
    const PARENT_VARIABLE: &'static str = calls::PARENT_VARIABLE;

    #[new]
    fn new(parent: u32) -> PyResult<Self> {
        Ok(Self(Server::connect(parent)?))
    }

    /// The caller must close the files.
    fn receive(&mut self, py: Python<'_>) -> (&'static str, Vec<RawFd>) {
        match py.detach(|| self.0.receive()) {
            Instruction::Run(files) => ("run", files.into_iter().map(File::into_raw_fd).collect()),
            Instruction::Forget => ("forget", Vec::new()),
            Instruction::Exit => ("exit", Vec::new()),
        }
    }

    fn claim(&mut self) -> Option<u32> {
        self.0.claim()
    }

    fn finish(&mut self, kind: usize, bytes: &[u8]) -> PyResult<()> {
        let kind = Kind::ALL.get(kind).ok_or_else(|| PyValueError::new_err("no such kind"))?;
        Ok(self.0.finish(*kind, bytes)?)
    }
}
