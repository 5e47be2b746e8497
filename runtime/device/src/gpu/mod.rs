//! The GPU device, the same for CUDA and OpenCL above a small table of operations.

mod arithmetic;
mod backend;
mod cuda;
pub(crate) mod identity;
pub(crate) mod inventory;
mod launch;
mod layers;
mod opencl;
mod pipeline;
mod stopwatch;
pub(crate) mod visibility;

use hetrun_core::{Error, Join, Layout, Number, Reduction};

pub use self::arithmetic::Arithmetic;
use self::backend::Backend;
use self::identity::{Api, Gpu};
pub use self::launch::Launch;
use self::layers::GpuEngine;
use self::pipeline::Pipeline;
use crate::Device;
use crate::offload::SlowTier;
use crate::offload::engine::Engine;

/// Creates a context on `gpu`.
pub fn open_gpu(gpu: &Gpu) -> Result<Box<dyn Device>, Error> {
    let backend: Box<dyn Backend> = match gpu.api {
        Api::Cuda => stopwatch::timed(cuda::Cuda::open(gpu.ordinal)?),
        Api::OpenCl => stopwatch::timed(opencl::OpenCl::open(gpu.ordinal)?),
    };
    Ok(Box::new(Pipeline::new(backend, gpu.buffer_bytes as usize)))
}

/// The same for a model, whose layers it keeps in pinned memory if it `pins_layers`.
pub(crate) fn open_engine(
    gpu: &Gpu,
    weights: SlowTier,
    pins_layers: bool,
) -> Result<Box<dyn Engine>, Error> {
    Ok(match gpu.api {
        Api::Cuda => {
            Box::new(GpuEngine::new(cuda::CudaStreams::open(gpu.ordinal)?, weights, pins_layers))
        }
        Api::OpenCl => Box::new(GpuEngine::new(
            opencl::OpenClStreams::open(gpu.ordinal)?,
            weights,
            pins_layers,
        )),
    })
}

/// Compiles plain CUDA `source` to machine code for a compute capability, as hetrun's own kernels
/// are, for a driver of `driver_version`.
pub fn compile_for_cuda(
    source: &str,
    capability: i32,
    driver_version: i32,
) -> Result<Vec<u8>, Error> {
    cuda::Nvrtc::find(driver_version, capability)?.compile(source)
}

/// Whether the user wants to see what the compiler says about a kernel that it accepts.
fn shows_compiler_log() -> bool {
    std::env::var_os("HETRUN_COMPILER_LOG").is_some_and(|value| !value.is_empty())
}

/// A kernel's source behind the prelude, and the settings that the prelude reads.
fn full_source(source: &str, layout: &Layout, arithmetic: Arithmetic) -> String {
    let fold = layout.shape.fold;
    let flags = [
        ("REPRODUCIBLE", layout.reproducible.into()),
        ("ITEM_OUTPUTS", layout.shape.item_outputs),
        ("HETRUN_SIGNED", (fold.number == Number::Signed).into()),
        ("HETRUN_UNSIGNED", (fold.number == Number::Unsigned).into()),
        ("HETRUN_RANKED", (fold.join() == Join::MaxBits).into()),
        ("HETRUN_MIN", (fold.reduction == Reduction::Min).into()),
    ];
    let mut text: String =
        flags.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
    if let Some(fixed) = layout.fixed_point() {
        // Both are powers of two, which hexadecimal literals give exactly.
        let (limit, scale) = (fixed.limit().log2().round(), -fixed.quantum().log2().round());
        text += &format!("#define SUM_LIMIT 0x1p{limit}f\n#define SUM_SCALE 0x1p{scale}f\n");
    }
    arithmetic.heading() + &text + include_str!("prelude.h") + source
}
