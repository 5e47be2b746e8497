//! Makes whole programs of a user's source: one in C for the CPU, and one for CUDA and OpenCL.
//!
//! The three languages disagree on the types of literals and math functions, and on which words are
//! taken. So the source is rewritten, word by word, until it means the same in all.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::cpu::LOOPS;
use crate::cpu::lanes::Lanes;
use crate::gpu::rows::{self, RowLoops};
use crate::math::{Function, Math};
use crate::names::Names;
use crate::parameter::{Constant, Parameter};
use crate::passing::ContextPassing;
use crate::precision::Precision;
use crate::program::Program;
use crate::source::{Kind, Source};

/// Functions for any type of number.
const GENERIC: [&str; 3] = ["min", "max", "abs"];
/// Names that C leaves to the user, and C++, OpenCL or the GPU prelude does not.
const TAKEN_ON_GPUS: &str = "class new delete this template operator private public protected friend virtual \
    namespace using try catch throw and or not xor kernel global local constant generic half uniform pipe \
    complex quad read_only write_only read_write KERNEL FUNCTION GLOBAL SHARED sum_t term_t i64 u64";
const BEFORE_CONDITIONS: [&str; 3] = ["if", "while", "switch"];
/// What `trial.c` calls. The sums of a scatter are dropped.
const TRIAL_ENTRY: &str = "void hetrun_try(const void *h_constants, real *h_item, const real *h_target, real *h_out,
                long h_item_row, long h_target_row, long h_j) {
    int h_failures = 0;
    hetrun_Context h_context = h_open(h_constants, &h_failures);
    h_context.h_item_row = h_item_row, h_context.h_target_row = h_target_row;
    for (int h_d = 0; h_d < HETRUN_PERIODS; h_d++) h_item[h_d] = h_image(h_context, h_d, h_item[h_d], h_target[h_d]);
    if (HETRUN_CUTOFF && !h_is_near(h_context, h_item, h_target)) return;
#if HETRUN_SCATTER
    h_scatter(h_context, h_item, h_target, (Sums){0});
#else
    h_call(h_context, h_item, h_target, h_j, h_out);
#endif
}
";
/// What precedes the user's source.
const PRELUDE: &str =
    concat!(include_str!("prelude.h"), include_str!("context.h"), include_str!("terms.h"));

/// What the code runs on.
#[derive(Clone, Copy)]
enum Platform<'a> {
    Cpu(&'a Lanes),
    Gpu(&'a RowLoops),
    Trial,
}

pub fn for_cpu(program: &Program, source: &Source<'_>, lanes: &Lanes) -> String {
    assemble(program, source, Platform::Cpu(lanes), LOOPS)
}

pub fn for_gpu(program: &Program, source: &Source<'_>, loops: &RowLoops) -> String {
    assemble(program, source, Platform::Gpu(loops), &loops.entries(program))
}

pub fn for_trial(program: &Program, source: &Source<'_>) -> String {
    assemble(program, source, Platform::Trial, TRIAL_ENTRY)
}

fn assemble(program: &Program, source: &Source<'_>, platform: Platform<'_>, loops: &str) -> String {
    let (parameters, form) = (&program.parameters, program.form);
    let gpu_loops = if let Platform::Gpu(loops) = platform { Some(loops) } else { None };
    let is_gpu = gpu_loops.is_some();
    let lanes = if let Platform::Cpu(lanes) = platform { Some(lanes) } else { None };
    let strided = lanes.and_then(|lanes| lanes.strided_indices.as_ref());
    let strided_brackets: BTreeSet<usize> =
        strided.into_iter().flatten().flat_map(|index| [index.start - 1, index.end]).collect();
    // In the trial, each bracket around an index into a row, with that row's name in the prelude.
    let rows = [(0, "item"), (1, "target")].into_iter();
    let rows = rows.take(1 + usize::from(program.target_columns > 0));
    let rows = rows.chain(form.out_parameter().map(|parameter| (parameter, "out")));
    let rows = rows.filter(|_| matches!(platform, Platform::Trial));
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
    let macros: BTreeSet<&str> = (source.tokens.windows(2))
        .filter(|pair| pair[0].text == "define" && pair[0].directive.is_some())
        .filter_map(|pair| (pair[1].kind == Kind::Word).then_some(pair[1].text))
        .collect();
    let Names { settings, arrays, .. } = &program.names;
    let is_defined = |word: &str| {
        let given = parameters.iter().map(|it| &it.name).chain(settings);
        source.declares(word)
            || macros.contains(word)
            || given.chain(arrays.iter().map(|it| &it.0)).any(|name| name == word)
    };
    // The user's own names may be those of things that only GPUs have, such as `dot` or `half`, of
    // math functions that the loops call, or of the loops' own parts.
    let is_taken = |word: &str| match is_gpu {
        _ if word.starts_with("h_") => is_defined(word),
        true => source.declares(word) || TAKEN_ON_GPUS.split_whitespace().any(|it| it == word),
        false => source.declares(word) && Function::named(word).is_some(),
    };
    let own_name = |word: &str| if is_taken(word) { format!("{word}_") } else { word.into() };
    let context = ContextPassing::of(program, source);
    let mut called = BTreeSet::new();
    let text = source.rewrite(|index| {
        let near = |offset| {
            source.tokens.get(index.wrapping_add_signed(offset)).map_or("", |token| token.text)
        };
        let token = &source.tokens[index];
        let is_called = near(1) == "(" && !is_defined(token.text);
        if let Some(new) = context.rewrite(index, own_name) {
            return Some(new);
        }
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
            "(" if is_gpu && [near(1), near(3), near(4)] == ["struct", ")", "{"] => {
                "HETRUN_VALUE_OF_STRUCT(".into()
            }
            "struct" if is_gpu && [near(-1), near(2), near(3)] == ["(", ")", "{"] => String::new(),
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
        Some(if source.constants.contains(&index) {
            format!("HETRUN_CONSTANT {new}")
        } else if gpu_loops.is_some_and(|loops| loops.staying_rows.contains(&index)) {
            format!("HETRUN_ROW_SPACE {new}")
        } else {
            new
        })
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
        ("HETRUN_STRICT_MATH", (cpu_math == Some(Math::Strict)).into()),
        ("HETRUN_COUNTS_MISSES", program.counts_misses.into()),
        ("HETRUN_ITEM_COLUMNS", program.item_columns),
        ("HETRUN_TARGET_COLUMNS", program.target_columns),
        ("HETRUN_INT_INDEX", program.has_int_index.into()),
        ("HETRUN_HAS_OUT", form.has_out.into()),
    ];
    // The code is cached by its text, so nothing else may depend on the number of rows.
    let outputs = program.compiled_outputs(source).map(|count| ("HETRUN_OUTPUTS", count));
    let numbers = numbers.into_iter().chain(program.reducer.macros()).chain(program.names.macros());
    let numbers = numbers.chain(outputs).chain(lanes.into_iter().flat_map(Lanes::macros));
    let numbers = numbers.chain(gpu_loops.into_iter().flat_map(|loops| loops.macros(program)));
    let mut code: String =
        numbers.map(|(name, value)| format!("#define {name} {value}\n")).collect();
    if form.is_scatter {
        let _ = writeln!(code, "#define HETRUN_MISS_WEIGHT 0x1p{}f", program.miss_exponent());
    }
    code += PRELUDE;
    if !is_gpu {
        code += include_str!("cpu/sums.h");
    }
    if program.has_cutoff() {
        code += include_str!("cells.h");
    }
    code.extend(is_gpu.then(|| rows::heading(program)));
    code.extend(called.iter().map(|function| function.definition(is_narrow, cpu_math)));
    let constants = parameters.iter().map(|Parameter { name, value }| {
        let suffix = if let Constant::Real(_) = value { suffix } else { "" };
        (own_name(name), format!(" ({value}{suffix})"))
    });
    let given: Vec<_> = constants.chain(context.macros(own_name)).collect();
    // The CPU's loops use macros of the C library, such as `INFINITY`, which the source may redefine.
    let own_macros = macros
        .iter()
        .filter(|name| !is_gpu && **name != form.function())
        .map(|name| own_name(name));
    let mut undefinitions = String::new();
    for name in given.iter().map(|(name, _)| name.clone()).chain(own_macros) {
        let _ = writeln!(undefinitions, "#undef {name}");
        if !is_gpu {
            let _ = writeln!(code, "#pragma push_macro(\"{name}\")");
            let _ = writeln!(undefinitions, "#pragma pop_macro(\"{name}\")");
        }
    }
    for (name, definition) in given {
        let _ = writeln!(code, "#undef {name}\n#define {name}{definition}");
    }
    let _ = write!(
        code,
        "#line 1 \"{}\"\n{text}\n\n#line 1 \"hetrun's loops\"\n{undefinitions}{}{}{loops}",
        source.name(),
        context.entry(&own_name(form.function())),
        include_str!("pair.h")
    );
    code
}
