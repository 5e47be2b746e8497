//! The rows and the constants of a kernel, checked against its program.

use std::borrow::Cow;
use std::ops::Range;

use hetrun_core::Error;

use crate::constants::Header;
use crate::program::Program;

/// They have the alignment and the shape that the program's loops assume.
pub struct Operands<'a> {
    items: &'a [u8],
    item_bytes: usize,
    resident: &'a [u8],
    /// As they were given.
    first_constants: &'a [u8],
    /// Those of this round.
    constants: Cow<'a, [u64]>,
}

fn aligned(bytes: &[u8]) -> Cow<'_, [u64]> {
    let copy = |_| bytemuck::pod_collect_to_vec(bytes).into();
    bytemuck::try_cast_slice(bytes).map_or_else(copy, Cow::Borrowed)
}

impl<'a> Operands<'a> {
    pub fn new(
        program: &Program,
        [items, resident, constants]: [&'a [u8]; 3],
    ) -> Result<Self, Error> {
        let real_bytes = program.precision().bytes();
        let is_aligned =
            |rows: &[u8]| rows.is_empty() || rows.as_ptr().addr().is_multiple_of(real_bytes);
        let (item_bytes, target_bytes) = (program.item_bytes(), program.target_bytes());
        let fits = Header::of(constants).is_some_and(|header| match program.has_cutoff() {
            true => {
                items.len() == program.targets() * target_bytes
                    && resident.len() == header.stride * item_bytes
            }
            false => {
                items.len().is_multiple_of(item_bytes)
                    && header.rows == program.targets()
                    && resident.len() == header.rows * target_bytes
            }
        });
        if !(fits && is_aligned(items) && is_aligned(resident)) {
            return Err(Error::input(format!(
                "the rows of {} lack the size or the alignment that it was compiled for",
                program.name
            )));
        }
        Ok(Self {
            items,
            item_bytes: program.job_item_bytes(),
            resident,
            first_constants: constants,
            constants: aligned(constants),
        })
    }

    /// Goes on to the second round.
    pub fn set_peaks(&mut self, program: &Program, peaks: &[u8]) -> Result<(), String> {
        if peaks.len() != program.outputs() * program.reducer.values * program.precision().bytes() {
            return Err("the round's state is not that of this kernel".into());
        }
        let constants = program.with_peaks(self.first_constants, peaks);
        self.constants = aligned(&constants).into_owned().into();
        Ok(())
    }

    /// From 0.
    pub fn round(&self) -> usize {
        Header::of(self.constants()).is_some_and(|header| header.peaks > 0).into()
    }

    /// The job's items, which with a cut-off are the targets.
    pub fn items(&self, items: Range<usize>) -> &'a [u8] {
        &self.items[items.start * self.item_bytes..items.end * self.item_bytes]
    }

    /// The size of one of those.
    pub fn item_bytes(&self) -> usize {
        self.item_bytes
    }

    /// The other table.
    pub fn resident(&self) -> &'a [u8] {
        self.resident
    }

    pub fn constants(&self) -> &[u8] {
        bytemuck::cast_slice(&self.constants)
    }
}
