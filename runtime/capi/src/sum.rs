//! A sum as C describes it.

use std::ffi::{c_char, c_int, c_void};
use std::slice;

use bytemuck::Pod;
use hetrun::{Chunk, Error, Real, Runtime, Sum, Value};

use crate::array::{GivenRows, RawRows, hetrun_array};
use crate::pointers::{count, extent, read_pairs, text, view};
use crate::reduction::{self, hetrun_columns};

/// `hetrun_sum.type`: `double`.
pub const HETRUN_F64: i32 = 0;
/// `hetrun_sum.type`: `float`. Sums are kept in `double`.
pub const HETRUN_F32: i32 = 1;
/// `hetrun_sum.type`: `int64_t`.
pub const HETRUN_I64: i32 = 2;
/// `hetrun_sum.type`: `uint64_t`.
pub const HETRUN_U64: i32 = 3;

/// `hetrun_sum.flags`: only rank 0 gets the result.
pub const HETRUN_TO_ROOT: i32 = 1;
/// `hetrun_sum.flags`: `add` can compute any range of the outputs, so threads may divide them.
pub const HETRUN_TILED: i32 = 2;
/// `hetrun_sum.flags`: the source uses the C library's scalar math functions, as under `--strict-math`.
pub const HETRUN_STRICT_MATH: i32 = 4;
/// `hetrun_sum.flags`: the source's operations may be reordered and approximated, as under `--fast-math`.
pub const HETRUN_FAST_MATH: i32 = 8;
/// `hetrun_sum.flags`: `indices` counts from 1, and has 0 for no item.
pub const HETRUN_INDICES_FROM_1: i32 = 16;

const MATH_FLAGS: i32 = HETRUN_STRICT_MATH | HETRUN_FAST_MATH;

/// Some items, and the place for their terms. Later releases may add fields at the end.
#[repr(C)]
pub struct hetrun_chunk {
    /// The values of the first of these items, and after them those of the others.
    pub input: *const c_void,
    /// The number of the first, among the items of all ranks.
    pub first_item: i64,
    /// How many items there are.
    pub items: i64,
    /// One for each of these outputs, to add the terms to. Each starts at zero, or for a minimum
    /// or maximum at the value that any term beats.
    pub sums: *mut c_void,
    /// The number of the output in `sums[0]`: 0 without `HETRUN_TILED`.
    pub first_output: i64,
    /// How many outputs there are: all without `HETRUN_TILED`.
    pub outputs: i64,
    /// These items' own outputs, which start at zero.
    pub item_outputs: *mut c_void,
    /// The sum's `state`.
    pub state: *const c_void,
}

/// Adds the terms of a chunk's items to its sums. Returns 0, or else the items are tried again.
///
/// It is called from many threads at once, for any items, in any order, and for some items more
/// than once. It must have no effect but on its chunk, and must not call MPI or throw.
pub type hetrun_add =
    Option<unsafe extern "C" fn(chunk: *const hetrun_chunk, context: *mut c_void) -> c_int>;

/// A `real` that the source knows by name, as under `--set`. A new value compiles nothing.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct hetrun_setting {
    /// Null ends a list.
    pub name: *const c_char,
    /// Any number but NaN.
    pub value: f64,
}

/// An array that the source reads as `NAME(i)`, or as `NAME(i, j)` for row `i` and column `j`.
/// Every rank passes the same.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct hetrun_lookup {
    /// Null ends a list.
    pub name: *const c_char,
    /// Of the sum's type, row after row.
    pub values: *const c_void,
    /// How many rows there are.
    pub rows: i64,
    /// The values in each. 0 stands for 1.
    pub columns: i64,
}

/// One reduction. Zero is the default of every field, so clear it all and set `size`.
/// Later releases may add fields at the end.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct hetrun_sum {
    /// `sizeof(hetrun_sum)`.
    pub size: usize,
    /// Computes the terms, unless the sum has a `source`.
    pub add: hetrun_add,
    /// Passed to `add`.
    pub context: *mut c_void,
    /// This rank's items.
    pub input: *const c_void,
    /// How many they are.
    pub items: i64,
    /// The size of each. With 0 they are just numbers, and `add` finds their data itself.
    pub item_bytes: i64,
    /// Where the outputs go, one after another. Each has `hetrun_columns` numbers: by default, one.
    pub result: *mut c_void,
    /// How many they are.
    pub outputs: i64,
    /// Where the outputs of this rank's items go.
    pub item_results: *mut c_void,
    /// How many each item has.
    pub item_outputs: i64,
    /// What the terms depend on besides the items. A checkpoint is used only for the same.
    pub state: *const c_void,
    /// Its size.
    pub state_bytes: i64,
    /// The same sum for GPUs, as source that defines `term`.
    pub gpu_term: *const c_char,
    /// Or as source that defines `scatter`.
    pub gpu_scatter: *const c_char,
    /// Tells this sum from others, in checkpoints.
    pub name: *const c_char,
    /// From 1: ties a checkpoint to this time step, and not to the number of the call.
    pub step: i64,
    /// For the option `reproducible`: the most that the sizes of one output's terms add up to.
    pub bound: f64,
    /// The type of the outputs, and of `real` in a source.
    pub r#type: i32,
    /// What becomes of their terms.
    pub reduction: i32,
    /// Which ranks hold the items.
    pub place: i32,
    /// Any of the flags above, joined by `|`.
    pub flags: i32,
    /// In place of `add`: the term as C source, in the language of `hetrun kernel`.
    pub source: *const c_char,
    /// Constants for the source: null, or a list such as `{"SOFT=0.01", NULL}`.
    pub parameters: *const *const c_char,
    /// In place of `input`, `items`, `item_bytes` and `place`: a registered array.
    pub input_array: *const hetrun_array,
    /// This rank's rows that the source gets as `target`.
    pub targets: *const c_void,
    /// How many they are.
    pub target_count: i64,
    /// The size of each. With 0 the sum has no targets.
    pub target_bytes: i64,
    /// In place of those three and `target_place`: a registered array.
    pub target_array: *const hetrun_array,
    /// Null, or where a `scatter` from source puts the number of its calls of `add` that missed the outputs.
    pub outside: *mut i64,
    /// Which ranks hold the targets.
    pub target_place: i64,
    /// With 1 or more, the source's `term` is `void` and puts so many values into `out`.
    pub values: i64,
    /// How many terms `HETRUN_SMALLEST` or `HETRUN_LARGEST` keeps for each output.
    pub kept: i64,
    /// Null, or where the item behind each number of `result` goes: from 0, or -1 for none. With
    /// `HETRUN_TO_ROOT` the other ranks set it too, but nothing is written there.
    pub indices: *mut i64,
    /// Run-time values for the source: null, or a list such as `{{"SOFT", 0.01}, {0}}`.
    pub settings: *const hetrun_setting,
    /// Arrays for the source: null, or a list such as `{{"W", weights, rows, columns}, {0}}`.
    pub arrays: *const hetrun_lookup,
    /// Unless it is 0, only pairs of an item and a target that are nearer than this count.
    pub cutoff: f64,
    /// The source gets each item's position as its image that is nearest to the target. This has one
    /// period for all axes, or one for each; that of an open axis is `INFINITY`.
    pub periods: *const f64,
    /// How many they are.
    pub period_count: i64,
    /// A position is the first so many columns of a row. With 0: as many as there are periods if
    /// there are several, and otherwise 3.
    pub dimensions: i64,
}

// SAFETY: hetrun only reads it, and the caller promises that `add` may be called from any thread.
unsafe impl Sync for hetrun_sum {}

/// The size of the first release's `hetrun_sum`, and of the largest that a later one may have.
const SIZES: std::ops::RangeInclusive<usize> = 152..=4096;

/// Copies a caller's description, whichever release's header it was compiled with.
///
/// # Safety
///
/// `given` is null, or points to as many bytes as its `size` says.
pub(crate) unsafe fn read(given: *const hetrun_sum) -> Result<hetrun_sum, Error> {
    if given.is_null() {
        return Err(Error::input("the sum is a null pointer"));
    }
    // SAFETY: `size` comes first in every release, and says how much follows. Zeros are a valid sum.
    unsafe {
        let size = given.cast::<usize>().read_unaligned();
        if !SIZES.contains(&size) {
            return Err(Error::input(format!(
                "the sum's size is {size}; set it to sizeof(hetrun_sum)"
            )));
        }
        let (bytes, mut own) =
            (slice::from_raw_parts(given.cast::<u8>(), size), std::mem::zeroed::<hetrun_sum>());
        let (known, later) = bytes.split_at(size.min(size_of::<hetrun_sum>()));
        if later.iter().any(|byte| *byte != 0) {
            return Err(Error::input("the sum uses fields that need a later libhetrun"));
        }
        std::ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut own).cast(), known.len());
        Ok(own)
    }
}

impl hetrun_sum {
    /// # Safety
    ///
    /// Its pointers are null, or valid for what its fields say.
    pub(crate) unsafe fn run(&self, runtime: &mut Runtime) -> Result<(), Error> {
        let is_root = runtime.rank() == 0;
        // SAFETY: as the caller promises.
        unsafe {
            match (self.r#type, self.source.is_null()) {
                (HETRUN_F64, true) => self.compute(runtime, self.with_callback::<f64>(is_root)),
                (HETRUN_F32, true) => self.compute(runtime, self.with_callback::<f32>(is_root)),
                (HETRUN_I64, true) => self.compute(runtime, self.with_callback::<i64>(is_root)),
                (HETRUN_U64, true) => self.compute(runtime, self.with_callback::<u64>(is_root)),
                (HETRUN_F64, false) => self.compute(runtime, self.with_source::<f64>(is_root)),
                (HETRUN_F32, false) => self.compute(runtime, self.with_source::<f32>(is_root)),
                (HETRUN_I64 | HETRUN_U64, false) => Err(runtime.refuse(Error::input(
                    "a sum from source has floating-point outputs, not integers",
                ))),
                (other, _) => {
                    Err(runtime.refuse(Error::input(format!("there is no type {other}"))))
                }
            }
        }
    }

    unsafe fn compute<I: Pod + Sync, T: Value>(
        &self,
        runtime: &mut Runtime,
        sum: Result<Sum<'_, I, T>, Error>,
    ) -> Result<(), Error> {
        let sum = sum.map_err(|error| runtime.refuse(error))?;
        let mut totals = runtime.run(&sum)?;
        // The result may lie where the input or the state does.
        drop(sum);
        let first_index = i64::from(self.flags & HETRUN_INDICES_FROM_1 != 0);
        totals.indices.iter_mut().for_each(|index| *index += first_index);
        let room = self.outputs.saturating_mul(self.columns()) as usize;
        assert!(totals.outputs.len() <= room && totals.indices.len() <= room);
        // SAFETY: as the caller of `run` promises.
        unsafe { self.outside.as_mut() }.into_iter().for_each(|to| *to = totals.outside as i64);
        let parts: [(&[u8], *mut c_void); 3] = [
            (bytemuck::cast_slice(&totals.outputs), self.result),
            (bytemuck::cast_slice(&totals.item_outputs), self.item_results),
            (bytemuck::cast_slice(&totals.indices), self.indices.cast()),
        ];
        for (bytes, to) in parts.into_iter().filter(|(bytes, _)| !bytes.is_empty()) {
            // SAFETY: `items` has checked that this rank has room for what it gets, and there are
            // indices only if they have a place.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to.cast(), bytes.len()) };
        }
        Ok(())
    }

    /// This rank's items, once it is known to have room for its results.
    unsafe fn items<T>(&self, is_root: bool) -> Result<GivenRows<'_>, Error> {
        let given = RawRows {
            values: self.input,
            count: self.items,
            row_bytes: self.item_bytes,
            place: self.place,
        };
        // SAFETY: as the caller of `run` promises.
        let items = GivenRows::choose(
            "the sum's input",
            unsafe { self.input_array.as_ref() },
            given,
            is_root,
        )?;
        let value_bytes = size_of::<T>() as i64;
        let has_result = is_root || self.flags & HETRUN_TO_ROOT == 0;
        extent(
            "the sum's result",
            self.result,
            self.outputs,
            if has_result { self.columns().saturating_mul(value_bytes) } else { 0 },
        )?;
        let item_result_bytes = self.item_outputs.saturating_mul(value_bytes);
        extent("the sum's item_results", self.item_results, items.count(), item_result_bytes)?;
        Ok(items)
    }

    fn columns(&self) -> i64 {
        hetrun_columns(self.reduction, self.values, self.kept)
    }

    fn has_targets(&self) -> bool {
        !(self.targets.is_null() && self.target_array.is_null())
            || self.target_bytes != 0
            || self.target_count != 0
    }

    unsafe fn with_source<T: Real>(&self, is_root: bool) -> Result<Sum<'_, T, T>, Error> {
        if self.add.is_some() {
            return Err(Error::input("the sum has both add and source; keep one"));
        }
        let place = self.target_place.try_into().unwrap_or(i32::MAX);
        let given = RawRows {
            values: self.targets,
            count: self.target_count,
            row_bytes: self.target_bytes,
            place,
        };
        // SAFETY: as the caller of `run` promises.
        unsafe {
            let (items, source) = (self.items::<T>(is_root)?.as_reals()?, text(self.source)?);
            let mut sum =
                Sum::from_source(items, self.outputs as usize, source.unwrap_or_default());
            if self.has_targets() {
                let targets = GivenRows::choose(
                    "the sum's array of targets",
                    self.target_array.as_ref(),
                    given,
                    is_root,
                )?;
                sum = sum.targets(targets.as_reals()?);
            }
            for (name, value) in read_pairs(self.parameters)? {
                sum = sum.parameter(name, value);
            }
            sum = count("values", self.values)?.into_iter().fold(sum, Sum::values);
            sum = if self.indices.is_null() { sum } else { sum.indices() };
            sum = self.with_run_time_values(sum)?;
            sum = if self.flags & HETRUN_STRICT_MATH != 0 { sum.strict_math() } else { sum };
            self.with_settings(if self.flags & HETRUN_FAST_MATH != 0 {
                sum.fast_math()
            } else {
                sum
            })
        }
    }

    unsafe fn with_callback<T: Value>(&self, is_root: bool) -> Result<Sum<'_, u8, T>, Error> {
        let add = self
            .add
            .ok_or(Error::input("the sum's add is a null pointer, and it has no source"))?;
        if self.has_targets() || !self.parameters.is_null() || self.flags & MATH_FLAGS != 0 {
            return Err(Error::input(
                "targets, parameters and the flags for math need a sum from source",
            ));
        }
        if self.values != 0 || !self.indices.is_null() || self.has_run_time_values() {
            return Err(Error::input(
                "values, indices, settings, arrays, a cut-off and periods need a sum from source",
            ));
        }
        let call = move |chunk: &mut Chunk<'_, u8, T>| {
            let own = hetrun_chunk {
                input: chunk.input.as_ptr().cast(),
                first_item: chunk.items.start as i64,
                items: chunk.items.len() as i64,
                sums: chunk.sums.as_mut_ptr().cast(),
                first_output: chunk.outputs.start as i64,
                outputs: chunk.outputs.len() as i64,
                item_outputs: chunk.item_outputs.as_mut_ptr().cast(),
                state: self.state(),
            };
            // SAFETY: the chunk's pointers have the lengths that it says, until `add` returns.
            match unsafe { add(&raw const own, self.context()) } {
                0 => {}
                code => chunk.fail(format!("add returned {code}")),
            }
        };
        // SAFETY: as the caller of `run` promises.
        unsafe {
            let input = self.items::<T>(is_root)?.as_bytes()?;
            self.with_settings(
                Sum::new(input, self.outputs as usize, call).kind(add as usize as u64),
            )
        }
    }

    /// Adds the settings that any sum may have.
    unsafe fn with_settings<'a, I: Pod + Sync, T: Value>(
        &'a self,
        mut sum: Sum<'a, I, T>,
    ) -> Result<Sum<'a, I, T>, Error> {
        // SAFETY: as the caller of `run` promises, and the size has been checked.
        let (state, texts) = unsafe {
            (
                view(self.state, extent("the sum's state", self.state, self.state_bytes, 1)?),
                [text(self.gpu_term)?, text(self.gpu_scatter)?, text(self.name)?],
            )
        };
        let reduction = reduction::read(self.reduction, self.kept)?;
        if self.flags & !(HETRUN_TO_ROOT | HETRUN_TILED | MATH_FLAGS | HETRUN_INDICES_FROM_1) != 0
            || self.step < 0
        {
            return Err(Error::input(format!(
                "the sum's flags are {} and its step is {}",
                self.flags, self.step
            )));
        }
        sum = sum.reduction(reduction).item_outputs(self.item_outputs as usize).state(state);
        sum = match texts {
            [Some(_), Some(_), _] => {
                return Err(Error::input("the sum has both gpu_term and gpu_scatter"));
            }
            [Some(source), ..] => sum.gpu_term(source),
            [_, Some(source), _] => sum.gpu_scatter(source),
            _ => sum,
        };
        sum = texts[2].into_iter().fold(sum, Sum::name);
        sum = if self.step > 0 { sum.step(self.step as u64) } else { sum };
        sum = if self.bound != 0.0 { sum.bound(self.bound) } else { sum };
        sum = if self.flags & HETRUN_TO_ROOT != 0 { sum.to_root() } else { sum };
        Ok(if self.flags & HETRUN_TILED != 0 { sum.tiled() } else { sum })
    }

    // A closure that named these fields would capture the bare pointers, which are not `Sync`.
    fn state(&self) -> *const c_void {
        self.state
    }

    fn context(&self) -> *mut c_void {
        self.context
    }
}
