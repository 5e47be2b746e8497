//! Tokens, types, literals and declarations.

/// What was parsed, or the cause that `CUDA_ERROR_INVALID_PTX` prints.
pub type Parsed<T> = Result<T, String>;

pub fn tokenize(text: &str) -> Vec<&str> {
    let is_word = |character: char| character.is_ascii_alphanumeric() || "_$%.".contains(character);
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| at + 1 + end.len());
        let word = rest.find(|character| !is_word(character)).unwrap_or(rest.len());
        let (length, is_token) = match first {
            _ if rest.starts_with("//") || [".loc", ".file"].contains(&&rest[..word]) => {
                (through("\n"), false)
            }
            _ if rest.starts_with("/*") => (through("*/"), false),
            '"' => (through("\""), true),
            _ => (word.max(first.len_utf8()), true),
        };
        tokens.extend(is_token.then(|| &rest[..length]));
        rest = rest[length..].trim_start();
    }
    tokens
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub tokens: &'a [&'a str],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    /// Empty at the end.
    pub fn peek(&self) -> &'a str {
        self.tokens.get(self.at).copied().unwrap_or_default()
    }

    pub fn next(&mut self) -> Parsed<&'a str> {
        self.at += 1;
        self.tokens.get(self.at - 1).copied().ok_or_else(|| "the text ends too soon".into())
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let is_there = self.peek() == token;
        self.at += usize::from(is_there);
        is_there
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) {
            Ok(())
        } else {
            Err(format!("expected `{token}` at `{}`", self.peek()))
        }
    }

    /// The tokens up to `end`, which is passed too.
    pub fn until(&mut self, end: &str) -> Parsed<&'a [&'a str]> {
        let first = self.at;
        while self.next()? != end {}
        Ok(&self.tokens[first..self.at - 1])
    }

    pub fn count(&mut self) -> Parsed<usize> {
        let token = self.next()?;
        token.parse().map_err(|_| format!("expected a count at `{token}`"))
    }

    /// Reads up to the name and its array sizes, and leaves an initialiser or further names.
    pub fn declaration(&mut self) -> Parsed<Declaration<'a>> {
        let (id, space) = (self.at, self.next()?);
        let mut element = None;
        while let Some(word) = self.peek().strip_prefix('.') {
            self.at += 1;
            match word {
                "align" => _ = self.count()?,
                // Hints about what a pointer parameter points to.
                _ if word.starts_with("ptr") || word == "global" => {}
                _ => element = Some(Type::parse(word).ok_or(format!("unknown type .{word}"))?),
            }
        }
        let name = self.next()?;
        let element = element.ok_or(format!("{name} has no type"))?;
        let mut bytes = Some(element.bytes());
        while self.eat("[") {
            let count = (self.peek() != "]").then(|| self.count()).transpose()?;
            bytes = bytes.zip(count).map(|(bytes, count)| bytes * count);
            self.expect("]")?;
        }
        Ok(Declaration { id, space, name, element, bytes })
    }
}

#[derive(Clone, Copy)]
pub struct Declaration<'a> {
    /// The place of its first token.
    pub id: usize,
    pub space: &'a str,
    pub name: &'a str,
    pub element: Type,
    pub bytes: Option<usize>,
}

/// Splits at the commas that are outside brackets.
pub fn split_list<'a>(tokens: &'a [&'a str]) -> Vec<&'a [&'a str]> {
    let mut depth = 0;
    let parts = tokens.split(|&token| {
        depth += i32::from(matches!(token, "(" | "{")) - i32::from(matches!(token, ")" | "}"));
        token == "," && depth == 0
    });
    parts.filter(|part| !part.is_empty()).collect()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Untyped bits and predicates too.
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

impl Type {
    pub const U64: Self = Self { kind: Kind::Unsigned, bits: 64 };

    pub fn parse(word: &str) -> Option<Self> {
        let (kind, bits) = match word.split_at_checked(1)? {
            ("p", "red") => (Kind::Unsigned, "1"),
            ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => (Kind::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Kind::Signed, bits),
            ("f", bits @ ("32" | "64")) => (Kind::Float, bits),
            _ => return None,
        };
        Some(Self { kind, bits: bits.parse().ok()? })
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    #[inline]
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    #[inline]
    fn sign_bit(self) -> u64 {
        u64::from(self.kind == Kind::Signed) << (self.bits - 1)
    }

    /// Extends a register's value to 64 bits, by its sign if it has one.
    #[inline]
    pub fn extend(self, value: u64) -> u64 {
        self.rank(value).wrapping_sub(self.sign_bit())
    }

    /// A key that sorts integers of this type.
    #[inline]
    pub fn rank(self, value: u64) -> u64 {
        (value & self.mask()) ^ self.sign_bit()
    }

    #[inline]
    pub fn integer(self, value: u64) -> i128 {
        i128::from(self.rank(value)) - i128::from(self.sign_bit())
    }

    #[inline]
    pub fn saturate(self, value: i128) -> u64 {
        let least = -i128::from(self.sign_bit());
        value.clamp(least, least + i128::from(self.mask())) as u64
    }

    /// The bits of a literal where this type is expected.
    pub fn literal(self, tokens: &[&str]) -> Option<u64> {
        let (is_negative, word) = match *tokens {
            ["-", word] => (true, word),
            [word] => (false, word),
            _ => return None,
        };
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let float = |value: f64| {
            let value = if is_negative { -value } else { value };
            if self.bits == 32 { (value as f32).to_bits().into() } else { value.to_bits() }
        };
        let word = word.strip_suffix('U').unwrap_or(word);
        let integer = match word.split_at_checked(2).unwrap_or_default() {
            ("0f" | "0F", digits) if self.bits == 32 && !is_negative => return hex(digits),
            ("0f" | "0F", digits) => {
                return Some(float(f32::from_bits(hex(digits)? as u32).into()));
            }
            ("0d" | "0D", digits) => return Some(float(f64::from_bits(hex(digits)?))),
            ("0x" | "0X", digits) => hex(digits)?,
            _ if word.contains('.') => return word.parse().ok().map(float),
            _ if word == "WARP_SZ" => 32,
            _ => u64::from_str_radix(word, if word.starts_with('0') { 8 } else { 10 }).ok()?,
        };
        Some(if is_negative { integer.wrapping_neg() } else { integer })
    }
}

/// An opcode's suffixes. Whoever understands one takes it; any that is left is an error.
pub struct Modifiers<'a>(pub Vec<&'a str>);

impl<'a> Modifiers<'a> {
    pub fn take_any(&mut self, words: &[&str]) -> Option<&'a str> {
        self.0.iter().position(|word| words.contains(word)).map(|at| self.0.remove(at))
    }

    pub fn take(&mut self, word: &str) -> bool {
        self.take_any(&[word]).is_some()
    }

    pub fn take_type(&mut self) -> Option<Type> {
        let at = self.0.iter().position(|word| Type::parse(word).is_some())?;
        Type::parse(self.0.remove(at))
    }
}
