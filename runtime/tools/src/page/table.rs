//! The page's tables, which `templates/macros.html` draws.

pub(super) enum TableCell {
    Plain(String),
    /// Keeps its line breaks and spaces.
    Message(String),
    Device {
        label: String,
        model: String,
    },
    /// Text on a bar that fills `part` of the cell.
    Gauge {
        part: String,
        text: String,
    },
    Lines(Vec<String>),
}

pub(super) struct TableView {
    pub(super) header: Vec<&'static str>,
    pub(super) rows: Vec<Vec<Option<TableCell>>>,
}

impl TableView {
    /// Leaves out each column in which no row has a cell.
    pub(super) fn new<const N: usize>(
        header: [&'static str; N],
        rows: Vec<[Option<TableCell>; N]>,
    ) -> Self {
        let is_used: [bool; N] = std::array::from_fn(|at| rows.iter().any(|row| row[at].is_some()));
        Self {
            header: select(header, is_used),
            rows: rows.into_iter().map(|row| select(row, is_used)).collect(),
        }
    }
}

fn select<T, const N: usize>(row: [T; N], is_used: [bool; N]) -> Vec<T> {
    row.into_iter().zip(is_used).filter_map(|(cell, is_used)| is_used.then_some(cell)).collect()
}
