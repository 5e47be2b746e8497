//! A result that is too large to hold in memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hetrun_core::{Error, FixedPoint, cannot, cut};
use hetrun_device::{NORM_PIECE_VALUES, sum_of_squares};
use rayon::prelude::*;

/// The result of a job with a store, which is never in memory whole: the sum of slots in files.
#[derive(Debug)]
pub(crate) struct Parts {
    pub(crate) slots: Vec<(File, usize)>,
    pub(crate) outputs: usize,
    pub(crate) rounding: Option<FixedPoint>,
}

impl Parts {
    /// The length of the first so many outputs, with the same bits on any number of threads.
    pub(crate) fn norm(&self, outputs: usize) -> Result<f64, Error> {
        let pieces: Vec<_> = cut(0..outputs, NORM_PIECE_VALUES).collect();
        let squares = pieces.into_par_iter().map_init(Vec::new, |sums, piece| {
            sums.resize(piece.len(), 0.0);
            self.read(piece.start, sums).map(|()| sum_of_squares(sums))
        });
        Ok(squares.collect::<Result<Vec<_>, _>>()?.iter().sum::<f64>().sqrt())
    }

    /// A sum beyond the job's bound is NaN.
    pub(crate) fn read(&self, first: usize, sums: &mut [f64]) -> Result<(), Error> {
        if first.saturating_add(sums.len()) > self.outputs {
            return Err(Error::failure("the app reads beyond its outputs"));
        }
        let mut others = vec![0.0; if self.slots.len() > 1 { sums.len() } else { 0 }];
        for (index, (file, start)) in self.slots.iter().enumerate() {
            let own = bytemuck::cast_slice_mut(if index == 0 { &mut *sums } else { &mut others });
            let read = file.read_exact_at(own, (start + first * size_of::<f64>()) as u64);
            read.map_err(cannot("read a local output"))?;
            if index > 0 {
                sums.iter_mut().zip(&others).for_each(|(sum, other)| *sum += other);
            }
        }
        if let Some(fixed) = self.rounding {
            sums.iter_mut().for_each(|sum| *sum = if fixed.holds(*sum) { *sum } else { f64::NAN });
        }
        Ok(())
    }
}
