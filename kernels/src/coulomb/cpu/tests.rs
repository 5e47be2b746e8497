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
            let offset =
                |a: usize| grid.origin[a] + index[a] as f64 * grid.spacing[a] - atom.position[a];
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
                assert!((value - exact).abs() <= 3.5e-6 * size, "{value} for {exact} on {grid}");
            }
        }
    }
}

#[test]
fn one_atom_is_right_at_every_distance() {
    let grid = Grid { origin: [-1.0, -250.0, -3.0], spacing: [0.5; 3], counts: [4, 601, 250] };
    check(&[Atom { position: [0.0; 3], charge: -0.4 }], &grid);
    check(&[Atom { position: [0.03, 0.21, 0.07], charge: 1.0 }], &grid);
}

#[test]
fn a_block_of_equal_terms_keeps_within_the_promised_error() {
    let grid = Grid { origin: [40.0, -50.0, -3.0], spacing: [0.5; 3], counts: [2, 200, 200] };
    let atom = Atom { position: [0.1; 3], charge: 1.0 };
    for isa in Isa::available() {
        let values = computed(isa, &[atom; 128], &grid, false);
        for (value, (exact, _)) in values.iter().zip(reference(&[atom], &grid)) {
            assert!((value / (128.0 * exact) - 1.0).abs() < 7e-6, "{value} for 128 x {exact}");
        }
    }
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
