//! The host's side of the GPU kernel. `kernel.c` joins its halves, `nearest.h` and `tally.h`.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use bytemuck::cast_slice;
use hetrun::{GpuKernel, Launch};

use super::Assignment;
use super::rows::Values;
use super::sampler::{self, Sampler};
use super::screen::{self, Screen};
use super::state::{State, Step};
use super::sums::{INERTIA_DIGITS, LABEL_BITS};

/// Threads in a group, and so rows in a tile.
const THREADS: usize = 128;
/// The tiles that are sorted and summed together. More would need fewer atomic additions, but the
/// batches of all running groups would no longer fit a card's cache.
const BATCH_TILES: usize = 8;
/// The most columns in shared memory.
const SLAB_MAX: usize = 32;
/// The centres that a thread scores at a time, and the most threads that share a row.
const LANE_CENTRES: usize = 8;
const LANES_MAX: usize = 8;
/// The groups that share one copy of the sums. The most fill a large card several times over.
const COPY_GROUPS: RangeInclusive<usize> = 32..=4096;
/// Values that are converted at once, which stay in the first cache.
const PIECE_VALUES: usize = 1 << 10;

const SOURCE: &str = concat!(
    "#line 1 \"round.h\"\n",
    include_str!("round.h"),
    "#line 1 \"nearest.h\"\n",
    include_str!("nearest.h"),
    "#line 1 \"tally.h\"\n",
    include_str!("tally.h"),
    "#line 1 \"kernel.c\"\n",
    include_str!("kernel.c"),
);

/// The threads that share a row.
fn lanes(state: &State) -> usize {
    state.final_clusters().div_ceil(LANE_CENTRES).next_power_of_two().min(LANES_MAX)
}

/// The `Params` of `round.h`, and the arrays that follow them.
fn params(state: &State) -> Vec<u8> {
    let screen = Screen::new(state, lanes(state) * LANE_CENTRES);
    let Sampler { rate, salt, slots } = state.sampler().copied().unwrap_or_default();
    let is_last = u64::from(state.step == Step::Finish);
    let words = [state.sums.clusters as u64, is_last, salt, slots as u64];
    let scalars = [screen.scale, state.inertia_factor(), screen.row_margin.into(), rate];
    let factors = state.factors();
    let parts: [&[u8]; 8] = [
        cast_slice(&words),
        cast_slice(&scalars),
        cast_slice(&state.origin),
        cast_slice(&factors),
        cast_slice(&screen.weights),
        cast_slice(&screen.starts),
        cast_slice(&screen.margins),
        cast_slice(&state.centres),
    ];
    parts.concat()
}

impl Assignment<'_> {
    /// Whether the rows go to the device as f32, and not as f64.
    fn is_narrow(&self) -> bool {
        match &self.rows.values {
            Values::F32(_) => true,
            Values::F64(_) => false,
            Values::Foreign(array) => array.fields.fits_f32(),
        }
    }

    fn row_bytes(&self) -> usize {
        self.rows.width * if self.is_narrow() { size_of::<f32>() } else { size_of::<f64>() }
    }
}

impl GpuKernel for Assignment<'_> {
    /// The text does not name the round's centres, so that it is compiled once.
    fn source(&self) -> String {
        let state = self.state();
        let sums = state.sums;
        let constants = [
            ("WIDTH", sums.width),
            ("THREADS", THREADS),
            ("BATCH_TILES", BATCH_TILES),
            ("SLAB", sums.width.next_power_of_two().clamp(4, SLAB_MAX)),
            ("LANES", lanes(state)),
            ("PANEL", lanes(state) * LANE_CENTRES),
            ("STRIDE", sums.stride()),
            ("SAMPLER_PARTS", sampler::PARTS),
            ("ROW_DIGITS", sampler::row_digits(&sums)),
            ("INERTIA_DIGITS", INERTIA_DIGITS),
            ("DIGIT_BITS", sums.digit_bits as usize),
            ("LABEL_BITS", LABEL_BITS as usize),
        ];
        let constants = constants.map(|(name, value)| format!("#define {name} {value}\n")).concat();
        let value = if self.is_narrow() { "float" } else { "double" };
        // Converting to double and back is slow, so rows are centred in their own type if it will do.
        let centred = if screen::suits_f32(screen::scale(state)) { value } else { "double" };
        format!("{constants}#define VALUE {value}\n#define CENTRED {centred}\n{SOURCE}")
    }

    fn params(&self) -> &[u8] {
        self.gpu_params.get_or_init(|| params(self.state()))
    }

    fn pack(&self, items: Range<usize>) -> Cow<'_, [u8]> {
        let width = self.rows.width;
        let places = items.start * width..items.end * width;
        let array = match &self.rows.values {
            Values::F32(values) => return cast_slice(&values[places]).into(),
            Values::F64(values) => return cast_slice(&values[places]).into(),
            Values::Foreign(array) => array,
        };
        let (is_narrow, step) = (self.is_narrow(), PIECE_VALUES.div_ceil(width).max(16));
        let mut bytes = Vec::with_capacity(items.len() * self.row_bytes());
        let mut values = Vec::new();
        for start in items.clone().step_by(step) {
            let piece = start..items.end.min(start + step);
            values.resize(piece.len() * width, 0.0);
            array.read(piece, &mut values);
            match is_narrow {
                true => bytes.extend(values.iter().flat_map(|&value| (value as f32).to_ne_bytes())),
                false => bytes.extend(cast_slice::<_, u8>(&values)),
            }
        }
        bytes.into()
    }

    fn resident_item_bytes(&self) -> Option<usize> {
        Some(self.row_bytes())
    }

    /// Copies spread the atomic additions to a few outputs. The more outputs, the more groups share
    /// one, so that joining the copies costs a round next to nothing.
    fn launch(&self, outputs: usize) -> Launch {
        let groups = (2 * outputs).next_power_of_two();
        let groups = groups.clamp(*COPY_GROUPS.start(), *COPY_GROUPS.end());
        Launch::new(groups.min(self.rows.count.div_ceil(THREADS)).max(1), THREADS).copied()
    }
}
