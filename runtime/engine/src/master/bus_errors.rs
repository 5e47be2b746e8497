//! Explains the crash that follows when a mapped input file is truncated.

use std::sync::Once;

use hetrun_device::mappings::file_mapped_at;

use crate::comm::world;
use crate::job::watch::changed;
use crate::os::stdio;

/// Has the master fail with the file's name, in place of a bare SIGBUS, when the app reads a mapped
/// file that has been truncated. Call this after `MPI_Init`, which displaces handlers.
pub(crate) fn explain_bus_errors() {
    extern "C" fn explain(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        static TOLD: Once = Once::new();
        // SAFETY: the kernel passes a valid `info`, whose address is set for this code.
        let address = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr()) };
        // The fault came from this thread's own read of a file, not from inside the allocator. So
        // the handler may allocate.
        if let Some(name) = address.and_then(|address| file_mapped_at(address.addr(), "r--s")) {
            TOLD.call_once(|| {
                stdio::error(&changed(name, "was truncated or lost").to_string());
                world::abort(1)
            });
        }
        // SAFETY: neither call touches memory, and the default action ends the process.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature of its flags.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = explain as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}
