//! The host's side of the GPU kernels: `prepare.c` filters the traces, and `kernel.c` sums them.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hetrun::{GpuKernel, Launch};

use super::migration::Migration;
use super::operator::{BLOCK_TRACES, Operator, ROUNDER, SEED_MAGIC, SEED_STEP, TAPER_SLOPE};
use super::traces::TraceGeometry;
use crate::simd::{Lanes, Vectorised};

/// A group has a warp of `LANES` threads for each of its columns, and a thread has `TIMES` samples.
const LANES: usize = 32;
const GROUP_COLUMNS: usize = 8;
const TIMES: usize = 4;
/// The threads that filter one trace.
const PREPARING_THREADS: usize = 128;
/// Beyond every midpoint, yet its square fits an `f32`.
const FAR: f32 = 1e18;

const SOURCE: &str = concat!(
    "#line 1 \"prepare.c\"\n",
    include_str!("prepare.c"),
    "#line 1 \"kernel.c\"\n",
    include_str!("kernel.c"),
);

/// What comes before the samples in a `RawTrace` of `prepare.c`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RawHeader {
    geometry: TraceGeometry,
    count: u32,
}

/// The kernel's `tables` argument.
pub fn tables(operator: &Operator) -> Vec<f32> {
    let Operator { depth, slowness, cosine, bend, taps, .. } = operator;
    [&depth[..], slowness, cosine, bend, taps].concat()
}

impl Migration<'_> {
    /// The size of a `RawTrace`.
    fn raw_bytes(&self) -> usize {
        let integers = self.traces.reader().layout.short_integers();
        let sample_bytes = integers.map_or(size_of::<f32>(), |integers| integers.bytes);
        let samples_bytes = self.operator.bank.samples * sample_bytes;
        size_of::<RawHeader>() + samples_bytes.next_multiple_of(align_of::<RawHeader>())
    }
}

impl GpuKernel for Migration<'_> {
    fn source(&self) -> String {
        let (operator, bank) = (&self.operator, self.operator.bank);
        let reader = self.traces.reader();
        let integers = reader.layout.short_integers().unwrap_or_default();
        let whole = [
            ("LANES", LANES),
            ("GROUP_COLUMNS", GROUP_COLUMNS),
            ("TIMES", TIMES),
            ("BLOCK_TRACES", BLOCK_TRACES),
            ("PRESTACK", operator.is_prestack.into()),
            ("AREA", operator.is_area.into()),
            ("COUNT_ACROSS", operator.counts[1]),
            ("SAMPLES", operator.counts[2]),
            ("PADDED_SAMPLES", operator.depth.len()),
            ("BANK_STRIDE", bank.stride()),
            ("BANK_VALUES", bank.values()),
            ("BANK_LEVELS", bank.levels as usize),
            ("BANK_MARGIN", bank.margin()),
            ("BANK_SAMPLES", bank.samples),
            ("PREPARING_THREADS", PREPARING_THREADS),
            ("TAPS", operator.taps.len()),
            ("TAPS_AT", self.gpu_tables.len() - operator.taps.len()),
            ("SAMPLE_BYTES", self.raw_bytes() - size_of::<RawHeader>()),
            ("INTEGER_BYTES", integers.bytes),
            ("IS_SIGNED", integers.is_signed.into()),
            ("IS_BIG_ENDIAN", integers.is_big_endian.into()),
            ("SEED_MAGIC", SEED_MAGIC as usize),
        ];
        let real = [
            ("SPACING_U", operator.spacing[0]),
            ("SPACING_V", operator.spacing[1]),
            ("SIDE_U", operator.sides[0]),
            ("SIDE_V", operator.sides[1]),
            ("APERTURE_FACTOR", operator.aperture_factor),
            ("TAPER_SLOPE", TAPER_SLOPE),
            ("BANK_LAST", bank.last() as f32),
            ("WIDTH_MAX", bank.width_max()),
            // Only short integers meet it. Theirs is above 1 only if all of them are zero.
            ("GAIN", reader.gain.min(1.0) as f32),
            ("FAR", FAR),
            ("ROUNDER", ROUNDER),
            ("SEED_STEP_0", SEED_STEP[0]),
            ("SEED_STEP_1", SEED_STEP[1]),
        ];
        let whole = whole.map(|(name, value)| format!("#define {name} {value}\n"));
        // Rust prints the shortest digits that give the same `f32` again.
        let real = real.map(|(name, value)| format!("#define {name} ({value:e}f)\n"));
        whole.concat() + &real.concat() + SOURCE
    }

    fn params(&self) -> &[u8] {
        bytemuck::cast_slice(&self.gpu_tables)
    }

    fn pack(&self, traces: Range<usize>) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; traces.len() * self.raw_bytes()];
        self.isa.run(Packing { migration: self, traces, bytes: &mut bytes });
        bytes.into()
    }

    fn has_one_round(&self) -> bool {
        true
    }

    fn resident_item_bytes(&self) -> Option<usize> {
        Some(self.raw_bytes())
    }

    /// A `Trace` of `prepare.c`: the geometry, four bounds and the bank.
    fn prepared_item_bytes(&self) -> Option<usize> {
        Some(size_of::<TraceGeometry>() + (4 + self.operator.bank.values()) * size_of::<f32>())
    }

    fn preparing_launch(&self, traces: usize) -> Launch {
        Launch::new(traces, PREPARING_THREADS)
    }

    fn launch(&self, outputs: usize) -> Launch {
        let samples = self.operator.counts[2];
        let groups = (outputs / samples).div_ceil(GROUP_COLUMNS) * samples.div_ceil(LANES * TIMES);
        Launch::new(groups, GROUP_COLUMNS * LANES).copied()
    }
}

/// Gives the `RawTrace`s of `prepare.c`, which are no longer than the file's.
///
/// Short integers go as they are. Other samples go as `f32`, since they have to be checked, and
/// their range may need double precision, which a device need not have.
struct Packing<'a> {
    migration: &'a Migration<'a>,
    traces: Range<usize>,
    /// Zeros, with room for all traces.
    bytes: &'a mut [u8],
}

impl Vectorised for Packing<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Migration { operator, traces, .. } = self.migration;
        let layout = &traces.reader().layout;
        let (mut values, mut floats) = (Vec::new(), vec![0.0; operator.bank.samples]);
        let raws = self.bytes.chunks_exact_mut(self.migration.raw_bytes());
        for (trace, raw) in self.traces.zip(raws) {
            let geometry = traces.geometry(trace, operator.bank);
            if geometry.is_live == 0 {
                continue;
            }
            let mut count = layout.sample_count(trace);
            let samples = if layout.short_integers().is_some() {
                traces.sample_bytes(trace)
            } else {
                // A bad sample spoils the image, and the master then finds and names it.
                if traces.read(trace, &mut values, &mut floats).is_err() {
                    floats.fill(f32::NAN);
                    count = floats.len();
                }
                bytemuck::cast_slice(&floats[..count])
            };
            let (header, room) = raw.split_at_mut(size_of::<RawHeader>());
            header
                .copy_from_slice(bytemuck::bytes_of(&RawHeader { geometry, count: count as u32 }));
            room[..samples.len()].copy_from_slice(samples);
        }
    }
}
