//! Parses the JSON that hetrun has stored, with errors that name the line.

use hetrun_core::Error;
use serde::de::DeserializeOwned;

pub(super) fn check_version(version: u64, known: u32) -> Result<(), Error> {
    match (1..=known.into()).contains(&version) {
        true => Ok(()),
        false => Err(Error::input(format!(
            "it has version {version}, but this hetrun reads version {known}; use a later release"
        ))),
    }
}

/// `text` begins on that line of its file.
pub(super) fn parse<T: DeserializeOwned>(text: &[u8], line: usize) -> Result<T, Error> {
    serde_json::from_slice(text).map_err(|error| explain(&error, line))
}

pub(super) fn explain(error: &serde_json::Error, first_line: usize) -> Error {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    let cause = if error.is_eof() { "it ends too early, as if cut off" } else { cause };
    let (line, column) = (first_line + error.line().max(1) - 1, error.column());
    Error::input(cause.chars().take(200).collect::<String>())
        .at(format!("line {line}, column {column}"))
}
