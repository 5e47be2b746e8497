//! What a sum is given at run time. Its names and its kind are compiled, and its values are not.

use std::str::FromStr;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::caller::Caller;
use crate::parameter;
use crate::request::{Precision, Request, Rows};
use crate::source::Source;
use crate::table::Table;

const SETTINGS_MAX: usize = 64;
/// Each array has a bit in a word of failures.
const ARRAYS_MAX: usize = 16;
const DIMENSIONS_MAX: usize = 64;
const USUAL_DIMENSIONS: usize = 3;
/// The devices count the values of an array, and the rows under a cut-off, in 32 bits.
pub const COUNT_MAX: usize = 1 << 30;

/// A `real` that the source knows by name, parsed from `NAME=VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    /// Its name in the source.
    pub name: String,
    /// Any number but NaN.
    pub value: f64,
}

impl FromStr for Setting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, value) = parameter::split(text)?;
        let value = value.parse().map_err(|_| Error::input("the value must be a number"))?;
        Ok(Self { name: name.into(), value })
    }
}

/// A table that the source reads as `NAME(i)` or `NAME(i, j)`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Array {
    /// Its name in the source.
    pub name: String,
    /// Its rows and columns.
    pub shape: Rows,
    /// Native `real`s, row after row.
    pub bytes: Vec<u8>,
}

/// The values that may differ between two sums of one [`Program`](crate::Program).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunTime {
    /// The program has their names, in this order.
    pub settings: Vec<Setting>,
    /// So it has these.
    pub arrays: Vec<Array>,
    /// Only pairs that are nearer than this count.
    pub cutoff: Option<f64>,
    /// None, one for all axes, or one for each. That of an open axis is infinite.
    pub periods: Vec<f64>,
}

/// What a program knows of them.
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
            .filter(|name| source.has_word(name) && !source.defines(name) && !is_given(name))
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

impl RunTime {
    /// The period of an axis, which is infinite if the axis is open.
    pub(crate) fn period(&self, axis: usize) -> f64 {
        self.periods.get(axis).or(self.periods.first()).copied().unwrap_or(f64::INFINITY)
    }

    /// Refuses numbers that are out of range, or that `real` cannot hold.
    pub(crate) fn check_numbers(&self, precision: Precision, caller: Caller) -> Result<(), Error> {
        let is_length = |length: f64| length > 0.0 && precision.holds(length * length);
        let is_lost = |setting: &&Setting| {
            let value = setting.value;
            !(value == 0.0 || value.is_infinite() || precision.holds(value))
        };
        let shortest = self.periods.iter().copied().fold(f64::INFINITY, f64::min);
        let option = |name| caller.option(name);
        let cause = if let Some(Setting { name, value }) = self.settings.iter().find(is_lost) {
            let name = caller.named("set", name);
            format!("{name} is {value:e}, which is no number within the range of {precision}")
        } else if self.cutoff.is_some_and(|cutoff| !is_length(cutoff)) {
            format!("{} must be a length above 0 whose square fits {precision}", option("cutoff"))
        } else if !self.periods.iter().all(|it| is_length(*it) || *it == f64::INFINITY) {
            format!("{} takes lengths above 0, or inf for an open axis", option("periodic"))
        } else if let Some(cutoff) = self.cutoff.filter(|cutoff| *cutoff > shortest / 2.0) {
            format!(
                "{} is {cutoff}, which is more than half the period {shortest}: an item could lie \
                 within it twice",
                option("cutoff")
            )
        } else {
            return Ok(());
        };
        Err(Error::input(cause))
    }

    /// Refuses an array that the source cannot read.
    pub(crate) fn check_arrays(
        &self,
        names: &Names,
        precision: Precision,
        caller: Caller,
    ) -> Result<(), Error> {
        for (Array { name, shape, bytes }, (_, has_one_index)) in
            self.arrays.iter().zip(&names.arrays)
        {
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

    /// The values by name, as they tie a checkpoint to a sum.
    pub(crate) fn identity(&self, caller: Caller) -> Vec<(String, String)> {
        let settings = self.settings.iter();
        let settings = settings.map(|it| (caller.named("set", &it.name), it.value.to_string()));
        let arrays = self.arrays.iter().map(|Array { name, shape, bytes }| {
            let (Rows { count, columns, .. }, hash) = (shape, xxh3_64(bytes));
            (caller.named("array", name), format!("{count} x {columns}, fingerprint {hash:016x}"))
        });
        let cutoff = self.cutoff.map(|cutoff| (caller.option("cutoff"), cutoff.to_string()));
        let periods = Some(&self.periods).filter(|periods| !periods.is_empty());
        let periods = periods.map(|periods| (caller.option("periodic"), format!("{periods:?}")));
        settings.chain(arrays).chain(cutoff).chain(periods).collect()
    }
}
