//! Refuses integers that an app's floats would round, such as timestamps in nanoseconds.

use hetrun::Error;

/// Whether `value` is so large that not every integer near it is a float.
#[inline]
pub fn may_be_rounded(value: f64, is_f32: bool) -> bool {
    value.abs() >= (1_u64 << exact_bits(is_f32)) as f64
}

fn exact_bits(is_f32: bool) -> u32 {
    if is_f32 { f32::MANTISSA_DIGITS } else { f64::MANTISSA_DIGITS }
}

/// Refuses `integer` unless the float holds it exactly.
#[inline]
pub fn check(integer: i128, is_f32: bool) -> Result<(), Error> {
    if integer.unsigned_abs() >> exact_bits(is_f32) == 0 {
        return Ok(());
    }
    let (as_f32, as_f64) = (integer as f32 as i128, integer as f64 as i128);
    let (name, held) = if is_f32 { ("f32", as_f32) } else { ("f64", as_f64) };
    if held == integer {
        return Ok(());
    }
    Err(Error::input(format!(
        "{name} would round the integer {integer} to {held}; subtract an offset from the column{}",
        if as_f64 == integer {
            ", or give --precision f64"
        } else {
            ", or save it as floats if that does no harm"
        }
    )))
}
