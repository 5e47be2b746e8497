//! The ways in which a file is damaged.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::Index;

/// Numbers at the edges of what their types hold, and things that only look like numbers.
const NUMBERS: &str = "0 1 2 -1 -0.0 7 255 4097 65536 16777217 2147483648 4294967295 4294967296 \
    1000000000000 9223372036854775807 18446744073709551615 18446744073709551616 0.5 1e-9 1e-320 \
    1e18 1e39 1e308 -1e308 1e999 1.e9 1.e99 NaN inf null";
const WORDS: [&str; 16] = [
    "\n", "\r", "\0", " ", "\t", "\"", ",", "-", ".", "é", "−", "\u{feff}", "\u{2003}", "[", "{",
    "\\",
];
const INTEGERS: [i64; 16] = [
    0,
    1,
    2,
    3,
    6,
    -1,
    -10,
    -10_000,
    240,
    10_000,
    0x7fff,
    0x8000,
    1 << 20,
    (1 << 28) - 1,
    (1 << 31) - 1,
    i64::MIN,
];
const FLOATS: [f64; 8] = [f64::NAN, f64::INFINITY, f64::MAX, -1e9, 1e9, 1e-6, 5e-324, -0.5];

/// What a file is made of.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// Text, in which these words have a meaning.
    Text(&'static [&'static str]),
    /// Fields at fixed places, so that most edits keep the length.
    Binary,
}

#[derive(Clone, Debug)]
pub(crate) struct Edit {
    way: u8,
    at: Index,
    length: usize,
    pick: Index,
}

impl Edit {
    pub(crate) fn any() -> impl Strategy<Value = Self> {
        (0..16_u8, any::<Index>(), 0..80_usize, any::<Index>())
            .prop_map(|(way, at, length, pick)| Self { way, at, length, pick })
    }

    pub(crate) fn apply(&self, kind: Kind, file: &mut Vec<u8>) {
        let Self { way, length, pick, .. } = *self;
        let at = self.at.index(file.len() + 1);
        let span = |at: usize, length: usize| at..file.len().min(at + length);
        let (range, new): (Range<usize>, Vec<u8>) = match (kind, way) {
            (_, 0) => (span(at, 1), vec![pick.index(256) as u8]),
            (_, 1) if length < 40 => (at..file.len(), Vec::new()),
            (Kind::Text(_), 1 | 2) => (span(at, length / 4 + 1), Vec::new()),
            (Kind::Text(_), 3) => (at..at, file[span(pick.index(at + 1), length)].to_vec()),
            (Kind::Text(_), 4) => (at..at, file[span(at, length)].repeat(1 << pick.index(7))),
            (Kind::Text(own), 5..=9) => {
                let words = if way < 7 || own.is_empty() { &WORDS } else { own };
                (span(at, length % 3), pick.get(words).as_bytes().into())
            }
            (Kind::Text(_), _) => {
                let numbers: Vec<&str> = NUMBERS.split(' ').collect();
                let (range, new) = (self.number_in(file), pick.get(&numbers));
                // Fixed columns stay as they are where the number fits.
                let width = range.len();
                (range, format!("{new:>width$}").into())
            }
            (Kind::Binary, 1..=3) => {
                let other = file[span(pick.index(file.len() + 1) & !3, 4 << (length % 3))].to_vec();
                (span(at & !3, other.len()), other)
            }
            (Kind::Binary, _) => {
                let mut field = match way {
                    ..=12 => pick.get(&INTEGERS).to_le_bytes()[..2 << (way % 3)].to_vec(),
                    13 => (*pick.get(&FLOATS) as f32).to_le_bytes().into(),
                    _ => pick.get(&FLOATS).to_le_bytes().into(),
                };
                if length % 2 == 1 {
                    field.reverse();
                }
                (span(at - at % field.len().min(4), field.len()), field)
            }
        };
        file.splice(range, new);
    }

    /// One of the file's numbers, each as likely as any other.
    fn number_in(&self, file: &[u8]) -> Range<usize> {
        let is_part = |byte: &u8| byte.is_ascii_digit() || *byte == b'.';
        let is_start = |at: &usize| {
            let joins = |before: &u8| before.is_ascii_alphanumeric() || *before == b'.';
            file[*at].is_ascii_digit() && !file[..*at].last().is_some_and(joins)
        };
        let starts: Vec<usize> = (0..file.len()).filter(is_start).collect();
        let start = if starts.is_empty() { 0 } else { *self.at.get(&starts) };
        start..start + file[start..].iter().take_while(|byte| is_part(byte)).count()
    }
}
