//! Asks the CUDA driver what it has. Nothing here creates a context.

use std::path::Path;

use cudarc::driver::result as driver;
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use hetrun_core::Error;

use super::nvrtc::{Nvrtc, old_driver};
use super::status::{check, failure, fetch};
use crate::gpu::identity::{Api, Gpu, NVIDIA};
use crate::host::sysfs;

/// The oldest driver that has every function used here.
const DRIVER_VERSION_MIN: i32 = 11040;

pub(crate) const NO_DRIVER: &str = "the driver library (libcuda.so.1) was not found; install NVIDIA's driver, or in a container \
     pass the GPUs in (--gpus all, --nv)";

/// Whether the node has an NVIDIA GPU, whatever its driver says.
pub(crate) fn has_card() -> bool {
    sysfs::cards(Path::new("/")).any(|card| card.vendor == NVIDIA && card.class.starts_with("0x03"))
}

/// Whether the driver's library is there, which says nothing of a GPU.
pub(crate) fn has_driver() -> bool {
    // SAFETY: this only opens the driver library, whose initialisers are safe to run.
    unsafe { sys::is_culib_present() }
}

fn driver_version() -> Result<i32, Error> {
    // SAFETY: the driver writes one number.
    fetch("asking for its version", 0, |version| unsafe { sys::cuDriverGetVersion(version) })
}

/// Tells whether the driver has any GPU.
fn start() -> Result<bool, Error> {
    if !has_driver() {
        return Err(Error::unsupported(NO_DRIVER));
    }
    // SAFETY: the library is there.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(false),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            return Err(Error::unsupported(
                "libcuda.so is the toolkit's stub; take its stubs folder off LD_LIBRARY_PATH",
            ));
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            return Err(Error::unsupported(
                "libcuda.so.1 does not match the kernel's driver; the node needs a restart",
            ));
        }
        result => check("starting the driver", result)?,
    }
    match driver_version()? {
        DRIVER_VERSION_MIN.. => Ok(true),
        old => Err(old_driver(old)),
    }
}

/// The GPUs that the driver shows, which is after `CUDA_VISIBLE_DEVICES`.
pub(crate) fn list() -> Result<Vec<Gpu>, Error> {
    if !start()? {
        return Ok(Vec::new());
    }
    // SAFETY: the driver writes one number.
    let count = fetch("counting GPUs", 0, |count| unsafe { sys::cuDeviceGetCount(count) })?;
    (0..count as usize).map(describe).collect()
}

pub(super) fn device(ordinal: usize) -> Result<CUdevice, Error> {
    start()?;
    // SAFETY: the driver writes one handle.
    fetch("finding the GPU", 0, |device| unsafe { sys::cuDeviceGet(device, ordinal as i32) })
}

pub(super) fn attribute(device: CUdevice, name: Attribute) -> Result<i32, Error> {
    // SAFETY: the driver checks the handle, and writes one number.
    fetch("querying a GPU", 0, |value| unsafe { sys::cuDeviceGetAttribute(value, name, device) })
}

/// As NVRTC writes it: 90 for 9.0.
pub(super) fn capability(device: CUdevice) -> Result<i32, Error> {
    Ok(10 * attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

/// The NVRTC that suits a GPU and its driver.
pub(crate) fn find_compiler(ordinal: usize) -> Result<Nvrtc, Error> {
    let capability = capability(device(ordinal)?)?;
    Nvrtc::find(driver_version()?, capability)
}

fn describe(ordinal: usize) -> Result<Gpu, Error> {
    let device = device(ordinal)?;
    let failed = |error: cudarc::driver::DriverError| failure("querying a GPU", error.0);
    let pci = [
        attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
        attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
    ];
    Ok(Gpu {
        uuid: Some(
            driver::device::get_uuid(device)
                .map_err(failed)?
                .bytes
                .map(|byte| byte.to_ne_bytes()[0]),
        ),
        pci: Some(pci.map(|number| number as u32)),
        // SAFETY: the handle came from the driver just now.
        buffer_bytes: unsafe { driver::device::total_mem(device) }.map_err(failed)? as u64,
        ..Gpu::new(Api::Cuda, ordinal, driver::device::get_name(device).map_err(failed)?)
    })
}
