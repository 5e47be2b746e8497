//! Chooses the columns to read.

use std::fmt;

use hetrun::Error;

use super::dialect::number_range;
use super::selection::{Access, Selection};
use super::wording::{LISTED_MAX, excerpt, list};

/// A column of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// Its place, from 0.
    pub index: usize,
    /// Empty if it has none.
    pub name: String,
    /// Why it is not read by default.
    pub obstacle: Option<Obstacle>,
}

/// What a column holds in place of plain numbers.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// The row labels that pandas and R write.
    Index,
    /// Neither a name nor a value, as left of a table in a spreadsheet.
    Blank,
    /// Nothing but missing values.
    Missing,
    /// Text, dates or the like, as described.
    Labels(&'static str),
    /// What the user may well think of as numbers, such as `5%`, as described.
    Doubtful(String),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Index => "an index",
            Self::Blank | Self::Missing => "no values",
            Self::Labels(what) => what,
            Self::Doubtful(what) => what,
        })
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "{}", self.index + 1),
            name => write!(f, "\"{}\"", excerpt(name)),
        }
    }
}

/// The columns that were asked for, or else those of numbers, which `notes` then lists.
pub fn select(
    columns: &[Column],
    selection: &Selection,
    notes: &mut Vec<String>,
) -> Result<Vec<Column>, Error> {
    if let Some(names @ [_, ..]) = selection.columns {
        let (mut taken, mut is_taken) = (Vec::new(), vec![false; columns.len()]);
        for name in names {
            for column in find(columns, name.trim())? {
                if std::mem::replace(&mut is_taken[column.index], true) {
                    return Err(Error::input(format!("column {column} is asked for twice")));
                }
                taken.push(column.clone());
            }
        }
        return Ok(taken);
    }
    let taken: Vec<_> = columns.iter().filter(|c| c.obstacle.is_none()).cloned().collect();
    let explain = |column: &Column| Some(format!("{column} ({})", column.obstacle.as_ref()?));
    let others = list(columns.iter().filter_map(explain));
    if taken.is_empty() {
        return Err(Error::input(format!("no column holds numbers: {others}")));
    }
    if let Some(cause) = columns.iter().find_map(|c| objection(c, &taken, selection.access)) {
        return Err(Error::input(format!(
            "{cause}; choose the columns to read, as in {} {}, which leaves it out",
            selection.dialect.option("columns"),
            spell(columns, &taken)
        )));
    }
    if taken.iter().any(|column| !column.name.is_empty()) {
        notes.push(format!("reading the columns {}", list(taken.iter())));
    }
    if !others.is_empty() {
        notes.push(format!("passing over the columns {others}"));
    }
    Ok(taken)
}

/// Why `column` cannot be passed over unasked, if it cannot. `taken` is not empty.
fn objection(column: &Column, taken: &[Column], access: Access) -> Option<String> {
    let obstacle = column.obstacle.as_ref()?;
    let is_leading_label = column.index < taken[0].index && *obstacle != Obstacle::Missing;
    let shifts_others = column.index < taken[taken.len() - 1].index && !is_leading_label;
    match obstacle {
        Obstacle::Doubtful(_) => Some(format!("column {column} holds {obstacle}")),
        _ if access == Access::ByPlace && shifts_others => Some(format!(
            "column {column} holds {obstacle}, and passing it over would shift the columns after it"
        )),
        _ => None,
    }
}

/// `taken` as the value of `--columns`, ready for a shell.
pub fn spell(columns: &[Column], taken: &[Column]) -> String {
    let is_plain = |column: &Column| {
        !column.name.is_empty()
            && column.name.chars().all(|c| c.is_alphanumeric() || "_.".contains(c))
            && find(columns, &column.name).is_ok()
    };
    if taken.len() <= LISTED_MAX && taken.iter().all(is_plain) {
        return taken.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(",");
    }
    if has_numbers_for_names(columns) {
        return "NAME,...".into();
    }
    let runs = taken.chunk_by(|a, b| a.index + 1 == b.index).map(|run| match run.len() {
        1 => (run[0].index + 1).to_string(),
        length => format!("{}-{}", run[0].index + 1, run[0].index + length),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Among names such as 0, 1 and 2, a column's number could not be told from a name.
fn has_numbers_for_names(columns: &[Column]) -> bool {
    columns.iter().any(|column| column.name.parse::<usize>().is_ok())
}

/// The column of that name, or those of that number or range of numbers.
fn find<'a>(columns: &'a [Column], name: &str) -> Result<&'a [Column], Error> {
    let tests: [fn(&str, &str) -> bool; 2] = [|a, b| a == b, str::eq_ignore_ascii_case];
    for is_same in tests {
        let mut found = columns.iter().filter(|column| is_same(&column.name, name));
        match (found.next(), found.next()) {
            (Some(column), None) => return Ok(std::slice::from_ref(column)),
            (Some(first), Some(second)) if !name.is_empty() => {
                let (a, b) = (first.index + 1, second.index + 1);
                return Err(Error::input(format!(
                    "columns {a} and {b} are both named {first}; give a number"
                )));
            }
            _ => {}
        }
    }
    let numbers = number_range(name).filter(|_| !has_numbers_for_names(columns));
    let numbered = numbers.and_then(|numbers| columns.get(numbers.start() - 1..*numbers.end()));
    numbered.ok_or_else(|| {
        Error::input(format!("it has no column \"{name}\", only {}", list(columns.iter())))
    })
}
