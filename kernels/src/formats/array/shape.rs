//! How an array's bytes make up rows and columns.

use hetrun::Error;

use super::dtype::Dtype;
use crate::formats::table::COLUMNS_MAX;

pub struct Shape {
    /// There is at least one, and it has a member.
    pub rows: usize,
    pub row_bytes: usize,
    /// What a row holds, from left to right. Each lies within the row.
    pub members: Vec<Member>,
}

/// `count` columns of one type, side by side.
pub struct Member {
    /// Only the fields of a structured array have one.
    pub name: Option<String>,
    pub dtype: Dtype,
    pub count: usize,
    /// From the start of the row.
    pub offset: usize,
}

impl Member {
    pub fn end(&self) -> usize {
        self.count.saturating_mul(self.dtype.bytes).saturating_add(self.offset)
    }
}

impl Shape {
    /// An array of one type, with these `lengths` in its dimensions.
    pub fn plain(lengths: &[u64], dtype: Dtype) -> Result<Self, Error> {
        let (rows, count) = match *lengths {
            [rows] => (rows as usize, 1),
            [rows, columns] => (rows as usize, columns as usize),
            _ => return Err(no_table(lengths)),
        };
        let member = Member { name: None, dtype, count, offset: 0 };
        Self { rows, row_bytes: member.end(), members: vec![member] }.checked()
    }

    /// An array of structures.
    pub fn records(lengths: &[u64], members: Vec<Member>, row_bytes: usize) -> Result<Self, Error> {
        let [rows] = *lengths else { return Err(no_table(lengths)) };
        Self { rows: rows as usize, row_bytes, members }.checked()
    }

    fn checked(self) -> Result<Self, Error> {
        let columns = self.members.iter().map(|member| member.count).fold(0, usize::saturating_add);
        let rows = self.rows;
        if self.bytes() == 0 || columns == 0 {
            Err(Error::input(format!("its array is empty, with {rows} rows and {columns} columns")))
        } else if columns > COLUMNS_MAX {
            Err(Error::input(format!("it has {columns} columns, and the most is {COLUMNS_MAX}")))
        } else if self.members.iter().any(|member| member.end() > self.row_bytes) {
            Err(Error::input("it is damaged: a field lies outside its row"))
        } else {
            Ok(self)
        }
    }

    pub fn bytes(&self) -> usize {
        self.rows.saturating_mul(self.row_bytes)
    }

    /// Refuses data that are not as long as the header says.
    pub fn check_length(&self, data_bytes: usize) -> Result<(), Error> {
        let (rows, row) = (self.rows, data_bytes / self.row_bytes + 1);
        match data_bytes.checked_sub(self.bytes()) {
            Some(0) => Ok(()),
            Some(extra) => Err(Error::input(format!(
                "{extra} bytes follow its {rows} rows; it is damaged or holds several arrays"
            ))),
            None => Err(Error::input(format!(
                "it is cut off in row {row} of the {rows} that its header announces"
            ))),
        }
    }
}

fn no_table(lengths: &[u64]) -> Error {
    Error::input(format!(
        "its array has {} dimensions, {lengths:?}; reshape it to rows and columns",
        lengths.len()
    ))
}
