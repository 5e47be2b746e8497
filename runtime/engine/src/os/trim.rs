//! Keeps the pages of a large mapped input out of a process's resident memory.
//!
//! The kernel takes such pages back when it needs them. But a batch system without cgroups counts
//! them against its limit, so they are unmapped as they add up. They stay in the kernel's cache.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use memmap2::{Mmap, UncheckedAdvice};

use super::proc::ResidentBytes;

/// The part of the limit that one process may have resident.
const RESIDENT_PART: u64 = 16;
/// In this time a core reads about 10 MB.
const LOOK_INTERVAL: Duration = Duration::from_millis(2);

/// A thread that unmaps pages until this is dropped.
pub struct Trimmer {
    _running: mpsc::Sender<()>,
}

impl Trimmer {
    /// Looks after the first `bytes` of `map`, if they are much beside the job's `limit_bytes`.
    pub(crate) fn start(map: &Arc<Mmap>, bytes: usize, limit_bytes: Option<u64>) -> Option<Self> {
        let allowed = Some(limit_bytes? / RESIDENT_PART).filter(|it| bytes as u64 > *it)?;
        let (map, (_running, dropped)) = (Arc::clone(map), mpsc::channel());
        let resident = || ResidentBytes::of(std::process::id()).files;
        let mut others = resident();
        let trim = move || {
            let mut is_last = false;
            while !is_last {
                is_last = dropped.recv_timeout(LOOK_INTERVAL) != Err(RecvTimeoutError::Timeout);
                if is_last || resident() > others + allowed {
                    // SAFETY: an `Mmap` is never written, so the next read finds the same bytes.
                    let _ =
                        unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, 0, bytes) };
                    others = resident().min(others + allowed);
                }
            }
        };
        std::thread::Builder::new().name("hetrun-trim".into()).spawn(trim).ok()?;
        Some(Self { _running })
    }
}
