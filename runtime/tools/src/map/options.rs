//! The options of `hetrun map`.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use hetrun_engine::job::values;

const READING: &str = "Reading the table";

/// Runs a program once for each row of a table, on all cores or GPUs
#[derive(Clone, Debug, clap::Args)]
pub struct MapOptions {
    /// The tasks: a row for each, below a header that names the columns
    #[arg(value_name = "TASKS.csv")]
    pub(super) table: PathBuf,

    /// Where to write the rows, each with its status, seconds, host, device and output
    #[arg(short, long, value_name = "RESULTS.csv")]
    pub(super) output: PathBuf,

    /// The CPU threads that one task uses [default: 1]
    #[arg(long, value_name = "N", value_parser = values::count::<1>)]
    pub(super) threads_per_task: Option<usize>,

    /// End a task that has run for this many seconds, and count it as failed [default: no limit]
    #[arg(long, value_name = "S", value_parser = values::seconds)]
    pub(super) task_timeout: Option<f64>,

    /// The most that --log-dir keeps of one task's stdout, and of its stderr [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub(super) log_limit: Option<u64>,

    /// Put this before the names of the five columns that are added
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub(super) column_prefix: String,

    /// The program and its arguments; {NAME} becomes that column's text, and {#} the row's number
    #[arg(required = true, last = true, value_name = "PROGRAM")]
    pub(super) program: Vec<OsString>,

    #[command(flatten)]
    pub(super) dialect: Dialect,
}

/// How the table is written, as far as the user has said.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Dialect {
    /// The first row holds names, even if they are numbers
    #[arg(long, help_heading = READING, conflicts_with = "no_header")]
    pub(super) header: bool,

    /// The first row is a task, and the columns are {1}, {2} and so on
    #[arg(long, help_heading = READING)]
    pub(super) no_header: bool,

    /// What separates the cells: a character, `tab` or `space`
    #[arg(long, help_heading = READING, value_name = "C", value_parser = delimiter)]
    pub(super) delimiter: Option<u8>,

    /// Lines to leave out, from 1, as in 2,40-42; `none` keeps a row that looks like a comment
    #[arg(long, help_heading = READING, value_name = "LIST|none", value_delimiter = ',')]
    #[arg(value_parser = lines)]
    pub(super) skip_rows: Vec<Skip>,
}

/// One entry of `--skip-rows`.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Skip {
    Lines(RangeInclusive<usize>),
    /// Every line that is not listed is a row.
    NoOther,
}

impl Dialect {
    pub(super) fn skips(&self, line: usize) -> bool {
        self.skip_rows.iter().any(|skip| matches!(skip, Skip::Lines(it) if it.contains(&line)))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.skip_rows.contains(&Skip::NoOther)
    }
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" | b"\t" => Ok(b'\t'),
        b"space" | b" " => Ok(b' '),
        &[byte] if byte.is_ascii_punctuation() && byte != b'"' => Ok(byte),
        _ => Err("expected `tab`, `space`, or one character such as `,` or `;`"),
    }
}

fn lines(text: &str) -> Result<Skip, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Skip::Lines(first..=last)),
        _ if text.trim() == "none" => Ok(Skip::NoOther),
        _ => Err("expected line numbers from 1, as in 2,40-42, or `none`"),
    }
}
