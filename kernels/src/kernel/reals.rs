//! A table as a kernel reads it: native `real`s, row after row.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use hetrun::{Error, Extent, Job};
use hetrun_compiler::{Precision, Rows};
use memmap2::{Mmap, MmapOptions, UncheckedAdvice};
use xxhash_rust::xxh3::Xxh3;

use super::gather::{Gather, Rules};
use crate::formats::stored::Stored;
use crate::formats::stream_table;
use crate::formats::table::{Access, COLUMNS_MAX, Dialect, Selection, count};

pub struct Reals {
    /// The file or the files, for messages.
    pub name: String,
    pub rows: usize,
    pub columns: usize,
    precision: Precision,
    values: Values,
    /// The user's file, if the rows have been mapped from it.
    source: Option<PathBuf>,
    notes: Vec<String>,
    warning: Option<String>,
}

enum Values {
    Memory(Vec<u64>),
    /// In the user's file or in a temporary one, which the workers map too.
    Mapped(Extent, Mmap),
}

impl Values {
    fn of(stored: &Stored) -> io::Result<Self> {
        let Some(extent) = stored.extent() else {
            let mut words = vec![0; stored.len().div_ceil(size_of::<u64>())];
            stored.read_at(0, &mut bytemuck::cast_slice_mut(&mut words)[..stored.len()])?;
            return Ok(Self::Memory(words));
        };
        let mut options = MmapOptions::new();
        options.offset(extent.bytes.start as u64).len(extent.bytes.len());
        // SAFETY: the map is only read, as numbers that may have any bits. A temporary file is no
        // longer written. The runtime watches a user's file, and fails the job if it changes.
        let map = unsafe { options.map(&*extent.file) }?;
        Ok(Self::Mapped(extent, map))
    }
}

impl Reals {
    /// Every column of numbers in `FILE`, `FILE.npz:NAME` or `FILE.h5:/PATH`.
    /// An empty row is not passed over, since the rows after it would get other indices.
    pub fn read(path: &Path, dialect: Dialect, precision: Precision) -> Result<Self, Error> {
        let selection = Selection { dialect, has_result_per_row: true, ..Selection::default() };
        Self::select(&[path.into()], selection, precision, COLUMNS_MAX, &mut Xxh3::new())
    }

    /// Reads one or more tables as one, and gives its bytes to `hash`.
    pub(super) fn select(
        paths: &[PathBuf],
        selection: Selection<'_>,
        precision: Precision,
        columns_max: usize,
        hash: &mut Xxh3,
    ) -> Result<Self, Error> {
        let is_f32 = precision == Precision::F32;
        let selection =
            &Selection { access: Access::ByPlace, is_f32, splits_complex: true, ..selection };
        let mut gather = Gather::new(paths, Rules { precision, selection, columns_max }, hash);
        let (mut rows, mut notes, mut said) = (0, Vec::new(), HashSet::new());
        for path in paths {
            let table = stream_table(path, selection, &mut gather)?;
            let new = table.notes.into_iter().filter(|note| said.insert(note.clone()));
            notes.extend(new.map(|note| format!("{}: {note}", path.display())));
            rows += table.rows;
        }
        let name = match paths.len() - 1 {
            0 => paths[0].display().to_string(),
            more => format!("{} with {}", paths[0].display(), count(more, "more file")),
        };
        let columns = gather.columns().len();
        let warning = gather.warning().map(|warning| format!("{name}: {warning}"));
        let stored = gather.finish();
        let source = stored.extent().and_then(|extent| extent.path);
        let values = Values::of(&stored)
            .map_err(|cause| Error::failure(format!("cannot map {name}: {cause}")))?;
        Ok(Self { name, rows, columns, precision, values, source, notes, warning })
    }

    /// They are aligned for `f64`. A large table is read from the disk as they are touched.
    pub fn bytes(&self) -> &[u8] {
        match &self.values {
            Values::Memory(words) => {
                &bytemuck::cast_slice(words)[..self.rows * self.columns * self.precision.bytes()]
            }
            Values::Mapped(_, map) => map,
        }
    }

    /// Takes the pages of a large table out of this process's memory, until they are read again.
    pub fn release(&self) {
        if let Values::Mapped(_, map) = &self.values {
            // SAFETY: the map is never written, so the next read finds the same bytes.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    pub fn shape(&self) -> Rows {
        Rows { name: self.name.clone(), count: self.rows, columns: self.columns }
    }

    /// Adds what the user should know about the table to `job`, and has it watch a mapped file.
    pub fn remark(&self, job: Job) -> Job {
        let job = self.source.iter().fold(job, |job, path| job.watch_on_master(path));
        self.warning.iter().fold(self.notes.iter().fold(job, Job::note), Job::warning)
    }

    /// Where the rows are, if they are on the disk.
    pub(super) fn extent(&self) -> Option<Extent> {
        let Values::Mapped(extent, _) = &self.values else { return None };
        Some(extent.clone())
    }
}
