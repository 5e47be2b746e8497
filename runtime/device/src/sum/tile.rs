//! The part of a result that one call of a kernel may change.

use std::ops::Range;

use hetrun_core::{Error, FixedPoint, Fold, Layout};

/// A range of the output that one thread has to itself.
#[derive(Debug)]
pub struct Tile<'a> {
    first: usize,
    sums: &'a mut [f64],
    fold: Fold,
    rounding: Option<FixedPoint>,
    first_item: usize,
    outputs_per_item: usize,
    /// Those of the items from `first_item` on.
    item_outputs: &'a mut [f64],
    failure: Option<String>,
}

impl<'a> Tile<'a> {
    /// A tile whose sums start at output `first`, for calling a kernel in its own tests.
    pub fn new(first: usize, sums: &'a mut [f64]) -> Self {
        Self {
            first,
            sums,
            fold: Fold::default(),
            rounding: None,
            first_item: 0,
            outputs_per_item: 0,
            item_outputs: &mut [],
            failure: None,
        }
    }

    pub(crate) fn of_job(layout: &Layout, first: usize, sums: &'a mut [f64]) -> Self {
        Self { fold: layout.shape.fold, rounding: layout.rounding(), ..Self::new(first, sums) }
    }

    /// `values` has `per_item` places for each item from `first_item` on, and may hold anything.
    pub(crate) fn with_items(
        self,
        first_item: usize,
        per_item: usize,
        values: &'a mut [f64],
    ) -> Self {
        values.fill(0.0);
        Self { first_item, outputs_per_item: per_item, item_outputs: values, ..self }
    }

    pub(crate) fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), |cause| Err(Error::failure(cause)))
    }

    /// The outputs that the tile holds. They start at a multiple of the job's granule.
    pub fn outputs(&self) -> Range<usize> {
        self.first..self.first + self.sums.len()
    }

    /// Adds `terms` to consecutive outputs, from `output` on. Under another reduction than the
    /// sum, it keeps the lesser or the greater.
    ///
    /// # Panics
    ///
    /// If some of those outputs are not in the tile.
    // Inlined so that it is compiled for the caller's instruction set.
    #[inline(always)]
    pub fn add<T: Copy + Into<f64>>(&mut self, output: usize, terms: &[T]) {
        self.add_bits(output, terms, |term| term.into().to_bits());
    }

    /// As [`Self::add`], with `bits` giving each term as the job's kind of number.
    #[doc(hidden)]
    #[inline(always)]
    pub fn add_bits<T: Copy>(&mut self, output: usize, terms: &[T], bits: impl Fn(T) -> u64) {
        let sums = &mut self.sums[output.wrapping_sub(self.first)..][..terms.len()];
        match self.rounding {
            Some(fixed) => {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += fixed.round(f64::from_bits(bits(*term)));
                }
            }
            None if self.fold.is_exact() => {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    let stored = self.fold.encode(bits(*term));
                    self.fold.join().apply(std::slice::from_mut(sum), &[stored]);
                }
            }
            None => {
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += f64::from_bits(bits(*term));
                }
            }
        }
    }

    /// The sums themselves, if terms are simply added to them.
    #[doc(hidden)]
    pub fn plain_sums(&mut self) -> Option<&mut [f64]> {
        (self.rounding.is_none() && !self.fold.is_exact()).then_some(self.sums)
    }

    /// The words of the outputs as they are stored, and those of the items from `item` on.
    #[doc(hidden)]
    pub fn stored(&mut self, item: usize) -> [&mut [f64]; 2] {
        let first = item.saturating_sub(self.first_item) * self.outputs_per_item;
        [self.sums, &mut self.item_outputs[first..]]
    }

    /// How many values each item yields in this round, besides its terms.
    pub fn item_outputs(&self) -> usize {
        self.outputs_per_item
    }

    /// Sets the outputs of `item`, and of those after it if there are more `values` than one item
    /// has. Does nothing in a round without item outputs. Outputs that are not set are zero.
    ///
    /// # Panics
    ///
    /// If the kernel was not given those items.
    #[inline]
    pub fn set_item(&mut self, item: usize, values: &[f64]) {
        if self.outputs_per_item > 0 {
            let first = item.wrapping_sub(self.first_item).saturating_mul(self.outputs_per_item);
            self.item_outputs[first..][..values.len()].copy_from_slice(values);
        }
    }

    /// Fails the chunk, as a panic would. It is tried again, and if it keeps failing, the job
    /// ends with `cause` and the item.
    pub fn fail(&mut self, cause: impl Into<String>) {
        self.failure.get_or_insert(cause.into());
    }
}
