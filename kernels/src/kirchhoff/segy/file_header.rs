//! What stands before the first trace.

use hetrun::Error;

use super::fields::{Fields, Order};
use super::samples::Format;
use super::text::{self, TEXT_BYTES};

pub const FILE_HEADER_BYTES: usize = 3600;
/// A file that was copied from tape may start with a label.
const LABEL_BYTES: usize = 128;
/// Bytes 3297-3300 of revision 2, in the file's byte order.
pub const ORDER_MARK: u32 = 0x0102_0304;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Unit {
    #[value(name = "m")]
    Metres,
    #[value(name = "ft")]
    Feet,
    #[value(skip)]
    Unstated,
}

/// What the sorting code says about offsets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sorting {
    Stacked,
    /// A continuous profile or a common-offset section: one trace a midpoint, at a real offset.
    SingleFold,
    Other,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Metres => "m",
            Self::Feet => "ft",
            Self::Unstated => "units",
        }
    }
}

/// The text and binary headers. A count or an interval is zero where the file gives none.
#[derive(Debug)]
pub struct FileHeader {
    pub cards: Vec<String>,
    pub order: Order,
    pub format: Format,
    pub unit: Unit,
    pub sorting: Sorting,
    pub samples: usize,
    pub interval_us: f64,
    /// The most headers that follow a trace's standard one.
    pub extra_headers: usize,
    pub traces: u64,
    /// Where the first trace may start, the likeliest place first.
    pub starts: Vec<usize>,
    /// The bytes after the last trace, if the file says how many they are.
    pub trailer_bytes: Option<usize>,
}

impl FileHeader {
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        let label = label_bytes(file);
        let Some(bytes) = file.get(label..label + FILE_HEADER_BYTES) else {
            return Err(explain(
                file,
                Error::input(format!(
                    "it has only {} bytes, and SEG-Y headers take {FILE_HEADER_BYTES}",
                    file.len()
                )),
            ));
        };
        let (order, format) = order_and_format(bytes).map_err(|error| explain(file, error))?;
        let fields = Fields { bytes, order };
        // Some writers swap the two bytes of the revision, as if they were one number.
        let [major, minor] = match [bytes[3500], bytes[3501]] {
            [minor @ 0..2, 2] if order == Order::Little => [2, minor],
            [0, 1] if order == Order::Little => [1, 0],
            revision => revision,
        };
        let mut header = Self {
            cards: text::cards(&bytes[..TEXT_BYTES]),
            order,
            format,
            unit: match fields.i16(3255) {
                1 => Unit::Metres,
                2 => Unit::Feet,
                _ => Unit::Unstated,
            },
            sorting: match fields.i16(3229) {
                4 => Sorting::Stacked,
                3 | 7 => Sorting::SingleFold,
                _ => Sorting::Other,
            },
            samples: fields.u16(3221).into(),
            interval_us: fields.u16(3217).into(),
            extra_headers: 0,
            traces: 0,
            starts: Vec::new(),
            trailer_bytes: Some(0),
        };
        // Before revision 2 these bytes were free for any use.
        if major == 2 {
            header.read_revision_2(fields, minor);
        }
        let body = label + FILE_HEADER_BYTES;
        header.starts.extend(match fields.i16(3505) {
            count @ 0.. => Some(body + count as usize * TEXT_BYTES),
            _ => end_of_text(&file[body..]).map(|length| body + length),
        });
        // So was the count of text headers before revision 1, yet some such files do use it.
        if !matches!(major, 1 | 2) && header.starts != [body] {
            header.starts.push(body);
        }
        if header.starts.is_empty() {
            return Err(Error::input(
                "bytes 3505-3506 announce extended text headers, but none of them holds \
                        the closing ((SEG: EndText))",
            ));
        }
        Ok(header)
    }

    fn read_revision_2(&mut self, fields: Fields<'_>, minor: u8) {
        if fields.u32(3269) != 0 {
            self.samples = fields.u32(3269) as usize;
        }
        if fields.f64(3273) != 0.0 {
            self.interval_us = fields.f64(3273);
        }
        // Revision 2.1 shortened this field from four bytes to two.
        self.extra_headers = match fields.u16(3507) {
            0 if minor == 0 => fields.u32(3507) as usize,
            count => count.into(),
        };
        self.traces = fields.u64(3513);
        self.starts.extend(Some(fields.u64(3521) as usize).filter(|at| *at >= FILE_HEADER_BYTES));
        self.trailer_bytes = usize::try_from(fields.i32(3529)).ok().map(|n| n * TEXT_BYTES);
    }
}

fn label_bytes(file: &[u8]) -> usize {
    let revision = file.get(4..8).map(text::decode).unwrap_or_default();
    if matches!(revision.as_str(), "SY1." | "SY2.") { LABEL_BYTES } else { 0 }
}

/// Whether `start` could be that of a SEG-Y file.
pub fn has_sample_format(start: &[u8]) -> bool {
    let header = start.get(label_bytes(start)..).filter(|rest| rest.len() >= FILE_HEADER_BYTES);
    header.is_some_and(|header| order_and_format(header).is_ok())
}

/// Few files carry the mark, but a format's code is small in only one byte order.
fn order_and_format(bytes: &[u8]) -> Result<(Order, Format), Error> {
    let read = |order| Fields { bytes, order };
    let order = match read(Order::Big).u32(3297) {
        ORDER_MARK => Order::Big,
        0x0403_0201 => Order::Little,
        0x0201_0403 => {
            return Err(Error::input("its bytes are swapped in pairs, which is not supported"));
        }
        _ if read(Order::Little).u16(3225) < read(Order::Big).u16(3225) => Order::Little,
        _ => Order::Big,
    };
    match read(order).u16(3225) {
        4 => Err(Error::input(
            "sample format 4, fixed point with gain, is obsolete and not supported",
        )),
        code => Format::from_code(code).map(|format| (order, format)).ok_or_else(|| {
            Error::input(format!(
                "bytes 3225-3226 hold {code}, which is no sample format; is it a SEG-Y file?"
            ))
        }),
    }
}

/// Names what the file is instead, where that is plain.
fn explain(file: &[u8], error: Error) -> Error {
    Error::input(match file {
        [] => "the file is empty",
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => "it is compressed; unpack it first",
        _ if file.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the data; run git lfs pull"
        }
        _ => return error,
    })
}

/// The length of the extended text headers, up to the one with the closing stanza.
fn end_of_text(body: &[u8]) -> Option<usize> {
    let mut records = body.chunks_exact(TEXT_BYTES).take(i16::MAX as usize);
    let is_last = |record| {
        text::decode(record).replace(' ', "").to_ascii_lowercase().contains("((seg:endtext))")
    };
    records.position(is_last).map(|index| (index + 1) * TEXT_BYTES)
}
