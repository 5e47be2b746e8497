//! The file formats that several apps share: tables of numbers as CSV, `.npy`, `.npz` or HDF5, and text.

mod array;
mod csv;
pub mod encode;
mod hdf5;
pub mod npy;
mod npz;
mod output;
mod read;
pub mod stored;
pub mod table;
pub mod text;

pub use self::output::{Number, Output};
pub use self::read::{file_of, read_table, stream_table};
