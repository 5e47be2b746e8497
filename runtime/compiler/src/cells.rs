//! Sorts rows into the slabs and pillars that `cells.h` walks through.

use hetrun_core::Error;

use crate::interrupt::proceed;
use crate::precision::Precision;
use crate::run_time::{COUNT_MAX, RunTime};
use crate::table::Table;

/// A cell is so many cut-offs wide. Narrower ones fit the sphere better, but a walk visits more.
const CELL_WIDTH: f64 = 0.7;
/// A vector may read so many values past the end of a column.
const PADDING_ROWS: usize = 16;
/// More points than this are sorted in halves, so that no step takes long.
const SORTED_AT_ONCE_MAX: usize = 1 << 20;

/// A row's number, and its place inside the period along the three axes of the cells.
#[derive(Clone, Copy)]
struct Point {
    at: [f64; 3],
    row: u32,
}

/// `h_Cell` in `cells.h`: its low, high, floor and scale, and its first part and their count.
pub type Cell = ([f64; 4], [u32; 2]);

/// The rows of one table, in cells.
pub struct Cells {
    points: Vec<Point>,
    pub slabs: Vec<Cell>,
    pub pillars: Vec<Cell>,
}

impl Cells {
    /// Refuses a position that is not finite.
    pub fn new(table: &Table<'_>, dimensions: usize, run_time: &RunTime) -> Result<Self, Error> {
        let mut points = points(table, dimensions, run_time)?;
        let width = CELL_WIDTH * run_time.cutoff.unwrap_or(f64::INFINITY);
        let (mut slabs, mut pillars, mut first_row) = (Vec::new(), Vec::new(), 0);
        sort(&mut points, 0)?;
        for ([low, high], slab) in cut(&mut points, 0, width) {
            let first_pillar = pillars.len();
            sort(slab, 1)?;
            for ([low, high], pillar) in cut(slab, 1, width) {
                sort(pillar, 2)?;
                let (floor, top) = (pillar[0].at[2], pillar[pillar.len() - 1].at[2]);
                let scale = table.precision.round(pillar.len() as f64 / (top - floor));
                let scale = if scale.is_finite() { scale } else { 0.0 };
                pillars.push(([low, high, floor, scale], [first_row, pillar.len() as u32]));
                first_row += pillar.len() as u32;
            }
            let parts = [first_pillar, pillars.len() - first_pillar].map(|count| count as u32);
            slabs.push(([low, high, 0.0, 0.0], parts));
        }
        Ok(Self { points, slabs, pillars })
    }

    /// The user's row numbers, in the new order.
    pub fn rows(&self) -> Vec<u32> {
        self.points.iter().map(|point| point.row).collect()
    }

    pub fn heights(&self) -> impl Iterator<Item = f64> {
        self.points.iter().map(|point| point.at[2])
    }

    /// The buckets of all pillars. Each step is rounded as the device rounds it.
    pub fn buckets(&self, precision: Precision) -> Vec<u32> {
        let mut buckets = Vec::with_capacity(self.points.len() + self.pillars.len());
        for &([_, _, floor, scale], [first, count]) in &self.pillars {
            let (start, count) = (buckets.len(), count as usize);
            for (row, point) in (0..).zip(&self.points[first as usize..][..count]) {
                let scaled = precision.round(precision.round(point.at[2] - floor) * scale);
                buckets
                    .resize(buckets.len().max(start + (scaled as usize).min(count - 1) + 1), row);
            }
            buckets.resize(start + count + 1, count as u32);
        }
        buckets
    }

    /// The table's rows in the new order.
    pub fn sorted_rows(&self, table: &Table<'_>) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(table.bytes.len());
        self.points.iter().for_each(|point| bytes.extend(table.row(point.row as usize)));
        bytes
    }

    /// The values in each column of [`Self::sorted_columns`].
    pub fn stride(&self) -> usize {
        (self.points.len() + PADDING_ROWS).next_multiple_of(PADDING_ROWS)
    }

    /// The same as [`Self::sorted_rows`], column by column.
    pub fn sorted_columns(&self, table: &Table<'_>) -> Vec<u8> {
        match table.precision {
            Precision::F32 => self.transpose::<4>(table),
            Precision::F64 => self.transpose::<8>(table),
        }
    }

    fn transpose<const BYTES: usize>(&self, table: &Table<'_>) -> Vec<u8> {
        let stride = self.stride();
        let mut values = vec![[0; BYTES]; stride * table.columns];
        for (place, point) in self.points.iter().enumerate() {
            for (column, value) in table.row(point.row as usize).as_chunks().0.iter().enumerate() {
                values[column * stride + place] = *value;
            }
        }
        values.into_flattened()
    }
}

fn points(table: &Table<'_>, dimensions: usize, run_time: &RunTime) -> Result<Vec<Point>, Error> {
    let (name, precision) = (table.name, table.precision);
    if table.rows > COUNT_MAX {
        let cause = format!("{name} has more than {COUNT_MAX} rows, the limit with a cut-off");
        return Err(Error::input(cause));
    }
    let periods: [f64; 3] = std::array::from_fn(|axis| precision.round(run_time.period(axis)));
    let mut points = Vec::with_capacity(table.rows);
    for row in 0..table.rows {
        let mut at = [0.0; 3];
        for axis in 0..dimensions {
            let value = table.value(row, axis);
            if !value.is_finite() {
                return Err(Error::input(format!(
                    "{name}: the position in row {row} (counted from 0) has {value}, so its \
                     distances are unknown"
                )));
            } else if let Some(&period) = periods.get(axis) {
                let is_inside = period.is_infinite() || (0.0..period).contains(&value);
                at[axis + 3_usize.saturating_sub(dimensions)] =
                    if is_inside { value } else { precision.round(value.rem_euclid(period)) };
            }
        }
        points.push(Point { at, row: row as u32 });
    }
    Ok(points)
}

fn sort(points: &mut [Point], axis: usize) -> Result<(), Error> {
    let order = |a: &Point, b: &Point| a.at[axis].total_cmp(&b.at[axis]);
    proceed()?;
    if points.len() <= SORTED_AT_ONCE_MAX {
        points.sort_unstable_by(order);
        return Ok(());
    }
    let (lower, _, upper) = points.select_nth_unstable_by(points.len() / 2, order);
    sort(lower, axis)?;
    sort(upper, axis)
}

/// Cuts points that are sorted along an `axis` into cells that begin at a point and end within `width` of it. So empty
/// space takes no cells. Gives each with its least and greatest coordinate.
fn cut(
    mut points: &mut [Point],
    axis: usize,
    width: f64,
) -> impl Iterator<Item = ([f64; 2], &mut [Point])> {
    std::iter::from_fn(move || {
        let low = points.first()?.at[axis];
        let count = points.partition_point(|point| point.at[axis] - low < width);
        let cell = points.split_off_mut(..count)?;
        Some(([low, cell[count - 1].at[axis]], cell))
    })
}
