//! Turns OpenCL's statuses into errors of the right kind.

use hetrun_core::{Error, ErrorKind};
use opencl3::error_codes::{
    CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, CL_INVALID_BUFFER_SIZE, CL_INVALID_COMMAND_QUEUE,
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES, ClError,
};

/// For a call that queries, or queues work.
pub(super) fn failed(doing: &str) -> impl Fn(ClError) -> Error {
    move |status| describe(doing, status, ErrorKind::Failure)
}

/// For a call that allocates.
pub(super) fn allocation_failed(doing: &str) -> impl Fn(ClError) -> Error {
    move |status| describe(doing, status, ErrorKind::OutOfMemory)
}

/// For a wait, which is where NVIDIA's driver reports an illegal address as a lack of resources.
pub(super) fn wait_failed(status: ClError) -> Error {
    describe("running the kernel", status, ErrorKind::DeviceFault)
}

/// What `CL_OUT_OF_RESOURCES` means depends on the call, so the caller gives its kind.
fn describe(doing: &str, status: ClError, out_of_resources: ErrorKind) -> Error {
    let kind = match status.0 {
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY | CL_INVALID_BUFFER_SIZE => {
            ErrorKind::OutOfMemory
        }
        // A command that ends abnormally leaves its context in an undefined state.
        CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST | CL_INVALID_COMMAND_QUEUE => {
            ErrorKind::DeviceFault
        }
        CL_OUT_OF_RESOURCES => out_of_resources,
        _ => ErrorKind::Failure,
    };
    Error::new(kind, format!("OpenCL failed while {doing}: {status}"))
}
