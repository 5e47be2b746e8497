//! Checks each source once, on rank 0, and keeps its program on every rank.

use std::collections::HashMap;
use std::rc::Rc;

use hetrun_compiler::{Caller, Precision, Program, Request, Rows, interruptible};
use hetrun_core::{Error, cannot};
use hetrun_engine::os::caller;
use hetrun_engine::os::codec::encode;
use hetrun_engine::os::shared_buffer::SharedBuffer;
use hetrun_engine::worker::program::WorkerProgram;

use super::agree::{AgreedRows, Agreement};
use super::context::CallContext;
use super::settings::Settings;

/// Beyond so many programs, all are forgotten. Each holds a file open.
const PROGRAMS_MAX: usize = 64;

/// What messages call the items and the targets of `sum`.
pub(crate) fn table_names(sum: &Settings<'_>) -> [&'static str; 2] {
    match sum.source_options.caller {
        Caller::Python => ["items", "targets"],
        _ => ["the input", "the array of targets"],
    }
}

/// A source that has passed its checks.
pub(crate) struct Ready {
    pub(crate) program: Program,
    /// The same, as the workers read it.
    pub(crate) encoded: SharedBuffer,
    pub(crate) worker: Rc<WorkerProgram>,
}

/// The same on all ranks, since each sees the same calls with the same outcomes.
#[derive(Default)]
pub(crate) struct Programs {
    known: HashMap<(u64, usize), Rc<Ready>>,
    worker: Option<Rc<WorkerProgram>>,
}

impl Programs {
    /// The program of a `sum` from source. `rows` are its items and its targets.
    pub(crate) fn get(
        &mut self,
        context: &mut CallContext,
        sum: &Settings<'_>,
        agreement: &Agreement,
        rows: [&[u8]; 2],
    ) -> Result<Rc<Ready>, Error> {
        let (is_reproducible, items) = (context.options.is_reproducible(), agreement.items.count);
        // The number of items only tunes a program, so one serves until that has doubled. But it sets
        // a scatter's blocks, and under `reproducible` the bits must not depend on earlier calls.
        let is_exact =
            is_reproducible && sum.source.is_some_and(|(text, _)| text.contains("scatter"));
        let key =
            (agreement.key, if is_exact || items == 0 { items } else { items.next_power_of_two() });
        if let Some(ready) = self.known.get(&key) {
            return Ok(Rc::clone(ready));
        }
        let check = || {
            let checked = hetrun_compiler::check(
                &request(sum, agreement, is_reproducible)?,
                rows[0],
                rows[1],
            )?;
            Ok((checked.program, checked.warnings))
        };
        let checked: Option<Result<_, Error>> =
            context.comm.is_master().then(|| interruptible(caller::check_interrupt, check));
        let (program, warnings): (Program, Vec<String>) = context.comm.announce(checked)??;
        context.warn(warnings);
        let ready = Rc::new(context.comm.agree(self.prepare(program))?);
        if self.known.len() >= PROGRAMS_MAX {
            self.known.clear();
        }
        self.known.insert(key, Rc::clone(&ready));
        Ok(ready)
    }

    fn prepare(&mut self, program: Program) -> Result<Ready, Error> {
        let worker = self.worker.clone().map_or_else(|| WorkerProgram::find().map(Rc::new), Ok)?;
        self.worker = Some(Rc::clone(&worker));
        let bytes = encode(&program);
        let mut encoded = SharedBuffer::new(bytes.len()).map_err(cannot("create shared memory"))?;
        encoded.bytes_mut().copy_from_slice(&bytes);
        Ok(Ready { program, encoded, worker })
    }
}

fn request(
    sum: &Settings<'_>,
    agreement: &Agreement,
    is_reproducible: bool,
) -> Result<Request, Error> {
    let (text, precision) = sum.source.unwrap_or(("", Precision::F64));
    let shape = |name: &str, table: &AgreedRows| Rows {
        name: name.into(),
        count: table.count,
        columns: table.row_bytes / precision.bytes(),
    };
    let targets = agreement.targets.as_ref().map(|table| shape(table_names(sum)[1], table));
    // A caller always gives the length of its result, so only the source can tell which form it has.
    let outputs = match &targets {
        _ if sum.outputs == 0 && sum.source_options.caller == Caller::Python => None,
        Some(rows) if hetrun_compiler::has_output_for_each_target(text) => {
            if sum.outputs != rows.count {
                return Err(Error::input(format!(
                    "this term gives an output for each target, and the ranks have {} targets in all, but the sum has {} outputs",
                    rows.count, sum.outputs
                )));
            }
            None
        }
        _ => Some(sum.outputs),
    };
    let parse = |text: &String| {
        text.parse().map_err(|error: Error| error.at(format_args!("parameter {text}")))
    };
    Ok(Request {
        name: "the source".into(),
        text: text.into(),
        parameters: sum.source_options.parameters.iter().map(parse).collect::<Result<_, _>>()?,
        precision,
        strict_math: sum.source_options.strict_math,
        fast_math: sum.source_options.fast_math,
        is_reproducible,
        bound: sum.bound,
        outputs,
        items: shape(table_names(sum)[0], &agreement.items),
        targets,
        values: sum.source_options.values,
        reduction: sum.fold.reduction,
        has_indices: sum.source_options.has_indices,
        dimensions: sum.source_options.dimensions,
        run_time: sum.source_options.run_time.clone(),
        caller: sum.source_options.caller,
    })
}
