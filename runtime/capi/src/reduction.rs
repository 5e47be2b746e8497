//! The reductions as C names them, and the size of their results.

use hetrun::{Error, Reduction};

use crate::pointers::count;

/// `hetrun_sum.reduction`: the terms are added.
pub const HETRUN_SUM: i32 = 0;
/// `hetrun_sum.reduction`: the least is kept.
pub const HETRUN_MIN: i32 = 1;
/// `hetrun_sum.reduction`: the greatest is kept.
pub const HETRUN_MAX: i32 = 2;
/// `hetrun_sum.reduction`: the `kept` least, the least first. This and the following need a `source`.
pub const HETRUN_SMALLEST: i32 = 3;
/// `hetrun_sum.reduction`: the `kept` greatest, the greatest first.
pub const HETRUN_LARGEST: i32 = 4;
/// `hetrun_sum.reduction`: the logarithm of the sum of the terms' exponentials.
pub const HETRUN_LOGSUMEXP: i32 = 5;
/// `hetrun_sum.reduction`: the mean of the values after `out[0]`, weighted by `exp(out[0])`.
pub const HETRUN_SOFTMAX: i32 = 6;

pub(crate) fn read(reduction: i32, kept: i64) -> Result<Reduction, Error> {
    let cause = match (reduction, count("kept", kept)?) {
        (HETRUN_SUM, None) => return Ok(Reduction::Sum),
        (HETRUN_MIN, None) => return Ok(Reduction::Min),
        (HETRUN_MAX, None) => return Ok(Reduction::Max),
        (HETRUN_SMALLEST, Some(kept)) => return Ok(Reduction::Smallest(kept)),
        (HETRUN_LARGEST, Some(kept)) => return Ok(Reduction::Largest(kept)),
        (HETRUN_LOGSUMEXP, None) => return Ok(Reduction::LogSumExp),
        (HETRUN_SOFTMAX, None) => return Ok(Reduction::Softmax),
        (HETRUN_SUM..=HETRUN_SOFTMAX, _) => {
            "HETRUN_SMALLEST and HETRUN_LARGEST need the sum's kept, and no other reduction takes it"
                .into()
        }
        (other, _) => format!("there is no reduction {other}"),
    };
    Err(Error::input(cause))
}

/// How many numbers each output has in the `result` of a sum with these fields: `values`, one fewer
/// under `HETRUN_SOFTMAX`, or `kept`. It is 1 at least, also for fields that `hetrun_run` refuses.
#[unsafe(no_mangle)]
pub extern "C" fn hetrun_columns(reduction: i32, values: i64, kept: i64) -> i64 {
    match reduction {
        HETRUN_SMALLEST | HETRUN_LARGEST => kept.max(1),
        HETRUN_SOFTMAX => values.max(2) - 1,
        _ => values.max(1),
    }
}
