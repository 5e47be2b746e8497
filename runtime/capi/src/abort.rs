//! Ending a job after an error, without losing the error's message.

use std::ffi::c_int;

use hetrun::mpi::ffi;
use hetrun_engine::comm::world::give_up_after;
use hetrun_engine::os::{stdio, tee};

use crate::status::{HETRUN_STOPPED, latest_message};

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
}

/// Prints the message of this thread's latest error, and ends all ranks of the job with the exit
/// status `code`. Any rank may call this alone, on the thread that started MPI. It does not return.
///
/// Unlike `MPI_Abort`, it first waits up to 5 s for `mpirun` to read what this rank has printed.
#[unsafe(no_mangle)]
pub extern "C" fn hetrun_abort(code: c_int) {
    // A flush of all streams would wait for any thread that is reading from one.
    // SAFETY: the C library keeps both streams for as long as the process runs.
    unsafe {
        libc::fflush(stdout);
        libc::fflush(stderr);
    }
    tee::finish(|| false);
    match latest_message() {
        message if message.is_empty() => {}
        message if code == HETRUN_STOPPED => stdio::notice(&message),
        message => stdio::error(&message),
    }
    stdio::await_launcher_reading();
    if crate::mpi_is_running() {
        give_up_after(5);
        // SAFETY: MPI runs, so its world is a valid communicator.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, code) };
    }
    std::process::exit(code)
}
