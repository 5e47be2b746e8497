//! The host's side of the GPU kernel in `kernel.c`.

use std::borrow::Cow;
use std::ops::Range;

use hetrun::{GpuKernel, Launch};

use super::migration::Migration;
use super::operator::{BLOCK_TRACES, Operator, ROUNDER, SEED_MAGIC, SEED_STEP, TAPER_SLOPE};
use super::traces::{TraceGeometry, fill_bank};
use crate::simd::{Lanes, Vectorised};

/// A group has a warp of `LANES` threads for each of its columns, and a thread has `TIMES` samples.
const LANES: usize = 32;
const GROUP_COLUMNS: usize = 8;
const TIMES: usize = 4;

/// The kernel's `tables` argument.
pub fn tables(operator: &Operator) -> Vec<f32> {
    [&operator.depth[..], &operator.slowness, &operator.cosine, &operator.bend].concat()
}

impl GpuKernel for Migration<'_> {
    fn source(&self) -> String {
        let (operator, bank) = (&self.operator, self.operator.bank);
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
            ("ROUNDER", ROUNDER),
            ("SEED_STEP_0", SEED_STEP[0]),
            ("SEED_STEP_1", SEED_STEP[1]),
        ];
        let whole = whole.map(|(name, value)| format!("#define {name} {value}\n"));
        // Rust prints the shortest digits that give the same `f32` again.
        let real = real.map(|(name, value)| format!("#define {name} ({value:e}f)\n"));
        whole.concat() + &real.concat() + "#line 1\n" + include_str!("kernel.c")
    }

    fn params(&self) -> &[u8] {
        bytemuck::cast_slice(&self.gpu_tables)
    }

    fn pack(&self, traces: Range<usize>) -> Cow<'_, [u8]> {
        let mut bytes = Vec::new();
        self.isa.run(Packing { migration: self, traces, bytes: &mut bytes });
        bytes.into()
    }

    fn launch(&self, outputs: usize) -> Launch {
        let samples = self.operator.counts[2];
        let groups = (outputs / samples).div_ceil(GROUP_COLUMNS) * samples.div_ceil(LANES * TIMES);
        Launch::new(groups, GROUP_COLUMNS * LANES).copied()
    }
}

/// Gives each trace's geometry and then its bank.
struct Packing<'a> {
    migration: &'a Migration<'a>,
    traces: Range<usize>,
    bytes: &'a mut Vec<u8>,
}

impl Vectorised for Packing<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Migration { operator, traces, .. } = self.migration;
        let mut bank = vec![0.0_f32; operator.bank.values()];
        self.bytes
            .reserve(self.traces.len() * (size_of::<TraceGeometry>() + size_of_val(&bank[..])));
        for trace in self.traces {
            let geometry = traces.geometry(trace, operator.bank);
            if geometry.is_live != 0 {
                // A bad sample spoils the image, and the master then finds and names it.
                let filtered = traces.filter::<V>(trace, &operator.taps);
                let filtered = filtered.unwrap_or_else(|_| vec![f32::NAN; operator.bank.samples]);
                fill_bank(operator.bank, &filtered, &mut bank);
            }
            self.bytes.extend_from_slice(bytemuck::bytes_of(&geometry));
            self.bytes.extend_from_slice(bytemuck::cast_slice(&bank));
        }
    }
}
