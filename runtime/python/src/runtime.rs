//! A runtime that any Python thread may use, one at a time, with the GIL released.

use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Mutex, TryLockError};

use hetrun::mpi::{environment, ffi};
use hetrun::{Error, ErrorKind};
use hetrun_engine::os::caller;
use hetrun_engine::os::halt::defect;
use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::{respell, to_exception};
use crate::lobby;
use crate::observer::Interpreter;

struct Open(hetrun::Runtime);

// SAFETY: each `Rc` in a runtime is shared only with other parts of that runtime, so they all move
// together. Its workers outlive the thread that started them, and `Comm::begin_call` refuses a
// thread that MPI does not allow.
unsafe impl Send for Open {}

#[pyclass(frozen, module = "hetrun._native")]
pub(crate) struct Runtime {
    /// None once it is closed.
    open: Mutex<Option<Open>>,
    /// The process that opened it. A child of a fork has none of its threads and workers.
    process: u32,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

impl Runtime {
    /// Does `work` with the GIL released.
    pub(crate) fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut hetrun::Runtime) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        py.detach(|| self.lend(work))
    }

    /// The same for `work` that may be long. Ctrl-C interrupts it, and `progress` is offered its progress.
    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        progress: Py<PyAny>,
        work: impl FnOnce(&mut hetrun::Runtime) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let (outcome, raised) = self.observe(py, progress, work)?;
        raised.map_or(outcome.map_err(to_exception), Err)
    }

    /// The outcome of `work`, and what has been raised in Python meanwhile.
    fn observe<T: Send>(
        &self,
        py: Python<'_>,
        progress: Py<PyAny>,
        work: impl FnOnce(&mut hetrun::Runtime) -> Result<T, Error> + Send,
    ) -> PyResult<(Result<T, Error>, Option<PyErr>)> {
        let interpreter = Interpreter::new(progress.into_bound(py))?;
        py.detach(|| {
            let interpreter = Rc::new(interpreter);
            let outcome = caller::observe(interpreter.clone(), || self.lend(work));
            Ok((outcome, interpreter.raised.take()))
        })
    }

    fn lend<T>(
        &self,
        work: impl FnOnce(&mut hetrun::Runtime) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut open = match self.open.try_lock() {
            Ok(open) => open,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(Error::failure("the runtime is in another call"));
            }
        };
        let Open(runtime) = open.as_mut().ok_or_else(|| Error::input("the runtime is closed"))?;
        panic::catch_unwind(AssertUnwindSafe(|| work(runtime))).map_err(defect)?
    }
}

#[pymethods]
impl Runtime {
    /// Opens the devices of a `communicator`, which is a Fortran handle, or of the world. A rank
    /// whose options were bad gives its `refusal` in their place, and all ranks then raise that.
    #[new]
    fn new(
        py: Python<'_>,
        communicator: Option<i32>,
        options: Vec<(String, String)>,
        refusal: Option<String>,
    ) -> PyResult<Self> {
        let open = || {
            communicator.map_or_else(lobby::meet, |_| Ok(()))?;
            let options: Vec<_> = options.iter().map(|(name, value)| (&**name, &**value)).collect();
            let options = refusal.map_or(Ok(&*options), |cause| Err(Error::input(cause)));
            // SAFETY: the package takes the handle from a live communicator of mpi4py, once it has seen
            // that mpi4py runs this same MPI library.
            unsafe {
                hetrun::Runtime::on_raw(communicator.map(|it| ffi::RSMPI_Comm_f2c(it)), options)
            }
            .map(Open)
        };
        let open = py.detach(open).map_err(to_exception)?;
        let (rank, size) = (open.0.rank(), open.0.size());
        Ok(Self { open: Some(open).into(), process: std::process::id(), rank, size })
    }

    /// The rank, host, label and name of each device.
    fn devices(&self, py: Python<'_>) -> PyResult<Vec<(usize, String, String, String)>> {
        let list = |runtime: &mut hetrun::Runtime| {
            let cluster = &runtime.context().pool.all;
            let devices = cluster.devices.iter();
            Ok(devices
                .map(|it| {
                    (it.rank, cluster.host_name(it).into(), it.spec.label(), it.spec.name.clone())
                })
                .collect())
        };
        self.with(py, list).map_err(to_exception)
    }

    /// The warnings since this was last asked.
    fn take_warnings(&self) -> Vec<String> {
        let texts = self.lend(|runtime| Ok(std::mem::take(&mut runtime.context().warnings)));
        texts.iter().flatten().map(|text| respell(text)).collect()
    }

    /// Begins the call with this `number`, from 1.
    fn begin_call(&self, number: u64) -> PyResult<()> {
        self.lend(|runtime| runtime.context().comm.begin_call(number)).map_err(to_exception)
    }

    /// Waits for all ranks. Returns whether they have met, and what a signal handler has raised
    /// meanwhile. `place` is a hash of where the script makes its call.
    fn meet(
        &self,
        py: Python<'_>,
        progress: Py<PyAny>,
        place: u64,
    ) -> PyResult<(bool, Option<PyErr>)> {
        match self.observe(py, progress, |runtime| runtime.context().comm.meet(place))? {
            (Err(error), None) if error.kind() != ErrorKind::Interrupted => {
                Err(to_exception(error))
            }
            (outcome, raised) => Ok((outcome.is_ok(), raised)),
        }
    }

    /// Every rank's `text`, and what a signal handler has raised during the wait for them. All ranks
    /// call this together.
    fn exchange(&self, py: Python<'_>, text: String) -> PyResult<(Vec<String>, Option<PyErr>)> {
        let texts = self.with(py, |runtime| runtime.context().comm.exchange(&text));
        Ok((texts.map_err(to_exception)?, py.check_signals().err()))
    }

    /// Rank 0's `bytes`. All ranks call this together, with as many.
    fn broadcast<'py>(
        &self,
        py: Python<'py>,
        bytes: PyReadonlyArray1<'_, u8>,
    ) -> PyResult<Bound<'py, PyArray1<u8>>> {
        let mut bytes = bytes.as_slice()?.to_vec();
        let sent = self.with(py, |runtime| {
            runtime
                .context()
                .comm
                .broadcast(&mut bytes)
                .map_err(hetrun_engine::os::halt::into_error)
        });
        sent.map(|()| bytes.into_pyarray(py)).map_err(to_exception)
    }

    /// Has any call of the other ranks after the first so many `calls` fail with this `cause`.
    fn depart(&self, py: Python<'_>, calls: u64, cause: &str) {
        let _ = self.with(py, |runtime| {
            runtime.context().comm.depart(calls, Error::failure(cause));
            Ok(())
        });
    }

    /// Ends the workers, unless a call is under way.
    fn close(&self, py: Python<'_>) {
        let open = self.open.try_lock().ok().and_then(|mut open| open.take());
        py.detach(|| drop(open));
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.open.get_mut().map(Option::take));
        }
    }
}

/// The version of the MPI library that hetrun runs, and whether that library has been started.
#[pyfunction]
pub(crate) fn mpi_library() -> (String, bool) {
    let mut is_started = 0;
    // SAFETY: this may be asked at any time, and writes one number.
    unsafe { ffi::MPI_Initialized(&raw mut is_started) };
    (environment::library_version().unwrap_or_default(), is_started != 0)
}

/// Waits until the launcher has read this rank's output, which an abort could make it drop.
#[pyfunction]
pub(crate) fn await_launcher_reading(py: Python<'_>) {
    py.detach(hetrun_engine::os::stdio::await_launcher_reading);
}

/// Copies the workers' last lines, for a process that will leave without running exit handlers.
#[pyfunction]
pub(crate) fn finish_tee(py: Python<'_>) {
    py.detach(|| hetrun_engine::os::tee::finish(|| true));
}
