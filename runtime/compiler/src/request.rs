//! A sum as its user states it.

use hetrun_core::{Error, FixedPoint};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::parameter::Parameter;

const OUTPUTS_MAX: usize = 1 << 48;

/// The type of `real`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Precision {
    /// `float`.
    F32,
    /// `double`.
    #[default]
    F64,
}

impl Precision {
    /// The size of a `real`, which is its alignment too.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => size_of::<f32>(),
            Self::F64 => size_of::<f64>(),
        }
    }
}

/// The shape of the items, or of the targets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    /// What messages call them, as in "in.csv has 3 columns".
    pub name: String,
    /// How many there are, which may be none.
    pub count: usize,
    /// The values in each.
    pub columns: usize,
}

/// A term's source, with all that its code depends on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// What messages call the source, such as the name of its file.
    pub name: String,
    /// C source that defines `term` or `scatter`.
    pub text: String,
    /// Constants for the source.
    pub parameters: Vec<Parameter>,
    /// The type of `real`, and so of the rows' values.
    pub precision: Precision,
    /// Whether the CPU uses the C library's scalar math functions.
    pub strict_math: bool,
    /// Whether a term's operations may be reordered and approximated.
    pub fast_math: bool,
    /// Whether the sum must have the same bits in every run. This needs a `bound`.
    pub is_reproducible: bool,
    /// The most that the sizes of one output's terms add up to.
    pub bound: Option<f64>,
    /// The number of outputs. Without it, each target is an output.
    pub outputs: Option<usize>,
    /// The rows that are summed over.
    pub items: Rows,
    /// A row for each output; or, with `outputs`, the rows that each item is paired with.
    pub targets: Option<Rows>,
    /// Decides how messages spell these options.
    pub caller: Caller,
}

impl Request {
    /// Refuses options that are out of range, or do not go together.
    pub(crate) fn check_options(&self) -> Result<(), Error> {
        let option = |name| self.caller.option(name);
        let cause = if self.is_reproducible && self.bound.is_none() {
            format!(
                "{} needs {}, the most that the sizes of one output's terms add up to",
                option("reproducible"),
                self.caller.option_with("bound", "B")
            )
        } else if self.fast_math && (self.is_reproducible || self.strict_math) {
            format!(
                "{} rounds every operation, so it cannot go with {}",
                option(if self.is_reproducible { "reproducible" } else { "strict_math" }),
                option("fast_math")
            )
        } else if self.bound.is_some_and(|bound| !FixedPoint::BOUNDS.contains(&bound)) {
            let (least, most) = FixedPoint::BOUNDS.into_inner();
            format!("{} must be a number from {least:e} to {most:e}", option("bound"))
        } else if self.outputs.is_some_and(|count| !(1..=OUTPUTS_MAX).contains(&count)) {
            format!("{} must be from 1 to {OUTPUTS_MAX}", option("outputs"))
        } else if self.outputs.is_none() && self.targets.is_none() {
            format!("{} needs {} or {}", self.name, option("outputs"), option("targets"))
        } else {
            return Ok(());
        };
        Err(Error::input(cause))
    }
}
