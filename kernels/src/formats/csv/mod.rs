//! Reads delimited text as people save it.
//!
//! The separator, the header, the kind of each column and the decimal mark are found from the
//! head of the file, and every row is then held to them. A file that can be read in two ordinary
//! ways is refused, with the option of [`super::Dialect`] that chooses.

mod cell;
mod contents;
mod head;
mod kept;
mod layout;
mod mark;
mod numeric_names;
mod reader;
mod records;
mod separator;
mod totals;
mod words;

use std::io::Read;

use hetrun::Error;

use self::layout::Layout;
use self::reader::Reader;
use self::records::{Record, Source};
use self::separator::Sample;
use super::table::{Selection, Sink, Table, select};

pub fn read(source: impl Read, selection: &Selection, sink: &mut dyn Sink) -> Result<Table, Error> {
    let dialect = &selection.dialect;
    let mut source = Source::new(source, dialect)?;
    let sample = Sample::best(&mut source, dialect)?;
    let mut table = Table::default();
    let layout = Layout::find(&sample, dialect, &mut table.notes)?;
    if sample.separator != b',' && layout.columns.len() > 1 {
        table.notes.push(format!("fields are separated by {}", separator::name(sample.separator)));
    }
    table.sources = select(&layout.columns, selection, &mut table.notes)?;
    table.columns = table.sources.len();
    if let Some(units) = layout.units {
        table.units = table.sources.iter().map(|column| units.get(column.index).into()).collect();
    }
    let is_row = |record: &&Record| !record.is_comment && record.line >= layout.first_line;
    let rows: Vec<_> = sample.records.iter().filter(is_row).collect();
    let others = sample.records.iter().filter(|record| !is_row(record));
    table.comments = others.map(|record| record.iter().collect::<Vec<_>>().join(" ")).collect();
    let first_fields = rows.iter().take(1).flat_map(|row| row.iter());
    let words = first_fields.filter(|field| cell::Cell::parse_either(field) == cell::Cell::Word);
    table.comments.extend(words.map(String::from));
    let mark = dialect.decimal.or_else(|| mark::find(&rows, &table.sources, sample.separator));

    sink.start(&table.sources)?;
    let mut reader = Reader::new(table, &layout, selection, mark, sink);
    let mut record = Record::default();
    // Lines of separators are rows with every value missing only if another row follows them.
    let mut empty_lines = Vec::new();
    while source.read(sample.separator, &mut record)? {
        if record.line < layout.first_line || reader.is_comment(&record)? {
            continue;
        }
        if record.is_blank() {
            empty_lines.extend((record.len() > 1).then_some(record.line));
            continue;
        }
        reader.add_empty_rows(&std::mem::take(&mut empty_lines))?;
        reader.add(&mut record)?;
    }
    reader.finish(source.lines_read())
}
