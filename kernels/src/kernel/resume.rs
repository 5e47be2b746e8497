//! Continues a checkpoint of hetrun 0.1.0, whose default was fast math and which counted no misses.

use hetrun::{Error, RunOptions};
use hetrun_compiler::{Program, Request};

/// `program`, in the form that such a checkpoint needs if the job continues one. Refuses to add
/// sums with fast math to sums without, and the reverse.
pub fn fit_to_checkpoint(
    program: Program,
    request: &Request,
    options: &RunOptions,
) -> Result<Program, Error> {
    // Every later release saves this parameter.
    let saved = options.saved_parameters().filter(|saved| !saved.contains_key("--fast-math"));
    let Some(saved) = saved else { return Ok(program) };
    let is_same = saved.get(Program::SOURCE).is_some_and(|saved| saved == program.fingerprint())
        && saved.get("--strict-math") == Some(&request.strict_math.to_string());
    match (program.was_fast_in_first_release(), request.fast_math) {
        (true, false) if is_same => Err(Error::input(
            "the checkpoint was made with fast math, which is no longer the default; give \
             --fast-math to continue it, or use another folder to compute every term as it is written",
        )),
        (false, true) if is_same => Err(Error::input(
            "the checkpoint was made without fast math; leave out --fast-math, or use another folder",
        )),
        _ => Ok(program.of_first_release()),
    }
}
