//! The CPU kernel. `system` explains the tables.
//!
//! For each run of atoms it tabulates their part of `s` along a strip of the rows, and then for
//! each eight rows their other part. The inner loop holds a vector of sums for each of those rows
//! and walks the atoms.
//!
//! A pair costs an addition, an estimate, and a Newton step that is fused with the sum: three
//! operations on the multipliers, which set the limit. The estimate competes for the same ports.
//! So where the atoms are far from the rows, three rows of the eight start their Newton step from
//! the sum of their neighbours' estimates, which takes only an adder.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hetrun::Tile;

use super::system::{
    BLOCK_ATOMS, CUBIC, CUBIC_LEAD, DISTANCE_MIN, PackedAtom, Params, ROWS, SEED_MAGIC, runs,
};
use crate::simd::{Isa, LANES_MAX, Lanes, Vectorised};

/// The points of a row that are tabulated at once: 128 KiB, which stays in the L2 cache.
const STRIP_POINTS: usize = 256;
/// Atoms that share one choice of inner loop.
const GROUP_ATOMS: usize = 16;
/// The rows that may take their estimate from their neighbours. Theirs is always twice `1/√s`,
/// which makes their sums eight times too large.
const IS_DOUBLED: [bool; ROWS] = [false, true, false, false, true, false, true, false];
/// From this many row spacings on, the neighbours' estimates are off by under 1/40² more than
/// the hardware's. The Newton step leaves 1.6e-6 of that at worst.
const FAR_ROWS: f32 = 40.0;

/// How near a group of atoms comes to eight rows.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// Some point may be nearer than the least distance.
    Touching,
    Near,
    Far,
}

type PerAtom = [f32; BLOCK_ATOMS];

/// One thread's tables.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Tables {
    /// The part of `s` along the row: for each vector of the strip, a vector for each atom.
    along: [[f32; BLOCK_ATOMS * LANES_MAX]; STRIP_POINTS / LANES_MAX],
    /// The part of `s` across the rows.
    across: [PerAtom; ROWS],
    /// The atoms' first two axes: their position, and their weight times the spacing.
    whole: [PerAtom; 2],
    rest: [PerAtom; 2],
    step: [PerAtom; 2],
    /// `s` at the least distance, and where the atom starts to be far.
    floor: PerAtom,
    far: PerAtom,
    sums: [[f32; STRIP_POINTS]; ROWS],
}

thread_local! {
    static TABLES: RefCell<Box<Tables>> = RefCell::new(bytemuck::zeroed_box());
}

/// Adds the potential of `atoms` to `tile`, which holds whole rows.
pub fn add(isa: Isa, params: &Params, atoms: &[PackedAtom], tile: &mut Tile<'_>) {
    TABLES.with_borrow_mut(|tables| match params.is_reproducible {
        0 => isa.run(Task::<false> { params, atoms, tile, tables }),
        _ => isa.run(Task::<true> { params, atoms, tile, tables }),
    });
}

struct Task<'a, 'b, const REPRODUCIBLE: bool> {
    params: &'a Params,
    atoms: &'a [PackedAtom],
    tile: &'a mut Tile<'b>,
    tables: &'a mut Tables,
}

impl<const REPRODUCIBLE: bool> Vectorised for Task<'_, '_, REPRODUCIBLE> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { params, atoms, tile, tables } = self;
        let row_points = params.row_points as usize;
        let rows = tile.outputs().start / row_points..tile.outputs().end / row_points;
        for first_point in (0..row_points).step_by(STRIP_POINTS) {
            let points = STRIP_POINTS.min(row_points - first_point);
            let vectors = points.div_ceil(V::COUNT);
            for run in runs(atoms) {
                tables.load_atoms(params, run);
                tables.tabulate_along::<V>(params, run, first_point, vectors);
                let sign = run[0].run.signum() as f32;
                for first_row in rows.clone().step_by(ROWS) {
                    let reaches = tables.tabulate_across(params, run.len(), first_row);
                    for vector in 0..vectors {
                        tables.sum::<V, REPRODUCIBLE>(vector, run.len(), &reaches, sign);
                    }
                    for (row, sums) in (first_row..rows.end).zip(&tables.sums) {
                        tile.add(row * row_points + first_point, &sums[..points]);
                    }
                }
            }
        }
    }
}

impl Tables {
    #[inline(always)]
    fn load_atoms(&mut self, params: &Params, run: &[PackedAtom]) {
        let far = DISTANCE_MIN.max(FAR_ROWS * params.spacing[1]);
        for index in 0..run.len().next_multiple_of(GROUP_ATOMS) {
            // The last atom fills its group. The copies count toward the group's reach only.
            let atom = &run[index.min(run.len() - 1)];
            for axis in 0..2 {
                self.whole[axis][index] = atom.whole[axis];
                self.rest[axis][index] = atom.rest[axis];
                self.step[axis][index] = atom.weight * params.spacing[axis];
            }
            self.floor[index] = square(atom.weight * DISTANCE_MIN);
            self.far[index] = square(atom.weight * far);
        }
    }

    #[inline(always)]
    fn tabulate_along<V: Lanes>(
        &mut self,
        params: &Params,
        run: &[PackedAtom],
        first_point: usize,
        vectors: usize,
    ) {
        let tables = self.along.as_flattened_mut().chunks_exact_mut(BLOCK_ATOMS * V::COUNT);
        let lanes: [f32; LANES_MAX] = std::array::from_fn(|lane| lane as f32);
        for (vector, table) in tables.take(vectors).enumerate() {
            let points = V::load(&lanes).add(V::splat((first_point + vector * V::COUNT) as f32));
            for (atom, entry) in run.iter().zip(table.chunks_exact_mut(V::COUNT)) {
                let steps = points.add(V::splat(-atom.whole[2])).add(V::splat(-atom.rest[2]));
                let offset = steps.mul(V::splat(atom.weight * params.spacing[2]));
                offset.mul(offset).store(entry);
            }
        }
    }

    /// Also returns the reach of each group.
    #[inline(always)]
    fn tabulate_across(
        &mut self,
        params: &Params,
        atoms: usize,
        first_row: usize,
    ) -> [Reach; BLOCK_ATOMS / GROUP_ATOMS] {
        let plane_rows = params.plane_rows as usize;
        let (mut plane, mut row) = (first_row / plane_rows, first_row % plane_rows);
        // Rows of two planes are not neighbours.
        let apart = if row + ROWS <= plane_rows { Reach::Far } else { Reach::Near };
        let count = atoms.next_multiple_of(GROUP_ATOMS).min(BLOCK_ATOMS);
        let mut least = [f32::INFINITY; BLOCK_ATOMS];
        for across in &mut self.across {
            let (x, y) = (plane as f32, row as f32);
            for atom in 0..count {
                let dx = (x - self.whole[0][atom] - self.rest[0][atom]) * self.step[0][atom];
                let dy = (y - self.whole[1][atom] - self.rest[1][atom]) * self.step[1][atom];
                across[atom] = square(dx) + square(dy);
                least[atom] = if across[atom] < least[atom] { across[atom] } else { least[atom] };
            }
            (plane, row) = if row + 1 == plane_rows { (plane + 1, 0) } else { (plane, row + 1) };
        }
        let mut reaches = [apart; BLOCK_ATOMS / GROUP_ATOMS];
        for (group, reach) in reaches.iter_mut().enumerate().take(count / GROUP_ATOMS) {
            let (mut is_near, mut is_touching) = (false, false);
            for atom in (0..GROUP_ATOMS).map(|atom| group * GROUP_ATOMS + atom) {
                is_near |= least[atom] < self.far[atom];
                is_touching |= least[atom] < self.floor[atom];
            }
            if is_near {
                *reach = if is_touching { Reach::Touching } else { Reach::Near };
            }
        }
        reaches
    }

    /// Sums the run over one vector of the strip, in each of the eight rows.
    #[inline(always)]
    fn sum<V: Lanes, const REPRODUCIBLE: bool>(
        &mut self,
        vector: usize,
        atoms: usize,
        reaches: &[Reach],
        sign: f32,
    ) {
        let length = BLOCK_ATOMS * V::COUNT;
        let along = &self.along.as_flattened()[vector * length..][..length];
        let mut sums = [V::splat(0.0); ROWS];
        let mut first = 0;
        for alike in reaches.chunk_by(|a, b| a == b) {
            let span = first..atoms.min(first + alike.len() * GROUP_ATOMS).min(BLOCK_ATOMS);
            first = span.end;
            sums = match alike[0] {
                Reach::Touching => {
                    self.add_atoms::<V, REPRODUCIBLE>(sums, along, span, Reach::Touching)
                }
                Reach::Near => self.add_atoms::<V, REPRODUCIBLE>(sums, along, span, Reach::Near),
                Reach::Far => self.add_atoms::<V, REPRODUCIBLE>(sums, along, span, Reach::Far),
            };
        }
        for row in 0..ROWS {
            let newton = if IS_DOUBLED[row] { 0.5 / 8.0 } else { 0.5 };
            let scale = V::splat(sign * if REPRODUCIBLE { CUBIC_LEAD } else { newton });
            sums[row].mul(scale).store(&mut self.sums[row][vector * V::COUNT..]);
        }
    }

    /// The inner loop. Each caller passes a constant `reach`, and so gets a loop of its own.
    #[inline(always)]
    fn add_atoms<V: Lanes, const REPRODUCIBLE: bool>(
        &self,
        mut sums: [V; ROWS],
        along: &[f32],
        atoms: Range<usize>,
        reach: Reach,
    ) -> [V; ROWS] {
        for atom in atoms {
            let mut s = [V::load(&along[atom * V::COUNT..]); ROWS];
            for (s, across) in s.iter_mut().zip(&self.across) {
                *s = s.add(V::splat(across[atom]));
                if reach == Reach::Touching {
                    *s = s.max(V::splat(self.floor[atom]));
                }
            }
            for row in 0..ROWS {
                sums[row] = match REPRODUCIBLE {
                    true => add_reproducibly(sums[row], s[row]),
                    false => add_quickly(sums[row], &s, row, reach),
                };
            }
        }
        sums
    }
}

/// Adds `2/√s[row]`, or eight times that in a doubled row.
#[inline(always)]
fn add_quickly<V: Lanes>(sum: V, s: &[V; ROWS], row: usize, reach: Reach) -> V {
    // The compiler takes each estimate once, however many rows ask for it.
    let (estimate, three) = match (IS_DOUBLED[row], reach) {
        (false, _) => (s[row].rsqrt_estimate(), 3.0),
        (true, Reach::Far) => (s[row - 1].rsqrt_estimate().add(s[row + 1].rsqrt_estimate()), 12.0),
        (true, _) => (s[row].rsqrt_estimate().add(s[row].rsqrt_estimate()), 12.0),
    };
    estimate.mul_add(s[row].mul(estimate).neg_mul_add(estimate, V::splat(three)), sum)
}

/// Adds `1/√s` over `CUBIC_LEAD`, by the same operations as `kernel.c`.
#[inline(always)]
fn add_reproducibly<V: Lanes>(sum: V, s: V) -> V {
    let seed = s.rsqrt_seed(SEED_MAGIC);
    let t = s.mul(seed).mul(seed);
    let cubic = t.add(V::splat(CUBIC[0])).fused_mul_add(t, V::splat(CUBIC[1]));
    seed.fused_mul_add(cubic.fused_mul_add(t, V::splat(CUBIC[2])), sum)
}

#[inline(always)]
fn square(value: f32) -> f32 {
    value * value
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::super::grid::Grid;
    use super::super::pqr::Atom;
    use super::super::system::{System, pack};
    use super::*;

    /// The plain sum at each point, with the sum of the terms' magnitudes.
    fn reference(atoms: &[Atom], grid: &Grid) -> Vec<(f64, f64)> {
        let [_, ny, nz] = grid.counts;
        let at = |point: usize| {
            let index = [point / (ny * nz), point / nz % ny, point % nz];
            atoms.iter().fold((0.0, 0.0), |(sum, size), atom| {
                let offset = |a: usize| {
                    grid.origin[a] + index[a] as f64 * grid.spacing[a] - atom.position[a]
                };
                let term = atom.charge / offset(0).hypot(offset(1)).hypot(offset(2)).max(0.1);
                (sum + term, size + term.abs())
            })
        };
        (0..grid.points()).map(at).collect()
    }

    fn computed(isa: Isa, atoms: &[Atom], grid: &Grid, is_reproducible: bool) -> Vec<f64> {
        let packed = pack(atoms, grid, is_reproducible);
        let aligned: Vec<u32> = bytemuck::pod_collect_to_vec(&packed.bytes);
        let system = System::unpack(bytemuck::cast_slice(&aligned));
        let mut sums = vec![0.0; grid.points()];
        for (index, tile) in sums.chunks_mut(3 * packed.granule).enumerate() {
            add(isa, system.params, system.atoms, &mut Tile::new(index * 3 * packed.granule, tile));
        }
        sums.iter().map(|sum| sum * packed.unit_charge).collect()
    }

    fn check(atoms: &[Atom], grid: &Grid) {
        let expected = reference(atoms, grid);
        let portable = computed(*Isa::available().last().unwrap(), atoms, grid, true);
        for isa in Isa::available() {
            assert!(computed(isa, atoms, grid, true) == portable, "the bits differ on {grid}");
            for values in [&portable, &computed(isa, atoms, grid, false)] {
                for (value, (exact, size)) in values.iter().zip(&expected) {
                    assert!(
                        (value - exact).abs() <= 2.5e-6 * size,
                        "{value} for {exact} on {grid}"
                    );
                }
            }
        }
    }

    #[test]
    fn one_atom_is_right_at_every_distance() {
        let grid = Grid { origin: [-1.0, -50.0, -3.0], spacing: [0.5; 3], counts: [5, 200, 17] };
        check(&[Atom { position: [0.0; 3], charge: -0.4 }], &grid);
        check(&[Atom { position: [0.03, 0.21, 0.07], charge: 1.0 }], &grid);
    }

    #[test]
    fn molecules_are_right_on_odd_grids_anywhere() {
        let rng = &mut SmallRng::seed_from_u64(1);
        let shapes = [[3, 61, 19], [1, 1, 700], [40, 1, 1], [9, 11, 1], [2, 3, 300], [1, 1, 1]];
        for (counts, shift) in shapes.into_iter().zip([0.0, 1e3, -9e5].into_iter().cycle()) {
            let mut atom = |index: usize| Atom {
                position: [(); 3].map(|()| shift + rng.random_range(0.0..4.0)),
                charge: [0.0, 1e-30, 1e-11, 1.0, 1.0][index % 5] * rng.random_range(-2.0..2.0),
            };
            let atoms: Vec<Atom> = (0..600).map(&mut atom).collect();
            check(&atoms, &Grid { origin: [shift; 3], spacing: [0.7, 0.3515625, 0.13], counts });
        }
    }
}
