//! Writes `RESULTS.csv`: the table's rows, each with its task's result.

use std::io;
use std::path::PathBuf;

use hetrun_core::Error;
use hetrun_engine::job::output_file::OutputFile;

use super::journal::{Journal, TaskResult};
use super::options::MapOptions;
use super::table::Table;

const COLUMNS: [&str; 5] = ["status", "seconds", "host", "device", "output"];
/// A spreadsheet runs a cell that starts with one of these as a formula, unless it starts with
/// the apostrophe.
const FORMULA_STARTS: [char; 5] = ['=', '+', '-', '@', '\''];
/// A spreadsheet's cell holds 32,767 characters, and what spills over would have no apostrophe.
const CELL_CHARS_MAX: usize = 32_700;

pub(super) struct Results {
    file: OutputFile,
    added: [String; 5],
}

/// The names of the columns that the results add. Refuses one that would be there twice.
pub(super) fn added_columns(map: &MapOptions, table: &Table) -> Result<[String; 5], Error> {
    let added = COLUMNS.map(|name| format!("{}{name}", map.column_prefix));
    if let Some(name) = table.names().iter().find(|name| added.contains(name)) {
        return Err(Error::input(format!(
            "{} has a column {name:?}, and the results would add another; rename it, or give \
             --column-prefix {}task_ for the added ones",
            map.table.display(),
            map.column_prefix
        )));
    }
    Ok(added)
}

impl Results {
    /// Refuses a file that cannot be written or is one of the `inputs`, and a column that would be
    /// there twice.
    pub(super) fn new(map: &MapOptions, table: &Table, inputs: &[PathBuf]) -> Result<Self, Error> {
        let file = OutputFile::new(&map.output)?;
        if inputs.iter().any(|input| file.collides_with(input)) {
            let path = map.output.display();
            return Err(Error::input(format!("-o names {path}, which the job uses already")));
        }
        Ok(Self { file, added: added_columns(map, table)? })
    }

    /// Every row must have its result.
    pub(super) fn write(&self, table: &Table, journal: &Journal) -> Result<(), Error> {
        self.file.write(|file| {
            let mut writer = csv::WriterBuilder::new().buffer_capacity(1 << 16).from_writer(file);
            writer.write_record(table.header().iter().chain(&self.added))?;
            for row in 0..table.len() as u32 {
                let cells = table.cells(row).map_err(io::Error::other)?;
                let TaskResult { status, seconds, host, device, output } =
                    journal.result(row).map_err(io::Error::other)?;
                let added =
                    [status.to_string(), format!("{seconds:.3}"), host, device, guard(&output)];
                writer.write_record(cells.iter().chain(&added))?;
            }
            writer.flush()
        })
    }
}

/// Puts an apostrophe wherever a formula could start. A spreadsheet that splits at semicolons or
/// tabs does so inside the cell's quotes too. A number such as `-1.5` is no formula.
fn guard(output: &str) -> String {
    let guard_part = |part: &str| {
        let text = part.trim_start_matches([' ', '"']);
        let is_number = text.trim_end_matches([' ', ';', '\t']).parse().is_ok_and(f64::is_finite);
        let mark = if text.starts_with(FORMULA_STARTS) && !is_number { "'" } else { "" };
        format!("{}{mark}{text}", &part[..part.len() - text.len()])
    };
    let mut guarded: String = output.split_inclusive([';', '\t']).map(guard_part).collect();
    if let Some((end, _)) = guarded.char_indices().nth(CELL_CHARS_MAX) {
        guarded.replace_range(end.., "…");
    }
    guarded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_guarded_and_numbers_are_not() {
        for output in ["-1.5", "+2e-3", "a=b", "1;-2\t-3", r#"{"x": [1,-2]}"#, ""] {
            assert_eq!(guard(output), output);
        }
        for (output, expected) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", " '@SUM(A1)"),
            ("-1+A1", "'-1+A1"),
            ("'x", "''x"),
            ("a;\"=b\";\t+c", "a;\"'=b\";\t'+c"),
        ] {
            assert_eq!(guard(output), expected);
        }
        assert!(guard(&"=;".repeat(16_000)).chars().count() <= 32_767);
    }
}
