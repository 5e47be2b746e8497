//! What a sum is given at run time. Its names and its kind are compiled, and its values are not.

use std::str::FromStr;

use hetrun_core::Error;
use xxhash_rust::xxh3::xxh3_64;

use crate::caller::Caller;
use crate::parameter;
use crate::precision::Precision;
use crate::table::Rows;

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
        let number: f64 = value.parse().map_err(|_| Error::input("the value must be a number"))?;
        let mut digits = value.chars().take_while(|c| !['e', 'E'].contains(c));
        match digits.any(|c| ('1'..='9').contains(&c)) && (number == 0.0 || number.is_infinite()) {
            true => Err(Error::input("the value is beyond the range of f64")),
            false => Ok(Self { name: name.into(), value: number }),
        }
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
