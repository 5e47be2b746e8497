//! Tries the user's function on sample rows before the job, to catch an index outside a row.
//!
//! In the job, rows lie side by side, so such an index would read a neighbour's value without a
//! fault. `trial.c` puts each row against a guard page. It is a program of its own, since the
//! function may crash or hang; that is for the job to deal with.

use std::io::{self, Seek};
use std::process::Command;

use hetrun_core::{Error, cannot};

use crate::form::Pointer;
use crate::program::Program;
use crate::source::Source;
use crate::table::Table;
use crate::{cc, generate};

/// Besides its extremes, each table gives about so many values.
const SAMPLE_VALUES: usize = 1 << 14;
/// The rows with extremes have so many values at most. So of a wide table, the middle columns give none.
const EXTREME_VALUES: usize = 1 << 21;
/// A near pair is looked for among so many pairs, of at most so many targets.
const NEAR_PAIRS: usize = 1 << 22;
const NEAR_TARGETS: usize = 1 << 12;

/// The rows with each column's least and greatest value, then the last, then evenly spaced ones.
fn sample(table: &Table<'_>) -> Vec<usize> {
    let at_each_end = EXTREME_VALUES / 4 / table.columns;
    let columns =
        (0..table.columns).filter(|c| *c < at_each_end || table.columns - c <= at_each_end);
    let columns: Vec<_> = columns.collect();
    let mut extremes: Vec<_> = columns.iter().map(|c| [(0, table.value(0, *c)); 2]).collect();
    for row in 0..table.rows {
        let bytes = table.row(row);
        for (column, [least, greatest]) in columns.iter().zip(&mut extremes) {
            let value = table.precision.read(&bytes[column * table.precision.bytes()..]);
            if value < least.1 {
                *least = (row, value);
            } else if value > greatest.1 {
                *greatest = (row, value);
            }
        }
    }
    let spaced = (0..table.rows).step_by((table.rows * table.columns).div_ceil(SAMPLE_VALUES));
    let mut seen = std::collections::BTreeSet::new();
    let all =
        extremes.into_iter().flatten().map(|(row, _)| row).chain([table.rows - 1]).chain(spaced);
    all.filter(|row| seen.insert(*row)).collect()
}

/// An item and a target that lie very near each other, going by their first three columns. A term
/// with a cut-off reads the rest of a row only for such a pair.
fn near_pair(items: &Table<'_>, targets: &Table<'_>) -> Option<[usize; 2]> {
    let spaced = |table: &Table<'_>, most: usize| {
        let rows = (0..table.rows).step_by(table.rows.div_ceil(most));
        let columns = items.columns.min(targets.columns).min(3);
        let place = |row: usize| -> [f64; 3] {
            let mut values = table.row(row).chunks(table.precision.bytes()).take(columns);
            [(); 3].map(|()| values.next().map_or(0.0, |value| table.precision.read(value)))
        };
        rows.map(|row| (row, place(row))).collect::<Vec<_>>()
    };
    let targets = spaced(targets, NEAR_TARGETS);
    let (mut nearest, mut least) = (None, f64::INFINITY);
    for (item, a) in spaced(items, NEAR_PAIRS / targets.len()) {
        for (target, b) in &targets {
            let square: f64 = a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum();
            if square < least && square > 0.0 {
                (nearest, least) = (Some([item, *target]), square);
            }
        }
    }
    nearest
}

/// Refuses a function that goes outside one of its `pointers`. The `tables` are the items and any
/// targets. Returns a warning if there could be no trial.
pub fn check_indices(
    program: &Program,
    source: &Source<'_>,
    pointers: &[Pointer],
    tables: &[Table<'_>],
    constants: &[u8],
) -> Result<Option<String>, Error> {
    let function = program.form.function();
    let is_plain = |pointer: &Pointer| {
        source.indices(function, pointer.parameter).is_some_and(|indices| {
            let is_inside = |index: usize| index < pointer.length;
            indices.into_iter().all(|tokens| source.literal(tokens).is_some_and(is_inside))
        })
    };
    if pointers.iter().all(is_plain) {
        return Ok(None);
    }
    // At -Og, constants reach the conditions that guard an index, and no loop is unrolled.
    let code = generate::for_trial(program, source);
    let checked = cc::run("-Og -S -DHETRUN_CHECKS_CONSTANTS", &[&code], source, program.caller);
    if let Some(error) = checked.err().filter(Error::is_input) {
        constant_outside(&error.to_string(), source, pointers).map_or(Ok(()), Err)?;
    }
    if tables.iter().any(|table| table.rows == 0) {
        return Ok(None);
    }
    let mut samples: Vec<_> = tables.iter().map(sample).collect();
    if let [items, targets] = tables {
        // The trial begins with the first sample of each.
        let pair = near_pair(items, targets).into_iter().flatten();
        samples.iter_mut().zip(pair).for_each(|(rows, row)| rows.insert(0, row));
    }
    let files = [&code, include_str!("trial.c")];
    let built = cc::run("-O0 -ffp-contract=off", &files, source, program.caller);
    let found = match built.and_then(|built| run(&built, program, tables, &samples, constants)) {
        Ok(found) => found,
        Err(cause) => {
            return Ok(Some(format!("the indices in {} are not checked: {cause}", source.name())));
        }
    };
    let numbers: Vec<i64> = found.split_whitespace().map_while(|word| word.parse().ok()).collect();
    let [table, index, item, target, ..] = numbers[..] else { return Ok(None) };
    let noun = ["item", "target", "out"][table.clamp(0, 2) as usize];
    let Some(pointer) = pointers.iter().find(|pointer| pointer.noun == noun) else {
        return Ok(None);
    };
    let what = match noun {
        "out" => format!("uses out[{index}]"),
        _ => {
            let row = if table == 0 { item } else { target };
            format!("reads [{index}] of {noun} {row} (counted from 0)")
        }
    };
    Err(Error::input(format!("{}: {function} {what}, but {}", source.name(), pointer.width)))
}

/// The refusal, if the compiler's `error` is that of `HETRUN_CHECKED` in the prelude.
fn constant_outside(error: &str, source: &Source<'_>, pointers: &[Pointer]) -> Option<Error> {
    let (line, message) = error.strip_prefix(source.name())?.strip_prefix(':')?.split_once(':')?;
    let pointer = pointers.iter().find(|it| message.contains(&format!("past_{}", it.noun)))?;
    let what = if pointer.noun == "out" { "out" } else { "a row" };
    let message = format!("this index lies outside {what}: {}", pointer.width);
    Some(Error::input(source.at_line(line.parse().ok()?, &message)))
}

/// Runs the `executable` that was built from `trial.c`, and returns what it prints.
fn run(
    executable: &[u8],
    program: &Program,
    tables: &[Table<'_>],
    samples: &[Vec<usize>],
    constants: &[u8],
) -> Result<String, Error> {
    let sizes = [
        program.precision().bytes(),
        if program.form.has_targets { 1 } else { program.outputs() },
        constants.len(),
    ];
    let mut bytes = [bytemuck::cast_slice(&sizes), constants].concat();
    let mut add = |columns: usize, rows: &[usize], values: Vec<u8>| {
        bytes.extend(bytemuck::cast_slice(&[&[rows.len(), columns], rows].concat()));
        bytes.extend(values);
    };
    for (table, rows) in tables.iter().zip(samples) {
        add(table.columns, rows, rows.iter().flat_map(|row| table.row(*row)).copied().collect());
    }
    // A function without targets is given one of no columns.
    (tables.len()..2).for_each(|_| add(0, &[0], Vec::new()));
    let values = program.reducer.values;
    add(values, &[0], vec![0; values * program.precision().bytes()]);
    let start = || -> io::Result<_> {
        let (_file, path) = cc::in_memory(executable)?;
        let (mut input, _) = cc::in_memory(&bytes)?;
        input.rewind()?;
        cc::printed_by(Command::new(path).stdin(input))
    };
    Ok(String::from_utf8_lossy(&start().map_err(cannot("start the trial"))?).into())
}
