//! Tells what a column holds, from the rows in the head of a file.

use std::collections::HashSet;

use super::cell::{Cell, is_digits};
use super::records::Record;
use super::words;
use crate::formats::table::{Obstacle, excerpt};

/// How often numbers and words are found in a column.
pub struct Tally {
    numbers: usize,
    pub words: usize,
}

impl Tally {
    pub fn of(rows: &[&Record], index: usize) -> Self {
        let mut tally = Self { numbers: 0, words: 0 };
        for row in rows {
            match Cell::parse_either(row.get(index)) {
                Cell::Word => tally.words += 1,
                Cell::Missing => {}
                _ => tally.numbers += 1,
            }
        }
        tally
    }

    pub fn holds_numbers(&self) -> bool {
        self.numbers > 0 && self.numbers >= self.words
    }
}

/// What keeps a column from being read, if anything does.
pub fn obstacle(rows: &[&Record], index: usize, name: &str) -> Option<Obstacle> {
    let fields = || rows.iter().map(|row| row.get(index));
    match Tally::of(rows, index) {
        Tally { numbers: 0, words: 0 } if name.is_empty() && fields().all(str::is_empty) => {
            Some(Obstacle::Blank)
        }
        Tally { numbers: 0, words: 0 } => Some(Obstacle::Missing),
        tally if tally.holds_numbers() => None,
        Tally { numbers, .. } => {
            let (values, labels): (Vec<_>, Vec<_>) = fields()
                .filter(|field| Cell::parse_either(field) == Cell::Word)
                .partition(|word| words::is_value(word));
            // Labels are many and various. One word that recurs among numbers is an annotation.
            let kinds = labels.iter().collect::<HashSet<_>>().len();
            Some(match values.first().or(labels.first()) {
                Some(word) if numbers + values.len() >= kinds => Obstacle::Doubtful(format!(
                    "values such as \"{}\", which are not plain numbers",
                    excerpt(word)
                )),
                _ => Obstacle::Labels("text"),
            })
        }
    }
}

/// The same for a column that is named as pandas and R name an index, and whose [`obstacle`] is
/// `own`. Fractions there may be an axis of time. Only a header line, not a comment, is pandas'.
pub fn index_obstacle(
    rows: &[&Record],
    index: usize,
    own: Option<Obstacle>,
    has_header: bool,
) -> Option<Obstacle> {
    let is_value = |field: &&str| Cell::parse_either(field).value().is_some() && !is_digits(field);
    match (own, rows.iter().map(|row| row.get(index)).find(is_value)) {
        (own @ Some(Obstacle::Blank), _) => own,
        (None, Some(value)) => has_header.then(|| {
            let value = excerpt(value);
            Obstacle::Doubtful(format!("numbers such as {value}, but has no name, like an index"))
        }),
        _ => Some(Obstacle::Index),
    }
}
