//! The types of an array's values, and their conversion to f64.

use half::f16;
use hetrun::Error;
use npyz::TypeChar::{
    self, Bool, ByteStr, Complex, DateTime, Float, Int, TimeDelta, Uint, UnicodeStr,
};
use npyz::{Endianness, TypeStr};

use crate::formats::table::Obstacle;

/// One value's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dtype {
    kind: TypeChar,
    pub bytes: usize,
    is_big_endian: bool,
}

impl Dtype {
    pub fn new(descr: &TypeStr) -> Result<Self, Error> {
        Ok(Self {
            kind: descr.type_char(),
            bytes: descr.num_bytes().ok_or_else(|| {
                Error::input("it holds Python objects; save it with .astype(float)")
            })?,
            is_big_endian: descr.endianness() == Endianness::Big,
        })
    }

    /// Numbers have 1, 2, 4 or 8 `bytes`, or twice a float's if they are complex.
    pub fn of(kind: TypeChar, bytes: usize, is_big_endian: bool) -> Self {
        Self { kind, bytes, is_big_endian }
    }

    /// The type of both parts, if these are complex numbers.
    pub fn complex_part(self) -> Option<Self> {
        (self.kind == Complex).then_some(Self { kind: Float, bytes: self.bytes / 2, ..self })
    }

    /// Complex numbers whose parts have this type, if it is one of floats.
    pub fn to_complex(self) -> Option<Self> {
        (self.kind == Float).then_some(Self { kind: Complex, bytes: self.bytes * 2, ..self })
    }

    /// What the values are, if they cannot be read as real numbers.
    pub fn obstacle(self) -> Option<Obstacle> {
        Some(match (self.kind, self.bytes) {
            (Float, ..=8) | (Int | Uint | Bool, _) => return None,
            (Float, _) => Obstacle::Doubtful("long doubles".into()),
            (Complex, _) => Obstacle::Doubtful("complex numbers".into()),
            (TimeDelta, _) => Obstacle::Doubtful("durations".into()),
            (UnicodeStr | ByteStr, _) => Obstacle::Labels("text"),
            (DateTime, _) => Obstacle::Labels("dates or times"),
            _ => Obstacle::Labels("raw bytes"),
        })
    }

    /// Whether f32 holds every value exactly.
    pub fn fits_f32(self) -> bool {
        self.bytes <= if self.kind == Float { 4 } else { 2 }
    }

    /// Whether these are integers that f64, or f32 if `is_f32`, cannot all hold.
    pub fn may_be_rounded(self, is_f32: bool) -> bool {
        matches!(self.kind, Int | Uint) && self.bytes >= if is_f32 { 4 } else { 8 }
    }

    /// Whether this is the machine's own `f32` or `f64`, whichever has so many `bytes`.
    pub fn is_native_float(self, bytes: usize) -> bool {
        self == Self { kind: Float, bytes, is_big_endian: cfg!(target_endian = "big") }
    }

    /// The integer that `data` starts with, for a type that [`Self::may_be_rounded`].
    #[inline]
    pub fn integer(self, data: &[u8]) -> i128 {
        match (self.kind, self.bytes) {
            (Int, 4) => i32::from_le_bytes(self.little_endian(data)).into(),
            (Uint, 4) => u32::from_le_bytes(self.little_endian(data)).into(),
            (Int, _) => i64::from_le_bytes(self.little_endian(data)).into(),
            _ => u64::from_le_bytes(self.little_endian(data)).into(),
        }
    }

    #[inline]
    fn little_endian<const N: usize>(self, data: &[u8]) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&data[..N]);
        if self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }

    /// Fills every `step`th of `values` from `data`, which has one value every `stride` bytes.
    pub fn convert(self, data: &[u8], stride: usize, values: &mut [f64], step: usize) {
        macro_rules! convert {
            ($type:ty, $widen:expr) => {{
                const BYTES: usize = size_of::<$type>();
                if (stride, step, self.is_big_endian) == (BYTES, 1, false) {
                    // This loop becomes one of vectors.
                    for (value, bytes) in values.iter_mut().zip(data.as_chunks::<BYTES>().0) {
                        *value = $widen(<$type>::from_le_bytes(*bytes));
                    }
                } else {
                    for (index, value) in values.iter_mut().step_by(step).enumerate() {
                        let bytes = self.little_endian::<BYTES>(&data[index * stride..]);
                        *value = $widen(<$type>::from_le_bytes(bytes));
                    }
                }
            }};
        }
        match (self.kind, self.bytes) {
            (Float, 2) => convert!(f16, f64::from),
            (Float, 4) => convert!(f32, f64::from),
            (Float, 8) => convert!(f64, f64::from),
            (Int, 1) => convert!(i8, f64::from),
            (Int, 2) => convert!(i16, f64::from),
            (Int, 4) => convert!(i32, f64::from),
            (Int, 8) => convert!(i64, |value| value as f64),
            (Uint, 1) => convert!(u8, f64::from),
            (Uint, 2) => convert!(u16, f64::from),
            (Uint, 4) => convert!(u32, f64::from),
            (Uint, 8) => convert!(u64, |value| value as f64),
            (Bool, 1) => convert!(u8, |value| f64::from(value != 0)),
            _ => unreachable!("columns that hold no numbers are never selected"),
        }
    }
}
