//! Made-up inputs for every app, since the machine may have no data and no Python.

use std::fmt::Write;
use std::fs;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::machine::Machine;
use crate::outcome::Outcome;

/// Position and charge, in a cube of 80 Å, with the three decimals that a PQR file has.
pub fn atoms(count: usize) -> Vec<[f64; 4]> {
    let mut random = SmallRng::seed_from_u64(1);
    let mut draw = |range| f64::from(random.random_range::<i32, _>(range)) / 1000.0;
    (0..count)
        .map(|_| [draw(0..80_000), draw(0..80_000), draw(0..80_000), draw(-800..800)])
        .collect()
}

pub fn pqr(atoms: &[[f64; 4]]) -> String {
    let line = |[x, y, z, charge]: &[f64; 4]| {
        format!("ATOM 1 C ALA 1 {x:.3} {y:.3} {z:.3} {charge:.3} 1.700\n")
    };
    atoms.iter().map(line).collect()
}

fn csv(rows: &[[f64; 4]]) -> String {
    rows.iter().fold(String::new(), |mut text, [a, b, c, d]| {
        let _ = writeln!(text, "{a},{b},{c},{d}");
        text
    })
}

/// Stacked noise, on a grid of so many traces along x and y: big-endian IEEE samples, 4 ms and 25 m apart.
pub fn segy([along, across]: [i32; 2], samples: u16) -> Vec<u8> {
    let (mut random, mut bytes) = (SmallRng::seed_from_u64(2), vec![0; 3600]);
    let put = |header: &mut [u8], byte: usize, value: &[u8]| {
        header[byte - 1..][..value.len()].copy_from_slice(value)
    };
    for (byte, value) in [(3217, 4000), (3221, samples), (3225, 5), (3255, 1)] {
        put(&mut bytes, byte, &u16::to_be_bytes(value));
    }
    for trace in 0..along * across {
        let mut header = [0; 240];
        for (byte, value) in [(29, 1), (71, 1), (115, samples), (117, 4000)] {
            put(&mut header, byte, &u16::to_be_bytes(value));
        }
        for byte in [73, 81, 181] {
            put(&mut header, byte, &(1000 + 25 * (trace / across)).to_be_bytes());
            put(&mut header, byte + 4, &(25 * (trace % across)).to_be_bytes());
        }
        bytes.extend(header);
        bytes.extend((0..samples).flat_map(|_| random.random_range(-1.0..1.0_f32).to_be_bytes()));
    }
    bytes
}

pub fn write_all(machine: &Machine) -> Outcome {
    let files: [(&str, Vec<u8>); 8] = [
        ("few.pqr", pqr(&atoms(300)).into()),
        ("short.sgy", segy([30, 1], 100)),
        ("atoms.pqr", pqr(&atoms(machine.size(20_000, 600))).into()),
        ("points.csv", csv(&atoms(machine.size(200_000, 2000))).into()),
        ("few.csv", csv(&atoms(machine.size(500, 60))).into()),
        ("line.sgy", segy([machine.size(2000, 30), 1], machine.size(1000, 100))),
        ("debye.c", include_str!("../../../../examples/kernels/debye.c").into()),
        ("pair_distances.c", include_str!("../../../../examples/kernels/pair_distances.c").into()),
    ];
    Ok(files.iter().try_for_each(|(name, bytes)| fs::write(machine.path(name), bytes))?)
}
