//! What a caller's kernel sees.

use std::ops::Range;

use bytemuck::Pod;
use hetrun_compiler::Precision;
use hetrun_core::Number;

mod sealed {
    use hetrun_compiler::Precision;
    use hetrun_core::Number;

    pub trait Float {
        const PRECISION: Precision;
    }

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

/// The type of `real` in a sum from source: `f32` or `f64`.
pub trait Real: Value + sealed::Float {}

impl Real for f32 {}
impl Real for f64 {}

impl sealed::Float for f32 {
    const PRECISION: Precision = Precision::F32;
}

impl sealed::Float for f64 {
    const PRECISION: Precision = Precision::F64;
}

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
    /// The numbers of the outputs: all of them, unless the sum is [`Sum::tiled`](crate::Sum::tiled).
    pub outputs: Range<usize>,
    /// One for each of those outputs, to add the terms to. Each starts at zero, or for a minimum
    /// or maximum at the value that any term beats.
    pub sums: &'a mut [T],
    /// The items' own outputs, which start at zero.
    pub item_outputs: &'a mut [T],
    pub(crate) failure: Option<String>,
}

impl<I, T> Chunk<'_, I, T> {
    /// Fails the chunk, as a panic would but without its message on stderr. The items are tried
    /// again. If one keeps failing, every rank gets an error with its number and `cause`.
    pub fn fail(&mut self, cause: impl Into<String>) {
        self.failure = Some(cause.into());
    }
}

/// A kernel as a type, for [`Sum::of`](crate::Sum::of).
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
    /// Adds the terms of the chunk's items to its sums, under the rules in [`Sum::new`](crate::Sum::new).
    fn add(&self, chunk: &mut Chunk<'_, I, T>);
}

pub(crate) type Callback<'a, I, T> = dyn Fn(&mut Chunk<'_, I, T>) + Sync + 'a;
