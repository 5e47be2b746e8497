//! OpenDX maps, laid out as APBS writes them.

use std::io::{self, Write};
use std::sync::LazyLock;

use super::grid::Grid;
use crate::formats::encode::write_encoded;

const FOOTER: &str = "attribute \"dep\" string \"positions\"
object \"regular positions regular connections\" class field
component \"positions\" value 1
component \"connections\" value 2
component \"data\" value 3
";

/// Exponents have two digits. Anything smaller is written as zero, and the limits on the input
/// keep the values far below anything larger.
const EXPONENT_MAX: i32 = 99;

/// `10^(6 - exponent)` at index `exponent + EXPONENT_MAX`. Parsing rounds correctly, so every
/// machine has the same table.
static SCALES: LazyLock<Vec<f64>> = LazyLock::new(|| {
    let scale = |exponent: i32| format!("1e{}", 6 - exponent).parse().unwrap_or(0.0);
    (-EXPONENT_MAX..=EXPONENT_MAX).map(scale).collect()
});

/// Writes `values` times `scale`, three to a line.
pub fn write(
    file: &mut (impl Write + Send),
    grid: &Grid,
    values: &[f64],
    scale: f64,
) -> io::Result<()> {
    let [nx, ny, nz] = grid.counts;
    let ([x, y, z], [hx, hy, hz]) = (grid.origin.map(exact), grid.spacing.map(exact));
    let (zero, points) = (exact(0.0), values.len());
    let header = format!(
        "# Data from hetrun\n# \n# POTENTIAL (kT/e)\n# \n\
         object 1 class gridpositions counts {nx} {ny} {nz}\n\
         origin {x} {y} {z}\n\
         delta {hx} {zero} {zero}\ndelta {zero} {hy} {zero}\ndelta {zero} {zero} {hz}\n\
         object 2 class gridconnections counts {nx} {ny} {nz}\n\
         object 3 class array type double rank 0 items {points} data follows\n"
    );
    file.write_all(header.as_bytes())?;
    write_encoded(file, values, |piece, text| {
        let scales = &SCALES[..];
        for line in piece.chunks(3) {
            line.iter().for_each(|value| push_value(value * scale, scales, text));
            text.push(b'\n');
        }
    })?;
    file.write_all(FOOTER.as_bytes())
}

/// As C's `%.6e`, with more digits where the number needs them: a rounded spacing would move the
/// far points.
fn exact(value: f64) -> String {
    let short = format!("{value:.6e}");
    let text = if short.parse() == Ok(value) { short } else { format!("{value:e}") };
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!("{digits}e{:+03}", exponent.parse().unwrap_or(0))
}

/// Appends what C's `"%.6e "` gives, but for the last digit of a near tie, ten times as fast.
#[inline]
fn push_value(value: f64, scales: &[f64], text: &mut Vec<u8>) {
    let size = value.abs();
    let (mut digits, mut exponent) = (0, 0);
    if size > 1e-98 {
        // log10(2) is 78913 / 2^18. This guess is right, or one too small.
        let guess = (((size.to_bits() >> 52) as i32 - 1023) * 78_913) >> 18;
        let scaled = |exponent: i32| size * scales[(exponent + EXPONENT_MAX) as usize] + 0.5;
        exponent = guess.min(EXPONENT_MAX - 1);
        exponent += i32::from(scaled(exponent) >= 1e7);
        digits = scaled(exponent) as u32;
    }
    let mut field = *b"-0.000000e+00 ";
    for (place, power) in
        [(1, 1_000_000), (3, 100_000), (4, 10_000), (5, 1000), (6, 100), (7, 10), (8, 1)]
    {
        field[place] += (digits / power % 10) as u8;
    }
    field[10] = if exponent < 0 { b'-' } else { b'+' };
    field[11] += (exponent.abs() / 10) as u8;
    field[12] += (exponent.abs() % 10) as u8;
    if value < 0.0 {
        text.extend(&field);
    } else {
        text.extend(&field[1..]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shown(value: f64) -> String {
        let mut text = Vec::new();
        push_value(value, &SCALES, &mut text);
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn values_look_as_printf_gives_them() {
        let cases = [
            (0.0, "0.000000e+00 "),
            (1.0, "1.000000e+00 "),
            (-353.7566, "-3.537566e+02 "),
            (9.9999996e-5, "1.000000e-04 "),
            (9.9999994e11, "9.999999e+11 "),
            (1e-200, "0.000000e+00 "),
        ];
        cases.into_iter().for_each(|(value, text)| assert_eq!(shown(value), text));
        assert_eq!([0.3515625, -1000.123456].map(exact), ["3.515625e-01", "-1.000123456e+03"]);
    }

    proptest! {
        #[test]
        fn values_agree_with_the_standard_library(digits in -10.0..10.0_f64, power in -60..60) {
            let value = digits * 10_f64.powi(power);
            prop_assert_eq!(shown(value).trim().parse::<f64>(), format!("{value:.6e}").parse());
        }
    }
}
