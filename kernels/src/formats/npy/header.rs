//! An array's header, parsed by `npyz` and seen as the layout of a table.

use std::io::Read;

use hetrun::Error;
use npyz::{DType, NpyHeader, Order};

use crate::formats::array::{Dtype, Member, Shape};
use crate::formats::text::describe;

/// What every such file starts with.
pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The parser's time doubles and more with each level of brackets. A table's header has four.
const DEPTH_MAX: usize = 7;
const HEADER_BYTES_MAX: usize = 1 << 24;
const DAMAGED: &str = "its header is damaged";

pub struct Header {
    pub shape: Shape,
    /// The file holds one column after the other.
    pub is_by_column: bool,
    /// Where the data start.
    pub bytes: usize,
}

impl Header {
    /// Leaves `file` at the start of its data.
    pub fn read(file: &mut impl Read) -> Result<Self, Error> {
        let (header, bytes) = parse(file)?;
        let lengths = header.shape();
        let shape = match header.dtype() {
            DType::Record(fields) => {
                let (mut members, mut row_bytes) = (Vec::new(), 0);
                for field in fields {
                    let (dtype, count) = columns(&field.dtype)?;
                    let member = Member { name: Some(field.name), dtype, count, offset: row_bytes };
                    row_bytes = member.end();
                    // A field without a name is padding.
                    members.extend(Some(member).filter(|it| it.name.as_deref() != Some("")));
                }
                Shape::records(lengths, members, row_bytes)?
            }
            DType::Plain(descr) => Shape::plain(lengths, Dtype::new(&descr)?)?,
            DType::Array(..) => return Err(Error::input(DAMAGED)),
        };
        let is_by_column = header.order() == Order::Fortran && lengths.len() == 2;
        Ok(Self { shape, is_by_column, bytes })
    }
}

/// The type and the number of the columns in a structure's field.
fn columns(dtype: &DType) -> Result<(Dtype, usize), Error> {
    match dtype {
        DType::Plain(descr) => Ok((Dtype::new(descr)?, 1)),
        DType::Array(length, inner) => {
            columns(inner).map(|(dtype, count)| (dtype, count.saturating_mul(*length as usize)))
        }
        DType::Record(_) => Err(Error::input("its fields are nested; save a plain array")),
    }
}

/// `npyz` reads every header as UTF-8, where NumPy writes a field's name such as `Größe` in
/// Latin-1 before version 3. So the header is handed over as one of version 3.
fn parse(file: &mut impl Read) -> Result<(NpyHeader, usize), Error> {
    let mut bytes = 0;
    let mut next = |length: usize| {
        let mut piece = Vec::new();
        bytes += file.by_ref().take(length as u64).read_to_end(&mut piece).map_err(describe)?;
        Some(piece)
            .filter(|piece| piece.len() == length)
            .ok_or_else(|| Error::input("it is cut off in its header"))
    };
    let version = match next(MAGIC.len() + 2)?.strip_prefix(MAGIC) {
        Some(&[version @ 1..=3, _]) => version,
        Some(&[version, _]) => {
            return Err(Error::input(format!(".npy version {version} is not known")));
        }
        _ => return Err(Error::input("it is not a .npy file")),
    };
    let length = next(if version == 1 { 2 } else { 4 })?;
    let length = length.iter().rfold(0, |length, byte| length << 8 | usize::from(*byte));
    let text = &next(length.min(HEADER_BYTES_MAX))?;
    if length > HEADER_BYTES_MAX || depth(text) > DEPTH_MAX {
        return Err(Error::input(DAMAGED));
    }
    let text = if version == 3 {
        String::from_utf8_lossy(text)
    } else {
        encoding_rs::mem::decode_latin1(text)
    };
    let recoded = [MAGIC, &[3, 0], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    let header = NpyHeader::from_reader(&recoded[..]).map_err(|_| {
        Error::input(format!("{DAMAGED}, or has a type that is not known; save only its columns of numbers with NumPy"))
    })?;
    Ok((header, bytes))
}

/// How deep the brackets in `text` nest.
fn depth(text: &[u8]) -> usize {
    let step = |depth: &mut usize, byte: &u8| {
        *depth += usize::from(b"([{".contains(byte));
        *depth = depth.saturating_sub(usize::from(b")]}".contains(byte)));
        Some(*depth)
    };
    text.iter().scan(0, step).max().unwrap_or(0)
}
