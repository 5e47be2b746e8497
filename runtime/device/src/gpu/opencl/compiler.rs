//! Builds a source with the OpenCL driver's own compiler.

use hetrun_core::Error;
use opencl3::context::Context;
use opencl3::device::{CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, Device};
use opencl3::program::Program;

use crate::cache::cached;
use crate::gpu::arithmetic::Arithmetic;
use crate::gpu::source::shows_compiler_log;

/// The program from the cache on disk if the driver accepts that, and else from `source`.
pub(super) fn build(context: &Context, device: Device, source: &str) -> Result<Program, Error> {
    let can_round =
        device.single_fp_config().unwrap_or(0) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
    let arithmetic = match Arithmetic::of(source) {
        Arithmetic::Fast => "-cl-unsafe-math-optimizations",
        // OpenCL otherwise allows a division of floats to be 2.5 ulp off.
        _ if can_round => "-cl-fp32-correctly-rounded-divide-sqrt",
        _ => "",
    };
    let from_source = || {
        // Warnings would go to the job's stderr, once for each worker.
        let options = format!("{arithmetic}{}", if shows_compiler_log() { "" } else { " -w" });
        let built = Program::create_and_build_from_source(context, source, &options);
        built.map_err(|log| {
            Error::unsupported(format!("OpenCL cannot compile the kernel:\n{}", log.trim()))
        })
    };
    if shows_compiler_log() {
        let log = |program: &Program| program.get_build_log(device.id()).unwrap_or_default();
        return from_source().inspect(|program| eprintln!("OpenCL:\n{}", log(program)));
    }
    let settings =
        format!("OpenCL {:?}", [device.name(), device.version(), device.driver_version()]);
    let mut fresh = None;
    let binary = cached(&[settings.as_bytes(), source.as_bytes()], || {
        let binaries = fresh.insert(from_source()?).get_binaries();
        Ok::<_, Error>(binaries.ok().and_then(|mut all| all.pop()).unwrap_or_default())
    })?;
    let stored = || Program::create_and_build_from_binary(context, &[&binary], arithmetic).ok();
    fresh.or_else(stored).map_or_else(from_source, Ok)
}
