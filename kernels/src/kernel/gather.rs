//! Turns the rows of one file or many into `real`s, with few of them in memory at a time.

use std::path::{Path, PathBuf};

use hetrun::Error;
use hetrun_compiler::Precision;
use xxhash_rust::xxh3::Xxh3;

use super::precision::Sample;
use crate::formats::stored::{Spool, Stored};
use crate::formats::table::{Column, Selection, Sink, count};

/// What is asked of each file.
pub struct Rules<'a> {
    pub precision: Precision,
    pub selection: &'a Selection<'a>,
    pub columns_max: usize,
}

/// Takes the tables at `paths`, in their order.
pub struct Gather<'a> {
    rules: Rules<'a>,
    /// Those that have not been started.
    paths: std::slice::Iter<'a, PathBuf>,
    is_one_file: bool,
    hash: &'a mut Xxh3,
    /// The file that the others are held to, and its columns.
    model: Option<(&'a Path, Vec<Column>)>,
    /// The only file, if it holds the `real`s already. Otherwise they go to `spool`.
    in_place: Option<Stored>,
    spool: Spool,
    sample: Sample,
    narrow: Vec<f32>,
    rows: usize,
    /// Those of the files before this one.
    earlier_rows: usize,
}

impl<'a> Gather<'a> {
    pub fn new(paths: &'a [PathBuf], rules: Rules<'a>, hash: &'a mut Xxh3) -> Self {
        Self {
            rules,
            paths: paths.iter(),
            is_one_file: paths.len() == 1,
            hash,
            model: None,
            in_place: None,
            spool: Spool::default(),
            sample: Sample::default(),
            narrow: Vec::new(),
            rows: 0,
            earlier_rows: 0,
        }
    }

    pub fn columns(&self) -> &[Column] {
        self.model.as_ref().map_or(&[], |(_, columns)| columns)
    }

    pub fn warning(&self) -> Option<String> {
        self.sample.rounding_warning(self.columns())
    }

    pub fn finish(self) -> Stored {
        self.in_place.unwrap_or_else(|| self.spool.finish())
    }

    /// Refuses `columns` that are not the model's. Those that the user has listed may have any names.
    fn check_agreement(&self, columns: &[Column]) -> Result<(), Error> {
        let Some((path, known)) = &self.model else { return Ok(()) };
        let (name, option) = (path.display(), self.rules.selection.dialect.option("columns"));
        if columns.len() != known.len() {
            return Err(Error::input(format!(
                "it has {}, but {name} has {}; choose those that they share with {option}",
                count(columns.len(), "column"),
                known.len()
            )));
        }
        let differ = |(a, b): &(&Column, &Column)| {
            !a.name.is_empty()
                && !b.name.is_empty()
                && a.name.to_lowercase() != b.name.to_lowercase()
        };
        match columns.iter().zip(known).find(differ) {
            Some((own, other)) if self.rules.selection.columns.is_none() => {
                Err(Error::input(format!(
                    "it has the column {own} where {name} has {other}; give {option} with names to \
                 match the columns by name, or with numbers to match them by place"
                )))
            }
            _ => Ok(()),
        }
    }
}

impl Sink for Gather<'_> {
    fn start(&mut self, columns: &[Column]) -> Result<(), Error> {
        let (width, most) = (columns.len(), self.rules.columns_max);
        if width > most {
            return Err(Error::input(format!("it has {width} columns, and the limit is {most}")));
        }
        self.check_agreement(columns)?;
        let path = self.paths.next();
        let has_names = |columns: &[Column]| columns.iter().any(|column| !column.name.is_empty());
        if self.model.is_none() || has_names(columns) && !has_names(self.columns()) {
            self.model = path.map(|path| (&**path, columns.to_vec()));
        }
        self.earlier_rows = self.rows;
        Ok(())
    }

    fn offer(&mut self, floats: &Stored, float_bytes: usize) {
        let is_usable = self.is_one_file && float_bytes == self.rules.precision.bytes();
        self.in_place = (is_usable && floats.extent().is_some()).then(|| floats.clone());
    }

    fn add(&mut self, values: &[f64]) -> Result<(), Error> {
        let columns = self.columns().len();
        let mut bytes = bytemuck::cast_slice(values);
        if self.rules.precision == Precision::F32 {
            self.narrow.clear();
            self.narrow.extend(values.iter().map(|value| *value as f32));
            if self.narrow.iter().fold(false, |any, value| any | value.is_infinite()) {
                let index = self.narrow.iter().take_while(|value| value.is_finite()).count();
                return Err(Error::input(format!(
                    "{:e}, in data row {}, is too large for --precision f32",
                    values[index],
                    self.rows - self.earlier_rows + index / columns + 1
                )));
            }
            self.sample.add(self.rows, values, columns);
            bytes = bytemuck::cast_slice(&self.narrow);
        }
        self.rows += values.len() / columns;
        self.hash.update(bytes);
        if self.in_place.is_some() { Ok(()) } else { self.spool.add(bytes) }
    }
}
