//! What a caller's kernel sees, and the adapter that makes it a [`Kernel`].

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};
use std::time::Instant;

use bytemuck::Pod;
use hetrun_compiler::GpuFunction;
use hetrun_core::{Number, cut};
use hetrun_device::{GpuKernel, Kernel, Tile};

use super::probe::Probed;
use super::sum::Sum;

/// A sum in `f32` loses digits with each term, so it joins the `f64` output after this many items.
const NARROW_ITEMS: usize = 4096;

mod sealed {
    use super::Number;

    pub trait Bits {
        const NUMBER: Number;
        const IS_NARROW: bool = false;

        /// As an `f64`, an `i64` or a `u64`.
        fn to_wide(self) -> u64;
        fn from_wide(bits: u64) -> Self;
    }
}

/// A type of output: `f32`, `f64`, `i64` or `u64`. Sums of `f32` are kept in `f64`.
pub trait Value: sealed::Bits + Pod + Send + Sync {}

macro_rules! value {
    ($type:ty, $number:ident, $is_narrow:literal, $to_wide:expr, $from_wide:expr) => {
        impl Value for $type {}

        impl sealed::Bits for $type {
            const NUMBER: Number = Number::$number;
            const IS_NARROW: bool = $is_narrow;

            fn to_wide(self) -> u64 {
                $to_wide(self)
            }

            fn from_wide(bits: u64) -> Self {
                $from_wide(bits)
            }
        }
    };
}

value!(f32, Float, true, |value| f64::from(value).to_bits(), |bits| f64::from_bits(bits) as f32);
value!(f64, Float, false, f64::to_bits, f64::from_bits);
value!(i64, Signed, false, i64::cast_unsigned, u64::cast_signed);
value!(u64, Unsigned, false, u64::from, u64::from);

/// Some items, and the place for their terms. One thread has it to itself.
#[derive(Debug)]
pub struct Chunk<'a, I, T> {
    /// The numbers of the items, among those of all ranks.
    pub items: Range<usize>,
    /// Their values.
    pub input: &'a [I],
    /// The numbers of the outputs: all of them, unless the sum is [`Sum::tiled`].
    pub outputs: Range<usize>,
    /// One for each of those outputs, to add the terms to. Each starts at zero, or for a minimum
    /// or maximum at the value that any term beats.
    pub sums: &'a mut [T],
    /// The items' own outputs, which start at zero.
    pub item_outputs: &'a mut [T],
    failure: Option<String>,
}

impl<I, T> Chunk<'_, I, T> {
    /// Fails the chunk, as a panic would but without its message on stderr. The items are tried
    /// again. If one keeps failing, every rank gets an error with its number and `cause`.
    pub fn fail(&mut self, cause: impl Into<String>) {
        self.failure = Some(cause.into());
    }
}

/// A kernel as a type, for [`Sum::of`].
///
/// ```
/// use hetrun::{Chunk, Input, Runtime, Sum, Terms};
///
/// struct Histogram {
///     bin_width: f64,
/// }
///
/// impl Terms<f64, u64> for Histogram {
///     fn add(&self, chunk: &mut Chunk<'_, f64, u64>) {
///         for value in chunk.input {
///             chunk.sums[(value / self.bin_width) as usize] += 1;
///         }
///     }
/// }
///
/// let sum = Sum::of(Input::spread(&[0.1, 1.2, 0.3]), 3, &Histogram { bin_width: 0.5 });
/// assert_eq!(Runtime::new(&[])?.run(&sum)?.outputs, [2, 0, 1]);
/// # Ok::<(), hetrun::Error>(())
/// ```
pub trait Terms<I, T>: Sync {
    /// Adds the terms of the chunk's items to its sums, under the rules in [`Sum::new`].
    fn add(&self, chunk: &mut Chunk<'_, I, T>);
}

/// A caller's sum, with all of its items at hand.
pub(super) struct Adapter<'a, I, T> {
    pub(super) sum: &'a Sum<'a, I, T>,
    pub(super) values: &'a [I],
    pub(super) gpu: Option<GpuFunction<'a>>,
    /// The items in each call, where the result's bits must not depend on the chunks.
    pub(super) block_items: Option<usize>,
    pub(super) usage: &'a Usage,
}

/// The time that the caller's kernel has taken on this rank's threads, and for how many pairs.
#[derive(Default)]
pub(super) struct Usage {
    nanoseconds: AtomicU64,
    pairs: AtomicU64,
    /// After this, the kernel fails in place of computing.
    deadline: RwLock<Option<Instant>>,
}

impl Usage {
    pub(super) fn set_deadline(&self, deadline: Option<Instant>) {
        *self.deadline.write().unwrap_or_else(PoisonError::into_inner) = deadline;
    }
    pub(super) fn pair_s(&self) -> Option<f64> {
        let pairs = Some(self.pairs.load(Relaxed)).filter(|pairs| *pairs > 0)?;
        Some(1e-9 * self.nanoseconds.load(Relaxed) as f64 / pairs as f64)
    }
}

/// Makes `values` so many copies of `value`. The caller's own code may have taken the memory for them.
fn refill<T: Copy>(values: &mut Vec<T>, count: usize, value: T) -> Result<(), String> {
    values.clear();
    values.try_reserve_exact(count).map_err(|_| "no memory is left for a chunk's outputs")?;
    values.resize(count, value);
    Ok(())
}

impl<I: Pod + Sync, T: Value> Adapter<'_, I, T> {
    /// Calls the caller's kernel once. `sums` and the items' `own` outputs may hold anything before.
    fn call(
        &self,
        items: Range<usize>,
        outputs: Range<usize>,
        sums: &mut Vec<T>,
        own: &mut Vec<T>,
    ) -> Result<(), String> {
        let settings = &self.sum.settings;
        let width = if self.sum.input.indices.is_some() { 0 } else { self.sum.input.width };
        refill(sums, outputs.len(), T::from_wide(settings.fold.decode(0.0)))?;
        refill(own, items.len() * settings.item_outputs, T::zeroed())?;
        let input = &self.values[items.start * width..items.end * width];
        let mut chunk = Chunk { items, input, outputs, sums, item_outputs: own, failure: None };
        (self.sum.add)(&mut chunk);
        chunk.failure.map_or(Ok(()), Err)
    }
}

impl<I: Pod + Sync, T: Value> Probed for Adapter<'_, I, T> {
    fn values(&self, item: usize, outputs: Range<usize>) -> Option<Vec<u64>> {
        let (mut sums, mut own) = (Vec::new(), Vec::new());
        let call = || self.call(item..item + 1, outputs, &mut sums, &mut own);
        panic::catch_unwind(AssertUnwindSafe(call)).ok()?.ok()?;
        Some(sums.into_iter().chain(own).map(T::to_wide).collect())
    }

    fn tolerance(&self) -> Option<f64> {
        (T::NUMBER == Number::Float).then_some(if T::IS_NARROW { 1e-5 } else { 1e-9 })
    }
}

impl<I: Pod + Sync, T: Value> Kernel for Adapter<'_, I, T> {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        let (started, settings) = (Instant::now(), &self.sum.settings);
        if self
            .usage
            .deadline
            .read()
            .is_ok_and(|deadline| deadline.is_some_and(|end| started > end))
        {
            return tile.fail("its time is up");
        }
        let pairs = items.len() as u64 * tile.outputs().len() as u64;
        // A sum without outputs runs as one with a single output that nobody sees.
        let outputs = tile.outputs().start..tile.outputs().end.min(settings.outputs);
        let usual = if T::IS_NARROW {
            NARROW_ITEMS.max(if settings.is_tiled { 0 } else { outputs.len() })
        } else {
            items.len()
        };
        let (mut sums, mut own, mut wide) = (Vec::new(), Vec::new(), Vec::new());
        for items in cut(items, self.block_items.unwrap_or(usual).max(1)) {
            let first = items.start;
            let called = self.call(items, outputs.clone(), &mut sums, &mut own);
            if let Err(cause) = called.and_then(|()| refill(&mut wide, own.len(), 0.0)) {
                return tile.fail(cause);
            }
            tile.add_bits(outputs.start, &sums, T::to_wide);
            wide.iter_mut().zip(&own).for_each(|(to, own)| *to = f64::from_bits(own.to_wide()));
            tile.set_item(first, &wide);
        }
        self.usage.nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        self.usage.pairs.fetch_add(pairs, Relaxed);
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        self.gpu.as_ref().map(|gpu| gpu as &dyn GpuKernel)
    }
}
