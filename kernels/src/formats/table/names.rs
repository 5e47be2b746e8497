//! Columns' names in a comment line, `# a,b`, which `numpy.loadtxt` passes over.

/// A spreadsheet runs a cell that starts with one of these as a formula, unless it starts with
/// the apostrophe.
const FORMULA_STARTS: [char; 5] = ['=', '+', '-', '@', '\''];

/// A name with its line breaks and tabs made spaces, as every name is once it has been read.
pub fn on_one_line(name: &str) -> String {
    name.replace(char::is_control, " ").trim().into()
}

/// The line, without its end.
pub fn comment_line(names: &[&str]) -> String {
    let field = |name: &&str| {
        let name = guard(&on_one_line(name));
        match name.is_empty() || name.contains([',', ';', '|', '"', '#']) {
            true => format!("\"{}\"", name.replace('"', "\"\"")),
            false => name,
        }
    };
    format!("# {}", names.iter().map(field).collect::<Vec<_>>().join(","))
}

/// Whether a spreadsheet may start a cell after `text`. The `# ` hides the first name's quotes
/// from it, and it may split at semicolons.
fn may_start_cell(text: &str) -> bool {
    text.trim_end().chars().next_back().is_none_or(|last| ",;|\"".contains(last))
}

/// Puts an apostrophe wherever a formula could start.
fn guard(name: &str) -> String {
    let mut guarded = String::new();
    for (at, letter) in name.char_indices() {
        if FORMULA_STARTS.contains(&letter) && may_start_cell(&name[..at]) {
            guarded.push('\'');
        }
        guarded.push(letter);
    }
    guarded
}

/// Removes the apostrophes that [`comment_line`] has added to a name.
pub fn unguard(name: &str) -> String {
    let is_guard = |at: usize| {
        name[at..].strip_prefix('\'').is_some_and(|rest| rest.starts_with(FORMULA_STARTS))
            && may_start_cell(&name[..at])
    };
    name.char_indices().filter(|&(at, _)| !is_guard(at)).map(|(_, letter)| letter).collect()
}
