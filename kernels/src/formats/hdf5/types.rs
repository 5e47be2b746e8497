//! HDF5's datatypes as those of NumPy, the way h5py maps them.

use hdf5_pure::{
    CompoundMember, Datatype, DatatypeByteOrder, FloatingPointType, MantissaNormalization,
    VariableLengthType,
};
use hetrun::Error;
use npyz::TypeChar::{ByteStr, Float, Int, RawData, Uint};

use crate::formats::array::{Dtype, Member, Shape};

/// The layout of a dataset of `datatype`, with these `lengths` in its dimensions.
pub fn shape(lengths: &[u64], datatype: &Datatype) -> Result<Shape, Error> {
    match datatype {
        Datatype::Compound { size, members } if complex(*size, members).is_none() => {
            let member = |member: &CompoundMember| {
                let (dtype, count) = columns(&member.datatype)?;
                let offset = member.byte_offset as usize;
                Ok(Member { name: Some(member.name.clone()), dtype, count, offset })
            };
            let members = members.iter().map(member).collect::<Result<_, Error>>()?;
            Shape::records(lengths, members, *size as usize)
        }
        Datatype::Array { base_type, dimensions } => {
            let inner = dimensions.iter().map(|length| u64::from(*length));
            Shape::plain(
                &lengths.iter().copied().chain(inner).collect::<Vec<_>>(),
                value(base_type)?,
            )
        }
        _ => Shape::plain(lengths, value(datatype)?),
    }
}

/// The type and the number of the columns in a compound's member.
fn columns(datatype: &Datatype) -> Result<(Dtype, usize), Error> {
    let Datatype::Array { base_type, dimensions } = datatype else {
        return Ok((value(datatype)?, 1));
    };
    let lengths = dimensions.iter().map(|length| *length as usize);
    columns(base_type).map(|(dtype, count)| (dtype, lengths.fold(count, usize::saturating_mul)))
}

fn value(datatype: &Datatype) -> Result<Dtype, Error> {
    let bytes = datatype.type_size() as usize;
    let dtype = match datatype {
        Datatype::FloatingPoint(number) => float(*number),
        Datatype::FixedPoint(number) => {
            let (layout, order) = (number.layout(), number.byte_order());
            let is_whole =
                layout.bit_offset() == 0 && usize::from(layout.bit_precision()) == 8 * bytes;
            let kind = if layout.signed() { Int } else { Uint };
            (is_whole && matches!(bytes, 1 | 2 | 4 | 8))
                .then(|| Dtype::of(kind, bytes, order == DatatypeByteOrder::BigEndian))
        }
        // This is how h5py writes booleans.
        Datatype::Enumeration { base_type, .. } => Some(value(base_type)?),
        Datatype::Complex(number) => float(number.component()).and_then(Dtype::to_complex),
        Datatype::Compound { size, members } => complex(*size, members),
        Datatype::String { .. } | Datatype::VariableLength(VariableLengthType::String(_)) => {
            Some(Dtype::of(ByteStr, bytes, false))
        }
        Datatype::Opaque { .. } | Datatype::Reference { .. } => {
            Some(Dtype::of(RawData, bytes, false))
        }
        _ => None,
    };
    dtype.filter(|dtype| dtype.bytes == bytes).ok_or_else(|| {
        Error::input(format!("it holds values of the type {datatype}; save them as float64"))
    })
}

/// Only IEEE 754's formats are read. HDF5 can describe any other, such as bfloat16.
fn float(number: FloatingPointType) -> Option<Dtype> {
    let (bytes, layout) = (number.size().get(), number.layout());
    let (exponent, mantissa) = match bytes {
        2 => (5, 10),
        4 => (8, 23),
        8 => (11, 52),
        _ => return None,
    };
    let is_ieee = (layout.exponent_size(), layout.mantissa_size()) == (exponent, mantissa)
        && (layout.mantissa_location(), layout.exponent_location()) == (0, mantissa)
        && (layout.bit_offset(), layout.sign_location()) == (0, exponent + mantissa)
        && layout.exponent_bias() == (1 << (exponent - 1)) - 1
        && layout.mantissa_normalization() == MantissaNormalization::ImpliedLeadingOne
        && number.byte_order() != DatatypeByteOrder::Vax;
    is_ieee.then(|| {
        Dtype::of(Float, bytes as usize, number.byte_order() == DatatypeByteOrder::BigEndian)
    })
}

/// Before HDF5 2.0, a complex number is a compound of two floats.
fn complex(bytes: u32, members: &[CompoundMember]) -> Option<Dtype> {
    let [real, imaginary] = members else { return None };
    let Datatype::FloatingPoint(part) = real.datatype else { return None };
    let is_pair = matches!((&*real.name, &*imaginary.name), ("r", "i") | ("real", "imag"))
        && imaginary.datatype == real.datatype
        && (real.byte_offset, imaginary.byte_offset) == (0, part.size().get().into());
    float(part)?.to_complex().filter(|dtype| is_pair && dtype.bytes == bytes as usize)
}
