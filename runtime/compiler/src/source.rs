//! A user's C source, as tokens. This knows just enough C to find what is declared at file scope,
//! and leaves all judgement of the code to the compilers.

use std::collections::BTreeSet;
use std::ops::Range;

use hetrun_core::Error;

/// No line of a source may start beyond this.
pub const SOURCE_BYTES_MAX: usize = 1 << 20;
/// Headers whose useful parts every kernel has anyway. GPUs have no headers.
const PROVIDED_HEADERS: [&str; 8] =
    ["math", "tgmath", "cmath", "stdint", "stddef", "stdlib", "stdbool", "float"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Word,
    Number,
    /// An operator, a bracket, a string or a character.
    Other,
}

#[derive(Clone, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub line: usize,
    /// The braces that are open before it.
    pub depth: usize,
    /// The name of the preprocessor line that it is in.
    pub directive: Option<&'a str>,
    at: usize,
}

impl Token<'_> {
    /// Whether it is a number such as `0.5` or `1e3`, with no suffix to give it a type.
    pub fn is_real_literal(&self) -> bool {
        let is_hexadecimal = self.text.starts_with("0x") || self.text.starts_with("0X");
        self.kind == Kind::Number
            && self.text.contains(if is_hexadecimal { &['p', 'P'][..] } else { &['.', 'e', 'E'] })
            && self.text.ends_with(|c: char| c.is_ascii_digit() || c == '.')
    }
}

/// A function that the file defines.
#[derive(Debug)]
pub struct Function<'a> {
    pub name: &'a str,
    pub line: usize,
    pub parameters: Vec<Vec<&'a str>>,
    pub is_void: bool,
    /// The token that opens its body.
    body: usize,
}

pub struct Source<'a> {
    text: &'a str,
    name: String,
    pub tokens: Vec<Token<'a>>,
    pub functions: Vec<Function<'a>>,
    /// The first token of each constant at file scope.
    pub constants: Vec<usize>,
    /// The names of the file's functions, constants and types.
    globals: BTreeSet<&'a str>,
}

/// `text` with plain line ends, plain spaces for those that web pages have, and no byte-order mark.
pub fn normalise(text: &str, name: &str) -> Result<String, Error> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text = text.replace('\r', "\n").replace('\u{a0}', " ");
    let last_line = text.strip_suffix('\n').unwrap_or(&text).rfind('\n').map_or(0, |end| end + 1);
    if last_line >= SOURCE_BYTES_MAX || text.len() - last_line > SOURCE_BYTES_MAX {
        let cause = format!("{name} is longer than the limit of {SOURCE_BYTES_MAX} bytes");
        return Err(Error::input(cause));
    }
    match text.contains('\0') {
        true => Err(Error::input(format!("{name} holds NUL bytes, so it is not C source"))),
        false => Ok(text),
    }
}

/// The length of what starts `rest`, and its kind unless it is space or a comment.
fn measure(rest: &str) -> (usize, Option<Kind>) {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let bytes = rest.as_bytes();
    let until = |stops: &dyn Fn(usize) -> bool| {
        (1..bytes.len()).find(|at| stops(*at)).unwrap_or(bytes.len())
    };
    match bytes {
        [b'/', b'/', ..] => (until(&|at| bytes[at] == b'\n' && bytes[at - 1] != b'\\'), None),
        [b'/', b'*', ..] => (rest[2..].find("*/").map_or(bytes.len(), |end| end + 4), None),
        [b'\\', b'\n', ..] => (2, None),
        [first, ..] if first.is_ascii_whitespace() => (1, None),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
            let is_sign =
                |at: usize| b"+-".contains(&bytes[at]) && b"eEpP".contains(&bytes[at - 1]);
            (
                until(&|at| !is_word(&bytes[at]) && bytes[at] != b'.' && !is_sign(at)),
                Some(Kind::Number),
            )
        }
        [first, ..] if is_word(first) => (until(&|at| !is_word(&bytes[at])), Some(Kind::Word)),
        [quote @ (b'"' | b'\''), ..] => {
            let is_escaped =
                |at: usize| bytes[..at].iter().rev().take_while(|b| **b == b'\\').count() % 2 == 1;
            (
                until(&|at| {
                    bytes[at] == b'\n' || (at > 1 && bytes[at - 1] == *quote && !is_escaped(at - 1))
                }),
                Some(Kind::Other),
            )
        }
        _ => (rest.chars().next().map_or(1, char::len_utf8), Some(Kind::Other)),
    }
}

fn tokenise(text: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut at, mut line, mut depth, mut directive) =
        (Vec::new(), 0, 1, 0_usize, None);
    while at < text.len() {
        let (length, kind) = measure(&text[at..]);
        let piece = &text[at..at + length];
        match piece {
            "\n" => directive = None,
            "#" if directive.is_none() => {
                let name = text[at + 1..].trim_start_matches([' ', '\t']);
                directive =
                    Some(name.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default());
            }
            _ => {}
        }
        tokens.extend(kind.map(|kind| Token { kind, text: piece, line, depth, directive, at }));
        match (piece, directive) {
            ("{", None) => depth += 1,
            ("}", None) => depth = depth.saturating_sub(1),
            _ => {}
        }
        (at, line) = (at + length, line + piece.matches('\n').count());
    }
    tokens
}

impl Function<'_> {
    fn parameter(&self, place: usize) -> Option<&str> {
        self.parameters.get(place)?.iter().copied().take_while(|word| *word != "[").last()
    }
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str, name: &str) -> Result<Self, Error> {
        // The name goes into a `#line`, where it must stay text.
        let is_plain = |c: char| !c.is_control() && !['"', '\\', '?'].contains(&c);
        let name = name.chars().map(|c| if is_plain(c) { c } else { '_' }).collect();
        let (functions, constants, globals) = Default::default();
        let mut source = Self { text, name, tokens: tokenise(text), functions, constants, globals };
        for include in source
            .tokens
            .iter()
            .filter(|token| token.directive == Some("include") && token.text == "#")
        {
            let header = source.line(include.line).split(['<', '"']).nth(1).unwrap_or_default();
            if !PROVIDED_HEADERS.contains(&header.split(['.', '>']).next().unwrap_or_default()) {
                return Err(Error::input(format!(
                    "{}:{}: a kernel is one file, since GPUs have no headers; the math functions need none",
                    source.name, include.line
                )));
            }
        }
        source.find_declarations();
        Ok(source)
    }

    fn find_declarations(&mut self) {
        let outer = (0..self.tokens.len())
            .filter(|at| self.tokens[*at].directive.is_none() && self.tokens[*at].depth == 0);
        let outer: Vec<usize> = outer.collect();
        // Bodies are left out, so each declaration ends with a semicolon or an opening brace.
        for declaration in outer.split_inclusive(|at| [";", "{"].contains(&self.tokens[*at].text)) {
            let words: Vec<&str> = declaration.iter().map(|at| self.tokens[*at].text).collect();
            match (words.iter().position(|word| ["(", "="].contains(word)), &words[..]) {
                (Some(equals), _) if words[equals] == "=" => {
                    self.constants
                        .extend(words[..equals].contains(&"const").then_some(declaration[0]));
                    self.globals
                        .extend(words[..equals].iter().take_while(|word| **word != "[").last());
                }
                (_, [before @ .., ")", "{"]) => {
                    if let Some(open) = opening_bracket(before).filter(|open| *open > 0) {
                        let (name, line) =
                            (before[open - 1], self.tokens[declaration[open - 1]].line);
                        let parameters =
                            before[open + 1..].split(|word| *word == ",").map(Vec::from).collect();
                        self.functions.push(Function {
                            name,
                            line,
                            parameters,
                            is_void: before[..open].contains(&"void"),
                            body: declaration[words.len() - 1],
                        });
                        self.globals.insert(name);
                    }
                }
                // `Name;` is what is left of `typedef struct { ... } Name;` without its body.
                (None, [name, ";"] | ["typedef", .., name, ";"]) => _ = self.globals.insert(name),
                _ => {}
            }
        }
    }

    pub fn declares(&self, name: &str) -> bool {
        self.globals.contains(name)
    }

    /// Whether the file plainly declares `name` in any scope: as a constant of an enumeration, a
    /// variable, a member or a parameter.
    pub fn declares_anywhere(&self, name: &str) -> bool {
        let text = |at: usize| self.tokens.get(at).map_or("", |token| token.text);
        let is_defined = |at: usize| {
            let earlier = self.tokens[..at].last().filter(|token| token.kind == Kind::Word);
            let is_declared = self.tokens[at].directive.is_none()
                && earlier.is_some_and(|token| {
                    !["return", "else", "case", "do", "sizeof"].contains(&token.text)
                });
            let opening = (0..at).rfind(|at| ["{", "}", ";"].contains(&text(*at))).unwrap_or(0);
            let is_listed = (1..=2).any(|back| text(opening.wrapping_sub(back)) == "enum");
            is_declared || is_listed || (text(at + 1) == "=" && text(at + 2) != "=")
        };
        self.declares(name) || (0..self.tokens.len()).any(|at| text(at) == name && is_defined(at))
    }

    /// Whether the file has `name(...)` with one argument.
    pub fn has_call_of_one(&self, name: &str) -> bool {
        let has_one = |rest: &[Token<'_>]| {
            let mut open = 0;
            let end = rest.iter().find(|token| {
                open += i32::from(token.text == "(") - i32::from(token.text == ")");
                open == 0 || (open == 1 && [",", "__VA_ARGS__"].contains(&token.text))
            });
            rest.first().is_some_and(|token| token.text == "(")
                && end.is_some_and(|token| token.text == ")")
        };
        let calls = self.tokens.iter().enumerate();
        let mut calls = calls.filter(|(_, token)| token.text == name);
        calls.any(|(at, _)| has_one(&self.tokens[at + 1..]))
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.tokens.iter().any(|token| token.text == word)
    }

    fn body(&self, function: &Function<'_>) -> Range<usize> {
        let rest = function.body + 1..self.tokens.len();
        rest.start..rest.clone().find(|at| self.tokens[*at].depth == 0).unwrap_or(rest.end)
    }

    /// The tokens of each index into a row that is a `parameter` of the `function`. Nothing, unless
    /// it is plain that the row is only ever read as `row[index]`.
    pub fn indices(&self, function: &str, parameter: usize) -> Option<Vec<Range<usize>>> {
        let is_alone = self.tokens.iter().filter(|token| token.text == function).count() == 1;
        let function = self.function(function).filter(|_| is_alone)?;
        let (name, body) = (function.parameter(parameter)?, self.body(function));
        let is_hidden =
            |token: &Token<'_>| token.directive.is_some() && [name, "&"].contains(&token.text);
        if self.tokens.iter().any(is_hidden) {
            return None;
        }
        let index_of = |at: usize| {
            let mut earlier = self.tokens[..at].iter().rev().filter(|token| token.text != "(");
            let (last, second) = (earlier.next()?, earlier.next()?);
            let is_declared =
                self.tokens[at - 1].kind == Kind::Word && !["return", "else"].contains(&last.text);
            let is_member = last.text == "." || [second.text, last.text] == ["-", ">"];
            let is_address = last.text == "&" && second.text != "&";
            if is_declared || is_member || is_address || self.tokens.get(at + 1)?.text != "[" {
                return None;
            }
            let mut open = 0;
            let end = (at + 1..body.end).find(|at| {
                open += i32::from(self.tokens[*at].text == "[")
                    - i32::from(self.tokens[*at].text == "]");
                open == 0
            })?;
            Some(at + 2..end)
        };
        body.clone().filter(|at| self.tokens[*at].text == name).map(index_of).collect()
    }

    /// The value of some tokens, if they are one whole number.
    pub fn literal(&self, tokens: Range<usize>) -> Option<usize> {
        if let [token] = &self.tokens[tokens] { token.text.parse().ok() } else { None }
    }

    /// Whether the file's own `#define` of a parameter makes it a real.
    pub fn has_real_default(&self, name: &str) -> bool {
        let is_real = |token: &Token<'_>| {
            token.is_real_literal()
                || token.text.starts_with("M_")
                || (token.kind == Kind::Number && token.text.contains('.'))
        };
        let at = self
            .tokens
            .windows(2)
            .position(|pair| [pair[0].text, pair[1].text] == ["define", name]);
        at.is_some_and(|at| {
            let words = self.tokens[at..].iter();
            let mut words =
                words.take_while(|token| token.directive == Some("define") && token.text != "#");
            words.clone().any(is_real) && !words.any(|token| ["int", "long"].contains(&token.text))
        })
    }

    /// The names that get a value inside `#ifndef`, other than constants of C's such as `M_PI`.
    pub fn defaults(&self) -> impl Iterator<Item = &'a str> {
        self.tokens.windows(3).filter_map(|words| {
            let (name, has_value) = (words[1].text, words[2].line == words[1].line);
            let is_default = words[0].text == "define" && has_value && !name.starts_with("M_");
            (is_default && self.has_after(&["ifndef"], name)).then_some(name)
        })
    }

    /// A message about a line, with that line below it.
    pub fn at_line(&self, line: usize, message: &str) -> String {
        let shown: String = self.line(line).chars().take(200).collect();
        format!("{}:{line}: {message}\n{line:5} | {shown}", self.name)
    }

    /// The greatest number by which `function` indexes a parameter of its own, and the line of that.
    /// Nothing, if the function asks how many columns there are.
    pub fn greatest_index(
        &self,
        function: &Function<'_>,
        parameter: usize,
    ) -> Option<(usize, usize)> {
        let (name, body) = (function.parameter(parameter)?, &self.tokens[self.body(function)]);
        let index = |tokens: &[Token<'_>]| match tokens {
            [before, word, open, index, close]
                if [word.text, open.text, close.text] == [name, "[", "]"] =>
            {
                Some((
                    index.text.parse().ok().filter(|_| ![".", ">"].contains(&before.text))?,
                    index.line,
                ))
            }
            _ => None,
        };
        let is_guarded = body.iter().any(|token| ["M", "TARGET_COLUMNS"].contains(&token.text));
        body.windows(5).filter_map(index).max().filter(|_| !is_guarded)
    }

    /// The file's name, fit for a string in C.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &'a str {
        self.text
    }

    /// The text of a line, counted from 1.
    pub fn line(&self, number: usize) -> &'a str {
        self.text.lines().nth(number.wrapping_sub(1)).unwrap_or_default()
    }

    /// The line of the brace that the file ends inside, if there is one.
    pub fn unclosed_line(&self) -> Option<usize> {
        let code = || self.tokens.iter().rev().filter(|token| token.directive.is_none());
        let is_open = code()
            .next()
            .is_some_and(|last| last.text == "{" || last.depth > usize::from(last.text == "}"));
        code().find(|token| is_open && token.depth == 0).map(|token| token.line)
    }

    pub fn function(&self, name: &str) -> Option<&Function<'a>> {
        self.functions.iter().find(|function| function.name == name)
    }

    /// Whether the file has this word after one of those, as `STEP` after `define`.
    pub fn has_after(&self, earlier: &[&str], word: &str) -> bool {
        self.tokens.windows(2).any(|pair| pair[1].text == word && earlier.contains(&pair[0].text))
    }

    /// Leaves out comments and space, so that a checkpoint outlasts changes to them.
    pub fn fingerprint(&self) -> String {
        let words: Vec<&str> = self.tokens.iter().map(|token| token.text).collect();
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(words.join(" ").as_bytes()))
    }

    /// The text with each token replaced by what `change` gives for its index. Lines stay where they are.
    pub fn rewrite(&self, mut change: impl FnMut(usize) -> Option<String>) -> String {
        let (mut text, mut copied) = (String::new(), 0);
        for (index, token) in self.tokens.iter().enumerate() {
            let Range { start, end } = token.at..token.at + token.text.len();
            let is_include = token.directive == Some("include");
            if let Some(new) = is_include.then(String::new).or_else(|| change(index)) {
                text.extend([&self.text[std::mem::replace(&mut copied, end)..start], &new]);
            }
        }
        text + &self.text[copied..]
    }
}

/// The bracket in `words` that one more closing bracket would match.
fn opening_bracket(words: &[&str]) -> Option<usize> {
    let mut open = 1;
    words.iter().rposition(|word| {
        open += i32::from(*word == ")") - i32::from(*word == "(");
        open == 0
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn declarations_are_found_past_comments_strings_and_directives() {
        let text = "// real term(long j) {\n#define OPEN { \\\n (\n/* } */ static const real W[2] = {1, '}'};\n\
                    struct P { real x; };\nreal term(const real *a, long j);\n\
                    __attribute__((pure)) real\nterm(const real a[], long j) { if (j) { return 1; } }\n";
        let source = Source::parse(text, "a\"\nb.c").unwrap();
        let found: Vec<_> =
            source.functions.iter().map(|f| (f.name, f.line, f.parameters.len())).collect();
        assert_eq!(found, [("term", 8, 2)]);
        assert_eq!(
            source.constants.iter().map(|at| source.tokens[*at].text).collect::<Vec<_>>(),
            ["static"]
        );
        assert_eq!(source.name(), "a__b.c");
    }

    #[test]
    fn numbers_keep_their_exponents() {
        let texts: Vec<_> =
            tokenise("x1e+1.5e-3-.5f+0x1p-2").iter().map(|token| token.text).collect();
        assert_eq!(texts, ["x1e", "+", "1.5e-3", "-", ".5f", "+", "0x1p-2"]);
    }

    proptest! {
        #[test]
        fn any_text_comes_back_unchanged(text in "([(){};=#'\"/*\\\\\n. é]|const|f|1e){0,40}") {
            let source = Source::parse(&text, "").unwrap();
            prop_assert_eq!(&source.rewrite(|index| Some(source.tokens[index].text.into())), &text);
        }
    }
}
