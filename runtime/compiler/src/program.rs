//! A checked term as plain data, from which any process can generate its code.

use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::form::Form;
use crate::math::{self, Math};
use crate::parameter::Parameter;
use crate::request::{Precision, Request};
use crate::source::Source;

/// Items that are summed in `real` before their sum joins the `f64` output.
const BLOCK_ITEMS: usize = 512;
/// Only whole blocks of a reproducible sum can be shared out or saved. So its blocks shrink until
/// there are this many, but keep an item for so many outputs, which each block has to round.
const REPRODUCIBLE_BLOCKS: usize = 1024;
const OUTPUTS_PER_BLOCK_ITEM: usize = 128;

/// A term that has passed [`check`](crate::check()), with its options and the shape of its rows.
///
/// It holds no rows, and serves any number of items: their number at the check only tunes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(crate) caller: Caller,
    /// As `integers::settle` has left them.
    pub(crate) parameters: Vec<Parameter>,
    /// Whether a product of parameters would have wrapped in 32 bits.
    pub(crate) exceeds_int: bool,
    pub(crate) form: Form,
    pub(crate) item_columns: usize,
    pub(crate) target_columns: usize,
    /// Whether the rows that a CPU's vector could hold are enough to fill it.
    pub(crate) has_many_rows: bool,
    /// Whether the targets form a grid, whose neighbours can share work under fast math.
    pub(crate) has_grid: bool,
    /// Whether one more sum follows the outputs, for the calls of `add` that miss them.
    pub(crate) counts_misses: bool,
    precision: Precision,
    strict_math: bool,
    fast_math: bool,
    /// Only a reproducible sum has one.
    bound: Option<f64>,
    outputs: usize,
    targets: usize,
    block_items: usize,
    fingerprint: String,
    looks_for_nan: bool,
    is_of_first_release: bool,
}

/// What a finished sum holds.
#[derive(Debug, PartialEq)]
pub struct Outcome<'a> {
    /// The result.
    pub outputs: &'a [f64],
    /// The calls of `add` whose index lay outside the outputs, if the program counts them.
    pub outside: Option<u64>,
}

impl Program {
    /// The name in [`Self::identity`] of the source's fingerprint.
    pub const SOURCE: &str = "the kernel's source";

    /// A program that is yet to be tuned to its rows, and to have its parameters settled.
    pub(crate) fn new(request: &Request, source: &Source<'_>, form: Form) -> Self {
        let (targets, target_columns) =
            request.targets.as_ref().map_or((0, 0), |rows| (rows.count, rows.columns));
        let outputs = request.outputs.unwrap_or(targets);
        // An item of a sum over pairs is a block's work already. A block that is scattered ends
        // with a pass over the output, so it gets a term for each output, if 1,024 blocks remain.
        let terms_of_item = if form.has_pairs { targets.max(1) } else { 1 };
        let most_terms =
            (request.items.count.saturating_mul(terms_of_item) / 1024).max(BLOCK_ITEMS);
        let block_terms = if form.is_scatter {
            outputs.clamp(BLOCK_ITEMS, most_terms)
        } else if request.is_reproducible && !form.has_pairs {
            // A library caller's program serves for all counts up to the same power of two.
            let for_sharing = request.items.count.next_power_of_two() / REPRODUCIBLE_BLOCKS;
            for_sharing.max(outputs / OUTPUTS_PER_BLOCK_ITEM).clamp(1, BLOCK_ITEMS)
        } else {
            BLOCK_ITEMS
        };
        Self {
            name: source.name().into(),
            text: source.text().into(),
            caller: request.caller,
            parameters: request.parameters.clone(),
            exceeds_int: false,
            form,
            item_columns: request.items.columns,
            target_columns,
            has_many_rows: false,
            has_grid: false,
            counts_misses: form.is_scatter,
            precision: request.precision,
            strict_math: request.strict_math,
            fast_math: request.fast_math,
            bound: request.bound.filter(|_| request.is_reproducible),
            outputs,
            targets,
            block_items: block_terms.div_ceil(terms_of_item),
            fingerprint: source.fingerprint(),
            looks_for_nan: math::looks_for_nan(source),
            is_of_first_release: false,
        }
    }

    /// The values in the result.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The sums that a job must have: the outputs, and for a scatter its count of misses.
    pub fn sums(&self) -> usize {
        self.outputs + usize::from(self.counts_misses)
    }

    /// The job's block: the items that are summed before they join the output.
    pub fn block_items(&self) -> usize {
        self.block_items
    }

    /// Whether the function chooses its outputs itself, so that each tile must be the whole output.
    pub fn is_scatter(&self) -> bool {
        self.form.is_scatter
    }

    /// The bound of a reproducible sum. Any other sum must be given none.
    pub fn bound(&self) -> Option<f64> {
        self.bound
    }

    /// The type of `real`.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The size of one item.
    pub fn item_bytes(&self) -> usize {
        self.item_columns * self.precision.bytes()
    }

    /// The size of one target, or zero if the function takes none.
    pub fn target_bytes(&self) -> usize {
        self.target_columns * self.precision.bytes()
    }

    /// The number of targets.
    pub fn targets(&self) -> usize {
        self.targets
    }

    /// A hash of the source without its comments and spaces.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The settings that the result depends on, by name. They tie a checkpoint to this program.
    pub fn identity(&self) -> Vec<(String, String)> {
        let option = |name| self.caller.option(name);
        let mut settings = vec![
            (Self::SOURCE.into(), self.fingerprint.clone()),
            ("the form".into(), self.form.signature()),
            ("the columns".into(), format!("{} and {}", self.item_columns, self.target_columns)),
            (option("precision"), format!("{:?}", self.precision).to_lowercase()),
            (option("strict_math"), self.strict_math.to_string()),
        ];
        // An integer's value counts, and not how its type came to be known.
        settings.extend(self.parameters.iter().map(|Parameter { name, value }| {
            (self.caller.parameter(name), value.to_string().trim_end_matches('L').into())
        }));
        if self.exceeds_int {
            settings.push(("the width of the parameters' products".into(), "64 bits".into()));
        }
        if !self.is_of_first_release {
            settings.push((option("fast_math"), self.fast_math.to_string()));
        }
        settings.extend(self.bound.map(|bound| (option("bound"), bound.to_string())));
        settings
    }

    /// What decides the cost of a term. Only runs with equal variants share their timings.
    pub fn variants(&self) -> [String; 3] {
        [
            self.fingerprint.clone(),
            format!("{:?}, {} columns", self.precision, self.item_columns),
            format!("{:?} math", self.math()),
        ]
    }

    /// Splits a finished job's [`Self::sums`].
    pub fn outcome<'a>(&self, sums: &'a [f64]) -> Outcome<'a> {
        let (outputs, misses) = sums.split_at(self.outputs.min(sums.len()));
        Outcome { outputs, outside: misses.first().map(|sum| self.outside(*sum)) }
    }

    /// The calls of `add` that missed the outputs, from the `sum` that follows those.
    pub fn outside(&self, sum: f64) -> u64 {
        (sum / 2_f64.powi(self.miss_exponent())) as u64
    }

    /// The program with the sums and the identity that it had in hetrun 0.1.0, so that it continues
    /// a checkpoint of that release: it counts no misses, its blocks do not shrink, and fast math is
    /// not in its identity.
    pub fn of_first_release(self) -> Self {
        let may_shrink = !self.form.is_scatter && !self.form.has_pairs;
        let block_items = if may_shrink { BLOCK_ITEMS } else { self.block_items };
        Self { counts_misses: false, is_of_first_release: true, block_items, ..self }
    }

    /// Whether hetrun 0.1.0 gave this program fast math.
    pub fn was_fast_in_first_release(&self) -> bool {
        !(self.strict_math || self.is_reproducible() || self.is_scatter() || self.looks_for_nan)
    }

    pub(crate) fn is_reproducible(&self) -> bool {
        self.bound.is_some()
    }

    /// Each miss adds 2 to this power. In a reproducible job that is the step to which sums are
    /// rounded, 51 bits below the bound, so that the count is exact and stays within the bound.
    pub(crate) fn miss_exponent(&self) -> i32 {
        let exponent = |bound: f64| (bound.to_bits() >> 52) as i32 - (f64::MAX_EXP - 1);
        self.bound.map_or(0, |bound| exponent(bound) + 1 - 51)
    }

    /// A scatter gains little from vector math functions, and they would move a value at a bin's edge.
    pub(crate) fn math(&self) -> Math {
        match self.fast_math {
            true => Math::Fast,
            false if self.strict_math || self.is_reproducible() || self.is_scatter() => {
                Math::Strict
            }
            false => Math::Default,
        }
    }

    /// The number of outputs, if the code depends on it. Where each target is an output it mostly
    /// does not, and so one compiled kernel serves any number of targets.
    pub(crate) fn compiled_outputs(&self, source: &Source<'_>) -> Option<usize> {
        (!self.form.has_targets || source.has_word("OUTPUTS")).then_some(self.outputs)
    }
}
