//! An array's header, parsed by `npyz` and seen as the layout of a table.

use hetrun::Error;
use npyz::{DType, NpyHeader, Order};

use super::dtype::Dtype;

/// What every such file starts with.
pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The parser's time doubles and more with each level of brackets. A table's header has four.
const DEPTH_MAX: usize = 7;
const HEADER_BYTES_MAX: usize = 1 << 24;
const DAMAGED: &str = "its header is damaged";

pub struct Header {
    pub rows: usize,
    /// What makes up a row, from left to right.
    pub members: Vec<Member>,
    /// The file holds one column after the other.
    pub is_by_column: bool,
}

/// `count` columns of one type.
pub struct Member {
    /// Only the fields of a structured array have one.
    pub name: Option<String>,
    pub dtype: Dtype,
    pub count: usize,
}

impl Header {
    /// The header, and the data that follow it.
    pub fn parse(file: &[u8]) -> Result<(Self, &[u8]), Error> {
        let (header, data) = split(file)?;
        let shape: Vec<_> = header.shape().iter().map(|&length| length as usize).collect();
        let members = match (header.dtype(), &shape[..]) {
            (DType::Plain(descr), [_] | [_, _]) => {
                let dtype = Dtype::new(&descr)?;
                if let Some(what) = dtype.obstacle() {
                    return Err(Error::input(format!(
                        "it holds {what}; save it as real numbers, such as float64"
                    )));
                }
                vec![Member { name: None, dtype, count: shape.get(1).copied().unwrap_or(1) }]
            }
            (DType::Record(fields), [_]) => fields
                .into_iter()
                .map(|field| member(field.name, &field.dtype, 1))
                .collect::<Result<_, _>>()?,
            _ => {
                return Err(Error::input(format!(
                    "its array has {} dimensions, {shape:?}; reshape it to rows and columns",
                    shape.len()
                )));
            }
        };
        let is_by_column = header.order() == Order::Fortran && shape.len() == 2;
        Ok((Self { rows: shape[0], members, is_by_column }, data))
    }
}

fn member(name: String, dtype: &DType, count: usize) -> Result<Member, Error> {
    match dtype {
        DType::Plain(descr) => Ok(Member { name: Some(name), dtype: Dtype::new(descr)?, count }),
        DType::Array(length, inner) => member(name, inner, count.saturating_mul(*length as usize)),
        DType::Record(_) => Err(Error::input("its fields are nested; save a plain array")),
    }
}

/// `npyz` reads every header as UTF-8, where NumPy writes a field's name such as `Größe` in
/// Latin-1 before version 3. So the header is handed over as one of version 3.
fn split(file: &[u8]) -> Result<(NpyHeader, &[u8]), Error> {
    const CUT: &str = "it is cut off in its header";
    let (version, length, rest) = match file
        .strip_prefix(MAGIC)
        .ok_or_else(|| Error::input("it is not a .npy file"))?
    {
        [1, _, a, b, rest @ ..] => (1, u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [v @ (2 | 3), _, a, b, c, d, rest @ ..] => (*v, u32::from_le_bytes([*a, *b, *c, *d]), rest),
        [version @ (0 | 4..), ..] => {
            return Err(Error::input(format!(".npy version {version} is not known")));
        }
        _ => return Err(Error::input(CUT)),
    };
    let (text, data) = rest.split_at_checked(length as usize).ok_or_else(|| Error::input(CUT))?;
    if text.len() > HEADER_BYTES_MAX || depth(text) > DEPTH_MAX {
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
    Ok((header, data))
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
