//! The CPU kernel: one trace at a time, whose bank stays in the first-level cache while it is
//! added to every column of the tile.

mod loops;
mod vector;

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hetrun::{Error, Tile};

use self::loops::{Lookups, Pair, SPAN_SAMPLES};
use self::vector::Permuter;
use super::migration::Migration;
use super::operator::{BLOCK_TRACES, Operator, STRIP_SAMPLES, TAPER_SLOPE};
use super::survey::plane::{Point, extent};
use super::traces::{TraceGeometry, fill_bank};
use crate::simd::{Lanes, Vectorised};

/// Keeps vectors from straddling two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Strip([f32; STRIP_SAMPLES]);

thread_local! {
    /// The sums of a block for each column of a tile. They are zero between calls.
    static STAGING: RefCell<Vec<Strip>> = const { RefCell::new(Vec::new()) };
}

/// Adds `traces` to `tile`, which holds whole columns.
pub fn add(
    migration: &Migration<'_>,
    traces: Range<usize>,
    tile: &mut Tile<'_>,
) -> Result<(), Error> {
    let operator = &migration.operator;
    let samples = operator.counts[2];
    let columns = tile.outputs().start / samples..tile.outputs().end / samples;
    let strips = columns.len() * operator.depth.len() / STRIP_SAMPLES;
    // After an error or a panic the sums are not zero, so they are not put back.
    let mut staging = STAGING.take();
    staging.resize(strips.max(staging.len()), Strip::zeroed());
    let mut outcome = Ok(());
    let sums = bytemuck::cast_slice_mut(&mut staging[..strips]);
    migration.isa.run(Task { migration, traces, columns, sums, tile, outcome: &mut outcome });
    outcome.map(|()| STAGING.set(staging))
}

struct Task<'a, 'b> {
    migration: &'a Migration<'a>,
    traces: Range<usize>,
    columns: Range<usize>,
    sums: &'a mut [f32],
    tile: &'a mut Tile<'b>,
    outcome: &'a mut Result<(), Error>,
}

impl Vectorised for Task<'_, '_> {
    #[inline(always)]
    fn run<V: Lanes>(mut self) {
        let Operator { is_prestack, is_area, is_reproducible, .. } = self.migration.operator;
        *self.outcome = match (is_prestack, is_area, is_reproducible) {
            (false, false, false) => self.add::<V, false, false, false>(),
            (false, false, true) => self.add::<V, false, false, true>(),
            (false, true, false) => self.add::<V, false, true, false>(),
            (false, true, true) => self.add::<V, false, true, true>(),
            (true, false, false) => self.add::<V, true, false, false>(),
            (true, false, true) => self.add::<V, true, false, true>(),
            (true, true, false) => self.add::<V, true, true, false>(),
            (true, true, true) => self.add::<V, true, true, true>(),
        };
    }
}

impl Task<'_, '_> {
    #[inline(always)]
    fn add<V: Lanes, const PRESTACK: bool, const AREA: bool, const REPRODUCIBLE: bool>(
        &mut self,
    ) -> Result<(), Error> {
        let Migration { operator, traces, floors, .. } = self.migration;
        let (shape, length) = (operator.bank, operator.depth.len());
        let places: Vec<[f32; 2]> = self.columns.clone().map(|c| operator.place(c)).collect();
        let (mut bank, mut lookups) = (vec![0.0; shape.values()], Lookups::zeroed());
        let mut is_staged = vec![false; places.len()];
        let bounds = extent(places.iter().map(|place| place.map(f64::from)));
        let permuter = Permuter::<V>::new();
        for block in self.traces.clone().step_by(BLOCK_TRACES) {
            for trace in block..self.traces.end.min(block + BLOCK_TRACES) {
                let (geometry, mut has_bank) = (traces.geometry(trace, shape), false);
                if geometry.is_live == 0 || misses(operator, &geometry, bounds) {
                    continue;
                }
                for (index, sums) in self.sums.chunks_exact_mut(length).enumerate() {
                    let Some(pair) = pair(operator, &geometry, places[index]) else { continue };
                    let reached = floors.reached::<V>(operator, pair.squares, pair.shift);
                    if reached.is_empty() {
                        continue;
                    }
                    if !std::mem::replace(&mut has_bank, true) {
                        fill_bank(
                            shape,
                            &traces.filter_once::<V>(trace, &operator.taps)?,
                            &mut bank,
                        );
                    }
                    is_staged[index] = true;
                    for start in reached.clone().step_by(SPAN_SAMPLES) {
                        let span = start..reached.end.min(start + SPAN_SAMPLES);
                        let sums = &mut sums[span.clone()];
                        loops::locate::<V, PRESTACK, AREA, REPRODUCIBLE>(
                            operator,
                            &pair,
                            span,
                            &mut lookups,
                        );
                        let stride = shape.stride();
                        loops::fetch::<V, REPRODUCIBLE>(
                            permuter,
                            &bank,
                            stride,
                            &mut lookups,
                            sums,
                        );
                    }
                }
            }
            let samples = operator.counts[2];
            for (index, sums) in self.sums.chunks_exact_mut(length).enumerate() {
                if std::mem::take(&mut is_staged[index]) {
                    self.tile.add((self.columns.start + index) * samples, &sums[..samples]);
                    sums.fill(0.0);
                }
            }
        }
        Ok(())
    }
}

/// Whether a rectangle lies outside a trace's aperture, by more than `pair` can be off.
#[inline(always)]
fn misses(operator: &Operator, geometry: &TraceGeometry, [low, high]: [Point; 2]) -> bool {
    let [u, v] = [0, 1].map(|axis| {
        let (source, receiver) =
            (f64::from(geometry.source[axis]), f64::from(geometry.receiver[axis]));
        let middle = 0.5 * (source + receiver);
        let gap = (low[axis] - middle).max(middle - high[axis]);
        (gap - 1e-6 * (source - receiver).abs()).max(0.0)
    });
    (u * u + v * v) * f64::from(operator.aperture_factor) > 1.001
}

/// `None` outside the aperture. `gpu/kernel.c` has the same operations.
#[inline(always)]
fn pair(operator: &Operator, geometry: &TraceGeometry, [u, v]: [f32; 2]) -> Option<Pair> {
    let [su, sv] = [u - geometry.source[0], v - geometry.source[1]];
    let [ru, rv] = [u - geometry.receiver[0], v - geometry.receiver[1]];
    let [mu, mv] = [0.5 * (su + ru), 0.5 * (sv + rv)];
    let inside = (1.0 - (mu * mu + mv * mv) * operator.aperture_factor) * TAPER_SLOPE;
    let ([du, dv], x) = (operator.sides, inside.min(1.0));
    (inside > 0.0).then_some(Pair {
        squares: [su * su + sv * sv, ru * ru + rv * rv],
        parts: [[su * du, sv * dv], [ru * du, rv * dv]],
        shift: geometry.shift,
        taper: x * x * (3.0 - 2.0 * x),
    })
}
