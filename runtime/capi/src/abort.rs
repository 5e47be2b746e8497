//! Ending a job after an error, without losing the error's message.

use std::ffi::c_int;
use std::ptr::null_mut;

use hetrun::mpi::ffi;
use hetrun_engine::os::{stdio, tee};

use crate::status::{HETRUN_STOPPED, latest_message};

/// Prints the message of this thread's latest error, and ends all ranks of the job with the exit
/// status `code`. Any rank may call this alone, on the thread that started MPI. It does not return.
///
/// Unlike `MPI_Abort`, it first waits up to 5 s for `mpirun` to read what this rank has printed.
#[unsafe(no_mangle)]
pub extern "C" fn hetrun_abort(code: c_int) {
    // SAFETY: null stands for all of C's streams.
    unsafe { libc::fflush(null_mut()) };
    tee::finish(|| false);
    match latest_message() {
        message if message.is_empty() => {}
        message if code == HETRUN_STOPPED => stdio::notice(&message),
        message => stdio::error(&message),
    }
    stdio::await_launcher_reading();
    if crate::mpi_is_running() {
        // SAFETY: MPI runs, so its world is a valid communicator.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, code) };
    }
    std::process::exit(code)
}
