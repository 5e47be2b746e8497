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

    fn has_one_round(&self) -> bool {
        true
    }

    fn resident_item_bytes(&self) -> Option<usize> {
        self.atoms.first().map(size_of_val)
    }

    fn launch(&self, outputs: usize) -> Launch {
        let row_points = self.params.row_points as usize;
        let squares = (outputs / row_points).div_ceil(SIDE) * row_points.div_ceil(SIDE);
        Launch::new(squares, SIDE * SIDE / ROWS).copied()
    }
}
