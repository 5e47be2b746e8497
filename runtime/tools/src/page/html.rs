//! Text and numbers on their way into a page.

use std::fmt::{self, Display, Write};

use hetrun_engine::os::format;

/// Shows its text as text, in an element or in a quoted attribute. All that comes from a file passes
/// through this.
pub(super) struct Text<T>(pub(super) T);

impl<T: AsRef<str>> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        printable(self.0.as_ref()).chars().try_for_each(|letter| match letter {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(letter)),
            _ => f.write_char(letter),
        })
    }
}

/// Without what would steer a terminal, or turn the words around it about.
pub(super) fn printable(text: &str) -> String {
    let steers = |letter: char| match letter {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => letter.is_control(),
    };
    text.replace(steers, "\u{fffd}")
}

pub(super) fn percent(part: f64) -> String {
    format!("{:.*}%", usize::from(part < 0.0995), 100.0 * part)
}

pub(super) fn seconds(time_s: f64) -> String {
    match time_s {
        ..=0.0 => "0 s".into(),
        ..0.0009995 => format!("{:.0} µs", time_s * 1e6),
        ..0.00995 => format!("{:.1} ms", time_s * 1e3),
        ..0.9995 => format!("{:.0} ms", time_s * 1e3),
        ..59.0 => format::time(time_s),
        ..3600.0 => format::time(time_s) + " min",
        _ => format::time(time_s) + " h",
    }
}

/// `part` of the whole, from 0 to 1, as a length in a style.
pub(super) fn length(part: f64) -> String {
    format!("{:.3}%", 100.0 * if part > 0.0 { part.min(1.0) } else { 0.0 })
}

/// A row of coloured squares, from each one's class and text.
pub(super) fn legend(entries: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let entry = |(class, text)| format!("<li><i class=\"{class}\"></i>{}</li>", Text(text));
    format!("<ul class=\"legend\">{}</ul>", entries.into_iter().map(entry).collect::<String>())
}
