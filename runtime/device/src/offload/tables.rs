//! Lookups in a table of weights, and their gradient: on the GPU where the table is there, and else on the host.

use hetrun_core::Error;
use rayon::prelude::*;

use super::accumulator::Accumulator;
use super::blueprint::Weights;
use super::files::SlowTier;
use super::pass::{Pass, require};
use super::tensor::{Matrix, Tensor};
use crate::gpu::launch::Launch;

/// The threads of a group that copies one row.
const ROW_THREADS: usize = 128;
/// The values that the host holds at a time in a lookup, and the rows that a thread takes of those.
const HOST_VALUES: usize = 1 << 20;
const THREAD_ROWS: usize = 32;
/// The rows of a table whose sums the host makes at a time.
const SUMMED_ROWS: usize = 256;

impl Pass<'_> {
    /// Sets each row of `to` to the sum of one row from each of some tables. A table comes with the
    /// index of its row for each row of `to`; fewer indices are repeated, as for positions in a window.
    ///
    /// `spare` is overwritten, and has two values for each row of `to`.
    pub fn look_up(
        &mut self,
        to: Matrix,
        lookups: &[(Weights, &[u32])],
        spare: Tensor,
    ) -> Result<(), String> {
        let is_inside = |(table, indices): &(Weights, &[u32])| {
            reach(to, indices, spare).is_some_and(|values| values <= table.values)
        };
        let suit = !lookups.is_empty() && lookups.iter().all(is_inside);
        require(suit, "a lookup's indices do not suit its table and its tensors")?;
        let find = |(table, _): &(Weights, _)| self.resident.as_ref()?.find(&[*table]);
        let Some(tables) = lookups.iter().map(find).collect::<Option<Vec<_>>>() else {
            return self.look_up_on_host(to, lookups);
        };
        for (turn, (table, (_, indices))) in tables.into_iter().zip(lookups).enumerate() {
            let list = spare.part(0, indices.len());
            self.write(list, bytemuck::cast_slice(indices))?;
            let counts = [indices.len(), to.columns, turn.min(1)].map(Into::into);
            let arguments = [[to.tensor, table, list].map(Into::into), counts].concat();
            self.launch("hetrun_look_up", Launch::new(to.rows, ROW_THREADS), &arguments)?;
        }
        Ok(())
    }

    fn look_up_on_host(&mut self, to: Matrix, lookups: &[(Weights, &[u32])]) -> Result<(), String> {
        let (width, mut values) = (to.columns, Vec::new());
        for rows in hetrun_core::cut(0..to.rows, HOST_VALUES.div_ceil(width)) {
            values.resize(rows.len() * width, 0.0);
            let pieces = values.par_chunks_mut(THREAD_ROWS * width).enumerate();
            let tier = &self.manager.weights;
            pieces.try_for_each(|(piece, sums)| {
                let first = rows.start + piece * THREAD_ROWS;
                read_rows(tier, lookups[0], first, width, sums)?;
                let mut terms = vec![0.0; sums.len()];
                lookups[1..].iter().try_for_each(|lookup| {
                    read_rows(tier, *lookup, first, width, &mut terms)?;
                    sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += term);
                    Ok::<_, String>(())
                })
            })?;
            self.write(to.tensor.part(rows.start * width, values.len()), &values)?;
        }
        Ok(())
    }

    /// The gradient of [`Self::look_up`]: adds each row of `terms` to one row in each of some tables
    /// of outputs. A table is given by its first output.
    pub fn add_rows(
        &mut self,
        tables: &[(usize, &[u32])],
        terms: Matrix,
        spare: Tensor,
    ) -> Result<(), String> {
        let mut on_host = None;
        for &(first, indices) in tables {
            let values = reach(terms, indices, spare).ok_or("a table's indices do not suit")?;
            let outputs = first..first.saturating_add(values);
            let mut pairs: Vec<[u32; 2]> =
                indices.iter().zip(0..).map(|(index, row)| [*index, row]).collect();
            pairs.sort_unstable();
            if self.holds_gradient_of(&outputs) {
                let list = spare.part(0, 2 * pairs.len());
                self.write(list, bytemuck::cast_slice(&pairs))?;
                self.on_gradient(|gradient, executor, _| {
                    gradient.add_rows(executor, outputs, terms, list)
                })?;
            } else {
                let values = on_host.take().map_or_else(|| self.read(terms.tensor), Ok)?;
                let values = on_host.insert(values);
                self.attempt(|_, sums| add_on_host(sums, first, &pairs, values, terms.columns))?;
            }
        }
        Ok(())
    }
}

/// How many values of a table `indices` reach over, if they and `spare` suit `rows`.
fn reach(rows: Matrix, indices: &[u32], spare: Tensor) -> Option<usize> {
    let suit = !rows.is_transposed
        && indices.len() <= rows.rows
        && i32::try_from(rows.rows).is_ok()
        && spare.values >= 2 * indices.len()
        && !spare.overlaps(rows.tensor);
    (*indices.iter().max().filter(|_| suit)? as usize + 1).checked_mul(rows.columns)
}

/// Fills `values` with what a lookup gives the rows from `first` on.
fn read_rows(
    tier: &SlowTier,
    (table, indices): (Weights, &[u32]),
    first: usize,
    width: usize,
    values: &mut [f32],
) -> Result<(), String> {
    let own =
        (first..first + values.len() / width).map(|row| indices[row % indices.len()] as usize);
    let own: Vec<_> = own.collect();
    let runs = own.chunk_by(|index, next| index + 1 == *next);
    let pieces: Vec<_> = runs.map(|run| table.part(run[0] * width, run.len() * width)).collect();
    tier.announce(&pieces);
    tier.read(&pieces, values)
}

/// As `hetrun_add_rows` does on a GPU.
fn add_on_host(
    partial: &mut Accumulator<'_>,
    first: usize,
    pairs: &[[u32; 2]],
    terms: &[f32],
    width: usize,
) -> Result<(), Error> {
    let (rounding, mut sums) = (partial.rounding(), Vec::new());
    let alike: Vec<_> = pairs.chunk_by(|a, b| a[0] == b[0]).collect();
    for alike in alike.chunks(SUMMED_ROWS) {
        sums.resize(alike.len() * width, 0.0);
        sums.par_chunks_mut(width).zip(alike).for_each(|(sums, alike)| {
            sums.fill(0.0);
            let rows = |[_, row]: &[u32; 2]| {
                terms.chunks_exact(width).skip(*row as usize).step_by(pairs.len())
            };
            alike
                .iter()
                .flat_map(rows)
                .for_each(|row| super::accumulator::add(sums, row, rounding));
        });
        let mut sums = &sums[..];
        for run in alike.chunk_by(|a, b| a[0][0] + 1 == b[0][0]) {
            let own = sums.split_off(..run.len() * width).expect("each index has a row");
            partial.add_exact(first.saturating_add(run[0][0][0] as usize * width), own)?;
        }
    }
    Ok(())
}
