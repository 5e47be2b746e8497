//! The names that a source is given, and what its code must know of the values behind them.

use std::collections::BTreeMap;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::parameter::check_name;
use crate::precision::Precision;
use crate::request::Request;
use crate::run_time::{Array, COUNT_MAX, RunTime};
use crate::source::Source;
use crate::table::Table;

const SETTINGS_MAX: usize = 64;
/// Each array has a bit in a word of failures.
const ARRAYS_MAX: usize = 16;
const DIMENSIONS_MAX: usize = 64;
const USUAL_DIMENSIONS: usize = 3;

/// What a program knows of a sum's [`RunTime`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    pub settings: Vec<String>,
    /// Each with whether the source plainly gives it a single index somewhere.
    pub arrays: Vec<(String, bool)>,
    /// Those of `ITEM_INDEX` and `TARGET_INDEX` that the source uses, and leaves to hetrun.
    pub row_numbers: Vec<String>,
    pub has_cutoff: bool,
    pub is_periodic: bool,
    /// The columns of a position, or 0 if nothing needs one.
    pub dimensions: usize,
}

impl Names {
    pub fn of(request: &Request, source: &Source<'_>) -> Result<Self, Error> {
        let (RunTime { settings, arrays, cutoff, periods }, caller) =
            (&request.run_time, request.caller);
        let option = |name| caller.option(name);
        let has_positions = cutoff.is_some() || !periods.is_empty();
        let of_periods = Some(periods.len()).filter(|count| *count > 1);
        let dimensions = request.dimensions.or(of_periods).unwrap_or(USUAL_DIMENSIONS);
        let is_given = |name: &str| request.names().any(|(_, given)| given == name);
        let row_numbers: Vec<String> = ["ITEM_INDEX", "TARGET_INDEX"]
            .into_iter()
            .filter(|name| source.has_word(name) && !is_given(name))
            .filter(|name| !source.has_after(&["define"], name) && !source.declares_anywhere(name))
            .map(String::from)
            .collect();
        let cause = if settings.len() > SETTINGS_MAX || arrays.len() > ARRAYS_MAX {
            format!("a sum has {SETTINGS_MAX} settings and {ARRAYS_MAX} arrays at most")
        } else if has_positions && request.targets.is_none() {
            let given = if cutoff.is_some() { "cutoff" } else { "periodic" };
            format!("{} is about pairs, so it needs {}", option(given), option("targets"))
        } else if request.dimensions.is_some() && !has_positions {
            format!("{} needs {} or {}", option("dimensions"), option("cutoff"), option("periodic"))
        } else if !(1..=DIMENSIONS_MAX).contains(&dimensions) {
            format!("{} must be from 1 to {DIMENSIONS_MAX}", option("dimensions"))
        } else if let Some(count) = of_periods.filter(|count| *count != dimensions) {
            let (periodic, given) = (option("periodic"), option("dimensions"));
            format!("{periodic} has {count} periods, but {given} is {dimensions}")
        } else if request.targets.is_none() && row_numbers.iter().any(|it| it == "TARGET_INDEX") {
            format!("{} uses TARGET_INDEX, which needs {}", source.name(), option("targets"))
        } else {
            return Ok(Self {
                settings: settings.iter().map(|setting| setting.name.clone()).collect(),
                arrays: (arrays.iter())
                    .map(|array| (array.name.clone(), source.has_call_of_one(&array.name)))
                    .collect(),
                row_numbers,
                has_cutoff: cutoff.is_some(),
                is_periodic: !periods.is_empty(),
                dimensions: if has_positions { dimensions } else { 0 },
            });
        };
        Err(Error::input(cause))
    }

    /// Whether the source's functions need `hetrun_Context`.
    pub fn are_in_source(&self) -> bool {
        self.settings.len() + self.arrays.len() + self.row_numbers.len() > 0
    }

    pub fn periods(&self) -> usize {
        if self.is_periodic { self.dimensions } else { 0 }
    }

    /// Refuses `tables` that are too narrow for a position.
    pub fn check_positions(&self, tables: &[Table<'_>], caller: Caller) -> Result<(), Error> {
        match tables.iter().find(|table| table.columns < self.dimensions) {
            Some(table) => Err(Error::input(format!(
                "a position is the first {} columns of a row, but {}; give {}",
                self.dimensions,
                table.describe_width(),
                caller.option_with("dimensions", "D")
            ))),
            None => Ok(()),
        }
    }

    /// Refuses an array that the source cannot read.
    pub fn check_arrays(
        &self,
        arrays: &[Array],
        precision: Precision,
        caller: Caller,
    ) -> Result<(), Error> {
        for (Array { name, shape, bytes }, (_, has_one_index)) in arrays.iter().zip(&self.arrays) {
            let (given, count, columns) = (caller.named("array", name), shape.count, shape.columns);
            let values = bytes.len() / precision.bytes();
            let cause = if count.checked_mul(columns) != Some(values) {
                format!("the {values} values of {given} are not whole rows of {columns}")
            } else if !(1..=COUNT_MAX).contains(&values) {
                format!("{given} must have from 1 to {COUNT_MAX} values")
            } else if *has_one_index && count > 1 && columns > 1 {
                format!("{given} has {count} rows of {columns} columns, so write {name}(i, j)")
            } else {
                continue;
            };
            return Err(Error::input(cause));
        }
        Ok(())
    }

    /// The macros that `context.h` reads.
    pub fn macros(&self) -> [(&'static str, usize); 5] {
        [
            ("HETRUN_SETTINGS", self.settings.len()),
            ("HETRUN_ARRAYS", self.arrays.len()),
            ("HETRUN_CUTOFF", self.has_cutoff.into()),
            ("HETRUN_PERIODS", self.periods()),
            ("HETRUN_DIMENSIONS", self.dimensions),
        ]
    }
}

/// Refuses parameters, settings and arrays whose value would not be the one that counts, as after a
/// mistyped name. Returns warnings of the unused ones that can do no such harm.
pub fn check(request: &Request, source: &Source<'_>) -> Result<Vec<String>, Error> {
    let (file, mut names) = (source.name(), BTreeMap::new());
    for (option, name) in request.names() {
        let given = request.caller.named(option, name);
        check_name(name).map_err(|error| error.at(&given))?;
        let cause = match names.insert(name, given.clone()) {
            Some(earlier) if earlier == given => format!("{given} is given twice"),
            Some(earlier) => format!("{earlier} and {given} have the same name"),
            None if source.has_after(&["define"], name) && !source.has_after(&["ifndef"], name) => {
                format!("{file} defines {name} too; put its #define inside #ifndef {name}")
            }
            None if option != "param" && source.declares_anywhere(name) => {
                format!("{file} declares {name} itself, so {given} needs another name")
            }
            // A macro could take the name alone, and add the brackets.
            None if option == "array"
                && source.has_word(name)
                && !source.has_after(&[name], "(")
                && !source.has_word("define") =>
            {
                format!("{given} has rows, so {file} must read it as {name}(i) or {name}(i, j)")
            }
            None => continue,
        };
        return Err(Error::input(cause));
    }
    let unused = names.iter().filter(|(name, _)| !source.has_word(name));
    let unused: Vec<_> = unused.map(|(_, given)| format!("{file} does not use {given}")).collect();
    match (unused.first(), source.defaults().find(|name| !names.contains_key(name))) {
        (Some(unused), Some(default)) => Err(Error::input(format!(
            "{unused}, and would keep its default for {default}; correct the name, or leave it out"
        ))),
        // Any other Python function refuses a keyword that it does not know.
        (Some(unused), None) if request.caller == Caller::Python => Err(Error::input(unused)),
        _ => Ok(unused),
    }
}
