//! The buffer that a device sums into between two hand-overs.

use std::ops::Range;

use rangemap::RangeSet;

/// The local output as it will be once the current chunks are committed.
///
/// Each part is filled from `base`, the local output so far, just before its first term is
/// added. So that copy is spread over the device's threads and warms their caches, and a commit
/// only has to change which buffer counts.
#[derive(Debug)]
pub struct Partial<'a> {
    pub(crate) sums: &'a mut [f64],
    pub(crate) base: Option<&'a [f64]>,
    pub(crate) on_disk: Option<OnDisk<'a>>,
    /// The outputs that have been filled from `base`.
    pub(crate) started: RangeSet<usize>,
    /// Those of all items. No two chunks share any, so they need no base.
    pub(crate) item_outputs: &'a mut [f64],
}

/// The file that a partial and its base are mapped from, if they are to take no memory.
#[derive(Clone, Copy, Debug)]
pub struct OnDisk<'a> {
    /// The file.
    pub file: &'a std::fs::File,
    /// Where the partial starts.
    pub target_byte: u64,
    /// Where its base starts.
    pub base_byte: Option<u64>,
}

impl<'a> Partial<'a> {
    /// `sums` may hold anything. Without a `base`, they start from zero.
    pub fn new(sums: &'a mut [f64], base: Option<&'a [f64]>) -> Self {
        Self { sums, base, on_disk: None, started: RangeSet::new(), item_outputs: &mut [] }
    }

    /// For a round with item outputs, all of which have their place in `values`.
    pub fn with_item_outputs(self, values: &'a mut [f64]) -> Self {
        Self { item_outputs: values, ..self }
    }

    /// A model then reads and writes the file, and not its mapping.
    pub fn on_disk(self, on_disk: Option<OnDisk<'a>>) -> Self {
        Self { on_disk, ..self }
    }

    /// The sums of `outputs`, all of which the caller must open. Two calls name the same outputs
    /// or disjoint ones.
    pub(crate) fn section(&mut self, outputs: Range<usize>) -> Section<'_> {
        let start = match self.base {
            _ if self.started.contains(&outputs.start) => Initial::Started,
            Some(base) => Initial::From(&base[outputs.clone()]),
            None => Initial::Zero,
        };
        self.started.insert(outputs.clone());
        Section { first: outputs.start, sums: &mut self.sums[outputs], start }
    }

    /// Takes back the end of a new section, which its caller has not opened after all.
    pub(crate) fn forget(&mut self, outputs: Range<usize>) {
        if !outputs.is_empty() {
            self.started.remove(outputs);
        }
    }
}

/// What a section is set to before its first term.
#[derive(Clone, Copy, Debug)]
enum Initial<'a> {
    Zero,
    From(&'a [f64]),
    Started,
}

/// A range of a [`Partial`] that may not be filled yet.
#[derive(Debug)]
pub(crate) struct Section<'a> {
    first: usize,
    sums: &'a mut [f64],
    start: Initial<'a>,
}

impl<'a> Section<'a> {
    pub(crate) fn outputs(&self) -> Range<usize> {
        self.first..self.first + self.sums.len()
    }

    /// Takes `most` outputs off the front, or what is left of them.
    pub(crate) fn take_front(&mut self, most: usize) -> Option<Self> {
        let count = most.min(self.sums.len());
        let sums = self.sums.split_off_mut(..count).filter(|sums| !sums.is_empty())?;
        let start = match &mut self.start {
            Initial::From(base) => Initial::From(base.split_off(..count)?),
            other => *other,
        };
        self.first += count;
        Some(Self { first: self.first - count, sums, start })
    }

    /// The sums, ready to be added to.
    pub(crate) fn open(self) -> &'a mut [f64] {
        match self.start {
            Initial::Zero => self.sums.fill(0.0),
            Initial::From(base) => self.sums.copy_from_slice(base),
            Initial::Started => {}
        }
        self.sums
    }
}
