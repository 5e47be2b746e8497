//! Writes users' text into scripts so that it stays text.

use std::ffi::OsStr;
use std::fmt::Write;

fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "%+,-./:=@_".contains(c))
}

/// One word for bash, on one line: Slurm takes any line that starts with `#PBS` for a directive, even
/// inside quotes.
pub(crate) fn for_bash(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref();
    match word.to_str() {
        Some(text) if is_plain(text) => text.into(),
        Some(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => {
            let mut quoted = String::from("$'");
            for byte in word.as_encoded_bytes() {
                let _ = match byte {
                    b'\n' => write!(quoted, r"\n"),
                    b'\'' | b'\\' => write!(quoted, r"\{}", char::from(*byte)),
                    b' '..=b'~' => write!(quoted, "{}", char::from(*byte)),
                    _ => write!(quoted, r"\x{byte:02x}"),
                };
            }
            quoted + "'"
        }
    }
}

/// One word of a directive, which has no control characters. PBS keeps a backslash inside quotes and
/// Slurm does not, so it stands outside them.
pub(crate) fn for_directive(word: &str) -> String {
    if is_plain(word) {
        return word.into();
    }
    format!("\"{}\"", word.replace('\\', "\0\\\\\0").replace('"', "\0\\\"\0").replace('\0', "\""))
}

/// The words of a directive, as `qsub` reads them. None if a quote is left open.
pub(crate) fn directive_words(text: &str) -> Option<Vec<String>> {
    Some(read_directive(text)?.0)
}

/// The same, and the directive without any comment after it. Slurm and Torque allow one, but
/// OpenPBS refuses the script.
pub(crate) fn read_directive(text: &str) -> Option<(Vec<String>, &str)> {
    let (mut words, mut word, mut letters) = (Vec::new(), None::<String>, text.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '"' | '\'' => {
                let (inside, rest) = letters.as_str().split_once(letter)?;
                word.get_or_insert_default().push_str(inside);
                letters = rest.chars();
            }
            '\\' => word.get_or_insert_default().push(letters.next()?),
            '#' if word.is_none() => {
                let before = &text[..text.len() - letters.as_str().len() - 1];
                return Some((words, before.trim_end()));
            }
            _ if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    Some((words, text))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn bash_reads_back_every_byte() {
        let every: Vec<u8> = (1..=255).collect();
        for word in
            [&every[..], b"", b"a b", b"it's", b"~", b"$(false)`false`", b"\n#PBS -h", b"\x01a"]
        {
            let quoted = for_bash(OsStr::from_bytes(word));
            let mut bash = std::process::Command::new("bash");
            let printed = bash.args(["-c", &format!("printf '[%s]' {quoted}")]).output().unwrap();
            assert_eq!(printed.stdout, [b"[", word, b"]"].concat());
            assert!(!quoted.contains('\n'));
        }
    }

    #[test]
    fn a_directive_keeps_its_words() {
        let words = directive_words(r#" -A "a 'b'"\"c -l\ x  # remark"#).unwrap();
        assert_eq!(words, ["-A", "a 'b'\"c", "-l x"]);
        assert_eq!(directive_words("-N 'open"), None);
        for word in ["", "a b", "\\", r##""#x" '$(y)' \\"##] {
            assert_eq!(directive_words(&for_directive(word)).unwrap(), [word]);
        }
    }
}
