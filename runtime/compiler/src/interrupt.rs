//! Lets a library's caller cut short the two long steps: compiling, and sorting for a cut-off.

use std::cell::Cell;

use hetrun_core::Error;

/// Fails if the work is to end.
pub type Check = fn() -> Result<(), Error>;

thread_local! {
    static CHECK: Cell<Check> = const { Cell::new(|| Ok(())) };
}

/// Does `work`, which ends early with the error of `check` once that fails.
pub fn interruptible<T>(check: Check, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let outer = CHECK.replace(check);
    let outcome = work();
    CHECK.set(outer);
    // An interrupted compiler may have passed for one that is missing, or that has failed.
    check().and(outcome)
}

/// Call this between the steps of a long computation.
pub(crate) fn proceed() -> Result<(), Error> {
    CHECK.get()()
}
