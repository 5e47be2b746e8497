//! Settles whether a parameter such as `W=2` is an integer or a real.
//!
//! Such a parameter is an integer, so that it can be an index or a size, and mostly that makes no
//! difference. There are two exceptions, which `walk.rs` finds. A product that could wrap an `int`
//! is made in 64 bits. A quotient that would be rounded and then used as a real, or a product
//! beyond 64 bits, is a doubt: the file's default for the parameter settles it, or else the user.

mod types;
mod walk;

use std::fmt::Write;

use hetrun_core::Error;
use lang_c::driver::{Config, parse_preprocessed};
use lang_c::loc::get_location_for_offset;

use self::walk::{Doubt, Findings, Kind, MARK};
use crate::caller::Caller;
use crate::cc;
use crate::parameter::{Constant, Parameter};
use crate::program::Program;
use crate::source::Source;

/// What the parser needs to know of the names that a kernel may use.
const DECLARATIONS: &str = "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n\
    #define __auto_type double\n#define __int128 long\ntypedef double real;\ntypedef void *Sums;\n";
/// The parser calls itself for each level of nesting, and a level may be one byte of source.
const STACK_BYTES_PER_BYTE: usize = 8 << 10;

pub struct Settled {
    pub parameters: Vec<Parameter>,
    /// Whether a product of parameters would have wrapped in 32 bits.
    pub exceeds_int: bool,
    /// A refusal, for when the C compiler has no better one: the source could not be read here.
    pub unread: Option<Error>,
}

pub fn settle(program: &Program, source: &Source<'_>) -> Result<Settled, Error> {
    let mut settled =
        Settled { parameters: program.parameters.clone(), exceeds_int: false, unread: None };
    let is_whole =
        |p: &&mut Parameter| matches!(p.value, Constant::Whole(_)) && source.has_word(&p.name);
    while settled.parameters.iter_mut().any(|p| is_whole(&p)) || source.has_word("OUTPUTS") {
        let findings = examine(&settled.parameters, program, source);
        let whole = settled.parameters.iter_mut().filter(is_whole);
        let Some((findings, text)) = findings else {
            for parameter in whole {
                if source.has_word("/") {
                    settled.unread.get_or_insert_with(|| unread(parameter, source, program.caller));
                }
                parameter.value = respelled(parameter.value).1;
            }
            break;
        };
        let mut whole: Vec<_> = whole.collect();
        let doubt = findings.doubts.first();
        let is_doubted = |name: &String| doubt.is_some_and(|doubt| doubt.names.contains(name));
        let is_real = |name: &String| {
            (findings.divided.contains(name) || is_doubted(name)) && source.has_real_default(name)
        };
        if let Some(parameter) = whole.iter_mut().find(|p| is_real(&p.name)) {
            parameter.value = respelled(parameter.value).0;
        } else if let Some(doubt) = doubt {
            let line = get_location_for_offset(&text, doubt.offset).0.line;
            let parameter = whole.iter().find(|p| is_doubted(&p.name));
            return Err(Error::input(
                source.at_line(line, &refusal(doubt, parameter.map(|p| &**p), program.caller)),
            ));
        } else {
            for parameter in whole.into_iter().filter(|p| findings.widened.contains(&p.name)) {
                parameter.value = respelled(parameter.value).1;
            }
            settled.exceeds_int = findings.exceeds_int;
            break;
        }
    }
    Ok(settled)
}

/// A whole number as a real, and as an integer.
fn respelled(value: Constant) -> (Constant, Constant) {
    match value {
        Constant::Whole(whole) => (Constant::Real(whole as f64), Constant::Long(whole)),
        settled => (settled, settled),
    }
}

/// Also returns the preprocessed source. Nothing, if there is no C compiler or the source is no C.
fn examine(
    parameters: &[Parameter],
    program: &Program,
    source: &Source<'_>,
) -> Option<(Findings, String)> {
    let Program { item_columns, target_columns, .. } = program;
    let outputs = program.compiled_outputs(source).unwrap_or(0);
    let mut code = format!(
        "{DECLARATIONS}#define M {item_columns}\n#define TARGET_COLUMNS {target_columns}\n\
         #define OUTPUTS ({MARK}OUTPUTS + {outputs}L)\n"
    );
    for name in &program.names.settings {
        let _ = writeln!(code, "#define {name} ((real)1)");
    }
    for name in &program.names.row_numbers {
        let _ = writeln!(code, "long {name};");
    }
    for (name, _) in &program.names.arrays {
        let _ = writeln!(code, "real {name}(long, long);");
    }
    for Parameter { name, value } in parameters {
        // The mark shows where the parameter went. In an `#if`, it counts as zero.
        let mark =
            if let Constant::Whole(_) = value { format!("{MARK}{name} + ") } else { String::new() };
        let _ = writeln!(code, "#undef {name}\n#define {name} ({mark}{value})");
    }
    let _ = writeln!(code, "#line 1\n{}", source.rewrite(|_| None));
    let text = String::from_utf8(cc::run("-E", &[&code], source, program.caller).ok()?).ok()?;
    let thread =
        std::thread::Builder::new().stack_size(text.len().min(1 << 17) * STACK_BYTES_PER_BYTE);
    let outputs = program.outputs();
    let walk = move || {
        let parsed = parse_preprocessed(&Config::with_clang(), text).ok()?;
        Some((walk::findings(&parsed.unit, outputs), parsed.source))
    };
    thread.spawn(walk).ok()?.join().ok()?
}

fn refusal(doubt: &Doubt, parameter: Option<&Parameter>, caller: Caller) -> String {
    let Some(parameter @ Parameter { name, value }) = parameter else {
        return match doubt.kind {
            Kind::Shift => "this shift exceeds an int; write the number on its left as 1L",
            _ => "this product of integers exceeds 64 bits; write (real)OUTPUTS in it",
        }
        .into();
    };
    let (real, long) = respelled(*value);
    let [given, real, long] =
        [parameter.to_string(), format!("{name}={real}"), format!("{name}={long}")]
            .map(|text| caller.parameter(text));
    let (trouble, integer) = match doubt.kind {
        Kind::Quotient { .. } => ("this division would drop its remainder", "drop the remainder"),
        _ => ("this product would exceed 64 bits", "keep the integer"),
    };
    format!(
        "{trouble} if {given} is an integer, and the file does not show which is meant; \
         for a real, give {real} or write (real){name} here; to {integer}, give {long}"
    )
}

fn unread(parameter: &Parameter, source: &Source<'_>, caller: Caller) -> Error {
    let (name, (real, long)) = (&parameter.name, respelled(parameter.value));
    Error::input(format!(
        "cannot tell whether {} takes {} as an integer or as a real; give {name}={long} or {name}={real}",
        source.name(),
        caller.parameter(parameter)
    ))
}
