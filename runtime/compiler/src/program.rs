//! A checked term as plain data, from which any process can generate its code.

use hetrun_core::{Error, Fold, ItemCosts, Join, Reduction, Shape};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::form::Form;
use crate::math::{self, Math};
use crate::names::Names;
use crate::parameter::Parameter;
use crate::precision::Precision;
use crate::reducer::{Pass, Reducer};
use crate::request::{OUTPUTS_MAX, Request};
use crate::source::Source;

/// Items that are summed in `real` before their sum joins the `f64` output.
const BLOCK_ITEMS: usize = 512;
/// Only whole blocks of a reproducible sum can be shared out or saved. So its blocks shrink until
/// there are this many, but keep an item for so many outputs, which each block has to round.
const REPRODUCIBLE_BLOCKS: usize = 1024;
const OUTPUTS_PER_BLOCK_ITEM: usize = 128;
/// The items that a target is taken to have within its cut-off, for the size of a block.
const NEAR_ITEMS: usize = 32;
/// Below so many rows or outputs, an `int` holds their numbers, with room to step past the last.
const INT_INDEX_MAX: usize = 0x7fff_0000;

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
    /// That of the first round.
    pub(crate) reducer: Reducer,
    pub(crate) names: Names,
    /// Whether an `int` holds the numbers of the outputs, and of the rows if they are needed.
    pub(crate) has_int_index: bool,
    /// Whether the targets form a grid, whose neighbours can share work under fast math.
    pub(crate) has_grid: bool,
    /// Whether one more sum follows the outputs, for the calls of `add` that miss them.
    pub(crate) counts_misses: bool,
    precision: Precision,
    strict_math: bool,
    fast_math: bool,
    is_reproducible: bool,
    /// Only a reproducible sum has one, and only if it is rounded to fixed point.
    bound: Option<f64>,
    outputs: usize,
    targets: usize,
    block_items: usize,
    fingerprint: String,
    looks_for_nan: bool,
    is_of_first_release: bool,
}

impl Program {
    /// The name in [`Self::identity`] of the source's fingerprint.
    pub const SOURCE: &str = "the kernel's source";

    /// A program that is yet to be tuned to its rows, and to have its parameters settled.
    pub(crate) fn new(request: &Request, source: &Source<'_>) -> Result<Self, Error> {
        let (mut reducer, names) = (Reducer::of(request)?, Names::of(request, source)?);
        let form = Form::of(source, request)?;
        let (targets, target_columns) =
            request.targets.as_ref().map_or((0, 0), |rows| (rows.count, rows.columns));
        let outputs = request.outputs.unwrap_or(targets);
        // A library caller's program serves for all counts up to the same power of two.
        let most_items = request.items.count.next_power_of_two();
        let mut bound = request.bound.filter(|_| request.needs_bound());
        if request.is_reproducible && reducer.has_exponents() && !request.has_item_outputs() {
            let partners = if form.has_pairs { targets.max(1) } else { 1 };
            (reducer.pass, bound) = (Pass::Peaks, Some(most_items as f64 * partners as f64));
        }
        if outputs.saturating_mul(reducer.words()) > OUTPUTS_MAX {
            return Err(Error::input(format!("the result has more than {OUTPUTS_MAX} numbers")));
        }
        let needs_rows = !names.row_numbers.is_empty() || form.is_scatter || reducer.has_indices;
        let rows = if needs_rows || reducer.is_list() { most_items.max(targets) } else { 0 };
        Ok(Self {
            name: source.name().into(),
            text: source.text().into(),
            caller: request.caller,
            parameters: request.parameters.clone(),
            exceeds_int: false,
            form,
            item_columns: request.items.columns,
            target_columns,
            reducer,
            has_int_index: outputs.max(rows) < INT_INDEX_MAX,
            has_grid: false,
            counts_misses: form.is_scatter,
            precision: request.precision,
            strict_math: request.strict_math,
            fast_math: request.fast_math,
            is_reproducible: request.is_reproducible,
            bound,
            outputs,
            targets,
            block_items: block_items(request, form, outputs * reducer.words()),
            names,
            fingerprint: source.fingerprint(),
            looks_for_nan: math::looks_for_nan(source),
            is_of_first_release: false,
        })
    }

    /// The rows of the result.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The numbers in each row of the result.
    pub fn columns(&self) -> usize {
        self.reducer.columns()
    }

    /// Whether the result is a table, even if it has one column.
    pub fn has_columns(&self) -> bool {
        self.form.has_out || self.reducer.is_list()
    }

    /// The words that a job stores for its outputs, and for a scatter its count of misses. A job
    /// with item outputs has one that is not used.
    pub fn sums(&self) -> usize {
        match self.has_item_outputs() {
            true => 1,
            false => self.outputs * self.reducer.words() + usize::from(self.counts_misses),
        }
    }

    /// Whether the job's items are the targets, sorted by cell.
    pub fn has_cutoff(&self) -> bool {
        self.names.has_cutoff
    }

    /// Whether the result is stored as the outputs of the job's items.
    pub fn has_item_outputs(&self) -> bool {
        self.names.has_cutoff && self.form.has_targets
    }

    /// Whether the first round only finds the [`Self::peaks`].
    pub fn has_two_rounds(&self) -> bool {
        self.reducer.pass != Pass::Whole
    }

    /// The program whose code each round runs.
    pub(crate) fn rounds(&self) -> Vec<Self> {
        let reducer = Reducer { pass: Pass::Weights, ..self.reducer };
        let second = self.has_two_rounds().then(|| Self { reducer, ..self.clone() });
        [self.clone()].into_iter().chain(second).collect()
    }

    /// The job for so many `items`, in its first round.
    pub fn shape(&self, items: usize) -> Shape {
        let (words, has_item_outputs) = (self.reducer.words(), self.has_item_outputs());
        let fold = match self.reducer.join() {
            _ if has_item_outputs => Fold::stored(Join::AddBits),
            Join::AddFloats => Fold::default(),
            join => Fold::stored(join),
        };
        Shape {
            block_items: self.block_items,
            costs: ItemCosts::UnevenItems,
            granule_outputs: if self.needs_whole_output() { self.sums() } else { words },
            output_words: words,
            bound: self.bound,
            fold,
            finds_peaks: self.has_two_rounds(),
            item_outputs: if has_item_outputs { words } else { 0 },
            ..Shape::new(if self.has_cutoff() { self.targets } else { items }, self.sums())
        }
    }

    /// Whether each tile must be the whole output.
    pub fn needs_whole_output(&self) -> bool {
        self.form.is_scatter || self.has_item_outputs()
    }

    /// Refuses to keep more terms than so many `items` give.
    pub(crate) fn check_kept(&self, items: usize) -> Result<(), Error> {
        let (partners, noun) =
            if self.form.has_pairs { (self.targets, "pair") } else { (1, "item") };
        match items.saturating_mul(partners) {
            terms if self.reducer.is_list() && self.reducer.kept() > terms => {
                let (name, plural) = (
                    self.caller.reduction(self.reducer.reduction),
                    if terms == 1 { "" } else { "s" },
                );
                Err(Error::input(format!(
                    "{name} keeps more terms than the {terms} {noun}{plural}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// The job's block: the items that are summed before they join the output.
    pub fn block_items(&self) -> usize {
        self.block_items
    }

    /// Whether the function chooses its outputs itself.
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

    /// The size of one of the job's items, which with a cut-off are the targets.
    pub(crate) fn job_item_bytes(&self) -> usize {
        if self.has_cutoff() { self.target_bytes() } else { self.item_bytes() }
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
            (option("precision"), self.precision.to_string()),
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
        // Each is left out where it has its default, as in the first checkpoints.
        let (Reducer { reduction, values, has_indices, .. }, names) = (self.reducer, &self.names);
        let newer = [
            self.form.has_out.then(|| (option("values"), values.to_string())),
            (reduction != Reduction::Sum)
                .then(|| ("the terms' reduction".into(), self.caller.reduction(reduction))),
            has_indices.then(|| (option("indices"), "given".into())),
            (names.dimensions > 0).then(|| (option("dimensions"), names.dimensions.to_string())),
        ];
        settings.extend(newer.into_iter().flatten());
        settings
    }

    /// What decides the cost of a term. Only runs with equal variants share their timings.
    pub fn variants(&self) -> Vec<String> {
        let mut variants = vec![
            self.fingerprint.clone(),
            format!("{:?}, {} columns", self.precision, self.item_columns),
            format!("{:?} math", self.math()),
        ];
        let reduction = self.reducer.reduction;
        variants.extend((reduction != Reduction::Sum).then(|| format!("{reduction:?}")));
        variants.extend(self.names.is_periodic.then(|| "periodic".into()));
        variants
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
        self.is_reproducible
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

/// The block of a job that stores so many `words`.
fn block_items(request: &Request, form: Form, words: usize) -> usize {
    let targets = request.targets.as_ref().map_or(0, |rows| rows.count);
    // An item of a sum over pairs is a block's work already.
    let (items, terms_of_item) = match request.run_time.cutoff {
        Some(_) => (targets, NEAR_ITEMS),
        None => (request.items.count, if form.has_pairs { targets.max(1) } else { 1 }),
    };
    let block_terms = if request.has_item_outputs() {
        return (items / REPRODUCIBLE_BLOCKS).clamp(1, BLOCK_ITEMS);
    } else if form.is_scatter {
        // A block that is scattered ends with a pass over the output, so it gets a term for each
        // output, if enough blocks remain.
        let most_terms = items.saturating_mul(terms_of_item) / REPRODUCIBLE_BLOCKS;
        words.clamp(BLOCK_ITEMS, most_terms.max(BLOCK_ITEMS))
    } else if request.is_reproducible && !form.has_pairs {
        // A library caller's program serves for all counts up to the same power of two.
        let for_sharing = items.next_power_of_two() / REPRODUCIBLE_BLOCKS;
        for_sharing.max(words / OUTPUTS_PER_BLOCK_ITEM).clamp(1, BLOCK_ITEMS)
    } else {
        BLOCK_ITEMS
    };
    block_terms.div_ceil(terms_of_item)
}
