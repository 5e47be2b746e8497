//! Finds the decimal mark.

use super::cell::{Cell, Mark, is_digits};
use super::records::Record;
use crate::formats::table::{Column, Dialect};

/// What one field says about the decimal mark.
pub enum Evidence {
    For(Mark),
    /// As in `1,234` and `1.234`, which are a fraction or have a thousands separator.
    Ambiguous,
    Nothing,
}

pub fn evidence(field: &str) -> Evidence {
    if !field.contains(['.', ',']) {
        return Evidence::Nothing;
    }
    match [Mark::Point, Mark::Comma].map(|mark| Cell::parse(field, mark).value()) {
        [Some(_), None] => Evidence::For(Mark::Point),
        [None, Some(_)] => Evidence::For(Mark::Comma),
        [Some(_), Some(_)] => Evidence::Ambiguous,
        [None, None] => Evidence::Nothing,
    }
}

/// The mark that most numbers in `rows` need, or `None` if the rows leave it open.
pub fn find(rows: &[&Record], columns: &[Column], separator: u8) -> Option<Mark> {
    let (mut points, mut commas) = (0, 0);
    let (mut has_three_decimals, mut may_have_thousands) = (false, separator == b';');
    for column in columns {
        let (mut has_point, mut longest_integer) = (false, 0);
        for field in rows.iter().map(|row| row.get(column.index)) {
            let unsigned = field.trim_start_matches('-');
            match evidence(field) {
                Evidence::For(Mark::Point) => points += 1,
                Evidence::For(Mark::Comma) => commas += 1,
                Evidence::Ambiguous if field.contains(',') => may_have_thousands = true,
                Evidence::Ambiguous => has_point = true,
                _ if is_digits(unsigned) => longest_integer = longest_integer.max(unsigned.len()),
                _ => {}
            }
        }
        has_three_decimals |= has_point;
        // 3.400 above 950 is how a column of whole numbers looks in much of Europe.
        may_have_thousands |= has_point && separator != b',' && (1..=3).contains(&longest_integer);
    }
    match () {
        () if commas > points => Some(Mark::Comma),
        () if points > 0 || has_three_decimals && !may_have_thousands => Some(Mark::Point),
        () => None,
    }
}

/// The refusal of an ambiguous `field` in a file whose decimal mark is open.
pub fn complaint(field: &str, dialect: &Dialect) -> String {
    let (own, other) = if field.contains(',') { (',', '.') } else { ('.', ',') };
    let option = dialect.option("decimal");
    format!(
        "{field} may be a fraction or have a thousands separator; give {option} '{own}' for a \
         fraction, or {option} '{other}' for {}",
        field.replace(own, "")
    )
}
