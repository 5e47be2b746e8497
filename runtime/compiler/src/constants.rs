//! Writes the run-time values of a sum as the bytes that `context.h` and `cells.h` read.

use bytemuck::{Pod, Zeroable};
use hetrun_core::{Error, FixedPoint};
use xxhash_rust::xxh3::xxh3_64;

use crate::cells::{Cell, Cells};
use crate::interrupt::proceed;
use crate::precision::Precision;
use crate::program::Program;
use crate::run_time::RunTime;
use crate::table::{Rows, Table};

/// Every table starts at a multiple of this, and so do the rows behind the constants on a GPU.
const ALIGNMENT: usize = 16;
/// A run of 512 multiples of this, none above 1, has an exact sum in `f32`.
const F32_DIGIT: f64 = 1.0 / (1 << 14) as f64;

/// The first fields of `hetrun_Constants`, which has their meanings.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub bytes: usize,
    pub rows: usize,
    pub stride: usize,
    block: usize,
    slab_count: usize,
    slabs: usize,
    pillars: usize,
    buckets: usize,
    heights: usize,
    item_rows: usize,
    pub target_rows: usize,
    pub peaks: usize,
}

impl Header {
    /// Nothing, unless the `constants` have the size that they state.
    pub fn of(constants: &[u8]) -> Option<Self> {
        let header: Self = bytemuck::pod_read_unaligned(constants.get(..size_of::<Self>())?);
        (header.bytes == constants.len()).then_some(header)
    }
}

/// A program's run-time values, as its kernel takes them.
#[derive(Debug)]
pub struct Bound {
    /// For [`Loaded::kernel`](crate::Loaded::kernel) and [`Program::outcome`].
    pub constants: Vec<u8>,
    /// With a cut-off, what the kernel takes in place of the items and of the targets: the targets
    /// and the items, both sorted by cell.
    pub sorted: Option<[Vec<u8>; 2]>,
    /// The values by name. With [`Program::identity`] they tie a checkpoint to the sum.
    pub identity: Vec<(String, String)>,
}

struct Writer {
    header: Header,
    bytes: Vec<u8>,
    precision: Precision,
}

impl Writer {
    /// Begins a table, and returns its place.
    fn start(&mut self) -> usize {
        self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
        self.bytes.len()
    }

    fn table<T: Pod>(&mut self, values: &[T]) -> usize {
        let place = self.start();
        self.bytes.extend(bytemuck::cast_slice(values));
        place
    }

    fn reals(&mut self, values: impl IntoIterator<Item = f64>) {
        values.into_iter().for_each(|value| self.precision.append(value, &mut self.bytes));
    }

    fn cells(&mut self, cells: &[Cell]) -> usize {
        let place = self.start();
        for (reals, parts) in cells {
            self.reals(*reals);
            self.bytes.extend(bytemuck::cast_slice(parts));
        }
        place
    }

    fn finish(mut self) -> Vec<u8> {
        self.header.bytes = self.start();
        self.bytes[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&self.header));
        self.bytes
    }
}

impl Program {
    /// Checks the values of a sum, and readies them for the kernel. `run_time` must have the names
    /// that the program was checked with. The `rows` are the items and the targets, each with what
    /// messages call it. Only a cut-off reads them.
    pub fn bind(&self, run_time: &RunTime, rows: [(&str, &[u8]); 2]) -> Result<Bound, Error> {
        let items = rows[0].1.len() / self.item_bytes();
        self.check_kept(items)?;
        let (mut writer, mut identity) = (self.begin(run_time)?, run_time.identity(self.caller));
        if !self.names.has_cutoff {
            return Ok(Bound { constants: writer.finish(), sorted: None, identity });
        }
        let shapes = [(0, items, self.item_columns), (1, self.targets(), self.target_columns)]
            .map(|(table, count, columns)| Rows { name: rows[table].0.into(), count, columns });
        let table = |table: usize| Table::new(&shapes[table], self.precision(), rows[table].1);
        let (items, targets) = (table(0)?, table(1)?);
        let sort = |table| Cells::new(table, self.names.dimensions, run_time);
        let cells = sort(&items)?;
        let is_same = items.columns == targets.columns && items.bytes == targets.bytes;
        let own_cells = (!is_same).then(|| sort(&targets)).transpose()?;
        let target_cells = own_cells.as_ref().unwrap_or(&cells);
        let orders = [cells.rows(), target_cells.rows()];

        let heights = writer.start();
        writer.reals(cells.heights());
        writer.header = Header {
            rows: items.rows,
            stride: cells.stride(),
            slab_count: cells.slabs.len(),
            slabs: writer.cells(&cells.slabs),
            pillars: writer.cells(&cells.pillars),
            buckets: writer.table(&cells.buckets(self.precision())),
            heights,
            item_rows: writer.table(&orders[0]),
            target_rows: writer.table(&orders[1]),
            ..writer.header
        };
        let hashes = orders.map(|order| xxh3_64(bytemuck::cast_slice(&order)));
        identity.push(("the order of the cells".into(), format!("{hashes:016x?}")));
        let sorted_targets = proceed().map(|()| target_cells.sorted_rows(&targets))?;
        let sorted = [sorted_targets, proceed().map(|()| cells.sorted_columns(&items))?];
        Ok(Bound { constants: writer.finish(), sorted: Some(sorted), identity })
    }

    /// The most memory that [`Self::bind`] and one more copy of its result take for a cut-off.
    pub fn sorting_bytes(&self, items: usize) -> usize {
        // A point while it is sorted, and three copies of a row's height, bucket and number.
        const ROW_BYTES: usize = 32 + 3 * 16;
        let tables = [(items, self.item_bytes()), (self.targets(), self.target_bytes())];
        let bytes = tables.map(|(rows, row_bytes)| rows.saturating_mul(ROW_BYTES + 2 * row_bytes));
        if self.has_cutoff() { bytes[0].saturating_add(bytes[1]) } else { 0 }
    }

    /// The constants without any cells, which is all that the trial needs.
    pub(crate) fn plain_constants(&self, run_time: &RunTime) -> Result<Vec<u8>, Error> {
        self.begin(run_time).map(Writer::finish)
    }

    fn begin(&self, run_time: &RunTime) -> Result<Writer, Error> {
        let (precision, RunTime { settings, arrays, cutoff, .. }) = (self.precision(), run_time);
        run_time.check_numbers(precision, self.caller)?;
        self.names.check_arrays(arrays, precision, self.caller)?;
        let header =
            Header { rows: self.targets(), block: self.block_items(), ..Header::default() };
        let shape_bytes = size_of::<[usize; 3]>();
        let bytes = vec![0; size_of::<Header>() + (arrays.len() + 1) * shape_bytes];
        let mut writer = Writer { header, bytes, precision };
        writer.reals([cutoff.unwrap_or(0.0), self.digit()]);
        let periods = (0..self.names.periods()).map(|axis| run_time.period(axis));
        writer.reals(
            periods.map(|period| if period.is_finite() { period } else { 0.0 }).chain([0.0]),
        );
        writer.reals(settings.iter().map(|setting| setting.value).chain([0.0]));
        for (number, array) in arrays.iter().enumerate() {
            let shape = [writer.table(&array.bytes), array.shape.count, array.shape.columns];
            let place = size_of::<Header>() + number * shape_bytes;
            writer.bytes[place..][..shape_bytes].copy_from_slice(bytemuck::bytes_of(&shape));
        }
        Ok(writer)
    }

    /// The unit of the first digit of a term in the second round.
    pub(crate) fn digit(&self) -> f64 {
        let quantum = self.bound().map_or(1.0, |bound| FixedPoint::new(bound).quantum());
        if self.precision() == Precision::F32 { quantum.max(F32_DIGIT) } else { quantum }
    }

    /// The constants of the second round, from those of the first and its [`Self::peaks`].
    pub fn with_peaks(&self, constants: &[u8], peaks: &[u8]) -> Vec<u8> {
        let header = Header::of(constants).unwrap_or_default();
        let mut writer = Writer { header, bytes: constants.into(), precision: self.precision() };
        writer.header.peaks = writer.table(peaks);
        writer.finish()
    }
}
