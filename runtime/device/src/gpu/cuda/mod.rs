//! CUDA through the driver API, which is loaded at run time.

mod cublas;
mod discovery;
mod libraries;
mod nvrtc;
mod streams;

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use hetrun_core::{Error, ErrorKind};

use self::discovery::attribute;
pub(super) use self::discovery::{NO_DRIVER, find_compiler, has_card, list};
pub(super) use self::nvrtc::Nvrtc;
pub(super) use self::streams::CudaStreams;
use super::backend::{Argument, Backend, Buffer, ENTRY, LANES};
use super::launch::{Grid, Limits};

/// How long to wait for a card in exclusive-process mode, which the last worker may still hold.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
/// Groups take unequal times, so a device is kept full by several times what it can hold at once.
const FILLING_WAVES: usize = 2;

fn check(doing: &str, result: CUresult) -> Result<(), Error> {
    result.result().map_err(|error| failure(doing, error.0))
}

fn failure(doing: &str, result: CUresult) -> Error {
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
fn fetch<T>(doing: &str, mut value: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T, Error> {
    check(doing, call(&raw mut value)).map(|()| value)
}

struct Lane {
    host: (*mut c_void, usize),
    uploaded: sys::CUevent,
    mark: sys::CUevent,
}

/// Every handle is null or belongs to `context`, and is given back when this is dropped.
pub(super) struct Cuda {
    device: sys::CUdevice,
    context: sys::CUcontext,
    nvrtc: Nvrtc,
    copy: sys::CUstream,
    compute: sys::CUstream,
    lanes: [Lane; LANES],
    buffers: [(sys::CUdeviceptr, usize); Buffer::COUNT],
    /// Every kernel that has been loaded, by its source. The last is the current one.
    modules: Vec<(String, sys::CUmodule)>,
    function: sys::CUfunction,
}

// SAFETY: the driver's handles belong to the context and to no thread, and have a single owner.
unsafe impl Send for Cuda {}

impl Cuda {
    pub(super) fn open(ordinal: usize) -> Result<Self, Error> {
        let device = discovery::device(ordinal)?;
        let nvrtc = find_compiler(ordinal)?;
        let lane = || Lane { host: (null_mut(), 0), uploaded: null_mut(), mark: null_mut() };
        let mut own = Self {
            device,
            context: retain_context(device)?,
            nvrtc,
            copy: null_mut(),
            compute: null_mut(),
            lanes: std::array::from_fn(|_| lane()),
            buffers: Default::default(),
            modules: Vec::new(),
            function: null_mut(),
        };
        own.enter()?;
        for stream in [&mut own.copy, &mut own.compute] {
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: the driver writes one handle.
            check("creating a stream", unsafe { sys::cuStreamCreate(stream, flags) })?;
        }
        for event in own.lanes.iter_mut().flat_map(|lane| [&mut lane.uploaded, &mut lane.mark]) {
            // A wait for any other kind of event spins a core.
            let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
                | sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: the driver writes one handle.
            check("creating an event", unsafe { sys::cuEventCreate(event, flags) })?;
        }
        Ok(own)
    }

    /// Compiles and loads `source`, unless it is loaded.
    fn module(&mut self, source: &str) -> Result<sys::CUmodule, Error> {
        const MODULES_MAX: usize = 32;
        let module = match self.modules.iter().position(|(known, _)| known == source) {
            Some(place) => self.modules.remove(place).1,
            None => {
                let cubin = self.nvrtc.compile(source)?;
                // The driver reads the image as ELF structures, so it must be aligned.
                let image: Vec<u64> = bytemuck::pod_collect_to_vec(&cubin);
                // SAFETY: the image is a whole cubin, which the driver copies.
                let load = |module| unsafe { sys::cuModuleLoadData(module, image.as_ptr().cast()) };
                fetch("loading the kernel", null_mut(), load)?
            }
        };
        self.modules.push((source.into(), module));
        if self.modules.len() > MODULES_MAX {
            // SAFETY: no launch is queued, and this module is not the current one.
            unsafe { sys::cuModuleUnload(self.modules.remove(0).1) };
        }
        Ok(module)
    }

    fn function(
        &self,
        module: sys::CUmodule,
        name: &str,
    ) -> Result<(sys::CUfunction, Limits), Error> {
        let doing = format!("finding {name}");
        let name =
            CString::new(name).map_err(|_| Error::failure("a kernel's name holds a NUL byte"))?;
        // SAFETY: the module is loaded, and the name ends with a NUL.
        let find = |function| unsafe { sys::cuModuleGetFunction(function, module, name.as_ptr()) };
        let function = fetch(&doing, null_mut(), find)?;
        let threads = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        // SAFETY: the driver writes one number.
        let ask = |value| unsafe { sys::cuFuncGetAttribute(value, threads, function) };
        let count = |name| attribute(self.device, name).map(|value| value as usize);
        Ok((
            function,
            Limits {
                group_threads_max: fetch("querying the kernel", 0, ask)? as usize,
                groups_max: count(Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                filling_threads: FILLING_WAVES
                    * count(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                    * count(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            },
        ))
    }

    fn launch_function(
        &self,
        function: sys::CUfunction,
        grid: Grid,
        mut values: Vec<u64>,
    ) -> Result<(), Error> {
        // A kernel that declares too many arguments then gets an error, and no wild pointer.
        let pointers = values.iter_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let mut pointers: Vec<_> = pointers.chain([null_mut()]).collect();
        let (groups, threads) = (grid.groups as u32, grid.group_threads as u32);
        // SAFETY: the driver copies the arguments before it returns. Each has 8 bytes, which no
        // documented parameter exceeds. The kernel can reach device memory only.
        check("launching the kernel", unsafe {
            let arguments = pointers.as_mut_ptr();
            sys::cuLaunchKernel(
                function,
                groups,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.compute,
                arguments,
                null_mut(),
            )
        })
    }

    /// The address of `bytes` in the buffer and in the lane's host memory, which both must have.
    fn ends(&self, lane: usize, buffer: Buffer, offset: usize, bytes: usize) -> (u64, *mut c_void) {
        let ((address, length), (host, host_length)) =
            (self.buffers[buffer.index()], self.lanes[lane].host);
        assert!(offset + bytes <= length && bytes <= host_length, "a copy exceeds its buffers");
        (address + offset as u64, host)
    }
}

/// The primary context, which a program that uses CUDA itself shares.
fn retain_context(device: sys::CUdevice) -> Result<sys::CUcontext, Error> {
    let (started, mut context) = (Instant::now(), null_mut());
    loop {
        // SAFETY: the driver writes one handle.
        match unsafe { sys::cuDevicePrimaryCtxRetain(&raw mut context, device) } {
            CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE if started.elapsed() < BUSY_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(50));
            }
            CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => {
                return Err(Error::unsupported(format!(
                    "the GPU admits one process, and another has held it for {} s; see nvidia-smi",
                    BUSY_TIMEOUT.as_secs()
                )));
            }
            result => return check("creating a context", result).map(|()| context),
        }
    }
}

impl Backend for Cuda {
    fn enter(&mut self) -> Result<(), Error> {
        // SAFETY: the context is retained.
        check("choosing the context", unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    fn room_bytes(&mut self) -> Result<usize, Error> {
        // SAFETY: the driver writes two sizes.
        fetch("querying the memory", 0, |free| unsafe { sys::cuMemGetInfo_v2(free, &mut 0) })
    }

    fn load(&mut self, source: &str) -> Result<Limits, Error> {
        let module = self.module(source)?;
        let (function, limits) = self
            .function(module, ENTRY)
            .map_err(|error| error.with_kind(ErrorKind::Unsupported))?;
        self.function = function;
        Ok(limits)
    }

    fn reserve(&mut self, buffer: Buffer, bytes: usize) -> Result<(), Error> {
        let (held, bytes) = (&mut self.buffers[buffer.index()], bytes.max(1));
        if held.1 >= bytes {
            return Ok(());
        }
        // The old one is freed first: there may not be room for both.
        if let (address, 1..) = std::mem::take(held) {
            // SAFETY: no queued work uses it, and it has just been forgotten.
            check("freeing memory", unsafe { sys::cuMemFree_v2(address) })?;
        }
        // SAFETY: the driver writes one address.
        let allocate = |address| unsafe { sys::cuMemAlloc_v2(address, bytes) };
        *held = (fetch(&format!("allocating {bytes} bytes"), 0, allocate)?, bytes);
        Ok(())
    }

    fn host_memory(&mut self, lane: usize, bytes: usize) -> Result<&mut [u8], Error> {
        let held = &mut self.lanes[lane].host;
        if held.1 < bytes.max(1) {
            if let (address, 1..) = std::mem::replace(held, (null_mut(), 0)) {
                // SAFETY: no queued work uses it, and it has just been forgotten.
                check("freeing pinned memory", unsafe { sys::cuMemFreeHost(address) })?;
            }
            let bytes = bytes.max(1);
            // SAFETY: the driver writes one address. No flags: write-combined memory is slow to read.
            let allocate = |address| unsafe { sys::cuMemHostAlloc(address, bytes, 0) };
            *held = (fetch("pinning host memory", null_mut(), allocate)?, bytes);
        }
        // SAFETY: the memory is this long, and no queued work uses it.
        Ok(unsafe { std::slice::from_raw_parts_mut(held.0.cast(), bytes) })
    }

    fn upload(
        &mut self,
        lane: usize,
        to: Buffer,
        offset: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        let ((address, host), uploaded) =
            (self.ends(lane, to, offset, bytes), self.lanes[lane].uploaded);
        // SAFETY: both ends hold `bytes`, and stay until the lane's mark has been waited for.
        unsafe {
            check("uploading", sys::cuMemcpyHtoDAsync_v2(address, host, bytes, self.copy))?;
            check("uploading", sys::cuEventRecord(uploaded, self.copy))?;
            check("uploading", sys::cuStreamWaitEvent(self.compute, uploaded, 0))
        }
    }

    fn download(
        &mut self,
        lane: usize,
        from: Buffer,
        offset: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        let (address, host) = self.ends(lane, from, offset, bytes);
        // SAFETY: as for an upload.
        check("downloading", unsafe {
            sys::cuMemcpyDtoHAsync_v2(host, address, bytes, self.compute)
        })
    }

    fn clear_sums(&mut self, bytes: usize) -> Result<(), Error> {
        let (address, length) = self.buffers[Buffer::Sums.index()];
        assert!(bytes <= length, "a clearing exceeds its buffer");
        // SAFETY: the buffer holds `bytes`.
        check("clearing the sums", unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.compute) })
    }

    fn launch(&mut self, grid: Grid, arguments: &[Argument]) -> Result<(), Error> {
        let value = |argument: &Argument| match *argument {
            Argument::Memory(buffer) => self.buffers[buffer.index()].0,
            Argument::Count(count) => count as u64,
        };
        self.launch_function(self.function, grid, arguments.iter().map(value).collect())
    }

    fn mark(&mut self, lane: usize) -> Result<(), Error> {
        // SAFETY: both handles belong to the context.
        check("running the kernel", unsafe {
            sys::cuEventRecord(self.lanes[lane].mark, self.compute)
        })
    }

    fn wait(&mut self, lane: usize) -> Result<(), Error> {
        // SAFETY: the event belongs to the context.
        check("running the kernel", unsafe { sys::cuEventSynchronize(self.lanes[lane].mark) })
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.enter();
        // SAFETY: each handle is given back once, and no work is queued. After a sticky error these
        // calls fail, and the release of the context frees all.
        unsafe {
            for Lane { host, uploaded, mark } in &self.lanes {
                [*uploaded, *mark]
                    .iter()
                    .filter(|e| !e.is_null())
                    .for_each(|e| _ = sys::cuEventDestroy_v2(*e));
                (host.1 > 0).then(|| sys::cuMemFreeHost(host.0));
            }
            self.buffers
                .iter()
                .filter(|held| held.1 > 0)
                .for_each(|held| _ = sys::cuMemFree_v2(held.0));
            self.modules.iter().for_each(|(_, module)| _ = sys::cuModuleUnload(*module));
            [self.copy, self.compute]
                .iter()
                .filter(|s| !s.is_null())
                .for_each(|s| _ = sys::cuStreamDestroy_v2(*s));
            sys::cuCtxSetCurrent(null_mut());
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
