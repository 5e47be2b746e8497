//! The tables that the inner loops read, and which loop each atom needs.

use bytemuck::{Pod, Zeroable};

use crate::coulomb::system::{BLOCK_ATOMS, DISTANCE_MIN, PackedAtom, Params, ROWS};
use crate::simd::{LANES_MAX, Lanes};

/// The points of a row that are tabulated at once: 128 KiB, which stays in the L2 cache.
pub const STRIP_POINTS: usize = 256;
/// The most by which an estimate that two rows share may be off. A Newton step leaves 1.5 times
/// the square of that: the term comes out too small by 5e-6 at most.
pub const SHARED_ERROR_MAX: f32 = 1.825e-3;
/// The fewest lanes of any vector.
const LANES_MIN: usize = 4;

/// A bit for each atom of a run.
pub type AtomSet = u128;
type PerAtom = [f32; BLOCK_ATOMS];

/// One thread's tables, for one run of atoms, one strip and one band.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Tables {
    /// The part of `s` along the row: for each vector of the strip, a vector for each atom.
    along: [[f32; BLOCK_ATOMS * LANES_MAX]; STRIP_POINTS / LANES_MAX],
    /// The least lane of each of those vectors.
    along_least: [PerAtom; STRIP_POINTS / LANES_MIN],
    /// The part of `s` across the rows.
    pub across: [PerAtom; ROWS],
    /// For each two rows, the mean of their parts, and by how much the second exceeds it.
    pub mean: [PerAtom; ROWS / 2],
    pub excess: [PerAtom; ROWS / 2],
    /// The part along the row beyond which each two rows may share an estimate.
    sharing_from: PerAtom,
    /// `s` at the least distance.
    pub floor: PerAtom,
    /// For each axis: the atoms' position, and their weight times the spacing.
    whole: [PerAtom; 3],
    rest: [PerAtom; 3],
    step: [PerAtom; 3],
    /// The atoms of the run.
    pub atoms: AtomSet,
    /// Those that may be nearer than the least distance to some point of the band.
    pub touching: AtomSet,
    padding: [AtomSet; 2],
}

impl Tables {
    /// Takes up a run of atoms, and tabulates `vectors` of a row from `first_point` on.
    #[inline(always)]
    pub fn tabulate_along<V: Lanes>(
        &mut self,
        params: &Params,
        run: &[PackedAtom],
        first_point: usize,
        vectors: usize,
    ) {
        self.atoms = AtomSet::MAX >> (BLOCK_ATOMS - run.len());
        for (index, atom) in (0..BLOCK_ATOMS).zip(run) {
            for axis in 0..3 {
                self.whole[axis][index] = atom.whole[axis];
                self.rest[axis][index] = atom.rest[axis];
                self.step[axis][index] = atom.weight * params.spacing[axis];
            }
            self.floor[index] = (atom.weight * DISTANCE_MIN) * (atom.weight * DISTANCE_MIN);
        }
        let lanes: [f32; LANES_MAX] = std::array::from_fn(|lane| lane as f32);
        for vector in 0..vectors {
            let first = (first_point + vector * V::COUNT) as f32;
            let points = V::load(&lanes).add(V::splat(first));
            let table = &mut self.along.as_flattened_mut()[vector * BLOCK_ATOMS * V::COUNT..];
            for (atom, entry) in
                (0..run.len().min(BLOCK_ATOMS)).zip(table.chunks_exact_mut(V::COUNT))
            {
                let steps =
                    points.sub(V::splat(self.whole[2][atom])).sub(V::splat(self.rest[2][atom]));
                square(steps.mul(V::splat(self.step[2][atom]))).store(entry);
            }
            let (low, high) = (V::splat(first), V::splat(first + (V::COUNT - 1) as f32));
            for atom in (0..BLOCK_ATOMS / V::COUNT).map(|index| index * V::COUNT) {
                let nearest =
                    self.steps(2, atom, low).max(V::splat(0.0).min(self.steps(2, atom, high)));
                let least = square(nearest.mul(V::load(&self.step[2][atom..])));
                least.store(&mut self.along_least[vector][atom..]);
            }
        }
    }

    /// Tabulates the band that starts at `first_row`.
    #[inline(always)]
    pub fn tabulate_across<V: Lanes, const REPRODUCIBLE: bool>(
        &mut self,
        params: &Params,
        first_row: usize,
    ) {
        let plane_rows = params.plane_rows as usize;
        let (mut plane, mut row) =
            ((first_row / plane_rows) as u32, (first_row % plane_rows) as u32);
        let is_one_plane = row as usize + ROWS <= plane_rows;
        let mut indices = [(0.0, 0.0); ROWS];
        for index in &mut indices {
            *index = (plane as f32, row as f32);
            (plane, row) =
                if row + 1 == params.plane_rows { (plane + 1, 0) } else { (plane, row + 1) };
        }
        self.touching = 0;
        for atom in (0..BLOCK_ATOMS / V::COUNT).map(|index| index * V::COUNT) {
            let mut parts = [self.part::<V>(0, atom, indices[0].0); ROWS];
            let mut least = V::splat(f32::MAX);
            for (index, (plane, row)) in indices.into_iter().enumerate() {
                let to_plane = if is_one_plane { parts[index] } else { self.part(0, atom, plane) };
                parts[index] = to_plane.add(self.part(1, atom, row));
                parts[index].store(&mut self.across[index][atom..]);
                least = least.min(parts[index]);
            }
            self.touching |= AtomSet::from(least.below(V::load(&self.floor[atom..]))) << atom;
            if !REPRODUCIBLE {
                self.tabulate_twos(atom, &parts, least);
            }
        }
        self.touching &= self.atoms;
    }

    /// An estimate at the mean is off by `excess / 2s` for either row, besides its own error.
    #[inline(always)]
    fn tabulate_twos<V: Lanes>(&mut self, atom: usize, parts: &[V; ROWS], least: V) {
        let (mut low, mut high) = (V::splat(0.0), V::splat(0.0));
        for two in 0..ROWS / 2 {
            let excess = parts[2 * two + 1].sub(parts[2 * two]).mul(V::splat(0.5));
            excess.store(&mut self.excess[two][atom..]);
            parts[2 * two].add(excess).store(&mut self.mean[two][atom..]);
            (low, high) = (low.min(excess), high.max(excess));
        }
        let factor = V::splat(0.5 / (SHARED_ERROR_MAX - V::ESTIMATE_ERROR));
        let s_needed = high.max(V::splat(0.0).sub(low)).mul(factor);
        s_needed.sub(least).store(&mut self.sharing_from[atom..]);
    }

    /// The atoms for which each two rows may share an estimate, all over this vector.
    #[inline(always)]
    pub fn sharing<V: Lanes>(&self, vector: usize) -> AtomSet {
        let mut set = 0;
        for atom in (0..BLOCK_ATOMS / V::COUNT).map(|index| index * V::COUNT) {
            let least = V::load(&self.along_least[vector][atom..]);
            set |= AtomSet::from(V::load(&self.sharing_from[atom..]).below(least)) << atom;
        }
        set & self.atoms & !self.touching
    }

    /// One vector's part of `s` along the row, atom after atom.
    #[inline(always)]
    pub fn along<V: Lanes>(&self, vector: usize) -> &[f32] {
        &self.along.as_flattened()[vector * BLOCK_ATOMS * V::COUNT..][..BLOCK_ATOMS * V::COUNT]
    }

    /// The grid steps from a vector of atoms, starting with `atom`, to `index` on `axis`.
    #[inline(always)]
    fn steps<V: Lanes>(&self, axis: usize, atom: usize, index: V) -> V {
        index.sub(V::load(&self.whole[axis][atom..])).sub(V::load(&self.rest[axis][atom..]))
    }

    /// That axis's part of `s`, by the same operations as `kernel.c`.
    #[inline(always)]
    fn part<V: Lanes>(&self, axis: usize, atom: usize, index: f32) -> V {
        square(self.steps(axis, atom, V::splat(index)).mul(V::load(&self.step[axis][atom..])))
    }
}

#[inline(always)]
fn square<V: Lanes>(value: V) -> V {
    value.mul(value)
}
