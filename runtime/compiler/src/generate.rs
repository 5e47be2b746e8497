//! Makes whole programs of a user's source: one in C for the CPU, and one for CUDA and OpenCL.
//!
//! The three languages disagree on the types of literals and math functions, and on which words are
//! taken. So the source is rewritten, word by word, until it means the same in all.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::gpu::ROW_LOOPS;
use crate::lanes::Lanes;
use crate::math::{Function, Math};
use crate::parameter::{Constant, Parameter};
use crate::program::Program;
use crate::request::Precision;
use crate::source::{Kind, Source};

/// Functions for any type of number.
const GENERIC: [&str; 3] = ["min", "max", "abs"];
/// Names that C leaves to the user, and C++, OpenCL or the GPU prelude does not.
const TAKEN_ON_GPUS: &str = "class new delete this template operator private public protected friend virtual \
    namespace using try catch throw and or not xor kernel global local constant generic half uniform pipe \
    complex quad read_only write_only read_write KERNEL FUNCTION GLOBAL SHARED sum_t term_t i64 u64";
const BEFORE_CONDITIONS: [&str; 3] = ["if", "while", "switch"];
/// Below so many outputs, an `int` holds their indices, with room for a loop to step past the last.
const INT_OUTPUTS_MAX: usize = 0x7fff_0000;
/// What `trial.c` calls. The sums of a scatter are dropped.
const TRIAL_ENTRY: &str = "void hetrun_try(const void *h_item, const void *h_target, long h_j) {
#if HETRUN_SCATTER
    scatter(HETRUN_ARGUMENTS(h_item, h_target, (Sums){0}));
#else
    term(HETRUN_ARGUMENTS(h_item, h_target, h_j));
#endif
}
";

/// What the code runs on.
#[derive(Clone, Copy)]
enum Platform<'a> {
    Cpu(&'a Lanes),
    Gpu,
    Trial,
}

pub fn for_cpu(program: &Program, source: &Source<'_>, lanes: &Lanes) -> String {
    assemble(program, source, Platform::Cpu(lanes), include_str!("cpu.c"))
}

pub fn for_gpu(program: &Program, source: &Source<'_>) -> String {
    assemble(program, source, Platform::Gpu, ROW_LOOPS)
}

pub fn for_trial(program: &Program, source: &Source<'_>) -> String {
    assemble(program, source, Platform::Trial, TRIAL_ENTRY)
}

fn assemble(program: &Program, source: &Source<'_>, platform: Platform<'_>, loops: &str) -> String {
    let (parameters, form) = (&program.parameters, program.form);
    let is_gpu = matches!(platform, Platform::Gpu);
    let lanes = if let Platform::Cpu(lanes) = platform { Some(lanes) } else { None };
    let strided = lanes.and_then(|lanes| lanes.strided_indices.as_ref());
    let strided_brackets: BTreeSet<usize> =
        strided.into_iter().flatten().flat_map(|index| [index.start - 1, index.end]).collect();
    // In the trial, each bracket around an index into a row, with that row's name in the prelude.
    let rows =
        [(0, "item"), (1, "target")].into_iter().filter(|_| matches!(platform, Platform::Trial));
    let checked_brackets: BTreeMap<usize, &str> = rows
        .flat_map(|(parameter, row)| {
            let indices = source.indices(form.function(), parameter).into_iter().flatten();
            indices.flat_map(move |index| [(index.start - 1, row), (index.end, row)])
        })
        .collect();
    // A file that asks for more than `float` gets C's own rules: only `real` is narrow.
    let literals = source
        .tokens
        .iter()
        .filter(|token| token.kind == Kind::Number)
        .filter_map(|token| token.text.parse().ok());
    let constants = parameters
        .iter()
        .filter_map(|p| if let Constant::Real(value) = p.value { Some(value) } else { None });
    let is_beyond_float = |value: f64| value != 0.0 && !(value as f32).is_normal();
    let is_narrow = program.precision() == Precision::F32
        && !source.has_word("double")
        && !literals.chain(constants).any(is_beyond_float);
    let suffix = if is_narrow { "f" } else { "" };
    // The user's own names may be those of things that only GPUs have, such as `dot` or `half`.
    let own_name = |word: &str| match is_gpu
        && (source.declares(word) || TAKEN_ON_GPUS.split_whitespace().any(|taken| taken == word))
    {
        true => format!("{word}_"),
        false => word.into(),
    };
    let macros: BTreeSet<&str> = source
        .tokens
        .windows(2)
        .filter(|pair| pair[0].text == "define")
        .map(|pair| pair[1].text)
        .collect();
    let mut called = BTreeSet::new();
    let text = source.rewrite(|index| {
        let near = |offset| {
            source.tokens.get(index.wrapping_add_signed(offset)).map_or("", |token| token.text)
        };
        let token = &source.tokens[index];
        let is_called =
            near(1) == "(" && !macros.contains(token.text) && !source.declares(token.text);
        let new = match token.text {
            literal if token.is_real_literal() => {
                format!("{literal}{suffix}")
            }
            // OpenCL's `long long` has 128 bits.
            literal if token.kind == Kind::Number && is_gpu => {
                literal.replace("LL", "L").replace("ll", "l")
            }
            "long" if is_gpu && near(1) == "long" => String::new(),
            // C++ writes a struct's value without the brackets around its type.
            "(" if is_gpu
                && source.declares(near(1))
                && [near(2), near(3)] == [")", "{"]
                && !BEFORE_CONDITIONS.contains(&near(-1)) =>
            {
                "HETRUN_VALUE_OF(".into()
            }
            "[" if strided_brackets.contains(&index) => "[HETRUN_PANEL_ROWS * (".into(),
            "]" if strided_brackets.contains(&index) => ")]".into(),
            "[" if checked_brackets.contains_key(&index) => {
                format!("[HETRUN_CHECKED({}, (", checked_brackets[&index])
            }
            "]" if checked_brackets.contains_key(&index) => "))]".into(),
            // `trial.c` defines `main`, so one in the user's source must not clash with it.
            "main" => "hetrun_main".into(),
            _ if token.kind != Kind::Word => return None,
            word if is_called && GENERIC.contains(&word) => format!("hetrun_{word}"),
            word if is_called && Function::named(word).is_some() => {
                called.extend(Function::named(word));
                format!("hetrun_{}", Function::named(word)?.name)
            }
            // OpenCL has no static variables in functions.
            "static" if is_gpu && token.depth > 0 && [near(-1), near(1)].contains(&"const") => {
                String::new()
            }
            word => own_name(word),
        };
        Some(if source.constants.contains(&index) { format!("HETRUN_CONSTANT {new}") } else { new })
    });

    let cpu_math = (!is_gpu).then(|| if lanes.is_some() { program.math() } else { Math::Strict });
    let numbers = [
        ("HETRUN_GPU", is_gpu.into()),
        ("HETRUN_WIDE", (program.precision() == Precision::F64).into()),
        ("HETRUN_NARROW_MATH", is_narrow.into()),
        ("HETRUN_SCATTER", form.is_scatter.into()),
        ("HETRUN_TARGETS", form.has_targets.into()),
        ("HETRUN_PAIRS", form.has_pairs.into()),
        ("HETRUN_TRIAL", matches!(platform, Platform::Trial).into()),
        ("HETRUN_VECTOR_MATH", (cpu_math == Some(Math::Default)).into()),
        ("HETRUN_COUNTS_MISSES", program.counts_misses.into()),
        ("HETRUN_ITEM_COLUMNS", program.item_columns),
        ("HETRUN_TARGET_COLUMNS", program.target_columns),
        ("HETRUN_INT_INDEX", (program.outputs() < INT_OUTPUTS_MAX).into()),
        // The code is cached by its text, so what depends on the number of rows is zero unless it is used.
        ("HETRUN_BLOCK", if is_gpu && !form.is_scatter { program.block_items() } else { 0 }),
        ("HETRUN_TARGET_ROWS", if form.has_pairs { program.targets() } else { 0 }),
    ];
    let outputs = program.compiled_outputs(source).map(|count| ("HETRUN_OUTPUTS", count));
    let numbers =
        numbers.into_iter().chain(outputs).chain(lanes.into_iter().flat_map(Lanes::macros));
    let mut code: String =
        numbers.map(|(name, value)| format!("#define {name} {value}\n")).collect();
    let _ = writeln!(code, "#define HETRUN_MISS_WEIGHT 0x1p{}f", program.miss_exponent());
    code += include_str!("prelude.h");
    code.extend(called.iter().map(|function| function.definition(is_narrow, cpu_math)));
    let mut undefinitions = String::new();
    for Parameter { name, value } in parameters {
        let (name, suffix) =
            (own_name(name), if let Constant::Real(_) = value { suffix } else { "" });
        let _ = writeln!(code, "#undef {name}\n#define {name} ({value}{suffix})");
        let _ = writeln!(undefinitions, "#undef {name}");
    }
    let _ = write!(
        code,
        "#line 1 \"{}\"\n{text}\n\n#line 1 \"hetrun's loops\"\n{undefinitions}{loops}",
        source.name()
    );
    code
}
