//! A table as a kernel reads it: native `real`s, row after row.

use std::path::Path;

use hetrun::{Error, Job};
use hetrun_compiler::{Precision, Rows};

use super::precision;
use crate::formats::read_table;
use crate::formats::table::{Access, Selection};

pub struct Reals {
    /// The file or the files, for messages.
    pub name: String,
    pub rows: usize,
    pub columns: usize,
    precision: Precision,
    words: Vec<u64>,
    notes: Vec<String>,
    warning: Option<String>,
}

impl Reals {
    /// Every column of numbers in `FILE`, `FILE.npz:NAME` or `FILE.h5:/PATH`.
    #[allow(dead_code)]
    pub fn read(path: &Path, precision: Precision) -> Result<Self, Error> {
        Self::select(path, Selection::default(), precision)
    }

    pub(super) fn select(
        path: &Path,
        selection: Selection<'_>,
        precision: Precision,
    ) -> Result<Self, Error> {
        let is_f32 = precision == Precision::F32;
        let table = read_table(path, &Selection { access: Access::ByPlace, is_f32, ..selection })?;
        let (bytes, warning) = if is_f32 {
            precision::check_range(&table, path)?;
            let bytes = table.values.iter().flat_map(|value| (*value as f32).to_ne_bytes());
            (bytes.collect(), precision::rounding_warning(&table, path))
        } else {
            (bytemuck::cast_slice(&table.values).to_vec(), None)
        };
        let (name, columns, notes) = (path.display().to_string(), table.columns, table.notes);
        let mut reals =
            Self { name, rows: 0, columns, precision, words: Vec::new(), notes, warning };
        reals.replace(bytes, columns);
        Ok(reals)
    }

    /// They are aligned for `f64`.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.rows * self.columns * self.precision.bytes()]
    }

    pub fn shape(&self) -> Rows {
        Rows { name: self.name.clone(), count: self.rows, columns: self.columns }
    }

    /// Gives the workers these rows, of so many `columns`, in place of the file's. The job's
    /// fingerprint stays that of the file's rows.
    pub fn replace(&mut self, bytes: Vec<u8>, columns: usize) {
        (self.rows, self.columns) = (bytes.len() / (columns * self.precision.bytes()), columns);
        self.words = bytemuck::pod_collect_to_vec(&bytes);
    }

    /// Adds what the user should know about the table to `job`.
    pub fn remark(&self, job: Job) -> Job {
        self.warning.iter().fold(self.notes.iter().fold(job, Job::note), Job::warning)
    }
}
