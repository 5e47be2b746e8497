//! Brings `hetrun_Context` to the user's functions, as a first parameter that the user never sees.
//!
//! GPUs have no variable that is global and yet a thread's own, so there is no other way to give a
//! helper function the settings, the arrays and the row numbers.

use std::collections::BTreeMap;

use crate::names::Names;
use crate::program::Program;
use crate::source::Source;

pub struct ContextPassing<'a> {
    names: &'a Names,
    source: &'a Source<'a>,
    /// Each function that gets the context, and whether it has parameters of its own.
    functions: BTreeMap<&'a str, bool>,
}

impl<'a> ContextPassing<'a> {
    /// A source that needs no context stays as it is.
    pub fn of(program: &'a Program, source: &'a Source<'a>) -> Self {
        let functions = source.functions.iter();
        let functions = functions.filter(|it| program.names.are_in_source() && it.name != "main");
        let functions =
            functions.map(|it| (it.name, !matches!(it.parameters[0][..], [] | ["void"])));
        Self { names: &program.names, source, functions: functions.collect() }
    }

    /// Whether the function whose name is token `at`, and is being declared, has parameters.
    fn declared(&self, at: Option<usize>) -> Option<bool> {
        let [name, open] = self.source.tokens.get(at?..)?.first_chunk()?;
        let is_declared = name.depth == 0 && name.directive.is_none() && open.text == "(";
        self.functions.get(name.text).copied().filter(|_| is_declared)
    }

    /// The new text of a token in a declaration. Brackets keep a name from being taken for its macro.
    pub fn rewrite(&self, at: usize, own_name: impl Fn(&str) -> String) -> Option<String> {
        let text = self.source.tokens[at].text;
        match [0, 1, 2].map(|back| self.declared(at.checked_sub(back))) {
            [Some(_), ..] => Some(format!("({})", own_name(text))),
            [_, Some(true), _] => Some("(hetrun_Context hetrun_context, ".into()),
            [_, Some(false), _] => Some("(hetrun_Context hetrun_context".into()),
            [_, _, Some(false)] if text == "void" => Some(String::new()),
            _ => None,
        }
    }

    /// The macros for the calls and the run-time names: each name, and what follows it.
    pub fn macros(&self, own_name: impl Fn(&str) -> String) -> Vec<(String, String)> {
        let Names { settings, arrays, row_numbers, .. } = self.names;
        let calls = self.functions.iter().map(|(name, has_parameters)| match has_parameters {
            true => (*name, format!("(...) {}(hetrun_context, __VA_ARGS__)", own_name(name))),
            false => (*name, format!("() {}(hetrun_context)", own_name(name))),
        });
        // The cast keeps the source from assigning to a setting.
        let settings = (0..).zip(settings).map(|(number, name): (usize, _)| {
            (&**name, format!(" ((real)hetrun_context.h_settings[{number}])"))
        });
        let arrays = (0..).zip(arrays).map(|(number, (name, _)): (usize, _)| {
            (&**name, format!("(...) HETRUN_AT({number}, __VA_ARGS__)"))
        });
        let rows = row_numbers.iter().map(|name| {
            let row = name.trim_end_matches("_INDEX").to_lowercase();
            (&**name, format!(" ((long)hetrun_context.h_{row}_row)"))
        });
        let all = calls.chain(settings).chain(arrays).chain(rows);
        all.map(|(name, definition)| (own_name(name), definition)).collect()
    }

    /// Defines `HETRUN_FUNCTION` for `pair.h`.
    pub fn entry(&self, function: &str) -> String {
        match self.functions.is_empty() {
            true => format!("#define HETRUN_FUNCTION {function}\n"),
            false => {
                format!("#define HETRUN_FUNCTION(...) {function}(hetrun_context, __VA_ARGS__)\n")
            }
        }
    }
}
