//! A table of numbers, whatever its file's format, and the ways to choose a part of one.

mod columns;
mod dialect;
pub mod integers;
pub mod names;
mod selection;
mod sink;
mod values;
mod wording;

pub use self::columns::{Column, Obstacle, select, spell};
pub use self::dialect::{ArrayDialect, Dialect, InitDialect, Mark, TargetDialect};
pub use self::selection::{Access, COLUMNS_MAX, Selection};
pub use self::sink::Sink;
pub use self::values::Table;
pub use self::wording::{count, excerpt, list};
