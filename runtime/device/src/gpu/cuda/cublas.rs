//! NVIDIA's matrix product, which is loaded at run time if the node has it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUdeviceptr, CUstream, cuMemGetInfo_v2};
use hetrun_core::{Error, ErrorKind};

use super::{check, libraries};
use crate::Matrix;
use crate::offload::engine::Product;

const ALLOC_FAILED: c_int = 3;

type Handle = *mut c_void;
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, *const f32, CUdeviceptr, c_int, CUdeviceptr, c_int,
    *const f32, CUdeviceptr, c_int,
) -> c_int;

/// A handle in the default mode, which keeps to `f32` and gives the same bits in every run.
pub(super) struct Cublas {
    handle: Handle,
    sgemm: Sgemm,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Cublas {
    /// The first library that starts in the current context, set to work in `stream`.
    pub(super) fn find(stream: CUstream) -> Option<Self> {
        libraries::load(&["libcublas.so.13", "libcublas.so.12", "libcublas.so"]).find_map(
            |(library, _)| {
                // SAFETY: these are the documented signatures, and the library stays loaded.
                unsafe {
                    let create = library
                        .get::<unsafe extern "C" fn(*mut Handle) -> c_int>(b"cublasCreate_v2");
                    let set_stream = library
                        .get::<unsafe extern "C" fn(Handle, CUstream) -> c_int>(
                            b"cublasSetStream_v2",
                        );
                    let sgemm = *library.get(b"cublasSgemm_v2").ok()?;
                    let (destroy, mut handle) =
                        (*library.get(b"cublasDestroy_v2").ok()?, null_mut());
                    let own = (create.ok()?(&raw mut handle) == 0).then(|| Self {
                        handle,
                        sgemm,
                        destroy,
                    })?;
                    (set_stream.ok()?(handle, stream) == 0).then_some(own)
                }
            },
        )
    }

    /// Tells whether the sizes are ones that cuBLAS can count.
    ///
    /// # Safety
    ///
    /// The result and the factors must lie at `addresses`, until the stream has been waited for.
    pub(super) unsafe fn multiply(
        &self,
        Product { left, right, adds, .. }: Product,
        [result, left_at, right_at]: [CUdeviceptr; 3],
    ) -> Result<bool, Error> {
        let sizes = [left.rows, right.columns, left.columns].map(c_int::try_from);
        let [Ok(m), Ok(n), Ok(k)] = sizes else { return Ok(false) };
        // cuBLAS reads by columns, and so sees every matrix transposed: (AB)ᵀ = BᵀAᵀ.
        let describe = |it: Matrix| {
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
                self.handle, right_op, left_op, n, m, k, &1.0, right_at, right_pitch, left_at, left_pitch,
                &f32::from(adds), result, n,
            )
        };
        let kind = match status {
            0 => return Ok(true),
            ALLOC_FAILED => ErrorKind::OutOfMemory,
            _ => ErrorKind::Failure,
        };
        // cuBLAS has no status for a lost context, so the driver is asked.
        // SAFETY: the driver writes two sizes.
        check("multiplying matrices", unsafe { cuMemGetInfo_v2(&mut 0, &mut 0) })?;
        Err(Error::new(kind, format!("cuBLAS failed with status {status}")))
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is given back once, while its context lives.
        unsafe { (self.destroy)(self.handle) };
    }
}
