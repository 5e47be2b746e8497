//! Chooses the GPU's loops for a function of rows, and the threads that they need.
//!
//! `work.h` explains lanes, segments and shares. The text depends on no number of rows, so where the
//! lanes are targets it has the loops both for few and for many.

use hetrun_core::Join;
use hetrun_device::Launch;

use crate::program::Program;
use crate::source::Source;

/// Those of `Launch::covering`, on all but the smallest devices.
const GROUP_THREADS: usize = 256;
/// As in `work.h`.
const SEGMENT_TERMS: usize = 512;
/// A longer row does not fit a thread's registers.
const NARROW_ROW_BYTES: usize = 544;
/// The registers that a lane may need if a thread is to hold four, and two.
const LANE_REGISTERS: [(usize, usize); 2] = [(20, 4), (48, 2)];
/// The registers for a lane's values, beyond which tiles gain nothing.
const TILED_VALUE_REGISTERS: usize = 128;
/// OpenCL promises 32 KiB of shared memory. A bin has 12 bytes.
const TILE_BYTES: usize = 16 << 10;
const SCATTER_TILE_BYTES: usize = 4 << 10;
const BINS_MAX: usize = 2048;
const WARP_THREADS: usize = 32;
/// The lanes that share their wide rows in one warp.
const PATCH_LANES: usize = 8;
/// The fewest rows that are worth a tile.
const TILE_ROWS_MIN: usize = 32;

/// The loops of one round of a program.
pub struct RowLoops {
    /// The lanes of a thread in `tiles.c`.
    held: usize,
    has_tiles: bool,
    is_wide: bool,
    /// The first token of each parameter whose row is read where it lies, even under OpenCL.
    pub staying_rows: Vec<usize>,
}

impl RowLoops {
    pub fn of(program: &Program, source: &Source<'_>) -> Self {
        let (form, real_registers) = (program.form, program.precision().bytes() / 4);
        let is_wide = program.item_bytes().max(program.target_bytes()) > NARROW_ROW_BYTES;
        let value_registers = 2 * program.reducer.loop_values() * real_registers;
        let registers =
            value_registers + usize::from(form.has_targets) * program.target_bytes() / 4;
        let fitting = LANE_REGISTERS.iter().find(|(most, _)| registers <= *most);
        let held = fitting.filter(|_| !form.is_scatter).map_or(1, |(_, held)| *held);
        let may_have_many = match form.is_scatter {
            true => form.has_pairs,
            false => form.has_targets || program.outputs() >= tiled_lanes_min(held),
        };
        let fits_tiles = !is_wide && value_registers <= TILED_VALUE_REGISTERS;
        // An image of an item is a copy, and so is an item that is gathered from its columns.
        let may_stay = is_wide && !program.has_cutoff() && !program.names.is_periodic;
        Self {
            held,
            has_tiles: may_have_many && fits_tiles && !program.has_cutoff(),
            is_wide,
            staying_rows: indexed_rows(program, source).filter(|_| may_stay).unwrap_or_default(),
        }
    }

    pub fn macros(&self, program: &Program) -> [(&'static str, usize); 7] {
        // A launch may begin at any of the job's items.
        let row_bytes = program.job_item_bytes();
        let columns = (BINS_MAX / program.outputs().max(1)).min(WARP_THREADS);
        let bin_columns = columns.checked_ilog2().filter(|_| program.is_scatter());
        [
            ("HETRUN_HELD", if self.has_tiles { self.held } else { 1 }),
            (
                "HETRUN_TILE_BYTES",
                if program.is_scatter() { SCATTER_TILE_BYTES } else { TILE_BYTES },
            ),
            ("HETRUN_PATCH_LANES", if self.is_wide { PATCH_LANES } else { 0 }),
            ("HETRUN_ROWS_STAY", (!self.staying_rows.is_empty()).into()),
            ("HETRUN_BIN_COLUMNS", bin_columns.map_or(0, |power| 1 << power)),
            ("HETRUN_ITEM_ALIGNMENT", 1 << row_bytes.trailing_zeros().min(4)),
            ("HETRUN_MAY_FAIL", may_fail(program).into()),
        ]
    }

    /// The text that follows the user's source.
    pub fn entries(&self, program: &Program) -> String {
        let entries = match (program.has_cutoff(), self.has_tiles) {
            (true, _) => include_str!("near.c"),
            (false, true) => concat!(include_str!("direct.c"), include_str!("tiles.c")),
            (false, false) => include_str!("direct.c"),
        };
        [include_str!("lanes.h"), entries].concat()
    }

    fn is_tiled(&self, program: &Program, words: usize) -> bool {
        let lanes =
            if program.is_scatter() { program.targets() } else { words / program.reducer.words() };
        self.has_tiles && lanes >= tiled_lanes_min(self.held)
    }

    /// The function for so many `words` of the output.
    pub fn entry(&self, program: &Program, words: usize) -> &'static str {
        if self.is_tiled(program, words) { "add_tiles" } else { "add_items" }
    }

    /// Every function goes through all its work with whatever threads it has.
    pub fn launch(&self, program: &Program, words: usize) -> Launch {
        let lanes = words / program.reducer.words();
        let threads = match () {
            _ if program.needs_whole_output() => GROUP_THREADS,
            _ if self.is_tiled(program, words) => {
                lanes.div_ceil(self.held).next_multiple_of(GROUP_THREADS)
            }
            // Fewer threads for a copy give more copies, with which to make patches.
            _ if self.is_wide => lanes.div_ceil(PATCH_LANES),
            _ => lanes,
        };
        // Under OpenCL a thread may copy its rows, and an item again for its image. It has the values
        // as the function gives them, as the loops take them, and twice in a fold.
        let rows = 2 * program.item_bytes() + program.target_bytes();
        let values = 4 * program.reducer.loop_values() * program.precision().bytes();
        let rows = if self.staying_rows.is_empty() { rows } else { 0 };
        Launch::covering_with_arrays(threads, rows + values)
    }

    /// The job's items that are worth a copy of so many `words`, if that is not a block.
    pub fn copy_items(&self, program: &Program, words: usize) -> Option<f64> {
        let block = program.block_items() as f64;
        match program.form {
            _ if program.has_cutoff() => {
                Some(if program.needs_whole_output() { GROUP_THREADS as f64 } else { 1.0 })
            }
            form if form.is_scatter => None,
            form if form.has_pairs => {
                Some(block / program.targets().div_ceil(SEGMENT_TERMS).max(1) as f64)
            }
            _ if program.is_reproducible() && program.reducer.join() == Join::AddFloats => None,
            // A copy's first terms all enter its list, which is slow.
            _ => {
                let rows = if self.is_tiled(program, words) { TILE_ROWS_MIN } else { 1 };
                Some(rows.max(16 * (program.reducer.kept() - 1)) as f64)
            }
        }
    }
}

/// The text that precedes the user's source.
pub fn heading(program: &Program) -> String {
    let fold = match program.reducer.join() {
        _ if program.is_scatter() => include_str!("bins.h"),
        Join::AddFloats | Join::AddBits => include_str!("sum.h"),
        Join::Best(_) | Join::MaxBits => include_str!("best.h"),
        Join::Shifted(_) => include_str!("shifted.h"),
    };
    [fold, include_str!("work.h")].concat()
}

/// With fewer, most of a group's threads would have none.
fn tiled_lanes_min(held: usize) -> usize {
    GROUP_THREADS * held / 2
}

/// The first tokens of the function's rows among its parameters, if it does nothing but index them.
fn indexed_rows(program: &Program, source: &Source<'_>) -> Option<Vec<usize>> {
    let (function, rows) = (program.form.function(), 1 + usize::from(program.target_columns > 0));
    (0..rows).try_for_each(|parameter| source.indices(function, parameter).map(drop))?;
    let name = source.tokens.iter().position(|token| token.text == function)?;
    let commas = (name..source.tokens.len()).filter(|at| source.tokens[*at].text == ",");
    Some([name + 1].into_iter().chain(commas).map(|at| at + 1).take(rows).collect())
}

/// Whether the function can do anything that fails the job.
pub fn may_fail(program: &Program) -> bool {
    program.is_scatter() || !program.names.arrays.is_empty()
}

/// The message for what `h_failure_word` in `work.h` has made.
pub fn failure(program: &Program, word: u64) -> String {
    program.failure(1 << (word as u8 - 1), (word >> 8) as usize)
}
