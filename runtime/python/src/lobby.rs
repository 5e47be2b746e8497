//! A link between all ranks that outlasts their runtimes.
//!
//! Opening a runtime waits inside MPI for every rank. The ranks first meet here, where a rank that
//! has ended is noticed.

use std::sync::{Mutex, PoisonError};

use hetrun::Error;
use hetrun_engine::protocol::Comm;
use pyo3::prelude::*;

struct Lobby {
    comm: Comm,
    meetings: u64,
}

// SAFETY: no other thread holds any part of it, and `Comm::begin_call` refuses a thread that MPI does not allow.
unsafe impl Send for Lobby {}

static LOBBY: Mutex<Option<Lobby>> = Mutex::new(None);

/// Waits for all ranks of the world. The first meeting starts MPI, if a launcher is there.
pub(crate) fn meet() -> Result<(), Error> {
    let mut place = LOBBY.lock().unwrap_or_else(PoisonError::into_inner);
    let lobby = match &mut *place {
        Some(lobby) if lobby.comm.size() > 1 => lobby,
        // A lone process has nobody to wait for, and may have started MPI since it last looked.
        _ => place.insert(Lobby { comm: Comm::for_library(None)?, meetings: 0 }),
    };
    lobby.comm.begin_call(lobby.meetings + 1)?;
    lobby.comm.agree(Ok(()))?;
    lobby.meetings += 1;
    Ok(())
}

/// Has any later meeting of the other ranks fail with this `cause`. Call it as the interpreter exits.
#[pyfunction]
pub(crate) fn leave_lobby(py: Python<'_>, cause: &str) {
    py.detach(|| {
        if let Some(mut lobby) = LOBBY.try_lock().ok().and_then(|mut place| place.take()) {
            lobby.comm.depart(lobby.meetings, Error::failure(cause));
        }
    });
}
