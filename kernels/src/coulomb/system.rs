//! The atoms and the grid in the form that the CPU and GPU kernels share.
//!
//! `|q|/r` is `1/√s` with `s = r²/q²`, and `s` is a part that depends on the point's row plus a
//! part that depends on its place in the row. So a kernel tabulates both parts, and is left with
//! one addition and one reciprocal square root for each pair.

use bytemuck::{Pod, Zeroable};

use super::grid::Grid;
use super::pqr::Atom;

/// Atoms that are summed in `f32` before the sum joins the `f64` output. More would let the
/// rounding come near the promised error.
pub const BLOCK_ATOMS: usize = 128;
/// The rows whose sums a kernel holds in registers.
pub const ROWS: usize = 8;
/// A point nearer to an atom than this, in Å, counts as this far away.
pub const DISTANCE_MIN: f32 = 0.1;
/// A charge below this part of the largest counts as zero, since `s` would overflow.
const CHARGE_PART_MIN: f64 = 1e-12;

/// `--reproducible` takes `1/√s` from operations that round alike everywhere: an integer seed
/// `e`, for which `t = s·e²` lies in 0.75..0.84375, times the minimax cubic for `1/√t` there.
/// The relative error is under 6e-7.
pub const SEED_MAGIC: u32 = 0x5f20_0000;
/// The cubic is `CUBIC_LEAD * ((v * v + c[1]) * v + c[2])`, with `v = t + c[0]`.
pub const CUBIC: [f32; 3] = [-1.115_367_4, 0.708_319_1, -1.355_981_6];
pub const CUBIC_LEAD: f32 = -0.694_116_83;

/// The grid. `kernel.c` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    pub spacing: [f32; 3],
    /// The rows in a plane.
    pub plane_rows: u32,
    /// The points in a row.
    pub row_points: u32,
    pub is_reproducible: u32,
    padding: [u32; 2],
}

/// An atom. `kernel.c` has the same layout.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PackedAtom {
    /// The position in grid steps is `whole + rest`. Taking `whole` from a point's index is
    /// exact, so a distance keeps its digits wherever the molecule lies.
    pub whole: [f32; 3],
    /// The largest charge over this one, without the sign.
    pub weight: f32,
    pub rest: [f32; 3],
    /// The atoms from this one on that share its sign, with that sign. Positive charges come
    /// first, then negative ones, then those that are zero, for which this is 0.
    pub run: i32,
}

/// The job's input, and what the master must know about it.
pub struct Packed {
    pub bytes: Vec<u8>,
    /// Sums are in this charge over an ångström.
    pub unit_charge: f64,
    pub granule: usize,
    pub bound: f64,
}

pub fn pack(atoms: &[Atom], grid: &Grid, is_reproducible: bool) -> Packed {
    // An axis of one point may move to the front without changing the order of the outputs.
    // Then a slice or a line still has long rows.
    let mut axes = [0, 1, 2];
    axes.sort_by_key(|axis| grid.counts[*axis] > 1);
    let [planes, plane_rows, row_points] = axes.map(|axis| grid.counts[axis]);
    let params = Params {
        spacing: axes.map(|axis| grid.spacing[axis] as f32),
        plane_rows: plane_rows as u32,
        row_points: row_points as u32,
        is_reproducible: is_reproducible.into(),
        padding: [0; 2],
    };
    let mut bytes = Vec::with_capacity(size_of::<Params>() + atoms.len() * size_of::<PackedAtom>());
    bytes.extend(bytemuck::bytes_of(&params));

    let unit_charge = atoms.iter().fold(0.0, |most, atom| atom.charge.abs().max(most));
    let least = CHARGE_PART_MIN * unit_charge;
    let sign_of = |atom: &Atom| i32::from(atom.charge > least) - i32::from(atom.charge < -least);
    let mut charge_sum = 0.0;
    for sign in [1, -1, 0] {
        let run = || atoms.iter().filter(|atom| sign_of(atom) == sign);
        for (atom, left) in run().zip((1..=run().count() as i32).rev()) {
            let steps = axes.map(|a| (atom.position[a] - grid.origin[a]) / grid.spacing[a]);
            let whole = steps.map(|steps| steps.round() as f32);
            // A tiny rest would give subnormal squares, which some GPUs flush to zero.
            let rest = [0, 1, 2].map(|axis| (steps[axis] - f64::from(whole[axis])) as f32);
            let rest = rest.map(|rest| if rest.abs() < 1e-9 { 0.0 } else { rest });
            let weight = if sign == 0 { 1.0 } else { unit_charge / atom.charge.abs() };
            charge_sum += weight.recip();
            let packed = PackedAtom { whole, weight: weight as f32, rest, run: sign * left };
            bytes.extend(bytemuck::bytes_of(&packed));
        }
    }
    let granule = ROWS.min(planes * plane_rows) * row_points;
    Packed { bytes, unit_charge, granule, bound: 1.01 * charge_sum / f64::from(DISTANCE_MIN) }
}

/// The job's input as a worker sees it.
pub struct System<'a> {
    pub params: &'a Params,
    pub atoms: &'a [PackedAtom],
}

impl<'a> System<'a> {
    pub fn unpack(bytes: &'a [u8]) -> Self {
        let (params, atoms) = bytes.split_at(size_of::<Params>());
        Self { params: bytemuck::from_bytes(params), atoms: bytemuck::cast_slice(atoms) }
    }
}

/// The charged atoms in blocks, with a block cut in two where the sign changes.
pub fn runs(atoms: &[PackedAtom]) -> impl Iterator<Item = &[PackedAtom]> {
    let halves = atoms.chunks(BLOCK_ATOMS).flat_map(|block| {
        let (positive, others) = block.split_at(block.len().min(block[0].run.max(0) as usize));
        let negative = others.first().map_or(0, |atom| (-atom.run).max(0) as usize);
        [positive, &others[..others.len().min(negative)]]
    });
    halves.filter(|run| !run.is_empty())
}
