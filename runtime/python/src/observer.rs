//! Runs Python's signal handlers and shows progress, during a call that has released the GIL.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use hetrun_engine::os::caller::Observer;
use pyo3::intern;
use pyo3::prelude::*;

/// Taking the GIL can mean a wait for another Python thread, so it is done this seldom.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Interpreter {
    /// Called with the part that is done and a text. It returns whether it has shown them.
    progress: Py<PyAny>,
    /// When to run the signal handlers next. None on any thread but the main one, where they never run.
    next_check: Cell<Option<Instant>>,
    /// What a signal handler or `progress` has raised. It interrupts the call.
    pub(crate) raised: RefCell<Option<PyErr>>,
}

/// Fails with what a signal handler has raised, if Python has held that back for the engine.
fn check_held_back(progress: &Bound<'_, PyAny>) -> PyResult<()> {
    let interrupt = progress.getattr(intern!(progress.py(), "interrupt"))?;
    if interrupt.is_none() { Ok(()) } else { Err(PyErr::from_value(interrupt)) }
}

impl Interpreter {
    pub(crate) fn new(progress: Bound<'_, PyAny>) -> PyResult<Self> {
        let py = progress.py();
        let is_main_thread: bool = progress.getattr(intern!(py, "is_on_main_thread"))?.extract()?;
        let next_check = is_main_thread.then(|| Instant::now() + SIGNAL_INTERVAL);
        let raised = check_held_back(&progress).err().into();
        Ok(Self { progress: progress.unbind(), next_check: next_check.into(), raised })
    }

    fn attempt<T>(&self, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
        let outcome = Python::try_attach(work)?;
        outcome.map_err(|exception| _ = self.raised.borrow_mut().get_or_insert(exception)).ok()
    }
}

impl Observer for Interpreter {
    fn is_interrupted(&self) -> bool {
        let is_due = self.next_check.get().is_some_and(|time| Instant::now() >= time);
        if is_due && self.raised.borrow().is_none() {
            self.attempt(|py| py.check_signals().and(check_held_back(self.progress.bind(py))));
            self.next_check.set(Some(Instant::now() + SIGNAL_INTERVAL));
        }
        self.raised.borrow().is_some()
    }

    fn show_progress(&self, done: f64, text: &str) -> bool {
        self.attempt(|py| self.progress.call1(py, (done, text))?.extract(py)).unwrap_or(true)
    }
}
