//! The options that settle what a CSV file leaves open.
//!
//! Each table of an app has a set of its own, so that an option meant for one table never drops
//! a row of another.

use std::fmt::Display;
use std::ops::RangeInclusive;

use hetrun::Error;

const HEADING: &str = "Reading CSV";

/// How a CSV file is written, as far as the user has said. An app's main table takes these.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Dialect {
    /// The first row holds names, even if they are numbers
    #[arg(long, help_heading = HEADING, conflicts_with = "no_header")]
    pub header: bool,

    /// The first row holds values, even if they look like names
    #[arg(long, help_heading = HEADING)]
    pub no_header: bool,

    /// What separates the fields: a character, `tab` or `space`
    #[arg(long, help_heading = HEADING, value_name = "C", value_parser = delimiter)]
    pub delimiter: Option<u8>,

    /// The decimal mark: `.` or `,`
    #[arg(long, help_heading = HEADING, value_name = "C", value_parser = decimal)]
    pub decimal: Option<Mark>,

    /// Lines to leave out, from 1, as in 2,40-42; `none` keeps a row that looks like a total
    #[arg(long, help_heading = HEADING, value_name = "LIST|none", value_parser = skipped_lines)]
    pub skip_rows: Option<SkippedLines>,

    /// What the options' names start with, such as `target-`.
    #[arg(skip)]
    prefix: &'static str,
}

impl Dialect {
    /// An option as it is spelled for this table: `--header` or `--target-header` for "header".
    pub fn option(&self, name: &str) -> String {
        format!("--{}{name}", self.prefix)
    }

    pub fn skipped(&self) -> &[RangeInclusive<usize>] {
        self.skip_rows.as_ref().map_or(&[], |skipped| &skipped.lines)
    }

    /// Whether the user has said that every line not skipped is what it seems.
    pub fn is_settled(&self) -> bool {
        self.skip_rows.as_ref().is_some_and(|skipped| skipped.is_complete)
    }

    pub fn skipped_list(&self) -> Vec<String> {
        let spell = |lines: &RangeInclusive<usize>| match (lines.start(), lines.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        self.skipped().iter().map(spell).collect()
    }

    /// `--skip-rows` with `more` added to what the user has given.
    pub fn skipping(&self, more: impl Display) -> String {
        let given: String = self.skipped_list().into_iter().map(|part| part + ",").collect();
        let none = if self.is_settled() { ",none" } else { "" };
        format!("{} {given}{more}{none}", self.option("skip-rows"))
    }

    /// Refuses a line that may not be a row, unless the user has settled that.
    pub fn doubt_row(&self, cause: &str, lines: impl Display) -> Result<(), Error> {
        if self.is_settled() {
            return Ok(());
        }
        let (skip, keep) = (self.skipping(lines), self.skipping("none"));
        Err(Error::input(format!(
            "{cause}; give {skip} to leave it out, or {keep} to read it as a row"
        )))
    }

    /// Refuses the options that an array would ignore.
    pub fn check_for_array(&self) -> Result<(), Error> {
        let given = [
            ("header", self.header),
            ("delimiter", self.delimiter.is_some()),
            ("decimal", self.decimal.is_some()),
            ("skip-rows", !self.skipped().is_empty()),
        ];
        match given.into_iter().find(|(_, is_given)| *is_given) {
            Some((name, _)) => {
                Err(Error::input(format!("{} is for CSV, not for an array", self.option(name))))
            }
            None => Ok(()),
        }
    }
}

/// Defines the options of [`Dialect`] for an app's second table, which `--$table` names.
macro_rules! second_dialect {
    ($name:ident, $prefix:literal, $table:literal) => {
        #[doc = concat!("How the CSV file of `--", $table, "` is written.")]
        #[derive(Clone, Debug, Default, clap::Args)]
        #[command(about = None, long_about = None)]
        pub struct $name {
            #[arg(id = concat!($prefix, "header"), long = concat!($prefix, "header"))]
            #[arg(help = concat!("As --header, for --", $table), help_heading = HEADING)]
            #[arg(requires = $table, conflicts_with = concat!($prefix, "no-header"))]
            header: bool,

            #[arg(id = concat!($prefix, "no-header"), long = concat!($prefix, "no-header"))]
            #[arg(help = concat!("As --no-header, for --", $table), help_heading = HEADING)]
            #[arg(requires = $table)]
            no_header: bool,

            #[arg(id = concat!($prefix, "delimiter"), long = concat!($prefix, "delimiter"))]
            #[arg(help = concat!("As --delimiter, for --", $table), help_heading = HEADING)]
            #[arg(requires = $table, value_name = "C", value_parser = delimiter)]
            delimiter: Option<u8>,

            #[arg(id = concat!($prefix, "decimal"), long = concat!($prefix, "decimal"))]
            #[arg(help = concat!("As --decimal, for --", $table), help_heading = HEADING)]
            #[arg(requires = $table, value_name = "C", value_parser = decimal)]
            decimal: Option<Mark>,

            #[arg(id = concat!($prefix, "skip-rows"), long = concat!($prefix, "skip-rows"))]
            #[arg(help = concat!("As --skip-rows, for --", $table), help_heading = HEADING)]
            #[arg(requires = $table, value_name = "LIST|none", value_parser = skipped_lines)]
            skip_rows: Option<SkippedLines>,
        }

        impl $name {
            /// For [`Selection::dialect`](super::Selection::dialect).
            pub fn dialect(&self) -> Dialect {
                let Self { header, no_header, delimiter, decimal, skip_rows } = self.clone();
                Dialect { header, no_header, delimiter, decimal, skip_rows, prefix: $prefix }
            }
        }
    };
}

second_dialect!(TargetDialect, "target-", "targets");
second_dialect!(ArrayDialect, "array-", "array");
second_dialect!(InitDialect, "init-", "init");

/// A file's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Point,
    Comma,
}

/// The value of `--skip-rows`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SkippedLines {
    pub lines: Vec<RangeInclusive<usize>>,
    /// The list has the word `none`: no other line is a total or a comment in disguise.
    pub is_complete: bool,
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" | b"\t" => Ok(b'\t'),
        b"space" | b" " => Ok(b' '),
        &[byte] if byte.is_ascii_punctuation() && !b"\".+-".contains(&byte) => Ok(byte),
        _ => Err("expected `tab`, `space`, or one character such as `,` or `;`"),
    }
}

fn decimal(text: &str) -> Result<Mark, &'static str> {
    match text {
        "." => Ok(Mark::Point),
        "," => Ok(Mark::Comma),
        _ => Err("expected `.` or `,`"),
    }
}

fn skipped_lines(text: &str) -> Result<SkippedLines, &'static str> {
    let mut skipped = SkippedLines::default();
    for part in text.split(',').map(str::trim) {
        match part {
            "none" => skipped.is_complete = true,
            _ => skipped.lines.push(
                number_range(part)
                    .ok_or("expected line numbers from 1, as in 2,40-42, or `none`")?,
            ),
        }
    }
    Ok(skipped)
}

/// Reads `7` or `40-42`. Numbers start at 1.
pub fn number_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.parse().ok()?, last.parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}
