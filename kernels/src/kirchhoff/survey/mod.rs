//! The geometry of a survey, as far as its trace headers tell.

mod choice;
mod evidence;
mod numbering;
mod options;
mod placement;
pub mod plane;
mod spacing;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use hetrun::Error;

pub use self::numbering::Numbering;
pub use self::options::GeometryOptions;
pub use self::placement::{Placement, midpoint};
use self::plane::{Frame, Hull, LENGTH_MAX, Point, dot, extent, length, minus, moved};
use self::spacing::{Spacing, median, within_shots};
use super::segy::Scan;

#[derive(Debug)]
pub struct Survey {
    pub placement: Placement,
    /// The least and the greatest distance from source to receiver.
    pub offsets: [f64; 2],
    pub bins: Bins,
}

/// How the midpoints cover the ground.
#[derive(Debug)]
pub struct Bins {
    pub frame: Frame,
    /// The least and the greatest `u` and `v` of the bins' centres.
    pub extent: [Point; 2],
    /// The sides of a bin. A line's second one is its first again.
    pub sides: [f64; 2],
    /// The mean number of traces in a bin that has any.
    pub fold: f64,
    pub cover: Cover,
}

#[derive(Debug)]
pub enum Cover {
    /// A 2-D line, with the mean midpoint of each bin in the frame.
    Line(Vec<Point>),
    Area(Option<Numbering>),
}

impl Survey {
    /// `lone_side` is the bin for a survey that has only one midpoint.
    pub fn find(
        scan: &Scan,
        options: &GeometryOptions,
        lone_side: Option<f64>,
    ) -> Result<Self, Error> {
        let (placement, trace_spacing) = (choice::choose(scan, options)?, options.trace_spacing);
        let ends: Vec<[Point; 2]> = scan.live().map(|(i, h)| placement.ends(i, h)).collect();
        let midpoints: Vec<Point> = ends.iter().copied().map(midpoint).collect();
        if let Some((index, cause)) = find_stray(&ends, &midpoints) {
            let trace = scan.live().nth(index).map_or(0, |(trace, _)| trace + 1);
            return Err(Error::input(format!(
                "trace {trace} {cause}; correct its header, or mark it as dead with 2 in bytes \
                 29-30"
            )));
        }
        let numbering = (trace_spacing.is_none() || placement.is_by_lines()).then(|| {
            let numbers: Vec<[i32; 2]> = scan.live().map(|(_, header)| header.lines).collect();
            // The centres of the bins fit better than midpoints that scatter within them.
            let centres: Vec<Point> = scan.live().map(|(_, header)| header.cdp).collect();
            let is_near = |fit: &Numbering| {
                trace_spacing.is_none()
                    && length(minus(centres[0], midpoints[0]))
                        < length(fit.steps[0]) + length(fit.steps[1])
            };
            let by_centres = Numbering::fit(&numbers, &centres).filter(is_near);
            by_centres.or_else(|| Numbering::fit(&numbers, &midpoints))
        });
        let bins = Bins::find(&midpoints, numbering.flatten(), within_shots(&ends), lone_side)?;
        if placement.offsets.is_some() && bins.is_area() && options.receivers.is_none() {
            return Err(Error::input(
                "this is a 3-D survey with offsets but no azimuths; give the direction from \
                        source to receiver with --receivers DEGREES, or give --receivers ahead or \
                        --receivers behind if it is along the survey's longer side",
            ));
        }
        let [[least, _], [most, _]] = extent(ends.iter().map(|[a, b]| [length(minus(*a, *b)); 2]));
        Ok(Self { placement, offsets: [least, most], bins })
    }

    pub fn is_prestack(&self) -> bool {
        self.offsets[1] > 0.0
    }
}

/// A trace that cannot be where its header says, most often because its coordinates were lost.
fn find_stray(ends: &[[Point; 2]], midpoints: &[Point]) -> Option<(usize, String)> {
    let is_wild = |ends: &[Point; 2]| !ends.as_flattened().iter().all(|x| x.abs() <= LENGTH_MAX);
    if let Some(index) = ends.iter().position(is_wild) {
        return Some((index, format!("has a coordinate that is not within ±{LENGTH_MAX:e}")));
    }
    let middle = |axis: usize| median(midpoints.iter().map(|point| point[axis]).collect());
    let centre = [middle(0)?, middle(1)?];
    let distances = || midpoints.iter().map(|point| length(minus(*point, centre)));
    let usual = median(distances().collect()).filter(|usual| *usual > 1e-3)?;
    // Along a line or over an area, no distance is much more than twice the median.
    let index = distances().position(|distance| distance > 100.0 * usual)?;
    let ([x, y], [cx, cy]) = (midpoints[index], centre);
    let cause = format!("has its midpoint at {x},{y}, far from the others around {cx},{cy}");
    Some((index, cause))
}

impl Bins {
    fn find(
        midpoints: &[Point],
        numbering: Option<Numbering>,
        shot_step: Option<f64>,
        lone_side: Option<f64>,
    ) -> Result<Self, Error> {
        if let Some(numbering) = numbering {
            return Ok(Self::numbered(midpoints, numbering));
        }
        let frame = Frame::principal(midpoints);
        let mut points: Vec<Point> = midpoints.iter().map(|point| frame.local(*point)).collect();
        plane::sort(&mut points);
        let side = match Spacing::of(points.iter().map(|point| point[0])) {
            Some(Spacing { step, is_regular: true }) => step,
            Some(Spacing { step, .. }) => step.max(shot_step.unwrap_or(0.0)),
            None => {
                let side = lone_side.ok_or_else(|| {
                    Error::input(
                        "all traces have one midpoint, so the image needs --spacing, and better \
                     --origin and --counts too",
                    )
                })?;
                return Ok(Self::line(frame, &points, side));
            }
        };
        if is_thin(&points) {
            return Ok(Self::line(frame, &points, side));
        }
        let hull = Hull::around(midpoints);
        Ok(match Self::lattice(midpoints, &hull) {
            Some(bins) => bins,
            None if is_narrow(&points) => Self::line(frame, &points, side),
            None => Self::scattered(midpoints, &hull, shot_step),
        })
    }

    /// `points` are in `frame`, and sorted.
    fn line(frame: Frame, points: &[Point], side: f64) -> Self {
        let extent = extent(points.iter().copied());
        let bin = |point: &Point| ((point[0] - extent[0][0]) / side).round();
        let mean = |points: &[Point]| {
            points.iter().fold([0.0; 2], |sum, point| moved(sum, *point, 1.0 / points.len() as f64))
        };
        let path = points.chunk_by(|a, b| bin(a) == bin(b)).map(mean).collect();
        // Lengths serve where uneven steps would leave some bins empty and fill others twice.
        let gaps = points.windows(2).map(|pair| pair[1][0] - pair[0][0]);
        let covered: f64 = gaps.map(|gap| if gap < 1.75 * side { gap } else { side }).sum();
        let fold = points.len() as f64 * side / (covered + side);
        Self { frame, extent, sides: [side; 2], fold, cover: Cover::Line(path) }
    }

    fn area(midpoints: &[Point], frame: Frame, extent: [Point; 2], sides: [f64; 2]) -> Self {
        let bin = |point: &Point| {
            let place = minus(frame.local(*point), extent[0]);
            [0, 1].map(|axis| (place[axis] / sides[axis]).round() as i64)
        };
        let occupied: HashSet<[i64; 2]> = midpoints.iter().map(bin).collect();
        let fold = midpoints.len() as f64 / occupied.len() as f64;
        Self { frame, extent, sides, fold, cover: Cover::Area(None) }
    }

    fn numbered(midpoints: &[Point], numbering: Numbering) -> Self {
        let ([a, b], corners) = (numbering.steps, numbering.corners());
        // The longer side of the survey gives its direction more exactly.
        let [along_a, along_b] = [1, 2].map(|corner| minus(corners[corner], corners[0]));
        let longer = if length(along_a) > length(along_b) { along_a } else { along_b };
        let frame = Frame::square_to(corners[0], longer);
        let is_a_first = dot(a, frame.direction).abs() > length(a) / 2.0;
        let sides = if is_a_first { [a, b] } else { [b, a] }.map(length);
        let extent = extent(corners.iter().map(|corner| frame.local(*corner)));
        Self { cover: Cover::Area(Some(numbering)), ..Self::area(midpoints, frame, extent, sides) }
    }

    /// If the midpoints stand in rows and columns.
    fn lattice(midpoints: &[Point], hull: &Hull) -> Option<Self> {
        let frame = hull.frame();
        let points = || midpoints.iter().map(|point| frame.local(*point));
        let side = |axis: usize| {
            Spacing::of(points().map(|point| point[axis])).filter(|s| s.is_regular).map(|s| s.step)
        };
        let [du, dv] = [side(0)?, side(1)?];
        let bins = Self::area(midpoints, frame, extent(points()), [du, dv]);
        // Rounding makes rows of a line, and a turned lattice has rows that it hardly fills.
        let covered = midpoints.len() as f64 / bins.fold * du * dv;
        (du.max(dv) <= 8.5 * du.min(dv) && covered >= 0.6 * hull.area()).then_some(bins)
    }

    fn scattered(midpoints: &[Point], hull: &Hull, shot_step: Option<f64>) -> Self {
        let (frame, area_per_trace) = (hull.frame(), hull.area() / midpoints.len() as f64);
        let side = area_per_trace.sqrt().max(shot_step.unwrap_or(0.0));
        let extent = extent(midpoints.iter().map(|point| frame.local(*point)));
        let fold = side * side / area_per_trace;
        Self { frame, extent, sides: [side; 2], fold, cover: Cover::Area(None) }
    }

    pub fn is_area(&self) -> bool {
        matches!(self.cover, Cover::Area(_))
    }
}

/// Whether sorted points form one path, which goes less far sideways than ahead.
fn is_thin(points: &[Point]) -> bool {
    let sideways: f64 = points.windows(2).map(|pair| (pair[1][1] - pair[0][1]).abs()).sum();
    sideways < 0.9 * (points[points.len() - 1][0] - points[0][0])
}

/// Whether sorted points keep to a band, as the midpoints of a crooked line do.
fn is_narrow(points: &[Point]) -> bool {
    let slices = (points.len() / 16).clamp(1, 32);
    let width = |slice: &[Point]| {
        let [low, high] = extent(slice.iter().copied());
        high[1] - low[1]
    };
    let widths = points.chunks(points.len().div_ceil(slices)).map(width).collect();
    median(widths).is_some_and(|width| width < (points[points.len() - 1][0] - points[0][0]) / 16.0)
}
