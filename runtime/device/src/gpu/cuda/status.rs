//! Turns the CUDA driver's statuses into errors of the right kind.

use cudarc::driver::sys::CUresult;
use hetrun_core::{Error, ErrorKind};

pub(super) fn check(doing: &str, result: CUresult) -> Result<(), Error> {
    result.result().map_err(|error| failure(doing, error.0))
}

pub(super) fn failure(doing: &str, result: CUresult) -> Error {
    let kind = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        // These are sticky: every later call in the process returns them.
        CUresult::CUDA_ERROR_ASSERT
        | CUresult::CUDA_ERROR_CONTAINED
        | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE
        | CUresult::CUDA_ERROR_EXTERNAL_DEVICE
        | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUresult::CUDA_ERROR_INVALID_PC
        | CUresult::CUDA_ERROR_LAUNCH_FAILED
        | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED
        | CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUresult::CUDA_ERROR_TENSOR_MEMORY_LEAK => ErrorKind::DeviceFault,
        _ => ErrorKind::Failure,
    };
    Error::new(kind, format!("CUDA failed while {doing}: {result:?}"))
}

/// Makes a call that yields its result through a pointer.
pub(super) fn fetch<T>(
    doing: &str,
    mut value: T,
    call: impl FnOnce(*mut T) -> CUresult,
) -> Result<T, Error> {
    check(doing, call(&raw mut value)).map(|()| value)
}
