//! What a caller hands to [`Runtime::run`](crate::Runtime::run).

use std::any::type_name;
use std::fmt::Debug;

use bytemuck::Pod;
use hetrun_compiler::{Array, Caller, Rows, Setting};
use hetrun_core::{Fold, Reduction};
use xxhash_rust::xxh3::xxh3_64;

use crate::call::settings::{GpuSource, Settings, SourceOptions};
use crate::chunk::{Callback, Chunk, Real, Terms, Value};
use crate::input::Input;

/// One reduction over items of type `I` into outputs of type `T`.
///
/// All ranks must describe the same sum. `docs/library.md` has more examples.
///
/// ```
/// use hetrun::{Chunk, Input, Reduction, Runtime, Sum};
///
/// let points = [[0.5, 9.0], [-2.0, 4.0], [7.0, 6.5_f32]];
/// let greatest = Sum::new(Input::everywhere(&points), 2, |chunk: &mut Chunk<_, f32>| {
///     for point in chunk.input {
///         for (most, x) in chunk.sums.iter_mut().zip(point) {
///             *most = x.max(*most);
///         }
///     }
/// });
/// let result = Runtime::new(&[])?.run(&greatest.reduction(Reduction::Max))?;
/// assert_eq!(result.outputs, [7.0, 9.0]);
/// # Ok::<(), hetrun::Error>(())
/// ```
pub struct Sum<'a, I, T> {
    /// None in a sum from source.
    pub(crate) add: Option<Box<Callback<'a, I, T>>>,
    pub(crate) settings: Settings<'a>,
}

impl<'a, I: Pod + Sync, T: Value> Sum<'a, I, T> {
    /// A sum of `input` into so many `outputs`, whose terms `add` computes.
    ///
    /// `add` is called from many threads at once, for any items, in any order, and for some items
    /// more than once. It must have no effect but on its chunk, and must not call MPI. A checkpoint
    /// continues only if `add` gives the same terms for an item each time.
    pub fn new<F: Fn(&mut Chunk<'_, I, T>) + Sync + 'a>(
        input: Input<'a, I>,
        outputs: usize,
        add: F,
    ) -> Self {
        let kind = xxh3_64(type_name::<F>().as_bytes());
        Self { add: Some(Box::new(add)), ..Self::without_kernel(input, outputs, kind) }
    }

    fn without_kernel(input: Input<'a, I>, outputs: usize, kind: u64) -> Self {
        let settings = Settings {
            items: input.rows,
            targets: None,
            outputs,
            output_type: type_name::<T>(),
            fold: Fold { reduction: Reduction::Sum, number: T::NUMBER },
            item_outputs: 0,
            is_tiled: false,
            is_for_root: false,
            bound: None,
            state: &[],
            gpu: None,
            source: None,
            source_options: SourceOptions::default(),
            name: "sum",
            step: None,
            kind,
        };
        Self { add: None, settings }
    }

    /// As [`Self::new`], with a type of your own in place of the closure.
    pub fn of(input: Input<'a, I>, outputs: usize, terms: &'a impl Terms<I, T>) -> Self {
        Self::new(input, outputs, |chunk| terms.add(chunk))
    }

    /// What becomes of each output's terms, in place of their sum. A callback can have the minimum or
    /// the maximum, and a source any.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.settings.fold.reduction = reduction;
        self
    }

    /// Only rank 0 gets the outputs. By default every rank does.
    pub fn to_root(mut self) -> Self {
        self.settings.is_for_root = true;
        self
    }

    /// Each item also yields so many values of its own, such as a label or a force.
    ///
    /// ```
    /// use hetrun::{Chunk, Input, Runtime, Sum};
    ///
    /// let even = Sum::new(Input::everywhere(&[3, 8, 4_i64]), 1, |chunk: &mut Chunk<_, i64>| {
    ///     for (value, label) in chunk.input.iter().zip(&mut *chunk.item_outputs) {
    ///         *label = 1 - value % 2;
    ///         chunk.sums[0] += *label;
    ///     }
    /// });
    /// let result = Runtime::new(&[])?.run(&even.item_outputs(1))?;
    /// assert_eq!((result.outputs, result.item_outputs), (vec![2], vec![0, 1, 1]));
    /// # Ok::<(), hetrun::Error>(())
    /// ```
    pub fn item_outputs(mut self, per_item: usize) -> Self {
        self.settings.item_outputs = per_item;
        self
    }

    /// The kernel can compute any range of the outputs, [`Chunk::outputs`]. Threads then divide a
    /// large output, and need no copy of it each. This has no effect with item outputs.
    pub fn tiled(mut self) -> Self {
        self.settings.is_tiled = true;
        self
    }

    /// For every output, the magnitudes of its terms add up to `bound` at most, which lies between
    /// 1e-20 and 1e30. The option `reproducible` needs this for a sum of floating-point numbers.
    pub fn bound(mut self, bound: f64) -> Self {
        self.settings.bound = Some(bound);
        self
    }

    /// What the terms depend on besides the items, such as this round's centres. GPU source gets
    /// it as `state`, and a checkpoint is used only for the same. Every rank passes its own copy.
    pub fn state<S: Pod>(mut self, state: &'a [S]) -> Self {
        self.settings.state = bytemuck::cast_slice(state);
        self
    }

    /// The same sum for GPUs, as source that defines the types `Item` and `State` and
    /// `FUNCTION term_t term(GLOBAL const State *state, GLOBAL const Item *item, i64 i, i64 j)`.
    pub fn gpu_term(mut self, source: &'a str) -> Self {
        self.settings.gpu = Some(GpuSource::Term(source));
        self
    }

    /// As [`Self::gpu_term`], for source that chooses its outputs with `add(sums, j, term)` in
    /// `FUNCTION void scatter(GLOBAL const State *state, GLOBAL const Item *item, i64 i, Sums sums,
    /// GLOBAL term_t *item_outputs)`.
    pub fn gpu_scatter(mut self, source: &'a str) -> Self {
        self.settings.gpu = Some(GpuSource::Scatter(source));
        self
    }

    /// Tells this sum from others, in checkpoints and for the devices' rates.
    pub fn name(mut self, name: &'a str) -> Self {
        self.settings.name = name;
        self
    }

    /// Ties a checkpoint to this time step or round, and to the number of the call within it. By default
    /// it is tied to the number of the call alone,
    /// which suits a program that starts again from its beginning.
    pub fn step(mut self, step: u64) -> Self {
        self.settings.step = Some(step);
        self
    }

    /// For the C interface, in which all kernels have one type.
    #[doc(hidden)]
    pub fn kind(mut self, kind: u64) -> Self {
        self.settings.kind = kind;
        self
    }
}

impl<'a, T: Real> Sum<'a, T, T> {
    /// A sum of `input` into so many `outputs`, whose term is the C `source` that `hetrun kernel`
    /// takes. Its `real` is `T`, and an item's columns are the input's [width](Input::width).
    ///
    /// The source runs on CPUs and GPUs, in worker processes. A crash, a hang or a GPU fault then
    /// costs a restart of one worker, and not the program.
    ///
    /// ```
    /// use hetrun::{Input, Runtime, Sum};
    ///
    /// let source = "real term(const real *item, const real *target) {
    ///     return K * item[1] / fabs(item[0] - target[0]);
    /// }";
    /// // Two charges on a line, each a position and a size, and the potential at two points.
    /// let (charges, points) = ([0.0, 1.0, 4.0, -3.0], [1.0, 2.0]);
    /// let potential = Sum::from_source(Input::everywhere(&charges).width(2), 2, source)
    ///     .targets(Input::everywhere(&points))
    ///     .parameter("K", 2.0);
    /// assert_eq!(Runtime::new(&[])?.run(&potential)?.outputs, [0.0, -2.0]);
    /// # Ok::<(), hetrun::Error>(())
    /// ```
    pub fn from_source(input: Input<'a, T>, outputs: usize, source: &'a str) -> Self {
        let mut sum = Self::without_kernel(input, outputs, xxh3_64(source.as_bytes()));
        sum.settings.source = Some((source, T::PRECISION));
        sum
    }

    /// The rows that the source gets as `target`. Where each is an output, the sum must have as
    /// many outputs as all ranks have targets.
    pub fn targets(mut self, targets: Input<'a, T>) -> Self {
        self.settings.targets = Some(targets.rows);
        self
    }

    /// A constant for the source, as `--param` gives it: `2.0` is a `real`, `"2L"` an integer, and
    /// `2` either. Each new value compiles the source again.
    pub fn parameter(mut self, name: &str, value: impl Debug) -> Self {
        let setting = format!("{name}={}", format!("{value:?}").trim_matches('"'));
        self.settings.source_options.parameters.push(setting);
        self
    }

    /// `term` is `void`, and puts so many values into its last parameter, `real *out`. Each output
    /// then has that many values in a row.
    pub fn values(mut self, count: usize) -> Self {
        self.settings.source_options.values = Some(count);
        self
    }

    /// With a reduction that keeps some terms, [`Totals::indices`](crate::Totals::indices) has the
    /// number of the item behind each. A tie goes to the lower.
    ///
    /// ```
    /// use hetrun::{Input, Reduction, Runtime, Sum};
    ///
    /// let source = "real term(const real *item, const real *target) { return fabs(item[0] - target[0]); }";
    /// let nearest = Sum::from_source(Input::everywhere(&[0.0, 4.0, 5.0, 9.0]), 2, source)
    ///     .targets(Input::everywhere(&[1.0, 8.0]))
    ///     .reduction(Reduction::Smallest(2))
    ///     .indices();
    /// let result = Runtime::new(&[])?.run(&nearest)?;
    /// assert_eq!((result.outputs, result.indices), (vec![1.0, 3.0, 1.0, 3.0], vec![0, 1, 3, 2]));
    /// # Ok::<(), hetrun::Error>(())
    /// ```
    pub fn indices(mut self) -> Self {
        self.settings.source_options.has_indices = true;
        self
    }

    /// A `real` for the source, as `--set` gives it. A new value compiles nothing.
    pub fn set(mut self, name: &str, value: f64) -> Self {
        self.settings.source_options.run_time.settings.push(Setting { name: name.into(), value });
        self
    }

    /// A table with rows of so many `columns`, which the source reads as `NAME(i)` or `NAME(i, j)`.
    /// Every rank passes the same.
    pub fn array(mut self, name: &str, values: &[T], columns: usize) -> Self {
        let shape = Rows { name: name.into(), count: values.len() / columns.max(1), columns };
        let array = Array { name: name.into(), shape, bytes: bytemuck::cast_slice(values).into() };
        self.settings.source_options.run_time.arrays.push(array);
        self
    }

    /// Only pairs of an item and a target that are nearer than `distance` count, and only those cost time.
    pub fn cutoff(mut self, distance: f64) -> Self {
        self.settings.source_options.run_time.cutoff = Some(distance);
        self
    }

    /// The source gets each item's position as its image that is nearest to the target. Give one
    /// period for all axes, or one for each; that of an open axis is infinity.
    pub fn periodic(mut self, periods: &[f64]) -> Self {
        self.settings.source_options.run_time.periods = periods.into();
        self
    }

    /// A position is the first so many columns of a row. The default is the number of periods if
    /// there are several, and otherwise 3.
    pub fn dimensions(mut self, count: usize) -> Self {
        self.settings.source_options.dimensions = Some(count);
        self
    }

    /// Messages use Python's words, and a sum of 0 outputs has one for each target.
    #[doc(hidden)]
    pub fn from_python(mut self) -> Self {
        self.settings.source_options.caller = Caller::Python;
        self
    }

    /// The source uses the C library's scalar math functions on the CPU, at a cost in speed.
    pub fn strict_math(mut self) -> Self {
        self.settings.source_options.strict_math = true;
        self
    }

    /// The compiler may reorder and approximate the source's operations, and assume no NaN or infinity.
    pub fn fast_math(mut self) -> Self {
        self.settings.source_options.fast_math = true;
        self
    }
}
