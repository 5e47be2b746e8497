//! Passes an array's rows to a sink, a block at a time.

use std::io::Read;

use hetrun::Error;

use super::fields::Fields;
use super::shape::Shape;
use crate::formats::stored::Stored;
use crate::formats::table::{Selection, Sink, Table};
use crate::formats::text::describe;
use crate::ranges::cut;

/// So much stays in the cache from one pass over it to the next.
const BLOCK_BYTES: usize = 1 << 18;
/// Rows are put together from strips in blocks that make each read this long, within a limit.
const STRIP_READ_BYTES: usize = 1 << 16;
const GATHERED_BYTES_MAX: usize = 16 << 20;

pub struct Feed<'a> {
    shape: &'a Shape,
    fields: Fields,
    selection: &'a Selection<'a>,
    sink: &'a mut dyn Sink,
    /// Those that have been given so far.
    rows: usize,
    dropped: Vec<usize>,
    values: Vec<f64>,
}

impl<'a> Feed<'a> {
    pub fn new(
        shape: &'a Shape,
        selection: &'a Selection,
        sink: &'a mut dyn Sink,
    ) -> Result<Self, Error> {
        let fields = Fields::select(shape, false, selection)?;
        sink.start(&fields.columns)?;
        Ok(Self {
            shape,
            fields,
            selection,
            sink,
            rows: 0,
            dropped: Vec::new(),
            values: Vec::new(),
        })
    }

    fn block_rows(&self) -> usize {
        BLOCK_BYTES.div_ceil(self.shape.row_bytes)
    }

    /// Tells the sink where all rows lie, if it could use them as they are.
    pub fn offer(&mut self, data: &Stored) {
        if let Some(bytes) = self.fields.native_float_bytes() {
            self.sink.offer(data, bytes);
        }
    }

    /// Takes the next rows. A part of one at the end is ignored.
    pub fn add(&mut self, data: &[u8]) -> Result<(), Error> {
        let (width, row_bytes) = (self.fields.columns.len(), self.shape.row_bytes);
        for block in cut(0..data.len() / row_bytes, self.block_rows()) {
            let rows = self.rows..self.rows + block.len();
            let start = &data[block.start * row_bytes..];
            self.fields.check_integers(start, rows.clone(), self.selection.is_f32)?;
            self.values.resize(block.len() * width, 0.0);
            self.fields.read(data, block, &mut self.values);
            self.rows = rows.end;
            if self.values.iter().fold(true, |all, value| all & value.is_finite()) {
                self.sink.add(&self.values)?;
                continue;
            }
            for (row, values) in rows.zip(self.values.chunks(width)) {
                match self.fields.check_row(row, values, self.selection.drop_missing)? {
                    true => self.sink.add(values)?,
                    false => self.dropped.push(row),
                }
            }
        }
        Ok(())
    }

    /// Takes the rows in `stream`, and tells how many bytes they had.
    pub fn add_stream(&mut self, stream: impl Read) -> Result<usize, Error> {
        let mut stream = stream.take(self.shape.bytes() as u64);
        let block_bytes = (self.block_rows() * self.shape.row_bytes) as u64;
        let (mut block, mut bytes) = (Vec::new(), 0);
        while stream.by_ref().take(block_bytes).read_to_end(&mut block).map_err(describe)? > 0 {
            self.add(&block)?;
            bytes += block.len();
            block.clear();
        }
        Ok(bytes)
    }

    /// Takes rows that are cut into upright strips, which `data` holds one after the other. Each has
    /// `strip_bytes` of a row, or what is left of it.
    pub fn add_strips(&mut self, data: &Stored, strip_bytes: usize) -> Result<(), Error> {
        let row_bytes = self.shape.row_bytes;
        let rows = data.len() / row_bytes;
        let block_rows =
            STRIP_READ_BYTES.div_ceil(strip_bytes).min(GATHERED_BYTES_MAX.div_ceil(row_bytes));
        let (mut gathered, mut piece) = (Vec::new(), Vec::new());
        for block in cut(0..rows, block_rows) {
            gathered.resize(block.len() * row_bytes, 0);
            for strip in cut(0..row_bytes, strip_bytes) {
                piece.resize(block.len() * strip.len(), 0);
                let start = strip.start * rows + block.start * strip.len();
                data.read_at(start, &mut piece).map_err(describe)?;
                let rows = gathered.chunks_exact_mut(row_bytes).map(|row| &mut row[strip.clone()]);
                // A copy whose length is known takes no call.
                match strip.len() {
                    4 => rows
                        .zip(piece.as_chunks::<4>().0)
                        .for_each(|(to, it)| to.copy_from_slice(it)),
                    8 => rows
                        .zip(piece.as_chunks::<8>().0)
                        .for_each(|(to, it)| to.copy_from_slice(it)),
                    bytes => {
                        rows.zip(piece.chunks(bytes)).for_each(|(to, it)| to.copy_from_slice(it))
                    }
                }
            }
            self.add(&gathered)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Table {
        let Self { fields: Fields { columns: sources, notes, .. }, rows, dropped, .. } = self;
        let (columns, rows) = (sources.len(), rows - dropped.len());
        Table { columns, rows, notes, sources, dropped, ..Table::default() }
    }
}
