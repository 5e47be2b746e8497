//! The file formats that several apps share: tables of numbers as CSV or `.npy`, and text.

mod csv;
pub mod encode;
pub mod npy;
mod output;
mod read;
pub mod table;
pub mod text;

pub use self::output::{Number, Output};
pub use self::read::read_table;
