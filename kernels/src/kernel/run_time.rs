//! The options whose values a kernel gets at run time.

use std::path::{Path, PathBuf};

use hetrun::{Error, RunOptions};
use hetrun_compiler::{Array, Precision, Request, RunTime, Setting};

use super::reals::Reals;
use crate::formats::file_of;
use crate::formats::table::ArrayDialect;

/// An array is held so many times on its way from its file to the workers.
const ARRAY_COPIES: usize = 5;

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct RunTimeOptions {
    /// A real for the source, which is not compiled in; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,

    /// A table that the source reads as NAME(i) or NAME(i, j); may be repeated
    #[arg(id = "array", long, value_name = "NAME=FILE", value_parser = array)]
    arrays: Vec<(String, PathBuf)>,

    /// Only pairs that are nearer than this count
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    cutoff: Option<f64>,

    /// The period of all axes, or of each; an item arrives as its image nearest to the target
    #[arg(long, value_name = "L[,L,L]", value_delimiter = ',', allow_negative_numbers = true)]
    periodic: Vec<f64>,

    /// The first columns of a row that are its position [default: 3, or the number of periods]
    #[arg(long, value_name = "D")]
    dimensions: Option<usize>,

    #[command(flatten)]
    array_dialect: ArrayDialect,
}

fn array(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, file) = text.split_once('=').ok_or("expected NAME=FILE")?;
    Ok((name.trim().into(), file.into()))
}

impl RunTimeOptions {
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.arrays.iter().map(|(_, table)| file_of(table))
    }

    /// Puts these options into a `request`, whose arrays are yet to be read.
    pub fn add_to(&self, request: Request) -> Request {
        let arrays = self.arrays.iter();
        let run_time = RunTime {
            settings: self.settings.clone(),
            arrays: arrays
                .map(|(name, _)| Array { name: name.clone(), ..Array::default() })
                .collect(),
            cutoff: self.cutoff,
            periods: self.periodic.clone(),
        };
        Request { dimensions: self.dimensions, run_time, ..request }
    }

    /// Fills the `arrays` of that request. Returns the tables, for their remarks.
    pub fn read(
        &self,
        arrays: &mut [Array],
        precision: Precision,
        options: &RunOptions,
    ) -> Result<Vec<Reals>, Error> {
        let mut bytes = 0;
        let read = |((_, path), array): (&(String, PathBuf), &mut Array)| {
            let table = Reals::read(path, self.array_dialect.dialect(), precision)?;
            bytes += ARRAY_COPIES * table.bytes().len();
            options.check_memory(&format!("giving the workers --array {}", array.name), bytes)?;
            (array.shape, array.bytes) = (table.shape(), table.bytes().into());
            Ok(table)
        };
        self.arrays.iter().zip(arrays).map(read).collect()
    }
}
