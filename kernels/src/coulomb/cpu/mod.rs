//! The CPU kernel: cuts a tile into patches whose tables stay in cache, and walks them.
//!
//! For each run of atoms it tabulates their part of `s` along a strip of the rows, and then for
//! each *band* of eight rows their other part. `system` explains the parts, `tables` fills them
//! in, and `loops` sums one vector's width of a band in registers.

mod loops;
mod tables;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hetrun::Tile;

use self::tables::{STRIP_POINTS, Tables};
use super::system::{PackedAtom, Params, ROWS, runs};
use crate::ranges::cut;
use crate::simd::{Isa, Lanes, Vectorised};

/// The rows that are staged at once.
const PATCH_ROWS: usize = 512;
/// The runs whose sums are added in `f32` before they join the tile, which costs more.
const STAGED_RUNS: usize = 16;

/// The sums of a patch, in the order in which the inner loops produce them: by eight rows, then
/// by vector, then by row. They are zero between calls.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Staging([[f32; ROWS * STRIP_POINTS]; PATCH_ROWS / ROWS]);

thread_local! {
    static MEMORY: RefCell<(Box<Tables>, Box<Staging>)> =
        RefCell::new((bytemuck::zeroed_box(), bytemuck::zeroed_box()));
}

/// Adds the potential of `atoms` to `tile`, which holds whole rows.
pub fn add(isa: Isa, params: &Params, atoms: &[PackedAtom], tile: &mut Tile<'_>) {
    let row_points = params.row_points as usize;
    let tile_rows = tile.outputs().start / row_points..tile.outputs().end / row_points;
    MEMORY.with_borrow_mut(|(tables, staging)| {
        for rows in cut(tile_rows, PATCH_ROWS) {
            for points in cut(0..row_points, STRIP_POINTS) {
                let patch = Patch { params, rows: rows.clone(), points };
                match params.is_reproducible {
                    0 => isa.run(Task::<false> { patch, atoms, tile, tables, staging }),
                    _ => isa.run(Task::<true> { patch, atoms, tile, tables, staging }),
                }
            }
        }
    });
}

/// The part of a tile that one set of tables serves: a strip of some rows.
struct Patch<'a> {
    params: &'a Params,
    rows: Range<usize>,
    points: Range<usize>,
}

struct Task<'a, 'b, const REPRODUCIBLE: bool> {
    patch: Patch<'a>,
    atoms: &'a [PackedAtom],
    tile: &'a mut Tile<'b>,
    tables: &'a mut Tables,
    staging: &'a mut Staging,
}

impl<const REPRODUCIBLE: bool> Vectorised for Task<'_, '_, REPRODUCIBLE> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { patch, atoms, tile, tables, staging } = self;
        let staging = staging.0.as_flattened_mut();
        let vectors = patch.points.len().div_ceil(V::COUNT);
        let mut runs = runs(atoms).enumerate().peekable();
        while let Some((index, run)) = runs.next() {
            tables.tabulate_along::<V>(patch.params, run, patch.points.start, vectors);
            let sign = V::splat(run[0].run.signum() as f32);
            let bands = staging.chunks_exact_mut(vectors * ROWS * V::COUNT);
            for (first_row, band) in patch.rows.clone().step_by(ROWS).zip(bands) {
                tables.tabulate_across::<V, REPRODUCIBLE>(patch.params, first_row);
                for (vector, staged) in band.chunks_exact_mut(ROWS * V::COUNT).enumerate() {
                    let sums = match REPRODUCIBLE {
                        true => loops::sum_reproducibly::<V>(tables, vector),
                        false => loops::sum_quickly::<V>(tables, vector),
                    };
                    for (sum, staged) in sums.iter().zip(staged.chunks_exact_mut(V::COUNT)) {
                        sum.mul_add(sign, V::load(staged)).store(staged);
                    }
                }
            }
            if REPRODUCIBLE || (index + 1) % STAGED_RUNS == 0 || runs.peek().is_none() {
                patch.unstage::<V>(staging, tile);
            }
        }
    }
}

impl Patch<'_> {
    /// Moves the staged sums to the tile.
    #[inline(always)]
    fn unstage<V: Lanes>(&self, staging: &mut [f32], tile: &mut Tile<'_>) {
        let length = self.points.len().div_ceil(V::COUNT) * ROWS * V::COUNT;
        let mut line = [0.0; STRIP_POINTS];
        for (rows, band) in cut(self.rows.clone(), ROWS).zip(staging.chunks_exact_mut(length)) {
            for (index, row) in rows.enumerate() {
                let vectors = band.chunks_exact(ROWS * V::COUNT);
                for (staged, lanes) in vectors.zip(line.chunks_exact_mut(V::COUNT)) {
                    V::load(&staged[index * V::COUNT..]).store(lanes);
                }
                let first = row * self.params.row_points as usize + self.points.start;
                tile.add(first, &line[..self.points.len()]);
            }
            band.fill(0.0);
        }
    }
}
