//! The `CUresult` codes that the stand-in gives.

use std::ffi::CStr;

macro_rules! statuses {
    ($($variant:ident = $code:literal, $name:literal, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Status { $($variant = $code,)* }

        /// The name and the description of a code.
        pub fn describe(code: i32) -> Option<[&'static CStr; 2]> {
            match code {
                0 => Some([c"CUDA_SUCCESS", c"no error"]),
                $($code => Some([$name, $text]),)*
                _ => None,
            }
        }
    };
}

statuses! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"the driver was not started";
    DeviceUnavailable = 46, c"CUDA_ERROR_DEVICE_UNAVAILABLE", c"the device is busy or unavailable";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no device is visible";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"invalid kernel image";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"the kernel image is for another device";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"the PTX cannot be decoded";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"the work has not finished";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"illegal memory access";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"the context was destroyed";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"the kernel failed";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"the stand-in itself failed";
}

pub type Outcome<T = ()> = Result<T, Status>;

impl Status {
    /// Says the cause on stderr, since a code alone is hard to debug.
    pub fn because(self, cause: impl std::fmt::Display) -> Self {
        eprintln!("CUDA stand-in: {self:?}: {cause}");
        self
    }
}

pub fn check(is_valid: bool) -> Outcome {
    if is_valid { Ok(()) } else { Err(Status::InvalidValue) }
}
