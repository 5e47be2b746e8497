//! Runs the plain CUDA kernels of `bench/peers/coulomb.cu`, through the driver alone.

use std::ffi::{CStr, c_void};
use std::ptr::{from_mut, null_mut};
use std::time::Instant;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use crate::outcome::Outcome;

/// As in the source.
pub const THREADS: usize = 128;
const POINTS: usize = 8;

/// What the kernels gave.
pub struct Timing {
    pub map: Vec<f32>,
    pub map_s: f64,
    /// For as many reciprocal square roots as the map has pairs.
    pub limit_s: f64,
}

/// Maps `points` cubed on the GPU with this ordinal, and lets go of the GPU.
pub fn run(ordinal: usize, atoms: &[[f32; 4]], points: usize, mut spacing: f32) -> Outcome<Timing> {
    let (mut device, mut context, mut module, mut version) = (0, null_mut(), null_mut(), 0);
    let (mut out, mut on_device, mut map) = (0, 0, vec![0.0_f32; points.pow(3)]);
    // SAFETY: each call gets handles that the ones before it gave, and buffers of the lengths that it
    // is told. The arguments match the kernels' signature.
    unsafe {
        sys::cuDeviceGet(&raw mut device, ordinal as i32).result()?;
        sys::cuDriverGetVersion(&raw mut version).result()?;
        let attribute = |name| cudarc::driver::result::device::get_attribute(device, name);
        let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let cubin = hetrun_device::compile_for_cuda(
            include_str!("../../../../bench/peers/coulomb.cu"),
            capability,
            version,
        )?;
        sys::cuDevicePrimaryCtxRetain(&raw mut context, device).result()?;
        sys::cuCtxSetCurrent(context).result()?;
        sys::cuModuleLoadData(&raw mut module, cubin.as_ptr().cast()).result()?;
        sys::cuMemAlloc_v2(&raw mut out, size_of_val(&map[..])).result()?;
        sys::cuMemAlloc_v2(&raw mut on_device, size_of_val(atoms)).result()?;
        sys::cuMemcpyHtoD_v2(on_device, atoms.as_ptr().cast(), size_of_val(atoms)).result()?;
        let (mut count, mut side) = (atoms.len() as i32, points as i32);
        let mut arguments: [*mut c_void; 5] = [
            from_mut(&mut out).cast(),
            from_mut(&mut on_device).cast(),
            from_mut(&mut count).cast(),
            from_mut(&mut side).cast(),
            from_mut(&mut spacing).cast(),
        ];
        let groups = (map.len() / POINTS).div_ceil(THREADS) as u32;
        let mut time = |name: &CStr| {
            let mut function = null_mut();
            sys::cuModuleGetFunction(&raw mut function, module, name.as_ptr()).result()?;
            let started = Instant::now();
            sys::cuLaunchKernel(
                function,
                groups,
                1,
                1,
                THREADS as u32,
                1,
                1,
                0,
                null_mut(),
                arguments.as_mut_ptr(),
                null_mut(),
            )
            .result()?;
            sys::cuCtxSynchronize().result().map(|()| started.elapsed().as_secs_f64())
        };
        // The first launch brings the card's clock up.
        let (limit_s, map_s) = (time(c"limit")?.min(time(c"limit")?), time(c"map")?);
        sys::cuMemcpyDtoH_v2(map.as_mut_ptr().cast(), out, size_of_val(&map[..])).result()?;
        sys::cuDevicePrimaryCtxRelease_v2(device).result()?;
        Ok(Timing { map, map_s, limit_s })
    }
}
