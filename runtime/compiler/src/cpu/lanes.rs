//! Chooses what the lanes of the CPU's vectors hold. The C files beside this have the loops.

use std::ops::Range;

use hetrun_core::Join;

use crate::math::{Math, has_sine_and_cosine};
use crate::program::Program;
use crate::source::Source;
use crate::table::Table;

/// A panel has whole groups of so many rows, and so many values at most, since it lies on the stack.
const GROUP_ROWS: usize = 32;
const PANEL_VALUES_MAX: usize = 1 << 17;
/// Fewer outputs than these leave vectors part empty.
const OUTPUTS_MIN: usize = 16;
/// A row of up to so many columns fits a CPU's vector registers.
const REGISTER_COLUMNS_MAX: usize = 16;
/// Compiling takes long for a copied row of more columns. `HETRUN_UNROLL` goes this far.
const COPIED_COLUMNS_MAX: usize = 64;

pub struct Lanes {
    /// Whether the terms of several rows may share a vector, which reorders an output's sum.
    is_across_rows: bool,
    /// If the function reads those rows where they lie in their panel: the tokens of each of its
    /// indices, which must be scaled. Other rows are copied out.
    pub strided_indices: Option<Vec<Range<usize>>>,
    /// The rows that are transposed at a time.
    panel_rows: usize,
    has_target_panel: bool,
    /// Whether a scatter first notes a panel's calls of `add`, and then makes them.
    defers_adds: bool,
    /// Whether the terms of several outputs are stored before they are added. Fast math would skip
    /// the addition where a term returns 0, and gcc makes no vectors of that.
    adds_later: bool,
    /// Whether the targets form a grid, whose neighbours can share work under fast math.
    shares_lines: bool,
    /// Whether each target's terms are summed as they come. Only fast math makes vectors of that.
    sums_rows: bool,
    /// Whether either table's rows are too long for the registers.
    has_wide_rows: bool,
    /// Whether each math function is called for several vectors in a row. That gains a sixth for a
    /// term with a sine and a cosine, and loses as much for some others.
    groups_calls: bool,
}

impl Lanes {
    pub fn of(program: &Program, source: &Source<'_>) -> Self {
        let (form, has_cutoff) = (program.form, program.has_cutoff());
        let has_target_lanes = form.has_pairs && !has_cutoff;
        let columns = if has_target_lanes { program.target_columns } else { program.item_columns };
        let values = program.reducer.loop_values();
        let is_fast = program.math() == Math::Fast;
        // Only a sum over all pairs can go across outputs, and then it keeps the order of its terms.
        let has_choice = program.reducer.join() == Join::AddFloats && !has_cutoff;
        // An item that is scattered alone is not worth moving into a panel.
        let keeps_order =
            has_choice && (program.is_reproducible() || (form.is_scatter && !form.has_pairs));
        // Vectors are made of the user's own loop over so many values, and by fast math over columns.
        let has_own_vectors = (is_fast && columns > COPIED_COLUMNS_MAX)
            || (has_choice && values > REGISTER_COLUMNS_MAX);
        let may_cross =
            !keeps_order && !has_own_vectors && columns * GROUP_ROWS <= PANEL_VALUES_MAX;
        let is_wide = columns > REGISTER_COLUMNS_MAX;
        // Wide rows are costly to copy, so they stay out of the lanes if the outputs can fill those.
        let needs_rows = !is_wide
            || !has_choice
            || form.has_targets
            || form.is_scatter
            || program.outputs() < OUTPUTS_MIN;
        let has_positions = program.names.dimensions > 0;
        let strided_indices = (may_cross && needs_rows && is_wide && !has_positions)
            .then(|| source.indices(form.function(), has_target_lanes.into()))
            .flatten();
        let is_across_rows =
            may_cross && needs_rows && (columns <= COPIED_COLUMNS_MAX || strided_indices.is_some());
        // A panel's terms lie on the stack too.
        let most_rows = PANEL_VALUES_MAX / columns.max(8 * values).next_power_of_two();
        let panel_rows = match form.is_scatter && !is_across_rows && !has_cutoff {
            // It is read where it lies, in the order of the rows.
            true => 1 << 30,
            false => most_rows.clamp(GROUP_ROWS, if is_wide { 128 } else { 512 }),
        };
        let is_one_sum = has_choice && values == 1;
        let groups_calls = is_across_rows && !is_wide && has_sine_and_cosine(source);
        let has_wide_rows = program.item_columns.max(program.target_columns) > REGISTER_COLUMNS_MAX;
        let is_plain = is_one_sum && form.has_targets && !has_wide_rows && !groups_calls;
        Self {
            is_across_rows,
            strided_indices,
            panel_rows,
            adds_later: is_fast && is_across_rows,
            defers_adds: form.is_scatter && is_across_rows,
            has_target_panel: form.has_targets && program.target_columns <= COPIED_COLUMNS_MAX,
            shares_lines: is_across_rows && is_one_sum && program.has_grid,
            sums_rows: is_across_rows && is_fast && is_plain,
            groups_calls,
            has_wide_rows,
        }
    }

    /// The C compiler's options for these loops.
    pub fn flags(&self) -> String {
        // A loop that is fused with its neighbour is slower, and some are no longer vectorised.
        let mut flags = "--param=unroll-jam-max-unroll=0".to_owned();
        if self.has_wide_rows {
            // A copied row stays in registers only if the user's loops over its columns are unrolled.
            flags += &format!(
                " --param=max-completely-peel-times={COPIED_COLUMNS_MAX} --param=max-completely-peeled-insns=2000"
            );
        }
        flags
    }

    /// The macros that the loops read.
    pub fn macros(&self) -> [(&'static str, usize); 10] {
        [
            ("HETRUN_ADDS_LATER", self.adds_later.into()),
            ("HETRUN_DEFERS_ADDS", self.defers_adds.into()),
            ("HETRUN_GROUPS_CALLS", self.groups_calls.into()),
            ("HETRUN_WIDE_ROWS", self.has_wide_rows.into()),
            ("HETRUN_ACROSS_ROWS", self.is_across_rows.into()),
            ("HETRUN_STRIDED", self.strided_indices.is_some().into()),
            ("HETRUN_PANEL_ROWS", self.panel_rows),
            ("HETRUN_TARGET_PANEL", self.has_target_panel.into()),
            ("HETRUN_SHARES_LINES", self.shares_lines.into()),
            ("HETRUN_SUMS_ROWS", self.sums_rows.into()),
        ]
    }
}

/// Notes in `program` what its lanes depend on in the `tables`, which are the items and any targets.
pub fn tune(program: &mut Program, tables: &[Table<'_>]) {
    const LINE_ROWS_MIN: usize = 8;
    let form = program.form;
    program.has_grid = form.has_targets
        && program.math() == Math::Fast
        && (2..=REGISTER_COLUMNS_MAX).contains(&program.target_columns)
        && tables[1].starts_with_line(LINE_ROWS_MIN);
}
