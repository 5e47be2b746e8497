//! The engine's errors as Python's exceptions, and its messages in Python's spelling.

use hetrun::ErrorKind;
use hetrun_engine::rank::library_options::NAMES;
use pyo3::PyErr;
use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};

pyo3::import_exception!(hetrun._errors, Error);
pyo3::import_exception!(hetrun._errors, Stopped);

pub(crate) fn to_exception(error: hetrun::Error) -> PyErr {
    let message = respell(&error.to_string());
    match error.kind() {
        ErrorKind::Input => PyValueError::new_err(message),
        ErrorKind::Stopped => Stopped::new_err(message),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(message),
        _ => Error::new_err(message),
    }
}

/// Turns `--max-restarts <N>` into `max_restarts`, and `--schedule static` into `schedule="static"`.
pub(crate) fn respell(message: &str) -> String {
    // Further lines quote the user's source, where `--chunk` is C.
    let (mut rest, quoted) = message.split_at(message.find('\n').unwrap_or(message.len()));
    if let Some(start) = rest.find("there is no option '") {
        return format!("{}{}{quoted}", &rest[..start], rest[start..].replace('-', "_"));
    }
    let mut text = String::new();
    while let Some((before, flag)) = rest.split_once("--") {
        text += before;
        let (name, after) = split_word(flag, &['-']);
        if !NAMES.contains(&name) || !(text.is_empty() || text.ends_with([' ', '\'', '('])) {
            (text, rest) = (text + "--", flag);
            continue;
        }
        text += &name.replace('-', "_");
        let next = after.strip_prefix(' ').unwrap_or_default();
        rest = match split_word(next, &[':']) {
            (value, after)
                if ["static", "output"].contains(&value) || value.starts_with("cpu:") =>
            {
                text += &format!("=\"{value}\"");
                after
            }
            ("DIR", after) => after,
            _ if next.starts_with('<') => next.split_once('>').map_or(after, |(_, after)| after),
            _ => after,
        };
    }
    text + rest + quoted
}

/// The letters, digits and these `others` with which `text` begins, and what follows them.
fn split_word<'a>(text: &'a str, others: &[char]) -> (&'a str, &'a str) {
    let end = text.find(|it: char| !it.is_alphanumeric() && !others.contains(&it));
    text.split_at(end.unwrap_or(text.len()))
}
