//! The host's side of the GPU kernel in `kernel.c`.

use std::ops::Range;

use hetrun::{GpuKernel, Launch};

use super::system::{BLOCK_ATOMS, CUBIC, CUBIC_LEAD, DISTANCE_MIN, ROWS, SEED_MAGIC, System};

/// A group of threads covers a square of this many rows by this many points.
const SIDE: usize = 32;

impl GpuKernel for System<'_> {
    fn source(&self) -> String {
        let [c2, c1, c0] = CUBIC;
        // Rust prints the shortest digits that give the same `f32` again.
        format!(
            "#define SIDE {SIDE}\n#define ROWS {ROWS}\n#define BLOCK_ATOMS {BLOCK_ATOMS}\n\
             #define DISTANCE_MIN {DISTANCE_MIN:e}f\n#define SEED_MAGIC {SEED_MAGIC}u\n\
             #define CUBIC_2 ({c2:e}f)\n#define CUBIC_1 ({c1:e}f)\n#define CUBIC_0 ({c0:e}f)\n\
             #define CUBIC_LEAD ({CUBIC_LEAD:e}f)\n#line 1\n{}",
            include_str!("kernel.c")
        )
    }

    fn params(&self) -> &[u8] {
        bytemuck::bytes_of(self.params)
    }

    fn items(&self, items: Range<usize>) -> &[u8] {
        bytemuck::cast_slice(&self.atoms[items])
    }

    fn launch(&self, outputs: usize) -> Launch {
        let row_points = self.params.row_points as usize;
        let squares = (outputs / row_points).div_ceil(SIDE) * row_points.div_ceil(SIDE);
        Launch::new(squares, SIDE * SIDE / ROWS)
    }
}

#[cfg(test)]
mod tests {
    use hetrun_core::{Layout, Partition, Shape};

    use super::*;

    /// This shows that the source is valid CUDA. It runs nothing.
    #[test]
    #[ignore = "needs NVRTC, which scripts/test.sh installs"]
    fn nvrtc_compiles_the_kernel() {
        let system = System { params: &bytemuck::Zeroable::zeroed(), atoms: &[] };
        let shape =
            Shape { items: 1, outputs: 1, block_items: 1, granule_outputs: 1, bound: Some(9.0) };
        for (reproducible, capability) in [(false, (7, 0)), (false, (9, 0)), (true, (8, 0))] {
            let layout =
                Layout { shape, partition: Partition::Both, reproducible, chunk_items: None };
            let cubin = hetrun_device::compile_for_cuda(&system, &layout, capability).unwrap();
            assert!(cubin.starts_with(b"\x7fELF") && cubin.windows(9).any(|w| w == b"add_items"));
        }
    }
}
