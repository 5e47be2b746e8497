//! Why a PQR file is refused.

use std::path::Path;

use hetrun::Error;

#[derive(Debug, PartialEq)]
pub struct Flaw {
    /// The line, if one is to blame.
    pub line: Option<usize>,
    pub cause: String,
}

impl Flaw {
    pub fn in_line(line: usize, cause: impl ToString) -> Self {
        Self { line: Some(line), cause: cause.to_string() }
    }

    pub fn in_file(cause: impl ToString) -> Self {
        Self { line: None, cause: cause.to_string() }
    }

    pub fn into_error(self, path: &Path) -> Error {
        let line = self.line.map_or(String::new(), |line| format!(", line {line}"));
        Error::input(format!("{}{line}: {}", path.display(), self.cause))
    }
}
