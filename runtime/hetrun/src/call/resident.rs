//! A rank's lasting copy of an array that the caller has registered.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hetrun_engine::os::shared_buffer::SharedBuffer;

/// All that hetrun keeps of a registered array on one rank. Dropping this frees the copy.
#[derive(Debug, Default)]
pub struct Registration(Mutex<Option<ResidentRows>>);

/// The rows of all ranks, as they were at one transfer.
#[derive(Debug)]
pub(crate) struct ResidentRows {
    /// The runtime that made the transfer.
    pub(crate) runtime: u64,
    /// The transfer's number in that runtime, which is the same on all ranks. None once the
    /// caller's array has changed.
    pub(crate) transfer: Option<u64>,
    pub(crate) count: usize,
    pub(crate) row_bytes: usize,
    /// The rows that came from this rank.
    pub(crate) own: Range<usize>,
    pub(crate) buffer: Arc<SharedBuffer>,
}

impl Registration {
    /// The next sum that reads the array copies it again, on all ranks.
    pub fn mark_changed(&self) {
        self.lock().iter_mut().for_each(|resident| resident.transfer = None);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<ResidentRows>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of the transfer that the copy is from, if `runtime` made it and it is up to date.
    pub(crate) fn transfer(&self, runtime: u64, row_bytes: usize) -> Option<u64> {
        self.lock()
            .as_ref()
            .filter(|it| (it.runtime, it.row_bytes) == (runtime, row_bytes))?
            .transfer
    }
}
