//! What a caller hands to [`Runtime::run`](crate::Runtime::run).

use std::any::type_name;

use bytemuck::Pod;
use hetrun_core::{Fold, Reduction};
use xxhash_rust::xxh3::xxh3_64;

use super::chunk::{Chunk, Terms, Value};

/// Which ranks hold the items.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum Place {
    Everywhere,
    Root,
    Spread,
}

/// The items of a [`Sum`], and which ranks hold them.
///
/// Any device may be given any item, so every rank gets a copy of items that it does not hold.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a, I> {
    pub(super) place: Place,
    pub(super) values: &'a [I],
    pub(super) width: usize,
    /// The number of items, if they have no values.
    pub(super) indices: Option<usize>,
}

impl<'a, I: Pod> Input<'a, I> {
    /// Every rank passes all the items.
    pub fn everywhere(values: &'a [I]) -> Self {
        Self { place: Place::Everywhere, values, width: 1, indices: None }
    }

    /// Rank 0 passes all the items. What the others pass is not read.
    pub fn on_root(values: &'a [I]) -> Self {
        Self { place: Place::Root, ..Self::everywhere(values) }
    }

    /// Each rank passes its own items, which may be none. They are numbered in the order of the ranks.
    pub fn spread(values: &'a [I]) -> Self {
        Self { place: Place::Spread, ..Self::everywhere(values) }
    }

    /// So many consecutive values are one item, as the three coordinates of a point. The default is 1.
    pub fn width(self, width: usize) -> Self {
        Self { width, ..self }
    }
}

impl Input<'_, u8> {
    /// The items are just the numbers below `count`. The kernel finds their data itself.
    pub fn indices(count: usize) -> Self {
        Self { indices: Some(count), ..Self::everywhere(&[]) }
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum GpuSource<'a> {
    Term(&'a str),
    Scatter(&'a str),
}

/// All of a sum that has no type.
#[derive(Clone, Debug)]
pub(super) struct Settings<'a> {
    pub(super) outputs: usize,
    pub(super) fold: Fold,
    pub(super) item_outputs: usize,
    pub(super) is_tiled: bool,
    pub(super) is_for_root: bool,
    pub(super) bound: Option<f64>,
    pub(super) state: &'a [u8],
    pub(super) gpu: Option<GpuSource<'a>>,
    pub(super) name: &'a str,
    pub(super) step: Option<u64>,
    /// Tells one kernel from another, for their rates. It may differ between ranks.
    pub(super) kind: u64,
}

type Function<'a, I, T> = dyn Fn(&mut Chunk<'_, I, T>) + Sync + 'a;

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
    pub(super) input: Input<'a, I>,
    pub(super) add: Box<Function<'a, I, T>>,
    pub(super) settings: Settings<'a>,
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
        let settings = Settings {
            outputs,
            fold: Fold { reduction: Reduction::Sum, number: T::NUMBER },
            item_outputs: 0,
            is_tiled: false,
            is_for_root: false,
            bound: None,
            state: &[],
            gpu: None,
            name: "sum",
            step: None,
            kind: xxh3_64(type_name::<F>().as_bytes()),
        };
        Self { input, add: Box::new(add), settings }
    }

    /// As [`Self::new`], with a type of your own in place of the closure.
    pub fn of(input: Input<'a, I>, outputs: usize, terms: &'a impl Terms<I, T>) -> Self {
        Self::new(input, outputs, |chunk| terms.add(chunk))
    }

    /// Keeps the least or the greatest of each output's terms, in place of their sum.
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

/// What a [`Sum`] has given on one rank.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals<T> {
    /// The outputs. After [`Sum::to_root`], empty on all ranks but 0.
    pub outputs: Vec<T>,
    /// The outputs of the items that this rank passed, in their order.
    pub item_outputs: Vec<T>,
}
