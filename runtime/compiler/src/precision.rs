//! The two types that `real` may be.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The type of `real`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Precision {
    /// `float`.
    F32,
    /// `double`.
    #[default]
    F64,
}

impl Precision {
    /// The size of a `real`, which is its alignment too.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => size_of::<f32>(),
            Self::F64 => size_of::<f64>(),
        }
    }

    /// The nearest `real`.
    #[inline]
    pub fn round(self, value: f64) -> f64 {
        if self == Self::F32 { (value as f32).into() } else { value }
    }

    /// Whether a `real` holds `value` with all its digits. That is not so for zero.
    pub(crate) fn holds(self, value: f64) -> bool {
        if self == Self::F32 { (value as f32).is_normal() } else { value.is_normal() }
    }

    #[inline]
    pub(crate) fn append(self, value: f64, bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend((value as f32).to_ne_bytes()),
            Self::F64 => bytes.extend(value.to_ne_bytes()),
        }
    }

    /// The `real` that `bytes` begin with.
    #[inline]
    pub(crate) fn read(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F32 => bytemuck::pod_read_unaligned::<f32>(&bytes[..4]).into(),
            Self::F64 => bytemuck::pod_read_unaligned(&bytes[..8]),
        }
    }

    pub(crate) fn values(self, bytes: &[u8]) -> impl Iterator<Item = f64> {
        bytes.chunks_exact(self.bytes()).map(move |real| self.read(real))
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "f{}", 8 * self.bytes())
    }
}
