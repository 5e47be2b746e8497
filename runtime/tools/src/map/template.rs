//! The command of a task: the user's words, with a row's cells in place of `{NAME}`.
//!
//! Braces around anything that could not be a name stay as they are, so most programs for awk, JSON
//! and shell scripts need no escapes. Around a name, two braces stand for one.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use hetrun_core::Error;

const ROW_NUMBER: &str = "#";
/// The most columns that a message lists.
const LISTED_MAX: usize = 12;

#[derive(Debug, PartialEq)]
enum Piece {
    Text(Vec<u8>),
    Cell(usize),
    RowNumber,
}

#[derive(Debug)]
pub(super) struct Template {
    words: Vec<Vec<Piece>>,
}

impl Template {
    /// For a table whose columns have these `names`.
    pub(super) fn new(words: &[OsString], names: &[String]) -> Result<Self, Error> {
        let parsed = words.iter().map(|word| parse(word.as_encoded_bytes(), names));
        let template = Self { words: parsed.collect::<Result<_, _>>()? };
        let is_constant = template.words.iter().flatten().all(|it| matches!(it, Piece::Text(_)));
        let has_blank = |word: &OsString| word.to_string_lossy().replace("{{}}", "").contains("{}");
        if is_constant && words.iter().any(has_blank) {
            return Err(Error::input(format!(
                "{{}} names no column, so every task would be the same; write {{NAME}}, or {{{{}}}} \
                 for the braces themselves; {}",
                list(names)
            )));
        }
        Ok(template)
    }

    /// The columns that the command takes cells from.
    pub(super) fn columns(&self) -> impl Iterator<Item = usize> {
        let column = |piece: &Piece| if let Piece::Cell(at) = piece { Some(*at) } else { None };
        self.words.iter().flatten().filter_map(column)
    }

    /// The program, if all tasks have the same.
    pub(super) fn program(&self) -> Option<OsString> {
        let is_constant = self.words[0].iter().all(|piece| matches!(piece, Piece::Text(_)));
        is_constant.then(|| fill(&self.words[0], 0, &[]))
    }

    /// The program and the arguments for a row.
    pub(super) fn expand(&self, row: u32, cells: &[String]) -> Vec<OsString> {
        self.words.iter().map(|word| fill(word, row, cells)).collect()
    }
}

fn fill(word: &[Piece], row: u32, cells: &[String]) -> OsString {
    let mut bytes = Vec::new();
    for piece in word {
        match piece {
            Piece::Text(text) => bytes.extend(text),
            Piece::Cell(column) => bytes.extend(cells[*column].as_bytes()),
            Piece::RowNumber => bytes.extend(row.to_string().as_bytes()),
        }
    }
    OsString::from_vec(bytes)
}

fn parse(mut rest: &[u8], names: &[String]) -> Result<Vec<Piece>, Error> {
    let (mut pieces, mut text) = (Vec::new(), Vec::new());
    while let Some(close) = rest.iter().position(|byte| *byte == b'}') {
        let open = rest[..close].iter().rposition(|byte| *byte == b'{');
        let name = open.and_then(|open| str::from_utf8(&rest[open + 1..close]).ok());
        let Some((open, name)) = open.zip(name.filter(|name| may_be_name(name, names))) else {
            text.extend(&rest[..=close]);
            rest = &rest[close + 1..];
            continue;
        };
        let opening = rest[..=open].iter().rev().take_while(|byte| **byte == b'{').count();
        let braces = opening.min(rest[close..].iter().take_while(|byte| **byte == b'}').count());
        text.extend(&rest[..open + 1 - braces]);
        let follows_dollar = braces == 1 && text.ends_with(b"$");
        let piece = if braces % 2 == 1 { resolve(name, names, follows_dollar)? } else { None };
        let kept = if piece.is_some() { braces / 2 } else { braces.div_ceil(2) };
        text.extend(b"{".repeat(kept));
        match piece {
            Some(piece) => pieces.extend([Piece::Text(std::mem::take(&mut text)), piece]),
            None => text.extend(name.as_bytes()),
        }
        text.extend(b"}".repeat(kept));
        rest = &rest[close + braces..];
    }
    text.extend(rest);
    pieces.push(Piece::Text(text));
    Ok(pieces)
}

/// Whether the user may have meant a column by `text`, rightly spelled or not.
fn may_be_name(text: &str, names: &[String]) -> bool {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || " _-.".contains(letter));
    let squeezed = |text: &str| text.replace(' ', "").to_lowercase();
    // Python's formats and GNU parallel's modifiers follow a name, as in `{seed:03d}` and `{file/.}`.
    let stem = text.split([':', '!', '/']).next().unwrap_or_default();
    let is_near = |name: &String| {
        [text, stem].iter().any(|it| !it.trim().is_empty() && squeezed(it) == squeezed(name))
    };
    (is_plain && text.trim() == text && !text.contains(".."))
        || stem == ROW_NUMBER
        || ["/", "//", "/.", "%"].contains(&text)
        || names.iter().any(is_near)
}

/// What `{name}` stands for. None if it is text: `{}`, or a shell's `${name}`.
fn resolve(name: &str, names: &[String], follows_dollar: bool) -> Result<Option<Piece>, Error> {
    let mut meanings: Vec<Piece> =
        (0..names.len()).filter(|column| names[*column] == name).map(Piece::Cell).collect();
    meanings.extend((name == ROW_NUMBER).then_some(Piece::RowNumber));
    let cause = match meanings.len() {
        _ if name.is_empty() => return Ok(None),
        0 if follows_dollar => return Ok(None),
        0 => format!(
            "{{{name}}} names no column; {}; for the braces themselves, write {{{{{name}}}}}",
            list(names)
        ),
        _ if follows_dollar => format!(
            "${{{name}}} may be a shell's variable or the table's; write ${{{{{name}}}}} for the \
             shell's, or {{{name}}} for the table's"
        ),
        1 => return Ok(meanings.pop()),
        _ if name == ROW_NUMBER => {
            "{#} may be the row's number or the column of that name; rename the column".into()
        }
        count => format!("{count} columns are named {name:?}; give each a name of its own"),
    };
    Err(Error::input(cause))
}

fn list(names: &[String]) -> String {
    let shown = names.iter().take(LISTED_MAX).map(|name| name.chars().take(40).collect::<String>());
    let shown: Vec<String> = shown.map(|name| format!("{name:?}")).collect();
    let more = if names.len() > LISTED_MAX { " and more" } else { "" };
    format!("the table has {}{more}", shown.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(word: &str) -> Result<String, String> {
        let names = ["x", "Time (s)", "twin", "twin", ""].map(String::from);
        let cells = ["{x} $1", "2", "3", "4", "5"].map(String::from);
        let template = Template::new(&["{#}".into(), word.into()], &names);
        let words = template.map_err(|error| error.to_string())?.expand(7, &cells);
        Ok(words[1].to_str().unwrap().into())
    }

    #[test]
    fn names_become_cells_once() {
        for (word, expected) in [
            ("{x}", "{x} $1"),
            ("out-{#}-{Time (s)}.txt", "out-7-2.txt"),
            (r#"{"a":{"t":{Time (s)}}}"#, r#"{"a":{"t":2}}"#),
            ("{{x}}", "{x}"),
            ("${{x}}", "${x}"),
            ("{{print}}", "{print}"),
            ("{{{#}}}", "{7}"),
            ("{{}}", "{}"),
        ] {
            assert_eq!(expand(word).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn the_braces_of_other_languages_stay() {
        for word in [
            "{print $1}",
            "BEGIN { print y }",
            "${HOME}/${y:-1}${#a[@]}",
            "{}",
            "{a,b} {1..5}",
            r#"{"a":{"b":1}}"#,
            "}{",
            "{{ $1 }}",
            "",
        ] {
            assert_eq!(expand(word).as_deref(), Ok(word));
        }
    }

    #[test]
    fn a_name_with_no_meaning_or_two_is_refused() {
        for (word, cause) in [
            ("{y}", "{y} names no column"),
            ("{print}", "write {{print}}"),
            ("{time (s)}", "names no column"),
            ("{ x }", "names no column"),
            ("{.}", "names no column"),
            ("{Time(s)}", "names no column"),
            ("run{x:03d}.dat", "write {{x:03d}}"),
            ("{#:04d}", "names no column"),
            ("{x/.}", "names no column"),
            ("{/.}", "names no column"),
            ("${x}", "write ${{x}} for the shell's"),
            ("{twin}", "2 columns are named"),
        ] {
            assert!(expand(word).unwrap_err().contains(cause), "{word}");
        }
        assert!(Template::new(&["gzip".into(), "{}".into()], &["file".into()]).is_err());
    }
}
