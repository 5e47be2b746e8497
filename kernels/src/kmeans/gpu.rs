//! The host's side of the GPU kernel in `kernel.c`.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::cast_slice;
use hetrun::{GpuKernel, Launch};

use super::Assignment;
use super::rows::Values;
use super::sampler::{self, Sampler};
use super::screen::Screen;
use super::state::{State, Step};
use super::sums::{INERTIA_DIGITS, LABEL_BITS};

/// Threads in a group, and so rows that it takes at a time.
const THREADS: usize = 128;
/// The most columns in shared memory, and the most centres that a thread scores at a time.
const SLAB_MAX: usize = 32;
const GROUP_MAX: usize = 32;
/// Values that are converted at once, which stay in the first cache.
const PIECE_VALUES: usize = 1 << 10;

/// Groups of one size, with little filling in the last.
fn group_size(clusters: usize) -> usize {
    clusters.div_ceil(clusters.div_ceil(GROUP_MAX)).next_multiple_of(4)
}

/// The `Params` of `kernel.c`, and the arrays that follow them.
fn params(state: &State) -> Vec<u8> {
    let screen = Screen::new(state, group_size(state.final_clusters()));
    let Sampler { rate, salt, slots } = state.sampler().copied().unwrap_or_default();
    let is_last = u64::from(state.step == Step::Finish);
    let words = [state.sums.clusters as u64, is_last, salt, slots as u64];
    let scalars = [screen.scale, state.inertia_factor(), screen.row_margin.into(), rate];
    let doubles = [&scalars[..], &state.origin, &state.factors(), &state.centres].concat();
    let floats = [screen.starts, screen.margins, screen.weights].concat();
    [cast_slice::<_, u8>(&words), cast_slice(&doubles), cast_slice(&floats)].concat()
}

impl GpuKernel for Assignment<'_> {
    /// The text is the same in every round, so that it is compiled once.
    fn source(&self) -> String {
        let state = &self.plan().state;
        let sums = state.sums;
        let constants = [
            ("WIDTH", sums.width),
            ("THREADS", THREADS),
            ("SLAB", sums.width.min(SLAB_MAX)),
            ("GROUP", group_size(state.final_clusters())),
            ("STRIDE", sums.stride()),
            ("SAMPLER_PARTS", sampler::PARTS),
            ("ROW_DIGITS", sampler::row_digits(&sums)),
            ("INERTIA_DIGITS", INERTIA_DIGITS),
            ("DIGIT_BITS", sums.digit_bits as usize),
            ("LABEL_BITS", LABEL_BITS as usize),
        ];
        let constants = constants.map(|(name, value)| format!("#define {name} {value}\n")).concat();
        let value = match &self.rows.values {
            Values::F32(_) => "float",
            Values::Foreign(array) if array.fields.fits_f32() => "float",
            _ => "double",
        };
        format!("{constants}#define VALUE {value}\n#line 1\n{}", include_str!("kernel.c"))
    }

    fn params(&self) -> &[u8] {
        self.gpu_params.get_or_init(|| params(&self.plan().state))
    }

    fn pack(&self, items: Range<usize>) -> Cow<'_, [u8]> {
        let width = self.rows.width;
        let places = items.start * width..items.end * width;
        let array = match &self.rows.values {
            Values::F32(values) => return cast_slice(&values[places]).into(),
            Values::F64(values) => return cast_slice(&values[places]).into(),
            Values::Foreign(array) => array,
        };
        let (is_narrow, step) = (array.fields.fits_f32(), PIECE_VALUES.div_ceil(width).max(16));
        let mut bytes = Vec::with_capacity(places.len() * if is_narrow { 4 } else { 8 });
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

    /// Copies spread the atomic additions, but each has to be downloaded: so the more outputs,
    /// the more groups share one.
    fn launch(&self, outputs: usize) -> Launch {
        Launch::new((outputs / 64).clamp(16, 2048), THREADS).copied()
    }
}
