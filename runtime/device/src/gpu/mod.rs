//! The GPU device, the same for CUDA and OpenCL above a small table of operations.

mod cuda;
pub(crate) mod inventory;
mod opencl;

use std::ops::Range;

use hetrun_core::{Chunk, Layout, cut};

use self::inventory::{Api, Gpu};
use crate::progress::Slicer;
use crate::{Device, GpuKernel, Launch, Partial, Progress};

/// The name of the kernel in every GPU source.
const ENTRY: &str = "add_items";
/// How long one launch should take.
const LAUNCH_S: f64 = 0.1;
/// The most blocks of items in one launch, which bounds its upload.
const LAUNCH_BLOCKS: usize = 256;
/// Sums are downloaded this many at a time, so the host needs no second copy of the output.
const DOWNLOAD_OUTPUTS: usize = 1 << 20;

/// What differs between CUDA and OpenCL. A backend owns a compiled kernel, its parameters and a
/// buffer of 8-byte sums. Its operations take effect in the order of the calls.
trait Backend {
    /// Makes the buffer `count` sums long at least, and zeroes that many.
    fn clear_sums(&mut self, count: usize) -> Result<(), String>;
    /// Copies the items to the device for the launches that follow.
    fn upload_items(&mut self, bytes: &[u8]) -> Result<(), String>;
    /// Runs the kernel, and returns when it has finished.
    fn run(&mut self, launch: Launch, sizes: Sizes) -> Result<(), String>;
    /// Copies sums to the host, from index `first` of the buffer on.
    fn download_sums(&mut self, first: usize, sums: &mut [i64]) -> Result<(), String>;
}

/// The kernel's `first_output`, `output_count` and `item_count` arguments.
type Sizes = [i64; 3];

/// Compiles `kernel` for `gpu` and returns the device that runs it.
pub fn open_gpu<'a>(
    gpu: &Gpu,
    kernel: &'a dyn GpuKernel,
    layout: Layout,
) -> Result<Box<dyn Device + 'a>, String> {
    let source = full_source(kernel, &layout);
    let backend: Box<dyn Backend> = match gpu.api {
        Api::Cuda => Box::new(cuda::Cuda::open(gpu.ordinal, &source, kernel.params())?),
        Api::OpenCl => Box::new(opencl::OpenCl::open(gpu.ordinal, &source, kernel.params())?),
    };
    let granule = layout.shape.granule_outputs;
    let window_outputs = (gpu.sum_capacity() / granule).max(1) * granule;
    let slicer = Slicer::new(LAUNCH_S, layout.shape.block_items, LAUNCH_BLOCKS);
    Ok(Box::new(GpuDevice { backend, kernel, layout, slicer, window_outputs, resident: None }))
}

/// Compiles `kernel` with NVRTC for a compute capability, which needs no GPU and no driver.
pub fn compile_for_cuda(
    kernel: &dyn GpuKernel,
    layout: &Layout,
    capability: (i32, i32),
) -> Result<Vec<u8>, String> {
    cuda::compile(&full_source(kernel, layout), capability)
}

fn full_source(kernel: &dyn GpuKernel, layout: &Layout) -> String {
    let mut source = format!("#define REPRODUCIBLE {}\n", u8::from(layout.reproducible));
    if let Some(fixed) = layout.fixed_point() {
        // Both are powers of two, which hexadecimal literals give exactly.
        let (limit, scale) = (fixed.limit().log2().round(), -fixed.quantum().log2().round());
        source += &format!("#define SUM_LIMIT 0x1p{limit}f\n#define SUM_SCALE 0x1p{scale}f\n");
    }
    source + include_str!("prelude.h") + &kernel.source()
}

struct GpuDevice<'a> {
    backend: Box<dyn Backend>,
    kernel: &'a dyn GpuKernel,
    layout: Layout,
    slicer: Slicer,
    /// The most outputs that the device holds at once: whole granules.
    window_outputs: usize,
    /// The outputs whose sums are in device memory, and in no partial yet.
    resident: Option<Range<usize>>,
}

impl Device for GpuDevice<'_> {
    fn add(
        &mut self,
        chunk: &Chunk,
        partial: &mut Partial<'_>,
        progress: &Progress,
    ) -> Result<(), String> {
        for outputs in cut(chunk.outputs.clone(), self.window_outputs) {
            if self.resident.as_ref() != Some(&outputs) {
                self.hand_over(partial)?;
                self.backend.clear_sums(outputs.len())?;
                self.resident = Some(outputs.clone());
            }
            let window = Chunk { items: chunk.items.clone(), outputs: outputs.clone() };
            self.slicer.run(window, progress, |items| {
                let sizes = [outputs.start, outputs.len(), items.len()].map(|size| size as i64);
                self.backend.upload_items(self.kernel.items(items))?;
                self.backend.run(self.kernel.launch(outputs.len()), sizes)
            })?;
        }
        Ok(())
    }

    fn discard(&mut self) {
        self.resident = None;
    }

    fn hand_over(&mut self, partial: &mut Partial<'_>) -> Result<(), String> {
        let Some(outputs) = self.resident.take() else {
            return Ok(());
        };
        let value = |raw: i64| match self.layout.fixed_point() {
            Some(_) if raw == i64::MIN => f64::NAN,
            Some(fixed) => raw as f64 * fixed.quantum(),
            None => f64::from_bits(raw as u64),
        };
        let mut staging = vec![0; DOWNLOAD_OUTPUTS.min(outputs.len())];
        let mut section = partial.section(outputs.clone());
        while let Some(part) = section.take_front(DOWNLOAD_OUTPUTS) {
            let staging = &mut staging[..part.outputs().len()];
            self.backend.download_sums(part.outputs().start - outputs.start, staging)?;
            part.open().iter_mut().zip(staging).for_each(|(sum, raw)| *sum += value(*raw));
        }
        Ok(())
    }
}
