//! Asks the OpenCL drivers what they have. Nothing here creates a context.

use hetrun_core::Error;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, Device};
use opencl3::error_codes::ClError;
use opencl3::platform::{Platform, get_platforms};

use super::status::failed;
use crate::gpu::identity::{Api, Gpu};

/// The devices of all platforms, in the loader's order.
pub(super) fn all_devices() -> Result<Vec<Device>, Error> {
    let platforms = get_platforms().map_err(|_| Error::failure("no OpenCL driver was found"))?;
    let ids = platforms.iter().flat_map(|p| p.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    Ok(ids.map(Device::new).collect())
}

/// Every OpenCL device, CPUs included.
pub(crate) fn list() -> Result<Vec<Gpu>, Error> {
    let devices = all_devices()?.into_iter().enumerate();
    devices.map(|(ordinal, d)| describe(ordinal, &d).map_err(failed("querying a device"))).collect()
}

fn describe(ordinal: usize, device: &Device) -> Result<Gpu, ClError> {
    let extensions = device.extensions()?;
    let has = |name| extensions.split_whitespace().any(|extension| extension == name);
    let pci = if has("cl_khr_pci_bus_info") {
        device.pcibusinfokhr_intel().ok().map(|at| [at.pci_domain, at.pci_bus, at.pci_device])
    } else if has("cl_nv_device_attribute_query") {
        // The slot number also holds the function, in its lowest three bits.
        let address = device.pci_bus_id_nv().ok().zip(device.pci_slot_id_nv().ok());
        address.map(|(bus, slot)| [0, bus, slot >> 3])
    } else {
        None
    };
    let is_usable = device.available()? && device.compiler_available()?;
    Ok(Gpu {
        platform: Platform::new(device.platform()?).name()?,
        is_cpu: device.dev_type()? & CL_DEVICE_TYPE_CPU != 0,
        vendor: device.vendor_id()?,
        uuid: has("cl_khr_device_uuid").then(|| device.uuid_khr().ok()).flatten(),
        pci,
        buffer_bytes: device.max_mem_alloc_size()?,
        problem: (!is_usable).then(|| "its driver reports it or its compiler unavailable".into()),
        ..Gpu::new(Api::OpenCl, ordinal, device.name()?.trim().into())
    })
}
