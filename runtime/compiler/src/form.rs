//! Which of the five functions a kernel file defines.

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use crate::request::Request;
use crate::source::Source;
use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Form {
    /// Whether the function chooses its outputs itself.
    pub is_scatter: bool,
    /// Whether each target is an output.
    pub has_targets: bool,
    /// Whether the sum is over every pair of an item and a target.
    pub has_pairs: bool,
}

impl Form {
    /// Checks the file's function against the options that were given.
    pub fn of(source: &Source<'_>, request: &Request) -> Result<Self, Error> {
        let (name, caller) = (source.name(), request.caller);
        let (has_outputs, has_targets) = (request.outputs.is_some(), request.targets.is_some());
        let found = match (source.function("term"), source.function("scatter")) {
            (Some(function), None) | (None, Some(function)) => function,
            (Some(_), Some(_)) => {
                return Err(Error::input(format!(
                    "{name} defines both term and scatter; keep one"
                )));
            }
            (None, None) => {
                let wanted = Self {
                    is_scatter: false,
                    has_targets: !has_outputs,
                    has_pairs: has_outputs && has_targets,
                };
                return Err(Error::input(format!(
                    "{name} defines neither term nor scatter; write {}",
                    wanted.signature()
                )));
            }
        };
        let is_scatter = found.name == "scatter";
        let form =
            Self { is_scatter, has_targets: !has_outputs, has_pairs: has_outputs && has_targets };
        if is_scatter && !has_outputs {
            let outputs = caller.option_with("outputs", "N");
            return Err(Error::input(format!("{name}:{}: scatter needs {outputs}", found.line)));
        }
        let pointers: &[bool] = match form {
            Self { has_pairs: true, .. } => &[true, true, false],
            _ => &[true, form.has_targets],
        };
        // A row is shared by all its terms, so it must not be written to.
        let is_row = |words: &Vec<&str>| {
            (words.contains(&"*") || words.contains(&"[")) && words.contains(&"const")
        };
        if !found.parameters.iter().map(is_row).eq(pointers.iter().copied()) {
            let options = [("outputs", has_outputs), ("targets", has_targets)];
            let given = options.iter().filter(|option| option.1);
            let given =
                given.map(|(name, _)| caller.option(name)).collect::<Vec<_>>().join(" and ");
            return Err(Error::input(format!(
                "{name}:{}: with {given}, this must be {}",
                found.line,
                form.signature()
            )));
        }
        Ok(form)
    }

    /// Refuses a function that plainly reads past the end of a row. `tables` are the items and
    /// any targets.
    pub fn check_columns(self, source: &Source<'_>, tables: &[Table<'_>]) -> Result<(), Error> {
        let function = source.function(self.function());
        for (parameter, table) in tables.iter().enumerate() {
            let greatest = function.and_then(|function| source.greatest_index(function, parameter));
            if let Some((index, line)) = greatest.filter(|(index, _)| *index >= table.columns) {
                let (name, width) = (source.name(), table.describe_width());
                return Err(Error::input(format!(
                    "{name}:{line}: this reads [{index}] of a row, but {width}"
                )));
            }
        }
        Ok(())
    }

    pub fn function(self) -> &'static str {
        if self.is_scatter { "scatter" } else { "term" }
    }

    pub fn signature(self) -> String {
        let target = if self.has_targets || self.has_pairs { ", const real *target" } else { "" };
        match self {
            Self { is_scatter: true, .. } => {
                format!("void scatter(const real *item{target}, Sums sums)")
            }
            Self { has_targets: true, .. } => format!("real term(const real *item{target})"),
            _ => format!("real term(const real *item{target}, long j)"),
        }
    }
}
