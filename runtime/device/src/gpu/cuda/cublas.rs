//! NVIDIA's matrix product, which is loaded at run time if the node has it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUdeviceptr, CUstream};
use hetrun_core::{Error, ErrorKind};

use super::libraries;
use crate::gpu::precision::Precision;

const ALLOC_FAILED: c_int = 3;
/// Two values of `cublasMath_t`.
const DEFAULT_MATH: c_int = 0;
const TF32_TENSOR_OP_MATH: c_int = 3;

type CublasHandle = *mut c_void;
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    CublasHandle, c_int, c_int, c_int, c_int, c_int, *const f32, CUdeviceptr, c_int, CUdeviceptr, c_int,
    *const f32, CUdeviceptr, c_int,
) -> c_int;

/// A matrix of `f32` that is stored by rows, with its sizes after any transposing.
#[derive(Clone, Copy)]
pub(super) struct DeviceMatrix {
    pub(super) address: CUdeviceptr,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) is_transposed: bool,
}

/// A handle, which gives the same bits in every run. At first it keeps to `f32`.
pub(super) struct Cublas {
    handle: CublasHandle,
    sgemm: Sgemm,
    set_math_mode: unsafe extern "C" fn(CublasHandle, c_int) -> c_int,
    destroy: unsafe extern "C" fn(CublasHandle) -> c_int,
}

// SAFETY: one thread at a time may use a handle, and this one has a single owner.
unsafe impl Send for Cublas {}

impl Cublas {
    /// The first library that starts in the current context, set to work in `stream`.
    pub(super) fn find(stream: CUstream) -> Option<Self> {
        libraries::load(&["libcublas.so.13", "libcublas.so.12", "libcublas.so"]).find_map(
            |(library, _)| {
                // SAFETY: these are the documented signatures, and the library stays loaded.
                unsafe {
                    let create = library.get::<unsafe extern "C" fn(*mut CublasHandle) -> c_int>(
                        b"cublasCreate_v2",
                    );
                    let set_stream = library
                        .get::<unsafe extern "C" fn(CublasHandle, CUstream) -> c_int>(
                            b"cublasSetStream_v2",
                        );
                    let sgemm = *library.get(b"cublasSgemm_v2").ok()?;
                    let set_math_mode = *library.get(b"cublasSetMathMode").ok()?;
                    let (destroy, mut handle) =
                        (*library.get(b"cublasDestroy_v2").ok()?, null_mut());
                    let own = (create.ok()?(&raw mut handle) == 0).then(|| Self {
                        handle,
                        sgemm,
                        set_math_mode,
                        destroy,
                    })?;
                    (set_stream.ok()?(handle, stream) == 0).then_some(own)
                }
            },
        )
    }

    pub(super) fn set_precision(&self, precision: Precision) -> Result<(), Error> {
        let mode = match precision {
            Precision::F32 => DEFAULT_MATH,
            Precision::Tf32 => TF32_TENSOR_OP_MATH,
        };
        // SAFETY: the handle is alive.
        check(unsafe { (self.set_math_mode)(self.handle, mode) })
    }

    /// Queues `result = left × right`, or adds that to it. Returns false if a size exceeds an `int`.
    ///
    /// # Safety
    ///
    /// Each matrix must lie in one of the context's buffers.
    pub(super) unsafe fn multiply(
        &self,
        result: DeviceMatrix,
        left: DeviceMatrix,
        right: DeviceMatrix,
        adds: bool,
    ) -> Result<bool, Error> {
        let sizes = [left.rows, right.columns, left.columns].map(c_int::try_from);
        let [Ok(m), Ok(n), Ok(k)] = sizes else { return Ok(false) };
        // cuBLAS reads by columns, and so sees every matrix transposed: (AB)ᵀ = BᵀAᵀ.
        let describe = |it: DeviceMatrix| {
            (
                c_int::from(it.is_transposed),
                if it.is_transposed { it.rows } else { it.columns } as c_int,
            )
        };
        let ((left_op, left_pitch), (right_op, right_pitch)) = (describe(left), describe(right));
        // SAFETY: the caller vouches for the matrices, and the two numbers are read before this returns.
        #[rustfmt::skip]
        let status = unsafe {
            (self.sgemm)(
                self.handle, right_op, left_op, n, m, k, &1.0, right.address, right_pitch,
                left.address, left_pitch, &f32::from(adds), result.address, n,
            )
        };
        check(status).map(|()| true)
    }
}

fn check(status: c_int) -> Result<(), Error> {
    let kind = match status {
        0 => return Ok(()),
        ALLOC_FAILED => ErrorKind::OutOfMemory,
        _ => ErrorKind::Failure,
    };
    Err(Error::new(kind, format!("cuBLAS failed with status {status}")))
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is given back once, while its context lives.
        unsafe { (self.destroy)(self.handle) };
    }
}
