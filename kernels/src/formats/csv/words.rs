//! Tells labels from words that stand for values, such as `5%`, `<0.1` and `True`.

use super::cell::Cell;

const TRUTH_VALUES: [&str; 8] =
    ["true", "false", "wahr", "falsch", "vrai", "faux", "verdadero", "falso"];
const CURRENCIES: [&str; 7] = ["USD", "EUR", "GBP", "CHF", "JPY", "US$", "R$"];
/// How laboratories write "not detected".
const UNMEASURED: [&str; 4] = ["nd", "n.d.", "n/d", "bdl"];
const UNIT_PREFIXES: [&str; 11] = ["", "p", "n", "u", "µ", "m", "c", "h", "k", "M", "G"];
const UNITS: [&str; 31] = [
    "m", "g", "s", "l", "L", "t", "h", "K", "V", "W", "J", "N", "Hz", "Pa", "eV", "Wh", "bar",
    "mol", "rad", "deg", "sec", "msec", "min", "ft", "in", "lb", "lbs", "ppm", "dB", "Å", "units",
];

/// Whether `word` is a unit, such as `kg`, `m/s` or `[°C]`.
pub fn is_unit(word: &str) -> bool {
    let has_base = |prefix: &&str| word.strip_prefix(prefix).is_some_and(|w| UNITS.contains(&w));
    word.starts_with(['(', '[', '%', '°', '$', '€', '£'])
        || word.split(['/', '^', '²', '³']).next().is_some_and(|w| w != word && is_unit(w))
        || UNIT_PREFIXES.iter().any(has_base)
        || CURRENCIES.contains(&word)
}

/// Whether `word` underlines a name, as in a Markdown table.
pub fn is_rule(word: &str) -> bool {
    word.len() > 2 && word.bytes().all(|byte| b"-=:".contains(&byte))
}

/// Whether `word` is what a spreadsheet shows for a formula that failed, such as `#VALUE!`, or a
/// limit in place of a measurement, such as `<0.1`. No column has such a name.
pub fn is_failure(word: &str) -> bool {
    word.starts_with('#') && word.ends_with(['!', '?'])
        || word.starts_with("Err:")
        || word.starts_with('<') && is_quantity(word)
}

/// Whether `word`, which is no plain number, stands for a value all the same.
pub fn is_value(word: &str) -> bool {
    TRUTH_VALUES.iter().chain(&UNMEASURED).any(|known| known.eq_ignore_ascii_case(word))
        || is_failure(word)
        || is_quantity(word)
}

/// Whether a number stands in `text` as a word of its own, in any script, as in `about 5`.
pub fn has_numeral(text: &str) -> bool {
    text.split_whitespace().any(|word| word.starts_with(char::is_numeric))
}

/// Whether `word` is a number with signs or a unit around it. `Room 12`, `3b` and dates are not.
fn is_quantity(word: &str) -> bool {
    let word = CURRENCIES.iter().find_map(|code| word.strip_prefix(code)).unwrap_or(word);
    let word = word.trim_start_matches(|c: char| !c.is_alphanumeric() && c != '#');
    let is_in_number = |c: char| c.is_ascii_digit() || c.is_whitespace() || ".,'’".contains(c);
    let (number, rest) = word.split_at(word.find(|c| !is_in_number(c)).unwrap_or(word.len()));
    let is_spaced = number.ends_with(char::is_whitespace);
    let is_fraction = number.contains(['.', ',']);
    // An uncertainty, an exponent, or the other part of a complex number.
    let goes_on = rest.starts_with(['±', '+', '(']) || is_fraction && rest.starts_with(['e', 'E']);
    Cell::parse_either(number.trim()).value().is_some()
        && (!rest.contains(char::is_alphanumeric)
            || goes_on
            || is_unit(rest)
            || matches!(rest, "k" | "M")
            || rest.ends_with("j)")
            || (is_spaced || is_fraction)
                && rest.starts_with(char::is_alphabetic)
                && !rest.contains(' '))
}
