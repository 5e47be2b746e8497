//! CUDA through the driver API and NVRTC, both loaded at run time.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUevent_flags, CUresult};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DriverError, LaunchConfig, PushKernelArg,
    result as driver,
};
use cudarc::nvrtc::{Ptx, result as nvrtc};

use super::inventory::{Api, Gpu};
use super::{Backend, ENTRY, Sizes};
use crate::Launch;

const NO_NVRTC: &str = "NVRTC (libnvrtc.so.12 or .13) was not found; load the CUDA module, or \
                        add the library's folder to LD_LIBRARY_PATH";

/// The GPUs that the driver shows, which is after `CUDA_VISIBLE_DEVICES`. Creates no context.
pub(super) fn list() -> Result<Vec<Gpu>, String> {
    // SAFETY: this only opens the driver library, whose initialisers are safe to run.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err("the driver library (libcuda.so.1) was not found".into());
    }
    match driver::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        other => other.map_err(failed("starting the driver"))?,
    }
    let count = driver::device::get_count().map_err(failed("counting GPUs"))?;
    (0..count).map(|ordinal| describe(ordinal).map_err(failed("querying a GPU"))).collect()
}

fn describe(ordinal: i32) -> Result<Gpu, DriverError> {
    let device = driver::device::get(ordinal)?;
    // SAFETY: the handle came from the driver just now.
    let attribute = |attribute| unsafe { driver::device::get_attribute(device, attribute) };
    let pci = [
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
    ];
    Ok(Gpu {
        uuid: Some(driver::device::get_uuid(device)?.bytes.map(|byte| byte.to_ne_bytes()[0])),
        pci: Some(pci.map(|number| number as u32)),
        // SAFETY: as above.
        buffer_bytes: unsafe { driver::device::total_mem(device) }? as u64,
        problem: (!has_nvrtc()).then(|| NO_NVRTC.into()),
        ..Gpu::new(Api::Cuda, ordinal as usize, driver::device::get_name(device)?)
    })
}

fn has_nvrtc() -> bool {
    // SAFETY: this only opens the library, whose initialisers are safe to run.
    unsafe { cudarc::nvrtc::sys::is_culib_present() }
}

/// Compiles to machine code and not to PTX, which a driver older than NVRTC would refuse.
pub(super) fn compile(source: &str, (major, minor): (i32, i32)) -> Result<Vec<u8>, String> {
    use cudarc::nvrtc::sys::{nvrtcGetCUBIN, nvrtcGetCUBINSize};

    if !has_nvrtc() {
        return Err(NO_NVRTC.into());
    }
    let source = CString::new(source).map_err(|_| "the GPU source holds a NUL byte")?;
    let options = [format!("-arch=sm_{major}{minor}"), "--fmad=false".into()];
    let program = nvrtc::create_program(&source, Some(c"kernel"))
        .map_err(|error| format!("NVRTC failed to start: {:?}", error.0))?;
    // SAFETY: `program` is valid until it is destroyed below, and its source outlives it. NVRTC
    // writes the number of bytes that it has just reported, and ends its log with a NUL.
    unsafe {
        let cubin = nvrtc::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0_u8; size];
            nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let cubin = cubin.map_err(|error| {
            let log = nvrtc::get_program_log(program).unwrap_or(vec![0]);
            let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
            format!("NVRTC cannot compile for sm_{major}{minor} ({:?}):\n{}", error.0, log.trim())
        });
        let _ = nvrtc::destroy_program(program);
        cubin
    }
}

fn failed(doing: &'static str) -> impl Fn(DriverError) -> String {
    move |error| format!("CUDA failed while {doing}: {:?}", error.0)
}

pub(super) struct Cuda {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    params: CudaSlice<u8>,
    items: CudaSlice<u8>,
    sums: CudaSlice<i64>,
}

impl Cuda {
    pub(super) fn open(ordinal: usize, source: &str, params: &[u8]) -> Result<Self, String> {
        let context = CudaContext::new(ordinal).map_err(failed("creating a context"))?;
        let capability = context.compute_capability().map_err(failed("querying the GPU"))?;
        let cubin = Ptx::from_binary(compile(source, capability)?);
        let module = context.load_module(cubin).map_err(failed("loading the kernel"))?;
        let function = module.load_function(ENTRY).map_err(failed("finding the kernel"))?;
        let stream = context.default_stream();
        let allocating = failed("allocating memory");
        // The driver refuses an empty allocation.
        let params = stream.clone_htod(&[params, &[0]].concat()).map_err(&allocating)?;
        let items = stream.alloc_zeros(1).map_err(&allocating)?;
        let sums = stream.alloc_zeros(1).map_err(&allocating)?;
        Ok(Self { stream, function, params, items, sums })
    }

    /// Sleeps until the stream is empty. Synchronising the stream itself would spin a core.
    fn wait(&self) -> Result<(), DriverError> {
        self.stream.record_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC))?.synchronize()
    }
}

impl Backend for Cuda {
    fn clear_sums(&mut self, count: usize) -> Result<(), String> {
        if self.sums.len() >= count {
            let mut sums = self.sums.slice_mut(..count);
            return self.stream.memset_zeros(&mut sums).map_err(failed("clearing the sums"));
        }
        // Free the old buffer first: there may not be room for both.
        for count in [1, count] {
            self.sums = self.stream.alloc_zeros(count).map_err(failed("allocating the sums"))?;
        }
        Ok(())
    }

    fn upload_items(&mut self, bytes: &[u8]) -> Result<(), String> {
        let uploading = failed("uploading items");
        if self.items.len() < bytes.len() {
            self.items = self.stream.alloc_zeros(bytes.len()).map_err(&uploading)?;
        }
        self.stream.memcpy_htod(bytes, &mut self.items.slice_mut(..bytes.len())).map_err(uploading)
    }

    fn run(&mut self, launch: Launch, sizes: Sizes) -> Result<(), String> {
        let dimension = |count: usize| {
            let count = i32::try_from(count).map_err(|_| format!("{launch:?} is too large"))?;
            Ok::<_, String>((count as u32, 1, 1))
        };
        let config = LaunchConfig {
            grid_dim: dimension(launch.groups)?,
            block_dim: dimension(launch.group_threads)?,
            shared_mem_bytes: 0,
        };
        let mut call = self.stream.launch_builder(&self.function);
        call.arg(&mut self.sums).arg(&self.params).arg(&self.items);
        call.arg(&sizes[0]).arg(&sizes[1]).arg(&sizes[2]);
        // SAFETY: the arguments match the documented signature of `add_items`, and the buffers
        // outlive the launch. The kernel can reach device memory only.
        unsafe { call.launch(config) }.map_err(failed("launching the kernel"))?;
        self.wait().map_err(failed("running the kernel"))
    }

    fn download_sums(&mut self, first: usize, sums: &mut [i64]) -> Result<(), String> {
        let source = self.sums.slice(first..first + sums.len());
        let copy = self.stream.memcpy_dtoh(&source, sums);
        copy.and_then(|()| self.wait()).map_err(failed("downloading the sums"))
    }
}
