//! The constants that a user gives a term by name.

use std::fmt;
use std::str::FromStr;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

const RESERVED: [&str; 7] = ["M", "real", "term", "scatter", "Sums", "OUTPUTS", "TARGET_COLUMNS"];

/// The value of a parameter, in C's spelling.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Constant {
    /// `2`, which people write for an integer and for a real alike. `integers` settles which.
    Whole(i64),
    /// `2L`.
    Long(i64),
    /// `2.0`.
    Real(f64),
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(value) => write!(f, "{value}"),
            Self::Long(value) => write!(f, "{value}L"),
            Self::Real(value) => write!(f, "{value:?}"),
        }
    }
}

/// A constant for the source, parsed from `NAME=VALUE`: `2.0` is a real, `2L` an integer, and `2` either.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    pub(crate) name: String,
    pub(crate) value: Constant,
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)
    }
}

impl FromStr for Parameter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, value) = split(text)?;
        let long = || value.strip_suffix(['L', 'l'])?.parse().ok().map(Constant::Long);
        let real = || value.parse().ok().filter(|real: &f64| real.is_finite()).map(Constant::Real);
        let value = (value.parse().ok().map(Constant::Whole))
            .or_else(long)
            .or_else(real)
            .ok_or_else(|| Error::input("the value must be a number, such as 2, 2.0 or 2L"))?;
        Ok(Self { name: name.into(), value })
    }
}

/// The two parts of `NAME=VALUE`.
pub fn split(text: &str) -> Result<(&str, &str), Error> {
    let (name, value) = text.split_once('=').ok_or_else(|| Error::input("expected NAME=VALUE"))?;
    check_name(name.trim()).map(|()| (name.trim(), value.trim()))
}

pub fn check_name(name: &str) -> Result<(), Error> {
    if !name.starts_with(|c: char| c.is_ascii_alphabetic())
        || name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_')
    {
        Err(Error::input("the name must be letters, digits and underscores, a letter first"))
    } else if RESERVED.contains(&name) || name.to_lowercase().starts_with("hetrun") {
        Err(Error::input(format!("{name} is a name of hetrun's")))
    } else {
        Ok(())
    }
}
