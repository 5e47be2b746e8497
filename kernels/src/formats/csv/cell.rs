//! Tells what one field holds.

pub use crate::formats::table::Mark;

/// How spreadsheets, R, pandas, databases and people write a missing value.
const MISSING: [&str; 14] =
    ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-", "--", "."];

/// What divides thousands whichever the decimal mark is.
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// It may be infinite, but is not NaN.
    Number(f64),
    /// A number with separators between its thousands.
    Grouped(f64),
    Missing,
    Word,
}

impl Cell {
    /// `text` has no space around it.
    #[inline]
    pub fn parse(text: &str, mark: Mark) -> Self {
        let plain = match mark {
            Mark::Point => text.parse().ok(),
            Mark::Comma => parse_with_comma(text),
        };
        match plain {
            Some(value) if f64::is_nan(value) => Self::Missing,
            Some(value) => Self::Number(value),
            None => Self::parse_unusual(text, mark),
        }
    }

    /// For as long as the decimal mark is not known.
    pub fn parse_either(text: &str) -> Self {
        match Self::parse(text, Mark::Point) {
            Self::Word => Self::parse(text, Mark::Comma),
            cell => cell,
        }
    }

    pub fn value(self) -> Option<f64> {
        match self {
            Self::Number(value) | Self::Grouped(value) => Some(value),
            Self::Missing | Self::Word => None,
        }
    }

    fn parse_unusual(text: &str, mark: Mark) -> Self {
        if MISSING.iter().any(|marker| marker.eq_ignore_ascii_case(text)) {
            return Self::Missing;
        }
        let (decimal, other) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
        let (sign, rest) = match text.strip_prefix(['-', '−']) {
            Some(rest) => (-1.0, rest),
            None => (1.0, text.strip_prefix('+').unwrap_or(text)),
        };
        if !rest.starts_with(|first: char| first.is_ascii_digit() || first == decimal) {
            return Self::Word;
        }
        let (whole, fraction) = rest.split_once(decimal).unwrap_or((rest, ""));
        if let Some(group_mark) = whole.chars().find(|c| *c == other || GROUP_MARKS.contains(c)) {
            let grouped = ungroup(whole, group_mark).filter(|_| is_digits(fraction));
            let value = grouped.and_then(|whole| format!("{whole}.{fraction}").parse().ok());
            return value.map_or(Self::Word, |value: f64| Self::Grouped(sign * value));
        }
        // Fortran writes the exponent of a double with a D.
        let exponents: &[char] = if fraction.is_empty() { &[] } else { &['D', 'd'] };
        let plain = rest.replace(decimal, ".").replace(exponents, "e").replace('−', "-");
        plain.parse().map_or(Self::Word, |value: f64| Self::Number(sign * value))
    }
}

/// Spares the usual number an allocation.
fn parse_with_comma(text: &str) -> Option<f64> {
    let mut buffer = [0; 32];
    let swapped = buffer.get_mut(..text.len())?;
    for (to, from) in swapped.iter_mut().zip(text.bytes()) {
        *to = match from {
            b',' => b'.',
            b'.' => b',',
            _ => from,
        };
    }
    str::from_utf8(swapped).ok()?.parse().ok()
}

/// The number in `text`, if it is written as an integer that 64 bits hold. Longer runs of digits
/// are floats written in full, such as Avogadro's number.
pub fn integer(text: &str, mark: Mark) -> Option<i128> {
    let decimal = if mark == Mark::Point { '.' } else { ',' };
    if text.contains([decimal, 'e', 'E']) {
        return None;
    }
    let digits = text.chars().filter_map(|letter| letter.to_digit(10));
    let size =
        digits.map(u64::from).try_fold(0_u64, |n, digit| n.checked_mul(10)?.checked_add(digit))?;
    Some(if text.starts_with(['-', '−']) { -i128::from(size) } else { size.into() })
}

pub fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The digits, if they stand in threes, or in the Indian way in twos before the last three.
fn ungroup(whole: &str, mark: char) -> Option<String> {
    let groups: Vec<_> = whole.split(mark).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let is_in = |size| (1..=size).contains(&first.len()) && middle.iter().all(|g| g.len() == size);
    let is_regular = last.len() == 3 && (is_in(3) || mark == ',' && is_in(2));
    Some(groups.concat()).filter(|all| is_regular && is_digits(all) && !all.starts_with('0'))
}
