//! A CUDA context, and the handles that keep it alive.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};
use hetrun_core::Error;

use super::status::{check, fetch};

/// How long to wait for a card in exclusive-process mode, which the last worker may still hold.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// A device's primary context, which a program that uses CUDA itself shares.
pub(super) struct CudaContext {
    pub(super) device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: any thread may make a context current, or release it.
unsafe impl Send for CudaContext {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    pub(super) fn retain(device: sys::CUdevice) -> Result<Arc<Self>, Error> {
        let (started, mut handle) = (Instant::now(), null_mut());
        loop {
            // SAFETY: the driver writes one handle.
            match unsafe { sys::cuDevicePrimaryCtxRetain(&raw mut handle, device) } {
                CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE if started.elapsed() < BUSY_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(50));
                }
                CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => {
                    return Err(Error::unsupported(format!(
                        "the GPU admits one process, and another has held it for {} s; see nvidia-smi",
                        BUSY_TIMEOUT.as_secs()
                    )));
                }
                result => {
                    check("creating a context", result)?;
                    return Ok(Arc::new(Self { device, handle }));
                }
            }
        }
    }

    /// Creates the context now, and keeps it until the process ends, so that [`Self::retain`] is quick.
    /// Any failure is left for that call to find.
    pub(super) fn create_early(device: sys::CUdevice) {
        // SAFETY: the driver writes one handle.
        let _ = unsafe { sys::cuDevicePrimaryCtxRetain(&mut null_mut(), device) };
    }

    pub(super) fn make_current(&self) -> Result<(), Error> {
        // SAFETY: the context is retained.
        check("choosing the context", unsafe { sys::cuCtxSetCurrent(self.handle) })
    }

    /// Owns the handle that `create` writes.
    ///
    /// # Safety
    ///
    /// `destroy` must be the driver's function that frees such a handle.
    pub(super) unsafe fn own<T: Copy + Default>(
        self: &Arc<Self>,
        doing: &str,
        create: impl FnOnce(*mut T) -> CUresult,
        destroy: unsafe fn(T) -> CUresult,
    ) -> Result<Owned<T>, Error> {
        let handle = fetch(doing, T::default(), create)?;
        Ok(Owned { handle, destroy, _context: Arc::clone(self) })
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: the context is released once, after all handles that belong to it.
        unsafe {
            sys::cuCtxSetCurrent(null_mut());
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

/// A handle that is freed when this is dropped.
pub(crate) struct Owned<T: Copy> {
    handle: T,
    destroy: unsafe fn(T) -> CUresult,
    _context: Arc<CudaContext>,
}

// SAFETY: the driver's handles belong to the context, and to no thread.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    pub(super) fn get(&self) -> T {
        self.handle
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is freed once, by its own function, while its context lives. After a
        // sticky error the call fails, and the release of the context frees all.
        unsafe { (self.destroy)(self.handle) };
    }
}
