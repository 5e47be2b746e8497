//! Pieces of messages about tables.

/// Longer lists are cut short in messages.
pub const LISTED_MAX: usize = 24;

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

/// The first of `items`, and how many more there are.
pub fn list(mut items: impl Iterator<Item = impl ToString>) -> String {
    let first: Vec<_> = items.by_ref().take(LISTED_MAX).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
