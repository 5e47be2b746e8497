//! An array of binary numbers as a table, whichever format holds it.

mod dtype;
mod feed;
mod fields;
mod name;
mod shape;

pub use self::dtype::Dtype;
pub use self::feed::Feed;
pub use self::fields::Fields;
pub use self::name::choose;
pub use self::shape::{Member, Shape};
