//! Text and numbers as the page shows them.

use hetrun_engine::os::format;

/// Replaces control characters, which a terminal would obey, and those that reverse the direction
/// of the text around them.
pub(super) fn printable(text: &str) -> String {
    let is_control = |letter: char| match letter {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => letter.is_control(),
    };
    text.replace(is_control, "\u{fffd}")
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

/// `part` of the whole, from 0 to 1, as a percentage for CSS.
pub(super) fn length(part: f64) -> String {
    format!("{:.3}%", 100.0 * if part > 0.0 { part.min(1.0) } else { 0.0 })
}
