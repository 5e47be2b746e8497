//! Everything that can be found wrong with a term before its job begins.

use hetrun_core::Error;

use crate::cpu::lanes;
use crate::form::Form;
use crate::names::Names;
use crate::program::Program;
use crate::reducer::Reducer;
use crate::request::Request;
use crate::source::{self, Source};
use crate::table::Table;
use crate::{integers, names, native, trial};

/// A request that has passed.
#[derive(Clone, Debug, PartialEq)]
pub struct Checked {
    /// What to run.
    pub program: Program,
    /// What the user should be told about it.
    pub warnings: Vec<String>,
}

/// The first checks of [`check`], which look at neither the rows nor their shape. A caller whose
/// rows take long to read can have these mistakes reported first.
///
/// Returns whether the result depends on the numbers of the items, and on those of the targets.
pub fn check_source(request: &Request) -> Result<[bool; 2], Error> {
    request.check_options()?;
    let text = source::normalise(&request.text, &request.name)?;
    let source = Source::parse(&text, &request.name)?;
    names::check(request, &source)?;
    Reducer::of(request)?;
    let (names, form) = (Names::of(request, &source)?, Form::of(&source, request)?);
    let uses = |name: &str| names.row_numbers.iter().any(|it| it == name);
    Ok([request.has_indices || uses("ITEM_INDEX"), form.has_targets || uses("TARGET_INDEX")])
}

/// Checks the options, the source and its parameters, compiles it, and tries its indices on some of
/// the rows. `items` and `targets` hold native `real`s, row after row. Every error is bad input.
///
/// This is safe inside a user's program. It runs the source only in a child process, prints nothing,
/// and changes neither signal handlers nor the environment. It works where `SIGCHLD` is ignored.
///
/// What the C compiler makes is cached. Another number of rows needs new code only if the source
/// names `OUTPUTS` and the targets decide that.
pub fn check(request: &Request, items: &[u8], targets: &[u8]) -> Result<Checked, Error> {
    check_mapped(request, items, targets, &|| {})
}

/// As [`check`], for rows that may map a file larger than the memory. After every few megabytes that
/// it has read of them it calls `release`, which is to unmap their pages.
pub fn check_mapped(
    request: &Request,
    items: &[u8],
    targets: &[u8],
    release: &dyn Fn(),
) -> Result<Checked, Error> {
    request.check_options()?;
    let text = source::normalise(&request.text, &request.name)?;
    let source = Source::parse(&text, &request.name)?;
    let unused = names::check(request, &source)?;
    let mut tables = vec![Table::new(&request.items, request.precision, items)?];
    if let Some(shape) = &request.targets {
        tables.push(Table::new(shape, request.precision, targets)?);
    }
    tables.iter_mut().for_each(|table| table.release = release);
    let mut program = Program::new(request, &source)?;
    let pointers = program.form.pointers(&tables, request);
    program.form.check_columns(&source, &pointers)?;
    program.form.check_accumulation(&source, request)?;
    program.names.check_positions(&tables, request.caller)?;
    program.check_kept(request.items.count)?;
    let constants = program.plain_constants(&request.run_time)?;

    lanes::tune(&mut program, &tables);
    let settled = integers::settle(&program, &source)?;
    (program.parameters, program.exceeds_int) = (settled.parameters, settled.exceeds_int);
    // An error shows here once, and not once for each worker. They find the code in the cache.
    // A node without a compiler is no error, since other nodes and its own GPUs need none.
    for round in program.rounds() {
        native::compile(&round, &source).err().filter(Error::is_input).map_or(Ok(()), Err)?;
    }
    settled.unread.map_or(Ok(()), Err)?;

    let untried = trial::check_indices(&program, &source, &pointers, &tables, &constants)?;
    Ok(Checked { program, warnings: untried.into_iter().chain(unused).collect() })
}

/// Whether `text` defines `term` for an item and a target alone, so that [`Request::outputs`] must be
/// none. A text that cannot be read does not, and [`check`] says what is wrong with it.
pub fn has_output_for_each_target(text: &str) -> bool {
    let Ok(text) = source::normalise(text, "") else { return false };
    let Ok(source) = Source::parse(&text, "") else { return false };
    source
        .function("term")
        .is_some_and(|term| term.parameters.len() == 2 + usize::from(term.is_void))
}
