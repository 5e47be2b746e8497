//! The points at which the potential is wanted.

use std::fmt;

use hetrun::Error;

use super::number_in;
use super::pqr::{Atom, COORDINATE_MAX};
use crate::arguments::{AXIS_POINTS_MAX, axis_points};

const POINTS_MAX: usize = 1 << 48;

/// The options that describe the grid.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct GridOptions {
    /// The distance between points in Å: one value, or three
    #[arg(long, default_value = "0.5", value_name = "Å")]
    #[arg(value_parser = spacing, allow_hyphen_values = true)]
    spacing: [f64; 3],

    /// The room around the molecule on each side, in Å
    #[arg(long, default_value = "10", value_name = "Å", conflicts_with_all = ["origin", "counts"])]
    #[arg(value_parser = padding, allow_negative_numbers = true)]
    padding: f64,

    /// The first point in Å, in place of --padding
    #[arg(long, value_name = "X,Y,Z", requires = "counts")]
    #[arg(value_parser = origin, allow_hyphen_values = true)]
    origin: Option<[f64; 3]>,

    /// The points along each axis, from --origin on
    #[arg(long, value_name = "NX,NY,NZ", requires = "origin")]
    #[arg(value_parser = counts, allow_hyphen_values = true)]
    counts: Option<[usize; 3]>,
}

fn three<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<[T; 3], String> {
    let values: Vec<T> = text.split(',').map(parse).collect::<Result<_, _>>()?;
    values.try_into().map_err(|_| "expected three values with commas between them".into())
}

fn spacing(text: &str) -> Result<[f64; 3], String> {
    let one = |text: &str| number_in(text, 1e-6..=COORDINATE_MAX);
    if text.contains(',') { three(text, one) } else { one(text).map(|spacing| [spacing; 3]) }
}

fn padding(text: &str) -> Result<f64, String> {
    number_in(text, 0.0..=COORDINATE_MAX)
}

fn origin(text: &str) -> Result<[f64; 3], String> {
    three(text, |text| number_in(text, -COORDINATE_MAX..=COORDINATE_MAX))
}

fn counts(text: &str) -> Result<[usize; 3], String> {
    three(text, axis_points)
}

/// A regular grid. Point `(i, j, k)` is output `(i * counts[1] + j) * counts[2] + k`.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub origin: [f64; 3],
    pub spacing: [f64; 3],
    pub counts: [usize; 3],
}

impl GridOptions {
    /// The grid that the user named, or else the smallest that covers `atoms` and the padding.
    pub fn around(&self, atoms: &[Atom]) -> Result<Grid, Error> {
        let spacing = self.spacing;
        let (origin, counts) = self.origin.zip(self.counts).unwrap_or_else(|| {
            let along = |axis: usize| atoms.iter().map(move |atom| atom.position[axis]);
            let low = [0, 1, 2].map(|axis| along(axis).fold(f64::MAX, f64::min) - self.padding);
            let count = |axis: usize| {
                let high = along(axis).fold(f64::MIN, f64::max) + self.padding;
                // A length of a whole number of steps may come out a little more.
                ((high - low[axis]) / spacing[axis] - 1e-9).ceil() as usize + 1
            };
            // Rounding keeps the subtraction's noise out of the file's header.
            (low.map(|low| (low * 1e9).round() / 1e9), [0, 1, 2].map(count))
        });
        let [nx, ny, nz] = counts;
        let points = counts.iter().fold(1_usize, |product, count| product.saturating_mul(*count));
        if points > POINTS_MAX || counts.iter().any(|count| *count > AXIS_POINTS_MAX) {
            return Err(Error::input(format!(
                "a grid of {nx} x {ny} x {nz} points is too large for any memory; use a larger \
                 --spacing or fewer points"
            )));
        }
        let end = |axis: usize| origin[axis] + (counts[axis] - 1) as f64 * spacing[axis];
        if (0..3).any(|axis| end(axis) > 3.0 * COORDINATE_MAX) {
            return Err(Error::input(format!(
                "the grid reaches beyond {} Å",
                3.0 * COORDINATE_MAX
            )));
        }
        Ok(Grid { origin, spacing, counts })
    }
}

impl Grid {
    pub fn points(&self) -> usize {
        self.counts.iter().product()
    }
}

/// Gives the options that name this grid, since an `.npy` file does not record them.
impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([nx, ny, nz], [x, y, z], [hx, hy, hz]) = (self.counts, self.origin, self.spacing);
        write!(f, "{nx} x {ny} x {nz} points, origin {x},{y},{z}, spacing {hx}")?;
        if [hy, hz] == [hx; 2] { Ok(()) } else { write!(f, ",{hy},{hz}") }
    }
}
