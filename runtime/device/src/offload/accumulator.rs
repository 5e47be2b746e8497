//! Adds a model's terms to a partial, which may lie in memory or on disk.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hetrun_core::{Error, FixedPoint, cannot};
use rangemap::RangeSet;
use rayon::prelude::*;

use crate::partial::{OnDisk, Partial};

/// The sums that a thread takes at a time, which stay in its cache.
const PIECE_SUMS: usize = 1 << 15;

thread_local! {
    static PIECE: RefCell<Vec<f64>> = RefCell::new(vec![0.0; PIECE_SUMS]);
}

/// Adds a term to each of `sums`.
pub(super) fn add<T: Copy + Into<f64>>(
    sums: &mut [f64],
    terms: &[T],
    rounding: Option<FixedPoint>,
) {
    let pairs = sums.iter_mut().zip(terms);
    match rounding {
        Some(fixed) => pairs.for_each(|(sum, term)| *sum += fixed.round((*term).into())),
        None => pairs.for_each(|(sum, term)| *sum += (*term).into()),
    }
}

pub(super) struct Accumulator<'a> {
    sums: &'a mut [f64],
    base: Option<&'a [f64]>,
    on_disk: Option<OnDisk<'a>>,
    started: &'a mut RangeSet<usize>,
    rounding: Option<FixedPoint>,
}

impl<'a> Accumulator<'a> {
    pub(super) fn new(partial: &'a mut Partial<'_>, rounding: Option<FixedPoint>) -> Self {
        let Partial { sums, base, on_disk, started, .. } = partial;
        Self { sums, base: *base, on_disk: *on_disk, started, rounding }
    }

    pub(super) fn rounding(&self) -> Option<FixedPoint> {
        self.rounding
    }

    /// Adds `terms` to consecutive outputs, from `first` on.
    pub(super) fn add<T: Copy + Into<f64> + Sync>(
        &mut self,
        first: usize,
        terms: &[T],
    ) -> Result<(), Error> {
        self.add_rounding(first, terms, self.rounding)
    }

    /// The same for sums of terms that have been rounded already.
    pub(super) fn add_exact(&mut self, first: usize, sums: &[f64]) -> Result<(), Error> {
        self.add_rounding(first, sums, None)
    }

    fn add_rounding<T: Copy + Into<f64> + Sync>(
        &mut self,
        first: usize,
        terms: &[T],
        rounding: Option<FixedPoint>,
    ) -> Result<(), Error> {
        let outputs = first..first.saturating_add(terms.len());
        if outputs.end > self.sums.len() {
            return Err(Error::failure(format!(
                "the model adds to outputs {outputs:?} of {}",
                self.sums.len()
            )));
        }
        let add = |output: usize, sums: &mut [f64]| add(sums, &terms[output - first..], rounding);
        let clip = |own: &Range<usize>| own.start.max(outputs.start)..own.end.min(outputs.end);
        let started: Vec<_> = self.started.overlapping(&outputs).map(clip).collect();
        started.into_iter().try_for_each(|outputs| self.change(outputs, true, add))?;
        self.start(outputs, add)
    }

    /// Gives the outputs that have no term yet those of the base.
    pub(super) fn complete(mut self) -> Result<(), Error> {
        self.start(0..self.sums.len(), |_, _| {})
    }

    /// Calls `add` on those of `outputs` that have no term yet.
    fn start(
        &mut self,
        outputs: Range<usize>,
        add: impl Fn(usize, &mut [f64]) + Sync + Copy,
    ) -> Result<(), Error> {
        for gap in self.started.gaps(&outputs).collect::<Vec<_>>() {
            self.change(gap.clone(), false, add)?;
            self.started.insert(gap);
        }
        Ok(())
    }

    /// Calls `add` on pieces of `outputs`, each with its first output. Unless they are started, they
    /// are first set to the base.
    fn change(
        &mut self,
        outputs: Range<usize>,
        is_started: bool,
        add: impl Fn(usize, &mut [f64]) + Sync,
    ) -> Result<(), Error> {
        let (base, on_disk) = (self.base, self.on_disk);
        let pieces = self.sums[outputs.clone()].par_chunks_mut(PIECE_SUMS).enumerate();
        let changed = pieces.try_for_each(|(index, sums)| {
            let first = outputs.start + index * PIECE_SUMS;
            // The mapping of sums on disk is left untouched, so that it takes no memory.
            let Some(OnDisk { file, target_byte, base_byte }) = on_disk else {
                match base {
                    _ if is_started => {}
                    Some(base) => sums.copy_from_slice(&base[first..][..sums.len()]),
                    None => sums.fill(0.0),
                }
                add(first, sums);
                return Ok(());
            };
            PIECE.with_borrow_mut(|piece| {
                let (piece, at) = (&mut piece[..sums.len()], (first * size_of::<f64>()) as u64);
                match if is_started { Some(target_byte) } else { base_byte } {
                    Some(slot) => file.read_exact_at(bytemuck::cast_slice_mut(piece), slot + at)?,
                    None => piece.fill(0.0),
                }
                add(first, piece);
                file.write_all_at(bytemuck::cast_slice(piece), target_byte + at)
            })
        });
        changed.map_err(cannot::<io::Error>("offload the sums to disk"))
    }
}
