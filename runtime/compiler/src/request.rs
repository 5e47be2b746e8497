//! A sum as its user states it.

use hetrun_core::{Error, FixedPoint, Reduction};

use crate::caller::Caller;
use crate::parameter::Parameter;
use crate::precision::Precision;
use crate::run_time::RunTime;
use crate::table::Rows;

pub const OUTPUTS_MAX: usize = 1 << 48;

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
    /// Whether the sum must have the same bits in every run. A plain sum needs a `bound` for that,
    /// unless a cut-off gives each target to one device.
    pub is_reproducible: bool,
    /// The most that the sizes of one output's terms add up to.
    pub bound: Option<f64>,
    /// The number of outputs. Without it, each target is an output.
    pub outputs: Option<usize>,
    /// The rows that are summed over.
    pub items: Rows,
    /// A row for each output; or, with `outputs`, the rows that each item is paired with.
    pub targets: Option<Rows>,
    /// The values that `term` puts into `out`. Without this, `term` returns its one value.
    pub values: Option<usize>,
    /// What becomes of an output's terms.
    pub reduction: Reduction,
    /// Whether the result has the row of the item behind each term that is kept.
    pub has_indices: bool,
    /// The columns of a position, for a cut-off or a period.
    pub dimensions: Option<usize>,
    /// What may change without new code.
    pub run_time: RunTime,
    /// Decides how messages spell these options.
    pub caller: Caller,
}

impl Request {
    /// The names that the source is given, each after the command's option for it.
    pub(crate) fn names(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let parameters = self.parameters.iter().map(|it| ("param", &*it.name));
        let settings = self.run_time.settings.iter().map(|it| ("set", &*it.name));
        parameters.chain(settings).chain(self.run_time.arrays.iter().map(|it| ("array", &*it.name)))
    }

    /// Whether a cut-off makes each target an item of the job, with its result as that item's outputs.
    pub(crate) fn has_item_outputs(&self) -> bool {
        self.run_time.cutoff.is_some() && self.outputs.is_none()
    }

    pub(crate) fn needs_bound(&self) -> bool {
        self.is_reproducible && self.reduction == Reduction::Sum && !self.has_item_outputs()
    }

    /// Refuses options that are out of range, or do not go together.
    pub(crate) fn check_options(&self) -> Result<(), Error> {
        let option = |name| self.caller.option(name);
        let cause = if self.needs_bound() && self.bound.is_none() {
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
            return self.run_time.check_numbers(self.precision, self.caller);
        };
        Err(Error::input(cause))
    }
}
