//! The places and times at which the image is wanted.

use hetrun::Error;

use super::segy::{SAMPLES_MAX, Scan};
use super::survey::plane::{Frame, LENGTH_MAX, Point};
use super::survey::{Bins, Cover, Numbering};
use crate::arguments::{AXIS_POINTS_MAX, axis_points, number_in};

const POINTS_MAX: usize = 1 << 48;

/// One value for each of the first so many axes: along the survey, across it, and time.
#[derive(Clone, Copy, Debug)]
struct Axes<T>([Option<T>; 3]);

/// The options that describe the image.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ImageOptions {
    /// The image's first trace on the map, and its first time in s [default: the first midpoint, 0]
    #[arg(long, value_name = "X[,Y[,T]]", value_parser = origin, allow_hyphen_values = true)]
    origin: Option<Axes<f64>>,

    /// The distance between image traces along and across the survey, and the sample interval in s
    /// [default: the input's]
    #[arg(long, value_name = "DX[,DY[,DT]]", value_parser = spacing, allow_hyphen_values = true)]
    spacing: Option<Axes<f64>>,

    /// The image traces along and across the survey, and the samples in each [default: enough to
    /// cover the input]
    #[arg(long, value_name = "NX[,NY[,NT]]", value_parser = counts, allow_hyphen_values = true)]
    counts: Option<Axes<usize>>,
}

fn axes<T: Copy>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Axes<T>, String> {
    let values: Vec<T> = text.split(',').map(parse).collect::<Result<_, _>>()?;
    match values.len() {
        ..=3 => Ok(Axes([0, 1, 2].map(|axis| values.get(axis).copied()))),
        _ => Err("expected up to three values with commas between them".into()),
    }
}

fn origin(text: &str) -> Result<Axes<f64>, String> {
    axes(text, |text| number_in(text, -LENGTH_MAX..=LENGTH_MAX))
}

fn spacing(text: &str) -> Result<Axes<f64>, String> {
    axes(text, |text| number_in(text, 1e-12..=LENGTH_MAX))
}

fn counts(text: &str) -> Result<Axes<usize>, String> {
    axes(text, axis_points)
}

fn given<T: Copy>(option: Option<Axes<T>>) -> [Option<T>; 3] {
    option.map_or([None; 3], |axes| axes.0)
}

/// A regular grid, which may bend sideways to follow a crooked line. Sample `k` of the trace, or
/// *column*, at `(i, j)` is output `(i * counts[1] + j) * counts[2] + k`.
#[derive(Debug)]
pub struct Image {
    /// Its origin is the first column.
    pub frame: Frame,
    pub start_s: f64,
    pub spacing: [f64; 3],
    pub counts: [usize; 3],
    /// How far to the left the columns at each `i` lie.
    pub bend: Vec<f64>,
    /// The survey's own numbers, if the columns stand on its bins.
    numbering: Option<Numbering>,
}

impl ImageOptions {
    pub fn first_spacing(&self) -> Option<f64> {
        given(self.spacing)[0]
    }

    /// The image that the user named. What they left out is chosen to cover the input.
    pub fn cover(&self, scan: &Scan, bins: &Bins) -> Result<Image, Error> {
        self.check_axes(bins)?;
        let ([x, y, start_s], [dx, dy, dt], [nx, ny, nt]) =
            (given(self.origin), given(self.spacing), given(self.counts));
        let [low, high] = bins.extent;
        let is_path = !bins.is_area() && ny.unwrap_or(1) == 1;
        let first = match x {
            Some(x) => bins.frame.local([x, y.unwrap_or(bins.frame.origin[1])]),
            None => low,
        };
        let axis = |axis: usize, step: Option<f64>, count: Option<usize>| {
            let (span, side) = ((high[axis] - first[axis]).max(0.0), bins.sides[axis]);
            match (step, count) {
                (Some(step), _) => (step, count.unwrap_or_else(|| count_over(span, step))),
                (None, _) if x.is_some() => (side, count.unwrap_or_else(|| count_over(span, side))),
                // The first and last columns then stand on the outermost midpoints.
                (None, _) => match count.unwrap_or(((span / side).round() + 1.0) as usize) {
                    count if count == 1 || span < side / 2.0 => (side, count),
                    count => (tidy(span / (count - 1) as f64), count),
                },
            }
        };
        let ((dx, nx), (dy, ny)) =
            (axis(0, dx, nx), axis(1, dy.or(dx), if is_path { Some(1) } else { ny }));

        // Events move up from where they were recorded, but hardly by more than a record's length.
        let [first_s, last_s] = scan.times_s();
        let start_s = start_s.unwrap_or(if first_s > last_s - first_s { first_s } else { 0.0 });
        let dt = dt.unwrap_or(scan.interval_s);
        if dt >= 100.0 * scan.interval_s && nt.is_none_or(|nt| (nt - 1) as f64 * dt > last_s) {
            return Err(Error::input(format!(
                "--spacing gives a time step of {dt} s, and the input has {} s; give the step in s \
                 and not in ms, or give --counts NX,NY,NT with times that lie within the record",
                tidy(scan.interval_s)
            )));
        }
        let nt = nt.unwrap_or_else(|| count_over((last_s - start_s).max(0.0), dt));
        check_size([nx, ny, nt])?;
        if start_s < 0.0 {
            return Err(Error::input("the image cannot start before time 0"));
        }

        let sideways = |i: usize| match &bins.cover {
            Cover::Line(path) if is_path && x.is_none() => across(path, first[0] + i as f64 * dx),
            _ => first[1],
        };
        let origin = bins.frame.map([first[0], sideways(0)]).map(|x| (x * 1e6).round() / 1e6 + 0.0);
        let mut image = Image {
            frame: Frame { origin, ..bins.frame },
            start_s,
            spacing: [dx, dy, dt],
            counts: [nx, ny, nt],
            bend: (0..nx).map(|i| sideways(i) - sideways(0)).collect(),
            numbering: None,
        };
        if image.reach() > 3.0 * LENGTH_MAX {
            return Err(Error::input(format!("the image reaches beyond {:e}", 3.0 * LENGTH_MAX)));
        }
        if let Cover::Area(Some(numbering)) = bins.cover {
            image.numbering = Some(numbering).filter(|numbering| image.stands_on(numbering));
        }
        Ok(image)
    }

    /// Refuses values that would mean something else than the user is likely to think.
    fn check_axes(&self, bins: &Bins) -> Result<(), Error> {
        let ([x, y, _], [_, dy, dt], [nx, ny, nt]) =
            (given(self.origin), given(self.spacing), given(self.counts));
        let is_wide = ny.is_some_and(|ny| ny > 1);
        let cause = match bins.is_area() {
            true if x.is_some() && y.is_none() => "a 3-D survey needs --origin X,Y",
            true if nx.is_some() && ny.is_none() => "a 3-D survey needs --counts NX,NY",
            false if x.is_some() && y.is_none() && bins.frame.direction != [1.0, 0.0] => {
                "this line does not run along x, so it needs --origin X,Y"
            }
            false if is_wide && nt.is_none() => {
                "for a 2-D line give --counts NX, or NX,1,NT with the number of samples"
            }
            false if !is_wide && dy.is_some() && dt.is_none() && dy != self.first_spacing() => {
                "for a 2-D line give --spacing DX, or DX,DX,DT with the sample interval"
            }
            _ => return Ok(()),
        };
        Err(Error::input(cause))
    }
}

/// A span of a whole number of steps may come out a little more.
fn count_over(span: f64, step: f64) -> usize {
    ((span / step - 1e-3).ceil() + 1.0) as usize
}

/// Keeps nine digits, which drops the noise of a division.
pub fn tidy(value: f64) -> f64 {
    format!("{value:.8e}").parse().unwrap_or(value)
}

fn check_size(counts @ [nx, ny, nt]: [usize; 3]) -> Result<(), Error> {
    let points = counts.iter().fold(1_usize, |product, count| product.saturating_mul(*count));
    if nt > SAMPLES_MAX {
        Err(Error::input(format!(
            "the image would have {nt} samples a trace, and the limit is {SAMPLES_MAX}"
        )))
    } else if points > POINTS_MAX || nx.max(ny) > AXIS_POINTS_MAX {
        Err(Error::input(format!(
            "an image of {nx} x {ny} x {nt} points is too large for any memory; use a larger \
             --spacing or fewer points"
        )))
    } else {
        Ok(())
    }
}

/// The `v` of a path at `u`, which stays as it is beyond the ends.
fn across(path: &[Point], u: f64) -> f64 {
    let next = path.partition_point(|point| point[0] <= u);
    let ([u0, v0], [u1, v1]) = (path[next.saturating_sub(1)], path[next.min(path.len() - 1)]);
    if u1 > u0 { v0 + (v1 - v0) * (u - u0) / (u1 - u0) } else { v0 }
}

impl Image {
    pub fn columns(&self) -> usize {
        self.counts[0] * self.counts[1]
    }

    pub fn times_s(&self) -> impl Iterator<Item = f64> {
        (0..self.counts[2]).map(|k| self.start_s + k as f64 * self.spacing[2])
    }

    /// Where a column lies on the map.
    pub fn position(&self, column: usize) -> Point {
        let (i, j) = (column / self.counts[1], column % self.counts[1]);
        self.frame.map([i as f64 * self.spacing[0], j as f64 * self.spacing[1] + self.bend[i]])
    }

    /// The largest magnitude of any column's coordinates.
    pub fn reach(&self) -> f64 {
        let ny = self.counts[1];
        let edges = (0..self.counts[0]).flat_map(|i| [i * ny, i * ny + ny - 1]);
        edges.flat_map(|column| self.position(column)).fold(0.0, |most, x| x.abs().max(most))
    }

    /// Whether each column stands on a bin of its own.
    fn stands_on(&self, numbering: &Numbering) -> bool {
        let [nx, ny, _] = self.counts;
        let numbers = |column: usize| numbering.numbers_at(self.position(column));
        let is_run = |first: usize, step: usize, count: usize| {
            let run: Option<Vec<_>> = (0..count).map(|n| numbers(first + n * step)).collect();
            run.is_some_and(|run| run.windows(2).all(|pair| pair[0] != pair[1]))
        };
        is_run(0, ny, nx) && is_run(0, 1, ny) && is_run((nx - 1) * ny, 1, ny)
    }

    /// The inline and crossline numbers of a column. A line is one inline.
    pub fn numbers(&self, column: usize) -> [i32; 2] {
        let (i, j) = ((column / self.counts[1]) as i32 + 1, (column % self.counts[1]) as i32 + 1);
        let own = self.numbering.and_then(|numbering| numbering.numbers_at(self.position(column)));
        own.unwrap_or(if self.counts[1] == 1 { [1, i] } else { [i, j] })
    }
}
