//! Pieces of messages about tables.

/// As in "1 row" and "2 rows".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A piece of a file, made fit for a message.
pub fn excerpt(text: &str) -> String {
    const CHARS_MAX: usize = 40;
    let shown = text.chars().take(CHARS_MAX).map(|c| if c.is_control() { ' ' } else { c });
    shown.chain(text.chars().nth(CHARS_MAX).map(|_| '…')).collect()
}
