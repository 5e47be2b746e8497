//! How a rank starts the workers of its devices.

use std::fs::File;
use std::io;

use hetrun_core::DeviceId;

use super::mirror::Mirror;
use crate::os::shared_memory::SharedStatus;
use crate::protocol::Neighbours;
use crate::worker::handle::Handle;

/// Starts a device's worker as a thread, which shows its progress in that status.
pub(crate) type StartThread<'a> =
    dyn Fn(DeviceId, SharedStatus) -> io::Result<Box<dyn Handle>> + 'a;

/// The kind of workers that a rank's devices have.
pub(crate) enum Workers<'a> {
    Processes { input: File, store: Option<Mirror>, neighbours: Neighbours },
    Threads(&'a StartThread<'a>),
}

impl Workers<'_> {
    pub(crate) fn store(&self) -> Option<&Mirror> {
        if let Self::Processes { store, .. } = self { store.as_ref() } else { None }
    }
}
