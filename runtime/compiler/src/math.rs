//! The three levels of arithmetic, and the math functions at each.

use hetrun_device::Arithmetic;

use crate::source::Source;

/// The math functions, by the number of their arguments.
const FUNCTIONS: [&str; 3] = [
    "sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh \
     acosh atanh erf erfc tgamma lgamma fabs floor ceil trunc round rint",
    "pow atan2 hypot fmod fmin fmax copysign remainder",
    "fma",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Math {
    /// Each operation is rounded, and math functions are the device's scalar ones.
    Strict,
    /// Each operation is rounded, and math functions are within 4 ulp. No product is fused with a
    /// sum, since `a * s - b * s` would then not be zero where `a` is `b`.
    Default,
    /// Operations may be fused, reordered and approximated.
    Fast,
}

/// A math function that a kernel calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Function {
    pub name: &'static str,
    arguments: usize,
}

impl Function {
    /// The function that `word` names, with or without its `f`.
    pub fn named(word: &str) -> Option<Self> {
        let all = FUNCTIONS.iter().zip(1..).flat_map(|(names, arguments)| {
            names.split_whitespace().map(move |name| Self { name, arguments })
        });
        let find = |word: &str| all.clone().find(|function| function.name == word);
        find(word).or_else(|| find(word.strip_suffix('f')?))
    }

    /// Defines `hetrun_NAME` for `float` if it `is_narrow`, and else for `double`. `cpu_math` is
    /// the level on the CPU, and nothing for a GPU, whose compiler has it as an option.
    pub fn definition(self, is_narrow: bool, cpu_math: Option<Math>) -> String {
        let (name, names) = (self.name, &["a", "b", "c"][..self.arguments]);
        let (f, real) = if is_narrow { ("f", "float") } else { ("", "double") };
        let (parameters, arguments) = (names.join(&format!(", {real} ")), names.join(", "));
        let value = match (name, cpu_math) {
            (_, None) => format!("{name}({arguments})"),
            ("rsqrt", _) => format!("1 / sqrt{f}(a)"),
            // gcc vectorises these conditional expressions, but not the C library's fmin and fmax.
            ("fmin", Some(Math::Default)) => "a < b || b != b ? a : b".into(),
            ("fmax", Some(Math::Default)) => "a > b || b != b ? a : b".into(),
            ("pow", Some(Math::Default)) => "hetrun_power(a, b)".into(),
            _ => format!("{name}{f}({arguments})"),
        };
        let helpers = if value.starts_with("hetrun_power") { include_str!("power.h") } else { "" };
        format!(
            "{helpers}HETRUN_INLINE {real} hetrun_{name}({real} {parameters}) {{ return {value}; }}\n"
        )
    }
}

pub fn has_sine_and_cosine(source: &Source<'_>) -> bool {
    [["sin", "sinf"], ["cos", "cosf"]].iter().all(|names| names.iter().any(|n| source.has_word(n)))
}

/// gcc joins the sine and the cosine of one value into a sincos, which has no vector form. It does
/// not if it takes the cosine for any other function.
fn sincos_flags(source: &Source<'_>) -> &'static str {
    if has_sine_and_cosine(source) { "-fno-builtin-cos -fno-builtin-cosf" } else { "" }
}

pub fn looks_for_nan(source: &Source<'_>) -> bool {
    ["isnan", "isinf", "isfinite", "NAN", "INFINITY"].iter().any(|word| source.has_word(word))
}

impl Math {
    pub fn on_gpus(self) -> Arithmetic {
        match self {
            Self::Strict | Self::Default => Arithmetic::Strict,
            Self::Fast => Arithmetic::Fast,
        }
    }

    /// The C compiler's options. Code that `needs_nan` keeps it, and infinity, at every level.
    pub fn flags(self, source: &Source<'_>, needs_nan: bool) -> String {
        let fast = [
            ("-ffast-math", true),
            ("-fno-finite-math-only", needs_nan || looks_for_nan(source)),
            (sincos_flags(source), true),
            // An estimated reciprocal would turn `1 / exp(100)` into NaN.
            ("-mrecip=!vec-div", cfg!(target_arch = "x86_64")),
        ];
        match self {
            Self::Strict => "-ffp-contract=off".into(),
            Self::Default => format!("-ffp-contract=off {}", sincos_flags(source)),
            Self::Fast => {
                fast.iter().filter(|flag| flag.1).map(|flag| flag.0).collect::<Vec<_>>().join(" ")
            }
        }
    }
}
