//! Where a table's rows go as they are read.

use hetrun::Error;

use super::columns::Column;
use crate::formats::stored::Stored;

/// Takes a table in pieces, so that it need never be in memory as a whole.
pub trait Sink {
    /// Comes before any row.
    fn start(&mut self, _columns: &[Column]) -> Result<(), Error> {
        Ok(())
    }

    /// The rows to come are exactly these native floats, of so many bytes each.
    fn offer(&mut self, _floats: &Stored, _float_bytes: usize) {}

    /// Whole rows of finite values.
    fn add(&mut self, values: &[f64]) -> Result<(), Error>;
}

impl Sink for Vec<f64> {
    fn add(&mut self, values: &[f64]) -> Result<(), Error> {
        let room = self.try_reserve(values.len());
        room.map_err(|_| Error::input("the table does not fit in memory"))?;
        self.extend(values);
        Ok(())
    }
}
