//! CUDA through the driver API, which is loaded at run time.

mod context;
mod cublas;
pub(crate) mod discovery;
mod libraries;
pub(crate) mod nvrtc;
mod status;

use std::ffi::{CString, c_void};
use std::ops::{Deref, DerefMut};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use hetrun_core::Error;

use self::context::{CudaContext, Owned};
use self::cublas::{Cublas, DeviceMatrix};
use self::nvrtc::Nvrtc;
use self::status::{check, fetch};
use super::driver::{Driver, Gemm, LaunchArgument, Operand, Stream};
use super::launch::{LaunchGrid, LaunchLimits};
use super::metered::Metered;
use super::precision::{Precision, lacks_tf32};

/// Groups take unequal times, so a device is kept full by several times what it can hold at once.
const FILLING_WAVES: usize = 2;
/// The first compute capability whose tensor cores take TF32.
const TF32_CAPABILITY: i32 = 80;

/// See [`Gpu::open_early`](crate::Gpu::open_early).
pub(crate) fn open_early(ordinal: usize) {
    discovery::device(ordinal).into_iter().for_each(CudaContext::create_early);
}

pub(crate) type Cuda = Metered<CudaDriver>;

pub(crate) struct CudaDriver {
    /// Dropped before the stream that it works in.
    cublas: Option<Cublas>,
    nvrtc: Nvrtc,
    copy: Owned<sys::CUstream>,
    download: Owned<sys::CUstream>,
    compute: Owned<sys::CUstream>,
    event_flags: u32,
    context: Arc<CudaContext>,
}

pub(crate) struct CudaBuffer {
    /// None for an empty buffer, which the driver would refuse.
    address: Option<Owned<sys::CUdeviceptr>>,
    bytes: usize,
}

impl CudaBuffer {
    /// The address of a range, which must lie in the buffer.
    fn at(&self, offset_bytes: usize, bytes: usize) -> sys::CUdeviceptr {
        assert!(offset_bytes + bytes <= self.bytes, "a range exceeds its buffer");
        self.address.as_ref().map_or(0, Owned::get) + offset_bytes as u64
    }
}

pub(crate) struct CudaPinned {
    address: Owned<*mut c_void>,
    bytes: usize,
}

impl Deref for CudaPinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the allocation is this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.address.get().cast(), self.bytes) }
    }
}

impl DerefMut for CudaPinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is this long, and `self` is its only owner.
        unsafe { std::slice::from_raw_parts_mut(self.address.get().cast(), self.bytes) }
    }
}

pub(crate) struct CudaFunction {
    handle: sys::CUfunction,
    _module: Arc<Owned<sys::CUmodule>>,
}

// SAFETY: a function belongs to its module, and to no thread.
unsafe impl Send for CudaFunction {}

impl CudaDriver {
    fn stream(&self, stream: Stream) -> sys::CUstream {
        match stream {
            Stream::Copy => self.copy.get(),
            Stream::Download => self.download.get(),
            Stream::Compute => self.compute.get(),
        }
    }
}

impl Driver for CudaDriver {
    type Buffer = CudaBuffer;
    type Pinned = CudaPinned;
    type Event = Owned<sys::CUevent>;
    type Module = Arc<Owned<sys::CUmodule>>;
    type Function = CudaFunction;

    const SHARES_BUFFERS: bool = true;

    fn open(ordinal: usize, have_timers: bool) -> Result<Self, Error> {
        let nvrtc = discovery::find_compiler(ordinal)?;
        let context = CudaContext::retain(discovery::device(ordinal)?)?;
        context.make_current()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle, which is a stream.
        let stream = || unsafe {
            let create = |stream| sys::cuStreamCreate(stream, flags);
            context.own("creating a stream", create, sys::cuStreamDestroy_v2)
        };
        // A wait for an event without blocking sync spins a core.
        let event_flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | if have_timers { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let (copy, download, compute) = (stream()?, stream()?, stream()?);
        Ok(Self { cublas: None, nvrtc, copy, download, compute, event_flags, context })
    }

    fn enter(&self) -> Result<(), Error> {
        self.context.make_current()
    }

    fn free_bytes(&self) -> Result<usize, Error> {
        // SAFETY: the driver writes two sizes.
        fetch("querying the memory", 0, |free| unsafe { sys::cuMemGetInfo_v2(free, &mut 0) })
    }

    fn has_host_memory(&self) -> bool {
        let integrated = Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;
        discovery::attribute(self.context.device, integrated).is_ok_and(|value| value != 0)
    }

    fn allocate(&self, bytes: usize) -> Result<CudaBuffer, Error> {
        // SAFETY: the driver writes one address, of device memory.
        let allocate = || unsafe {
            let create = |address| sys::cuMemAlloc_v2(address, bytes);
            self.context.own(&format!("allocating {bytes} bytes"), create, sys::cuMemFree_v2)
        };
        Ok(CudaBuffer { address: (bytes > 0).then(allocate).transpose()?, bytes })
    }

    fn pin(&self, bytes: usize) -> Result<CudaPinned, Error> {
        // SAFETY: the driver writes one address, of host memory.
        let address = unsafe {
            // No flags, since write-combined memory is slow to read.
            let create = |address| sys::cuMemHostAlloc(address, bytes, 0);
            self.context.own("pinning host memory", create, sys::cuMemFreeHost)?
        };
        Ok(CudaPinned { address, bytes })
    }

    fn zero(&self, buffer: &mut CudaBuffer, bytes: usize) -> Result<(), Error> {
        // SAFETY: the range lies in the buffer.
        check("clearing memory", unsafe {
            sys::cuMemsetD8Async(buffer.at(0, bytes), 0, bytes, self.compute.get())
        })
    }

    unsafe fn upload(
        &self,
        stream: Stream,
        from: &[u8],
        to: &mut CudaBuffer,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error> {
        let to = to.at(offset_bytes, from.len());
        // SAFETY: the range lies in the buffer, and the caller keeps `from` until the copy is over.
        check("uploading", unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.stream(stream))
        })?;
        self.record(stream, done)
    }

    unsafe fn download(
        &self,
        stream: Stream,
        to: &mut [u8],
        from: &CudaBuffer,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error> {
        let from = from.at(offset_bytes, to.len());
        // SAFETY: the range lies in the buffer, and the caller keeps `to` until the copy is over.
        check("downloading", unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.stream(stream))
        })?;
        self.record(stream, done)
    }

    fn event(&self) -> Result<Self::Event, Error> {
        // SAFETY: the driver writes one handle, which is an event. It keeps a destroyed event for as
        // long as queued work needs it.
        unsafe {
            let create = |event| sys::cuEventCreate(event, self.event_flags);
            self.context.own("creating an event", create, sys::cuEventDestroy_v2)
        }
    }

    fn record(&self, stream: Stream, event: &mut Self::Event) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        check("running the kernel", unsafe { sys::cuEventRecord(event.get(), self.stream(stream)) })
    }

    fn stream_wait(&self, stream: Stream, event: &Self::Event) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        check("running the kernel", unsafe {
            sys::cuStreamWaitEvent(self.stream(stream), event.get(), 0)
        })
    }

    fn wait(event: &Self::Event) -> Result<(), Error> {
        // SAFETY: the event is alive.
        check("running the kernel", unsafe { sys::cuEventSynchronize(event.get()) })
    }

    fn elapsed_s(start: &Self::Event, end: &Self::Event) -> f64 {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let mut time_ms = 0.0;
        // SAFETY: this is the documented signature, and the driver writes one number. It is looked up
        // here since `cudarc` would call a version that drivers before 12.8 lack.
        unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime");
            let _ = elapsed.map(|elapsed| elapsed(&raw mut time_ms, start.get(), end.get()));
        }
        f64::from(time_ms).max(0.0) / 1e3
    }

    fn load(&self, source: &str) -> Result<Self::Module, Error> {
        // The driver reads the image as ELF structures, so it must be aligned.
        let image: Vec<u64> = bytemuck::pod_collect_to_vec(&self.nvrtc.compile(source)?);
        // SAFETY: the image is a whole cubin, which the driver copies. It writes one module's handle.
        unsafe {
            let create = |module| sys::cuModuleLoadData(module, image.as_ptr().cast());
            self.context.own("loading the kernel", create, sys::cuModuleUnload).map(Arc::new)
        }
    }

    fn function(
        &self,
        module: &Self::Module,
        name: &str,
    ) -> Result<(CudaFunction, LaunchLimits), Error> {
        let doing = format!("finding {name}");
        let name =
            CString::new(name).map_err(|_| Error::failure("a kernel's name holds a NUL byte"))?;
        // SAFETY: the module is loaded, and the name ends with a NUL.
        let find = |found| unsafe { sys::cuModuleGetFunction(found, module.get(), name.as_ptr()) };
        let handle = fetch(&doing, null_mut(), find)?;
        let threads = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        // SAFETY: the driver writes one number.
        let ask = |value| unsafe { sys::cuFuncGetAttribute(value, threads, handle) };
        let count =
            |name| discovery::attribute(self.context.device, name).map(|value| value as usize);
        let limits = LaunchLimits {
            group_threads_max: fetch("querying the kernel", 0, ask)? as usize,
            groups_max: count(Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
            group_array_bytes_max: usize::MAX,
            filling_threads: FILLING_WAVES
                * count(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                * count(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            parameters_max: usize::MAX,
        };
        Ok((CudaFunction { handle, _module: Arc::clone(module) }, limits))
    }

    fn launch(
        &self,
        function: &CudaFunction,
        grid: LaunchGrid,
        arguments: &[LaunchArgument<'_, Self>],
    ) -> Result<(), Error> {
        let value = |argument: &LaunchArgument<'_, Self>| match *argument {
            LaunchArgument::Buffer(buffer) => buffer.at(0, 0),
            LaunchArgument::Part(buffer, offset_bytes, bytes) => buffer.at(offset_bytes, bytes),
            LaunchArgument::Count(count) => count as u64,
            // The driver reads a `float` from the first four bytes.
            LaunchArgument::Number(number) => number.to_bits().into(),
        };
        let mut values: Vec<u64> = arguments.iter().map(value).collect();
        let pointers = values.iter_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // With the null, a kernel that declares too many parameters gets an error and no wild pointer.
        let mut pointers: Vec<_> = pointers.chain([null_mut()]).collect();
        let (groups, threads) = (grid.groups as u32, grid.group_threads as u32);
        // SAFETY: the driver copies the values before it returns. Each has 8 bytes, which no
        // documented parameter exceeds. The kernel can reach device memory only.
        #[rustfmt::skip]
        let result = unsafe {
            sys::cuLaunchKernel(
                function.handle, groups, 1, 1, threads, 1, 1, 0, self.compute.get(),
                pointers.as_mut_ptr(), null_mut(),
            )
        };
        check("launching the kernel", result)
    }

    fn load_blas(&mut self) {
        self.cublas = Cublas::find(self.compute.get());
        if self.cublas.is_none() {
            eprintln!(
                "warning: cuBLAS was not found, so products are slower; load the CUDA module"
            );
        }
    }

    fn set_precision(&mut self, precision: Precision) -> Result<(), Error> {
        let capability = discovery::capability(self.context.device)?;
        match (precision, &self.cublas) {
            (Precision::Tf32, _) if capability < TF32_CAPABILITY => Err(lacks_tf32(&format!(
                "that needs sm_{TF32_CAPABILITY} or later, and this one is sm_{capability}"
            ))),
            (Precision::Tf32, None) => Err(lacks_tf32("that needs cuBLAS, which was not found")),
            (Precision::F32, None) => Ok(()),
            (_, Some(cublas)) => cublas.set_precision(precision),
        }
    }

    fn multiply(&self, gemm: &Gemm<'_, Self>) -> Result<bool, Error> {
        let Some(cublas) = &self.cublas else { return Ok(false) };
        let locate = |operand: &Operand<'_, Self>, rows: usize, columns: usize| DeviceMatrix {
            address: operand.buffer.at(operand.offset_bytes, rows * columns * size_of::<f32>()),
            rows,
            columns,
            is_transposed: operand.is_transposed,
        };
        let &Gemm { m, n, k, adds, .. } = gemm;
        let (left, right) = (locate(&gemm.left, m, k), locate(&gemm.right, k, n));
        // SAFETY: each matrix has just been found to lie in its buffer.
        let taken = unsafe { cublas.multiply(locate(&gemm.result, m, n), left, right, adds) };
        // cuBLAS has no status for a lost context, but any call of the driver reports that.
        taken.or_else(|error| self.free_bytes().and(Err(error)))
    }
}
