//! A rank's view of the shared part of the store.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hetrun_core::{cannot, cut};

use super::input::agree_on_sending;
use crate::job::store::{SEGMENT_BYTES, Store, StoreInfo};
use crate::os::halt::Halt;
use crate::os::shared_memory::large_file;
use crate::protocol::Comm;

/// The master's own file on its node, and elsewhere a copy that MPI renews in each round.
pub struct Mirror {
    pub(crate) file: File,
    bytes: usize,
    is_copy: bool,
    /// Whether any rank has a copy.
    is_sent: bool,
}

impl Mirror {
    /// All ranks call this, the master with its `own` store.
    pub(crate) fn take(
        comm: &mut Comm,
        offer: &StoreInfo,
        own: Option<&Store>,
        is_needed: bool,
        is_on_disk: bool,
    ) -> Result<Self, Halt> {
        let own = own.map(|store| store.file.try_clone()).transpose();
        let found = own.map_err(cannot("share the job's store"))?.or_else(|| offer.link.open());
        let is_copy = is_needed && found.is_none();
        let bytes = if is_copy { offer.bytes } else { 0 };
        let copy = || large_file("hetrun-weights", bytes, (is_copy && is_on_disk).then_some(bytes));
        let file = found.map_or_else(copy, Ok).map_err(|error| error.at(comm.place()))?;
        Ok(Self { file, bytes: offer.bytes, is_copy, is_sent: agree_on_sending(comm, is_copy)? })
    }

    /// Brings the copies up to date. All ranks call this.
    pub(crate) fn renew(&self, comm: &mut Comm) -> Result<(), Halt> {
        // A rank that fails still takes part in every broadcast, or the others would wait for it.
        let (mut outcome, mut segment) = (Ok(()), Vec::new());
        for part in cut(0..if self.is_sent { self.bytes } else { 0 }, SEGMENT_BYTES) {
            segment.resize(part.len(), 0);
            if comm.is_master() {
                outcome =
                    outcome.and_then(|()| self.file.read_exact_at(&mut segment, part.start as u64));
            }
            comm.broadcast(&mut segment)?;
            if self.is_copy {
                outcome =
                    outcome.and_then(|()| self.file.write_all_at(&segment, part.start as u64));
            }
        }
        Ok(outcome.map_err(cannot("copy the weights"))?)
    }
}
