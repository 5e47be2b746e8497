//! The options that name the items and the targets.

use std::path::{Path, PathBuf};

use hetrun::Error;
use hetrun_compiler::{COLUMNS_MAX, Precision};
use xxhash_rust::xxh3::Xxh3;

use super::input::Input;
use super::reals::Reals;
use crate::formats::file_of;
use crate::formats::table::{Dialect, Selection, TargetDialect};

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Tables {
    /// The items, one a row: CSV, .npy, FILE.npz:NAME or FILE.h5:/PATH; several are read as one
    #[arg(long, value_name = "FILE", required = true)]
    input: Vec<PathBuf>,

    /// A row for each output; or, with --outputs, a second set of rows to pair the items with
    #[arg(long, value_name = "FILE")]
    targets: Option<PathBuf>,

    /// The columns of an item, in this order: names, or numbers from 1 as in 2,5-9
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    columns: Option<Vec<String>>,

    /// As --columns, for --targets
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', requires = "targets")]
    target_columns: Option<Vec<String>>,

    #[command(flatten)]
    dialect: Dialect,

    #[command(flatten)]
    target_dialect: TargetDialect,
}

impl Tables {
    pub fn has_targets(&self) -> bool {
        self.targets.is_some()
    }

    /// The files that are read, which no output may replace.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.input.iter().chain(&self.targets).map(|table| file_of(table))
    }

    /// No empty row is passed over among the items or the targets if those `are_numbered`.
    pub fn read(&self, precision: Precision, are_numbered: [bool; 2]) -> Result<Input, Error> {
        let mut hash = Xxh3::new();
        let mut read =
            |paths, selection| Reals::select(paths, selection, precision, COLUMNS_MAX, &mut hash);
        let selection = Selection {
            columns: self.target_columns.as_deref(),
            dialect: self.target_dialect.dialect(),
            has_result_per_row: are_numbered[1],
            ..Selection::default()
        };
        let targets =
            self.has_targets().then(|| read(self.targets.as_slice(), selection)).transpose()?;
        let (columns, dialect) = (self.columns.as_deref(), self.dialect.clone());
        let has_result_per_row = are_numbered[0];
        let items = read(
            &self.input,
            Selection { columns, dialect, has_result_per_row, ..Selection::default() },
        )?;
        // One file for both tables mostly means the same columns for both.
        let is_one_file = self.input == self.targets.as_slice();
        if let Some(targets) =
            targets.as_ref().filter(|_| is_one_file && self.target_columns.is_none())
        {
            let bytes = items.columns.min(targets.columns) * precision.bytes();
            if self.columns.is_some() && items.bytes()[..bytes] != targets.bytes()[..bytes] {
                return Err(Error::input(format!(
                    "--columns is for --input only, so a target of {} would have other columns than an item; \
                     give --target-columns too",
                    targets.name
                )));
            }
        }
        Ok(Input { items, targets, hash })
    }
}
