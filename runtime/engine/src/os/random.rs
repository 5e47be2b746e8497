//! Names that no other process or job has.

use std::hash::{BuildHasher, RandomState};

/// Sixteen random hexadecimal digits.
pub fn id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}
