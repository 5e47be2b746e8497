//! The items or the targets of a request, with their values.

use std::cell::Cell;

use hetrun_core::Error;

use crate::precision::Precision;

/// The most values in an item or a target, since a thread may hold a copy of each.
pub const COLUMNS_MAX: usize = 16_384;
/// One read may map so much of a file, and so many such reads lead to a release.
const REGION_BYTES: usize = 2 << 20;
const REGIONS_MAX: usize = 4;

/// The shape of the items, or of the targets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    /// What messages call them, as in "in.csv has 3 columns".
    pub name: String,
    /// How many there are, which may be none.
    pub count: usize,
    /// The values in each.
    pub columns: usize,
}

pub struct Table<'a> {
    pub name: &'a str,
    pub rows: usize,
    pub columns: usize,
    pub precision: Precision,
    /// One row after the other, with any alignment.
    pub bytes: &'a [u8],
    /// Lets go of the pages that [`Self::row`] has touched, if `bytes` map a file.
    pub release: &'a dyn Fn(),
    /// The region that was read last, and how many have been.
    regions: Cell<(usize, usize)>,
}

impl<'a> Table<'a> {
    pub fn new(shape: &'a Rows, precision: Precision, bytes: &'a [u8]) -> Result<Self, Error> {
        let Rows { ref name, count: rows, columns } = *shape;
        let cause = if columns == 0 {
            format!("{name} has no columns")
        } else if columns > COLUMNS_MAX {
            format!("{name} has {columns} columns, and the limit is {COLUMNS_MAX}")
        } else if rows.checked_mul(columns * precision.bytes()) != Some(bytes.len()) {
            format!("{name} has {} bytes, which are not {rows} x {columns} reals", bytes.len())
        } else {
            return Ok(Self {
                name,
                rows,
                columns,
                precision,
                bytes,
                release: &|| {},
                regions: Cell::default(),
            });
        };
        Err(Error::input(cause))
    }

    pub fn row(&self, row: usize) -> &'a [u8] {
        let row_bytes = self.columns * self.precision.bytes();
        let (region, (last, count)) = (row * row_bytes / REGION_BYTES, self.regions.get());
        if region != last {
            self.regions.set((region, count + 1));
            if count.is_multiple_of(REGIONS_MAX) {
                (self.release)();
            }
        }
        &self.bytes[row * row_bytes..][..row_bytes]
    }

    #[inline]
    pub fn value(&self, row: usize, column: usize) -> f64 {
        self.precision.read(&self.bytes[(row * self.columns + column) * self.precision.bytes()..])
    }

    /// Whether the first `rows` differ in their last column only, as a line of a grid does.
    pub fn starts_with_line(&self, rows: usize) -> bool {
        let start = |row| &self.row(row)[..(self.columns - 1) * self.precision.bytes()];
        self.rows >= rows && (1..rows).all(|row| start(row) == start(0))
    }

    /// For a message about an index: "in.csv has 3 columns of numbers".
    pub fn describe_width(&self) -> String {
        let plural = if self.columns == 1 { "" } else { "s" };
        format!("{} has {} column{plural} of numbers", self.name, self.columns)
    }
}
